"""Assembles a run at a server that has no data, from what its sites have told it."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import torch
from omegaconf import DictConfig, OmegaConf

from easyfl_ext import registry
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Samples
from easyfl_ext.deploy.description import objective_of, open_keys
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.deploy.transport import Agreement
from easyfl_ext.errors import DataError
from easyfl_ext.models.factory import default_model_name
from easyfl_ext.planning import fingerprint
from easyfl_ext.planning.building import check_classes, initial_model
from easyfl_ext.planning.choices import choose_named
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.site_part import SERVER_KEY
from easyfl_ext.seeding import seeded
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import frozen_tensors

logger = logging.getLogger(__name__)


class AtSites(FederatedDataset):
    """A set of samples of which only the sizes are here."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self._sizes = sizes

    @property
    def users(self) -> Sequence[str]:
        return list(self._sizes)

    def size(self, cid: str | None = None) -> int:
        return sum(self._sizes.values()) if cid is None else self._sizes[cid]

    def samples(self, cid: str | None = None) -> Samples:
        raise DataError("This run's samples are at its sites. A server reaches them through test_in_client.")


@dataclass
class ServerPlan(RunPlan):
    agreement: Agreement = field(kw_only=True)
    #: The config as it was given, by dotted key. What differs when it is given again is an override.
    asked: Tree = field(kw_only=True, default_factory=dict)

    def manifest(self) -> Tree:
        return super().manifest() | {SERVER_KEY: {**asdict(self.agreement), "asked": self.asked}}

    def data_record(self) -> Tree:
        """Each site checks its own data."""
        train, test = self.data.train, self.data.client_test
        return {"sizes": [len(train.users), train.size(), test.size() if test else 0], "means": [], "division": ""}

    def outline(self) -> Tree:
        ids = self.data.train.users
        return {
            "clients": len(ids),
            "ids": ids,
            "sizes": list(map(self.data.train.size, ids)),
            "mixes": [],
            "classes": {},
        }


def build_plan(conf: DictConfig, classes: tuple[type, type], agreement: Agreement) -> ServerPlan:
    """The initial model is built as a simulation's is, so it has the same weights."""
    problem, members = agreement.description.problem, agreement.members.values()
    train, test, val = (
        AtSites({member.client: member.sizes[name] for member in members}) for name in ("train", "client_test", "val")
    )
    held_out = {"client_test": test if test.size() else None, "val": val if val.size() else None}
    data, objective = DataBundle(train, is_fitted=problem.is_fitted, **held_out), objective_of(problem)  # type: ignore[arg-type]
    conf.data.dataset = conf.data.dataset or escaped(agreement.description.dataset)
    if objective.is_multi_task and not conf.client.task_str:
        conf.client.tasks = escaped(list(objective.tasks))
    fallback = agreement.description.model.name or default_model_name(problem.spec)
    source, conf.model = choose_named(registry.models, "model", conf, fallback)
    blank = torch.zeros(()).expand(2, *problem.spec.input_shape), torch.zeros(2)
    with seeded(conf.seed, "setup"):
        model, no_source = initial_model(source, problem.spec, conf, blank, None), fingerprint.Source({}, False)
        plan = ServerPlan(
            conf, *classes, data, None, objective, problem.spec, model, blank, no_source, agreement=agreement
        )
        check_classes(plan)
    plan.frozen.take(frozen_tensors(model))
    for key in set(open_keys(as_tree(conf))) & split(problem.filled_in)[0].keys():
        OmegaConf.update(conf, key, problem.filled_in[key])
    return plan
