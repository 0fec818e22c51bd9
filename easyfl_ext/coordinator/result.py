"""A run's result, and the models that it stored."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property

from torch import nn

from easyfl_ext import registry
from easyfl_ext.coordinator.choices import stored_server
from easyfl_ext.coordinator.session import Session
from easyfl_ext.coordinator.share import SERVER_KEY
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.frozen import FrozenWeights
from easyfl_ext.models.factory import build_model
from easyfl_ext.plugins import load_plugins
from easyfl_ext.privacy import guarantee
from easyfl_ext.seeding import seeded
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tracking.console import table
from easyfl_ext.weights import ModelCopier, load_exactly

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
        """The final global model, on the CPU, in evaluation mode."""
        if isinstance(self._session, Session):
            return ModelCopier(self._session.driver.model).copy(copy_frozen=self._session.assembly.frozen.placed).eval()
        return load_model(self.run_dir)

    @property
    def clients(self) -> Sequence[str]:
        """The clients' ids."""
        if record := self._folder.read_json(self._folder.manifest).get(SERVER_KEY):
            return [member["client"] for member in record["members"].values()]
        return self._open().assembly.data.train.users

    @property
    def data(self) -> DataBundle:
        """The run's data, as it was divided among the clients."""
        return self._open().assembly.data

    def client_model(self, cid: str) -> nn.Module:
        """The final global model with that client's personal parts, on the CPU, in evaluation mode."""
        session = self._open()
        if not session.assembly.data.train.has_client(str(cid)):
            raise ConfigError(f"The run has no client {cid!r}. {suggest(cid, self.clients[:1000])}")
        return session.client_model(str(cid))

    def describe(self) -> str:
        """The result as the command line prints it."""
        summary, best = self.summary, self.summary.get("best")
        rounds, seconds = summary.get("rounds", 0), summary.get("seconds", 0)
        parts = [f"{summary['status'].capitalize()} after {rounds} rounds, {seconds:.1f} s."]
        if best:
            chooser = "validation data" if best["split"] == "val" else "test data, so optimistic"
            baselines = summary.get("baselines", {})
            rows = [
                [tag, value, best["metrics"].get(tag), *(figures.get(_tested(tag)) for figures in baselines.values())]
                for tag, value in self.metrics.items()
            ]
            note = f"The best is round {best['round']}, by {best['metric']}: chosen on {chooser}."
            parts.append(f"{table(['', 'last', 'best', *baselines], rows)}\n{note}")
        parts.append(stored_server(self._folder.read_config()).describe(summary))
        if guarantee.is_of_section(summary.get("privacy")):
            parts.append(guarantee.describe(summary["privacy"]))
        return "\n\n".join(filter(None, parts))

    def __repr__(self) -> str:
        return f"RunResult({str(self.run_dir)!r}, {self.metrics})"

    def _open(self) -> Session:
        if not isinstance(self._session, Session):
            self._session = self._session()
        return self._session


def _tested(tag: str) -> str:
    return tag.split("/", 1)[1] if tag.startswith(("test/", "personal/")) else ""


def load_model(run_dir: str | os.PathLike[str], model: ModelSource | None = None) -> nn.Module:
    """A run's saved global model, in evaluation mode. It needs no data and never unpickles.

    Where the run used a model of your own, register it first, or pass its class, factory or instance as `model`.
    A pretrained model is built again, and is refused unless that gives the frozen weights that the run began from.
    """
    load_plugins()
    folder = RunFolder.existing(run_dir)
    config, summary = folder.read_config(), folder.read_model_notes()["summary"]
    pretrained = folder.read_json(folder.manifest).get("pretrained")
    with seeded(config["seed"], "model"):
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
