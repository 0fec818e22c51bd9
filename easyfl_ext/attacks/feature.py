"""How an attack joins a run: who is hostile, and where their data, their updates and their collusion enter."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.attacks.adversary import Adversary
from easyfl_ext.config.resolve import as_tree, built_in_section
from easyfl_ext.conflicts import Trait
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.loader import Loader
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need, needs_of
from easyfl_ext.planning import targets
from easyfl_ext.planning.defence import check_arguments
from easyfl_ext.planning.plan import Feature, RunPlan
from easyfl_ext.seeding import numpy_generator, seeded
from easyfl_ext.server.base import BaseServer
from easyfl_ext.server.cohort import Cohort
from easyfl_ext.transforms import Attack, Transform
from easyfl_ext.types import Tree
from easyfl_ext.weights import all_finite, load_weights, moved

logger = logging.getLogger(__name__)


class HostileClients(Feature):
    #: A deployed server has none: the attack runs at the sites whose own config has it.
    _adversary = Adversary(Attack(), frozenset())

    def __init__(self, conf: DictConfig) -> None:
        super().__init__(conf)
        kind, arguments = registry.attacks[conf.attack.type], as_tree(conf.attack)["args"]
        check_arguments("attack.args", conf.attack.type, kind, arguments)
        self._attack: Attack = kind(**arguments)

    @classmethod
    def is_on(cls, conf: DictConfig, server_class: type[BaseServer]) -> bool:
        return (options := built_in_section(conf, "attack")) is not None and options.type != "none"

    def traits(self) -> dict[Trait, str]:
        needs = [
            *needs_of(type(self._attack), "attack", self.conf),
            *[Need.HONEST_UPDATES] * self._attack.uses("collude"),
        ]
        return dict.fromkeys(needs, f"attack.type={self.conf.attack.type}")

    def prepare(self, plan: RunPlan, is_new: bool) -> None:
        super().prepare(plan, is_new)
        if plan.sites is not None:
            return
        options, attack, train = self.conf.attack, self._attack, plan.data.train
        attack.prepare(plan.batch, _classes(plan) if attack.uses("poison") or attack.uses("prepare") else {})
        users, count = train.users, round(options.share * len(train.users))
        if options.share and not count:
            raise ConfigError(f"attack.share={options.share:g} of {len(users)} clients is none of them. Raise it.")
        if attack.uses("poison") and not isinstance(train.loader(1, users[0]), Loader):
            raise ConfigError(
                f"{options.type} changes batches, which a loader of your own hides. Try sign_flip or noise."
            )
        check_fits(
            len(users) * ID_BYTES, f"Choosing the hostile among {len(users):,} clients", "Lower data.num_of_clients."
        )
        # A prefix of one order, so that a larger share keeps the smaller one's clients.
        places = numpy_generator(self.conf.seed, "attack").permutation(len(users))[:count]
        self._adversary = Adversary(attack, frozenset(users[place] for place in places.tolist()))
        self.wants_uploads = attack.uses("collude")
        logger.info("%s. summary.json names them.", self.outline())

    def outline(self) -> str:
        hostile, clients = len(self._adversary.hostile), len(self.plan.data.train.users)
        return f"Attack {self.conf.attack.type}: {hostile} of {clients} clients are hostile"

    def training_data(self, data: FederatedDataset) -> FederatedDataset:
        return self._adversary.poisoned(data)

    def before_sending(self) -> Sequence[Transform]:
        return [self._adversary] * self._attack.uses("corrupt")

    def worker_classes(self) -> Sequence[type]:
        return [type(self._attack)]

    def before_sum(self, cohort: Cohort) -> None:
        """Hostile clients that collude see the honest updates first, so the simulation plays them at the server."""
        if not self.wants_uploads:
            return
        parameters, context = replace(cohort.layout, buffers=()), self.driver.federation
        updates = {cid: parameters.update(model, cohort.start) for cid, (_, model) in cohort.waiting.items()}
        with seeded(context.seed, cohort.download.instruction.round_id, "collude"):
            forged = self._adversary.forge(updates, cohort.weights, context.warn_once)
        for cid, update in forged.items():
            if all_finite(update.values()):
                load_weights(cohort.waiting[cid][1], moved(cohort.start, update))
            else:
                cohort.drop(cid)

    def after_test(self) -> None:
        """How far the attack has got with the global model."""
        driver, test, context = self.driver, self.plan.data.test, self.driver.federation
        if not self._adversary.attack.uses("succeeds"):
            return
        if test is None or driver.download().layout.local:
            context.warn_once("The attack's success is not measured: it takes test data, and a whole global model.")
        elif (rate := self._adversary.success(driver.model, test, context.objective, context.device)) is not None:
            driver.figures["test/attack_success"] = rate

    def summary(self) -> Tree:
        return {} if self.plan.sites else {"hostile_clients": sorted(self._adversary.hostile)}


def _classes(plan: RunPlan) -> dict[str, int]:
    """The number of classes of each task that has some."""
    tasks, spec = plan.objective.tasks, plan.spec
    if not all(spec.outputs[name][0] for name, task in tasks.items() if task.classifies):
        spec = targets.describe_data(plan.data, plan.batch, plan.objective, reads_all=True)
    return {
        name: spec.outputs[name][0] if task.classifies else 2
        for name, task in tasks.items()
        if task.classifies or task.kind in ("binary", "multilabel")
    }
