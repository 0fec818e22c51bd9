"""The objects of a run, and the interface through which a feature joins it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from omegaconf import DictConfig
from torch import nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.config.settings import Settings, as_settings, escaped
from easyfl_ext.conflicts import Combination, Trait
from easyfl_ext.datasets import overview
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.partition_file import Partition
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in
from easyfl_ext.planning import fingerprint
from easyfl_ext.planning.choices import unnamed_kinds
from easyfl_ext.planning.own_code import code_record
from easyfl_ext.schedules import Schedule
from easyfl_ext.server.base import BaseServer
from easyfl_ext.server.cohort import RoundHooks
from easyfl_ext.server.driver import ServerDriver
from easyfl_ext.storage.starting import load_starting_weights
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.transforms import Transform
from easyfl_ext.transport.base import Transport
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.types import Tree
from easyfl_ext.version import FORMAT, predates
from easyfl_ext.weights.frozen import FrozenWeights
from easyfl_ext.weights.named import frozen_tensors


class Feature(RoundHooks):
    """What a section of the config adds to any algorithm. These hooks, in their order, go around those of a round."""

    #: From `prepare` on.
    plan: "RunPlan"
    #: From the time that the run has a server.
    driver: ServerDriver

    def __init__(self, conf: DictConfig) -> None:
        self.conf = conf

    @classmethod
    def is_on(cls, conf: DictConfig, server_class: type[BaseServer]) -> bool:
        raise NotImplementedError

    def traits(self) -> dict[Trait, str]:
        """What it brings to the table of conflicts, as far as the config tells."""
        return {}

    def traits_of_plan(self, plan: "RunPlan") -> dict[Trait, str]:
        """Those that take the data or the model to tell."""
        return {}

    def prepare(self, plan: "RunPlan", is_new: bool) -> None:
        """Fill in the config, or raise a `ConfigError`. The table has found no conflict."""
        self.plan = plan

    def outline(self) -> str:
        """A line on what it will do, for `check`."""
        raise NotImplementedError

    def check_resume(self, before: DictConfig) -> None:
        """Raise a `ConfigError` if a run that had the config `before` must not go on with this one."""

    def training_data(self, data: FederatedDataset) -> FederatedDataset:
        """What the clients train on."""
        return data

    def before_sending(self) -> Sequence[Transform]:
        """What each update goes through at its client, before any codec."""
        return ()

    def worker_classes(self) -> Sequence[type]:
        """Users' classes that a turn needs."""
        return ()

    def simulation(self, runtime: ClientRuntime, batch: Batch | None, warn: Callable[[str], None]) -> Simulation | None:
        """The way to simulated clients, if the feature has one of its own."""
        return None

    def start(self) -> Schedule | None:
        """Training begins or resumes. Returns the run's schedule, if the feature has one."""
        return None

    def after_test(self) -> None:
        """Add figures to those of the server's test."""

    def summary(self) -> Tree:
        """Its fields of summary.json."""
        return {}


@dataclass
class RunPlan:
    conf: DictConfig
    client_class: type[BaseClient]
    server_class: type[BaseServer]
    data: DataBundle
    partition: Partition | None
    objective: Objective
    spec: DataSpec
    model: nn.Module
    batch: Batch
    source: fingerprint.Source
    features: Sequence[Feature] = ()
    #: All that the run has, once it has been checked.
    combination: Combination = field(default_factory=Combination)
    #: At a deployed server, the way to the real sites. Then `data` has sizes alone, and `batch` is blank.
    sites: Transport | None = None
    frozen: FrozenWeights = field(init=False)

    def __post_init__(self) -> None:
        self.frozen = FrozenWeights(self.model)

    @property
    def has_own_classes(self) -> bool:
        return not (is_built_in(self.client_class) and is_built_in(self.server_class))

    @property
    def cohort(self) -> int:
        """How many clients a round takes."""
        return min(self.conf.server.clients_per_round, len(self.data.train.users))

    @property
    def client_conf(self) -> Settings:
        return as_settings(BaseServer(self.conf).client_config())

    def start(self) -> None:
        """Make `model` the one that round 0 begins with. A run that has a checkpoint never needs this."""
        self.load_starting_weights(self.model)
        self.frozen.take(frozen_tensors(self.model))
        if self.conf.server.aggregation_content == "parameters" and not predates(3):
            _check_statistics(self.model, self.client_class.local_keys(self.model, self.client_conf))

    def load_starting_weights(self, model: nn.Module, only_by_part: bool = False) -> None:
        """Fill `model` from `init_from`."""
        # An earlier release made the path absolute, unless it left the key to a user's class.
        if self.conf.init_from in ("", None) or (predates(3) and not Path(str(self.conf.init_from)).is_absolute()):
            return
        source = Path(str(self.conf.init_from)).expanduser().absolute()
        self.conf.init_from = escaped(str(source))
        load_starting_weights(model, source, self.conf, only_by_part)

    def manifest(self) -> Tree:
        """What a resume must find unchanged, and what `load_model` and `predict` need, beside the config."""
        classes = {"client": self.client_class, "server": self.server_class, "model": type(self.model)}
        return {
            "format": FORMAT,
            # Built-in classes go unnamed, so that renaming one breaks no stored run.
            "own_classes": {kind: cls.__name__ for kind, cls in classes.items() if not is_built_in(cls)},
            "code": code_record(self),
            "unnamed": unnamed_kinds(self.conf),
            "spec": asdict(self.spec),
            "answer_items": self.objective.items,
            "data": self.data_record(),
            **({"pretrained": self.frozen.pretrained} if self.frozen.pretrained else {}),
        }

    def data_record(self) -> Tree:
        return fingerprint.of_run(self.source, self.data)

    def outline(self) -> Tree:
        tasks = overview.outline_tasks(self.data.train, self.objective)
        dealt = {"split_seed": self.partition.seed} if self.partition and self.partition.simulated else {}
        return overview.outline(self.data) | dealt | ({"tasks": tasks} if tasks else {})


def _check_statistics(model: nn.Module, local: Collection[str]) -> None:
    """Statistics that are neither averaged nor kept by the clients stay as they are, which only trained ones may."""
    for name, mean in model.state_dict().items():
        if name.rpartition(".")[2] == "running_mean" and name not in local and not mean.any():
            raise ConfigError(
                f"With server.aggregation_content=parameters, '{name}' would stay 0, and the model be tested and saved "
                "with statistics that it never trained with. Set server.aggregation_content=all, use GroupNorm "
                "(model_args.norm=group), or keep the statistics at each client (algorithm=fedbn)."
            )
