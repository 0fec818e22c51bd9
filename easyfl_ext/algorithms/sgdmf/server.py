"""The server: sets the noise, counts every client's steps against the budget, and averages the shared table."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.algorithms.sgdmf import guarantee
from easyfl_ext.algorithms.sgdmf.client import SGDMFClient
from easyfl_ext.algorithms.sgdmf.dataset import RatingsDataset
from easyfl_ext.algorithms.sgdmf.model import project
from easyfl_ext.algorithms.sgdmf.options import is_accounted, is_per_user
from easyfl_ext.datasets import DataBundle
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need
from easyfl_ext.privacy import (
    Budget,
    check_resume,
    describe,
    epsilon_after,
    key_of_seed,
    least_noise,
    portable_key,
)
from easyfl_ext.server import BaseServer
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights

logger = logging.getLogger(__name__)

#: A long run asks the accountant this often. In between it logs the next answer, which is an upper bound.
MOST_READINGS = 40


class SGDMFServer(BaseServer):
    needs = (Need.ALL_DATA, Need.OWN_NOISE, Need.ONE_GLOBAL_MODEL)
    on_device = self_contained = True
    transient = ("_verdict",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.noise_std = 0.0
        #: What each client takes for its number of training ratings. With None it takes the true one.
        self.expected_size: float | None = None
        self._verdict = ""
        #: By client. A turn counts when it is handed out, whether or not its upload arrives and is accepted.
        self.steps_spent: dict[str, int] = {}

    @classmethod
    def arrange_data(cls, data: DataBundle, conf: DictConfig) -> DataBundle:
        data = super().arrange_data(data, conf)
        train, options, client = data.train, conf.sgdmf, conf.client
        if not isinstance(train, RatingsDataset):
            raise ConfigError(
                "SGDMF trains on ratings. Set data.dataset=ratings, with your file in data.root, or register a "
                "function that returns easyfl_ext.datasets.ratings.divide_ratings(ratings, conf)."
            )
        if options.theta:
            train = train.capped(options.theta, conf.seed)
        if client.local_steps is None:
            largest = max(map(train.size, train.users))
            epoch = largest / client.batch_size if options.calibration == "formula" else 1 / options.sample_rate
            # The steps take the epochs' place, so that the stored config has no key without effect.
            client.local_steps, client.local_epoch = client.local_epoch * math.ceil(epoch), 1
        if options.epsilon is not None:
            has_public_size = guarantee.expected_size(train, len(train.users), conf) is not None
            guarantee.require(guarantee.gaps(train, conf, has_public_size), conf)
        return replace(data, train=train)

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        super().check_setup(model, conf)
        if conf.sgdmf.epsilon is not None and conf.stop.metric == "train/loss":
            raise ConfigError("With noise, SGDMF's clients do not report train/loss. Unset stop.metric.")
        if not conf.client.local_steps:
            raise ConfigError("SGDMF needs client.local_steps of at least 1.")
        if is_per_user(conf.sgdmf) and conf.server.aggregation_strategy == "FedAvg":
            # A client's number of ratings tells of its users, so it cannot be a weight.
            conf.server.aggregation_strategy = "equal"

    @classmethod
    def check_resume(cls, before: DictConfig, after: DictConfig) -> None:
        super().check_resume(before, after)
        if before.sgdmf.epsilon is not None:
            check_resume(before, after, "sgdmf", "ratings")

    @classmethod
    def describe(cls, summary: Mapping[str, Any]) -> str:
        privacy = summary.get("privacy")
        if privacy is None:
            return "Privacy: none, as no noise was added."
        return describe(privacy)

    def pre_run(self) -> None:
        super().pre_run()
        options = self.conf.sgdmf
        if not issubclass(self._federation.client_class, SGDMFClient):
            raise ConfigError("Only an SGDMFClient adds the noise that SGDMFServer reports. Use that, or a subclass.")
        self.expected_size = guarantee.expected_size(
            self._ratings(), len(self._federation.transport.clients("train")), self.conf
        )
        if self.expected_size:
            logger.info(
                "Clients weigh equally, and each takes its training ratings to be %.6g (see sgdmf.expected_ratings).",
                self.expected_size,
            )
        if options.epsilon is None:
            return
        if options.calibration == "formula":
            self.noise_std = formula_std(self.conf, cast(nn.Embedding, self._model.embed_user).num_embeddings)
            privacy = dict.fromkeys(("epsilon", "delta", "unit", "noise_multiplier", "sample_rate"))
            privacy |= {"steps": 0, "guarantee": self._claim()["guarantee"]}
        else:
            budget = self._budget()
            noise_multiplier = least_noise(budget, "sgdmf")
            self.noise_std = noise_multiplier * options.clip_norm
            privacy = {
                "epsilon": 0.0,
                "delta": budget.delta,
                "unit": options.unit,
                "noise_multiplier": noise_multiplier,
                "sample_rate": budget.sample_rate,
                "steps": 0,
                "most_steps": budget.steps,
                **self._claim(),
            }
        self.summary["privacy"] = privacy | {"calibration": options.calibration, "noise_std": self.noise_std}

    def distribution_to_train(self) -> None:
        self._charge_selected()
        # Checkpoints hold the broadcast, so the key is in it for this stage alone.
        self.broadcast.update(key=portable_key(self._key()), noise_std=self.noise_std, expected_size=self.expected_size)
        try:
            super().distribution_to_train()
        finally:
            del self.broadcast["key"]

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        # A mean of rows in the set stays in it, but a lossy codec or a median may not.
        super().apply_update({name: project(table, self.conf.sgdmf.R) for name, table in mean.items()}, extras)

    def test(self) -> None:
        """Each rating is predicted by the client that holds it, with its own rows."""
        self._track_figures("test", self.test_in_client(personal=True))
        self._track_figures("val", self.test_in_client(personal=True, split="val"))

    def _ratings(self) -> RatingsDataset | None:
        return cast(RatingsDataset | None, self._federation.transport.training_data())

    def _claim(self) -> Tree:
        """Worked out once in each process, so that a resume does not take a stored claim on trust.

        An epsilon that does not hold becomes None.
        """
        if not self._verdict:
            gaps = guarantee.gaps(self._ratings(), self.conf, self.expected_size is not None)
            guarantee.require(gaps, self.conf)
            self._verdict = guarantee.verdict(gaps, self.conf.sgdmf.noise_seed is not None)
            if self._verdict != guarantee.HOLDS:
                logger.warning("The privacy guarantee is %s.", self._verdict)
        claim: Tree = {"relation": guarantee.RELATION, "guarantee": self._verdict}
        return claim if self._verdict in (guarantee.HOLDS, guarantee.VOID) else claim | {"epsilon": None}

    def _key(self) -> bytes:
        options = self.conf.sgdmf
        if options.noise_seed is not None:
            return key_of_seed(options.noise_seed)
        # Without noise there is no secret, and the seed repeats the run.
        return key_of_seed(self.conf.seed) if options.epsilon is None else self.secret()

    def _clients_compose(self) -> bool:
        """Whether one protected unit has ratings at every client."""
        return is_per_user(self.conf.sgdmf) and self.conf.sgdmf.partition == "vertical"

    def _budget(self) -> Budget:
        options, server = self.conf.sgdmf, self.conf.server
        turns = server.rounds * (min(server.clients_per_round, len(self._clients)) if self._clients_compose() else 1)
        return Budget(options.epsilon, options.delta, options.sample_rate, turns * self.conf.client.local_steps)

    def _charge_selected(self) -> None:
        """Count this round's steps, leave out the clients that have no budget for them, and log what is spent."""
        privacy, spent, steps = self.summary.get("privacy"), self.steps_spent, self.conf.client.local_steps
        if privacy is None:
            return
        composes, total, admitted = self._clients_compose(), sum(spent.values()), []
        for cid, client in {str(getattr(client, "cid", client)): client for client in self.selected_clients}.items():
            if (total if composes else spent.get(cid, 0)) + steps <= privacy.get("most_steps", math.inf):
                spent[cid], total = spent.get(cid, 0) + steps, total + steps
                admitted.append(client)
        self.selected_clients = admitted
        privacy["steps"] = total if composes else max(spent.values(), default=0)
        if is_accounted(self.conf.sgdmf):
            privacy.update(self._claim())
        if privacy["epsilon"] is not None:
            privacy["epsilon"] = self._epsilon(privacy["steps"], privacy["most_steps"], privacy["noise_multiplier"])
            self.track("privacy/epsilon", privacy["epsilon"])

    def _epsilon(self, steps: int, most_steps: int, noise_multiplier: float) -> float:
        rounds, budget = self.conf.server.rounds, replace(self._budget(), steps=most_steps)
        if rounds > MOST_READINGS and self._current_round + 1 < rounds:
            stride = math.ceil(most_steps / MOST_READINGS)
            steps = min(most_steps, math.ceil(steps / stride) * stride)
        # Fewer steps cost no more than all of them, whatever the slack in their bound.
        return min(epsilon_after(steps, noise_multiplier, budget), budget.epsilon)


def formula_std(conf: DictConfig, users: int) -> float:
    """FederatedScope's noise on each entry of a batch's mean gradient."""
    options, steps = conf.sgdmf, conf.server.rounds * conf.client.local_steps
    under_root = options.constant * (conf.client.batch_size / users) ** 2 * steps * math.log(1 / options.delta)
    return max(options.theta, 1) * options.R**1.5 * math.sqrt(under_root) / options.epsilon
