"""`privacy.unit: sample`: clients add the noise. A turn counts when it is handed out, whatever comes of it."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from omegaconf import DictConfig

from easyfl_ext.config.settings import Settings
from easyfl_ext.conflicts import Combination, Setting, Trait, in_use, refuse
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import overrides
from easyfl_ext.planning.traits import of_steps
from easyfl_ext.privacy import dpsgd, guarantee, trials
from easyfl_ext.privacy.feature import Privacy, refusal
from easyfl_ext.privacy.streams import portable_key
from easyfl_ext.privacy.transforms import NoShares
from easyfl_ext.server.base import BaseServer
from easyfl_ext.server.handles import cid_of
from easyfl_ext.transforms import Transform

logger = logging.getLogger(__name__)
#: By default, this share of clients is never selected more often than its budget allows.
WITHIN_TURNS = 0.99


class SamplePrivacy(Privacy):
    unit, relation = "sample", guarantee.ZERO_OUT

    def traits(self) -> dict[Trait, str]:
        return super().traits() | {Setting.SAMPLE_PRIVACY: ""}

    def prepare_unit(self) -> tuple[float, int]:
        plan, options, train = self.plan, self.conf.privacy, self.plan.data.train
        plan_turns(self.conf, plan.server_class, len(train.users), train.size(None))
        if not (steps := dpsgd.steps_a_turn(plan.client_class, plan.client_conf)):
            raise ConfigError("The clients take no step, so there is nothing for privacy.unit=sample to do.")
        for name in trials.changed_by_forward(plan):
            raise refusal(
                f"the model's forward changes '{name}', which would hold samples' data without noise",
                "Make a change that needs no data in the client's post_step, or set privacy.unit=client",
            )
        if not options.loss_per_sample and trials.couples_samples(plan):
            raise refusal(
                "the loss or the model couples a batch's samples, as Cox's loss, a contrastive one or a mean by class "
                "weights does, but DP-SGD takes each sample's gradient alone",
                "Use a plain mean of a term for each sample, or privacy.unit=client. "
                "If the loss is right on one sample, set privacy.loss_per_sample=true",
            )
        # Each real site tries for itself.
        if plan.sites is None and options.vectorized and (obstacle := trials.opacus_obstacle(plan)):
            options.vectorized = False
            logger.info("Samples' gradients are found one by one (privacy.vectorized): %s.", obstacle)
        plan.client_class = dpsgd.with_dp_sgd(plan.client_class)
        return options.sample_rate, options.turns * steps

    def before_sending(self) -> Sequence[Transform]:
        return [NoShares()]

    @contextmanager
    def around_training(self) -> Iterator[None]:
        driver, state, most = self.driver, self.state, self.options.turns
        turns, steps = state["turns"], self.budget.steps // most
        selected = {cid_of(client): client for client in driver.selected}
        admitted = {cid: client for cid, client in selected.items() if turns.get(cid, 0) < most}
        if len(admitted) < len(selected):
            driver.federation.warn_once(
                f"Clients that have had their {most} turns (privacy.turns) are left out from then on."
            )
        turns.update({cid: turns.get(cid, 0) + 1 for cid in admitted})
        self.charge(max([state["steps"], *(turns[cid] * steps for cid in admitted)]))
        driver.selected = list(admitted.values())
        # Checkpoints hold the broadcast, so the key is in it for this stage alone.
        terms = {"key": portable_key(self.key()), "noise_multiplier": state["noise_multiplier"], "steps": steps}
        driver.server.broadcast[dpsgd.TERMS] = terms
        try:
            yield
        finally:
            del driver.server.broadcast[dpsgd.TERMS]


def plan_turns(conf: DictConfig, server_class: type[BaseServer], clients: int, samples: int) -> None:
    """Fill in `privacy.sample_rate` and `privacy.turns`."""
    options = conf.privacy
    if options.sample_rate is None:
        options.sample_rate = 1 / math.ceil(max(samples, 1) / clients / conf.client.batch_size)
        logger.info(
            "A step takes each sample with probability %.4g (privacy.sample_rate), which gives a client of the mean "
            "size about client.batch_size.",
            options.sample_rate,
        )
    if options.turns is None:
        options.turns = _likely_turns(conf.server, server_class, clients)
        logger.info("Each client's budget is spread over %d turns (privacy.turns).", options.turns)


def _likely_turns(server: DictConfig, server_class: type[BaseServer], clients: int) -> int:
    from scipy.stats import binom

    if not server.random_selection or overrides(server_class, BaseServer, "selection"):
        return server.rounds
    return max(1, int(binom.ppf(WITHIN_TURNS, server.rounds, min(1, server.clients_per_round / clients))))


def check_steps(client: Settings) -> None:
    """At a site: refuse a config for one turn, under which a step would be more than DP-SGD's."""
    private = {Setting.SAMPLE_PRIVACY: True, Setting.ADAPTIVE_CLIPPING: client.privacy.clip_quantile is not None}
    refuse(Combination(in_use(private) | of_steps(client)).conflicts())
