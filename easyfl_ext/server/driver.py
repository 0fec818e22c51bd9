"""The framework's side of a server: it runs the stages, and is the one way to the protected attributes."""

import sys
from collections.abc import Sequence
from typing import Any, Generic

from torch import nn

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.errors import TrainingError, blame
from easyfl_ext.needs import Need
from easyfl_ext.seeding import seed_globals
from easyfl_ext.server.base import BaseServer, Table, Value
from easyfl_ext.server.cohort import Cohort, RoundHooks
from easyfl_ext.server.context import RunContext
from easyfl_ext.server.evaluation import ClientFigures
from easyfl_ext.server.handles import ClientHandle
from easyfl_ext.tasks.scope import TurnScope


class _Attribute(Generic[Value]):
    """On a driver, one of the server's attributes, past any guard."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, driver: "ServerDriver", owner: type) -> Value:
        values = vars(driver.server)
        return values[self._name] if self._name in values else getattr(driver.server, self._name)

    def __set__(self, driver: "ServerDriver", value: Value) -> None:
        setattr(driver.server, self._name, value)


def _is_fault(error: Exception) -> bool:
    """Whether Python or a library under the framework defines it. Any other kind is the caller's to catch."""
    return type(error).__module__.partition(".")[0] in {*sys.stdlib_module_names, "torch", "numpy", "omegaconf"}


class ServerDriver:
    model = _Attribute[nn.Module]("_model")
    compressed_model = _Attribute[nn.Module | None]("_compressed_model")
    clients = _Attribute[Sequence[ClientHandle]]("_clients")
    selected = _Attribute[Sequence[ClientHandle]]("selected_clients")
    figures = _Attribute[dict[str, float]]("round_metrics")
    current_round = _Attribute[int]("_current_round")
    is_stop = _Attribute[bool]("_is_stop")
    federation = _Attribute[RunContext]("_run_context")
    features = _Attribute[Sequence[RoundHooks]]("_round_hooks")
    cohort = _Attribute[Cohort | None]("_cohort")
    client_figures = _Attribute[dict[str, dict[str, dict[str, float]]]]("_client_figures")
    test_details = _Attribute[dict[str, Any]]("_test_details")
    heat_maps = _Attribute[dict[str, Table]]("_heat_maps")
    wants_model_saved = _Attribute[bool]("_wants_model_saved")
    layout_of = _Attribute[Any]("_layout")
    _latest_test = _Attribute[ClientFigures]("_by_clients")
    _download = _Attribute[Any]("_download")

    def __init__(self, server: BaseServer) -> None:
        self.server = server

    def run(self, stage: str, *arguments: object) -> Any:
        # An address for each stage, so that what one draws, or whether it ran, changes no other.
        address = (self.federation.seed, self.current_round, "server", stage)
        seed_globals(*address)
        try:
            with TurnScope(address).entered():
                return getattr(self.server, stage)(*arguments)
        except Exception as error:
            if _is_fault(error):
                raise blame(error, "The server", self.current_round, stage, TrainingError) from error
            raise

    def aggregate(self) -> None:
        """The stage `aggregation`, in which a server's own hook must have run the rule."""
        self.run("aggregation")
        if self.cohort is not None and self.cohort.models and not self.cohort.is_combined:
            self.federation.require(Need.OWN_MEAN, f"{type(self.server).__name__}.aggregation")

    def evaluate(self) -> None:
        self.test_details = {}
        for stage in ("pre_test", "test", "post_test"):
            self._latest_test = ClientFigures()
            self.run(stage)

    def download(self, cids: Sequence[str] = (), **details: object) -> ReceivedModel:
        """The global model, with what the server has for these clients in its place."""
        return self._download(cids=cids, **details)
