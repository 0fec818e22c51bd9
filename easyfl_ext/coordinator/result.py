"""A run's result, and the models that it stored."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from omegaconf import OmegaConf
from torch import nn

from easyfl_ext import registry
from easyfl_ext.client.base import BaseClient
from easyfl_ext.config.plugins import load_plugins
from easyfl_ext.config.settings import as_settings
from easyfl_ext.coordinator.session import Session
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.errors import ConfigError, import_extra, suggest
from easyfl_ext.inspection import is_built_in
from easyfl_ext.models.factory import build_model
from easyfl_ext.planning.choices import class_in_use, stored_server
from easyfl_ext.planning.site_part import SERVER_KEY
from easyfl_ext.planning.untrained import guarded
from easyfl_ext.privacy import guarantee
from easyfl_ext.privacy.gate import Gate
from easyfl_ext.seeding import seeded
from easyfl_ext.server.base import BaseServer
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.storage.run_folder import KEPT, RunFolder
from easyfl_ext.tracking.console import table
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, ModelCopier, load_exactly
from easyfl_ext.weights.frozen import FrozenWeights

if TYPE_CHECKING:
    from pandas import DataFrame

ModelSource = nn.Module | Callable[..., nn.Module]


class RunResult:
    """What `run`, `resume` and `open_run` return.

    `run_dir` is the run's folder, `history` has a dict a round, `metrics` is the last evaluation and `summary` is
    the content of summary.json.
    """

    def __init__(self, folder: RunFolder, session: Session | Callable[[], Session]) -> None:
        self._folder, self._session = folder, session
        self.run_dir = folder.path
        self.history = folder.read_history()
        self.summary = folder.read_summary()
        self.metrics: dict[str, float] = self.summary.get("metrics", {})

    @cached_property
    def model(self) -> nn.Module:
        """The final global model, on the CPU, in evaluation mode. Parts that clients keep are as in `load_model`."""
        if not isinstance(self._session, Session):
            return load_model(self.run_dir)
        driver, frozen = self._session.driver, self._session.plan.frozen
        return guarded(ModelCopier(driver.model).copy(copy_frozen=frozen.placed).eval(), driver.download().layout.local)

    @property
    def clients(self) -> Sequence[str]:
        """The clients' ids."""
        if record := self._folder.read_json(self._folder.manifest).get(SERVER_KEY):
            return [member["client"] for member in record["members"].values()]
        return self._open().plan.data.train.users

    @property
    def data(self) -> DataBundle:
        """The run's data, as it was divided among the clients."""
        return self._open().plan.data

    def client_model(self, cid: str) -> nn.Module:
        """The final global model with that client's personal parts, on the CPU, in evaluation mode."""
        session = self._open()
        if not session.plan.data.train.has_client(str(cid)):
            raise ConfigError(f"The run has no client {cid!r}. {suggest(cid, self.clients[:1000])}")
        return session.client_model(str(cid))

    def to_frame(self) -> "DataFrame":
        """`history` as a pandas DataFrame: a row a round and a column a tag, with NaN where a round has no figure."""
        return import_extra("pandas", "tables").DataFrame(self.history)

    def describe(self) -> str:
        """The result as the command line prints it."""
        config = self._folder.read_config()
        gate = Gate.of(config, self.summary)
        summary = gate.summary(self.summary)
        seconds = f", {summary['seconds']:.1f} s" if "seconds" in summary else ""
        parts = [f"{summary['status'].capitalize()} after {summary.get('rounds', 0)} rounds{seconds}."]
        server = stored_server(config)
        if gate.is_closed:
            # A user's own text would look for fields that have been held back.
            server = next(cls for cls in server.__mro__ if "describe" in vars(cls) and is_built_in(cls))
        parts += [_figures(summary), server.describe(summary)]
        if guarantee.is_of_section(summary.get("privacy")):
            parts.append(guarantee.describe(summary["privacy"]))
        parts.append(gate.notice())
        return "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return f"RunResult({str(self.run_dir)!r}, {self.metrics})"

    def _open(self) -> Session:
        if not isinstance(self._session, Session):
            self._session = self._session()
        return self._session


def _figures(summary: Tree) -> str:
    """The last evaluation, beside the best one and the baselines where the run has those."""
    last, best, baselines = summary.get("metrics"), summary.get("best"), summary.get("baselines", {})
    if not last:
        return ""
    columns = {"last": last} | ({"best": best["metrics"]} if best else {})
    columns |= {name: {tag: figures.get(_tested(tag)) for tag in last} for name, figures in baselines.items()}
    text = table(["", *columns], [[tag, *(column.get(tag) for column in columns.values())] for tag in last])
    return (
        f"{text}\nThe best is round {best['round']}, by {best['metric']}: chosen on validation data." if best else text
    )


def _tested(tag: str) -> str:
    return tag.split("/", 1)[1] if tag.startswith(("test/", "personal/")) else ""


def load_model(run_dir: str | os.PathLike[str], model: ModelSource | None = None) -> nn.Module:
    """A run's saved global model, in evaluation mode. It needs no data and never unpickles.

    Where the run used a model of your own, register it first, or pass its class, factory or instance as `model`.
    A pretrained model is built again, and is refused unless that gives the frozen weights that the run began from.
    Parts that clients keep, such as FedPer's head, never trained here and refuse to be called: see `client_model`.

    Args:
        run_dir: The run's folder.
        model: The model's class, factory or instance, where it is not registered.
    """
    folder = RunFolder.existing(run_dir)
    built, kept = stored_model(folder, model), folder.read_summary().get(KEPT)
    return guarded(built, _kept_by_clients(folder.read_config(), built) if kept is None else kept)


def _kept_by_clients(config: Tree, model: nn.Module) -> Collection[str]:
    """Earlier releases did not note them, so the run's client is asked, if it is registered here."""
    conf = OmegaConf.create(config | {"task_id": "", "client": {"mixins": [], **config["client"]}})
    try:
        client: type[BaseClient] = class_in_use(registry.clients, conf)
    except ConfigError:
        return ()
    return Layout.of(model, client.local_keys(model, as_settings(BaseServer(conf).client_config()))).local


def stored_model(folder: RunFolder, model: ModelSource | None = None) -> nn.Module:
    """The model that the file holds, whether or not all of it has trained."""
    load_plugins()
    config, summary = folder.read_config(), folder.read_model_notes()["summary"]
    pretrained = folder.read_json(folder.manifest).get("pretrained")
    with seeded(config["seed"], "model"), folder.as_begun():
        built = built_again(folder, model)
        frozen = FrozenWeights(built if pretrained else None)
        frozen.require(pretrained)
        built = stored_server(config).restore_architecture(built, summary)
    load_exactly(built, FrozenStore(folder).read_model(frozen)[0])
    return built.eval()


def built_again(folder: RunFolder, model: ModelSource | None = None) -> nn.Module:
    """The run's initial model, if the run's seed is in force."""
    config = folder.read_config()
    if model is None:
        is_unnamed = not config["model"] or "model" in folder.read_json(folder.manifest).get("unnamed", ())
        model = registry.models.unnamed if is_unnamed else registry.models.named.get(config["model"])
    if model is None:
        raise ConfigError("The run used a model of your own. Pass it: load_model(run_dir, model=MyModel).")
    return build_model(model, stored_spec(folder), config["model_args"])


def stored_spec(folder: RunFolder) -> DataSpec:
    spec = folder.read_json(folder.manifest)["spec"]
    return DataSpec(
        tuple(spec["input_shape"]), {name: tuple(shape) for name, shape in spec["outputs"].items()}, spec["extra"]
    )
