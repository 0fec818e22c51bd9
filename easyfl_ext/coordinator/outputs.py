"""Writes what a run has to show, as far as its gate lets it: each round's line and pictures, the model, the summary."""

import platform
import time
from typing import cast

import numpy as np
import torch

from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import flatten
from easyfl_ext.coordinator.session import Session
from easyfl_ext.inspection import is_built_in, is_core
from easyfl_ext.planning.choices import displacing_classes, stored_server
from easyfl_ext.privacy.gate import Gate
from easyfl_ext.seeding import seeded
from easyfl_ext.storage.files import write_atomically
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.storage.run_folder import KEPT
from easyfl_ext.storage.secrets import secrets_of, without_credentials, without_secrets
from easyfl_ext.storage.starting import DECODERS, numbered_decoders
from easyfl_ext.tasks.nested import list_tensors
from easyfl_ext.tracking import pictures
from easyfl_ext.tracking.delivery import Delivery
from easyfl_ext.tracking.journal import Journal
from easyfl_ext.tracking.trackers import TrackedRun, make_trackers, wants_tensorboard
from easyfl_ext.training.batches import move_batch
from easyfl_ext.types import Tree
from easyfl_ext.version import FORMAT, __version__, predates
from easyfl_ext.weights.named import ModelCopier, floating_type

#: Drawing takes about a second, so a run draws its predictions this rarely, and at its end.
PICTURE_SECONDS = 60.0
PICTURE_SAMPLES = 3


class Outputs:
    def __init__(self, session: Session, log_sizes: dict[str, int]) -> None:
        self._session, self._driver, self._folder = session, session.driver, session.folder
        self._config = config = as_tree(session.plan.conf)
        trackers, has_events = make_trackers(config["tracking"]), wants_tensorboard(config["tracking"])
        self.journal = Journal(self._folder, session.scoreboard.rounds, log_sizes, has_events, not self.gate.is_closed)
        self._last_picture, self._store = time.monotonic(), FrozenStore(self._folder)
        run = TrackedRun(self._folder.path.name, self._folder.path, _for_trackers(config), "")
        if has_events and not log_sizes:
            self.journal.add_settings({key: value for key, value in flatten(run.config).items() if key != "task_id"})
        # The files of an earlier release's run hold raw figures already, and go on as they began.
        self._stores_all, earlier = predates(3), self._folder.read_history() if trackers else []
        if self._stores_all:
            earlier = list(map(self.gate.row, earlier))
        self._deliveries = [
            Delivery(name, tracker, run, earlier, secrets_of(config)) for name, tracker in trackers.items()
        ]

    @property
    def gate(self) -> Gate:
        return Gate.of(self._config, self._session.server.summary)

    def shown(self, row: Tree) -> Tree:
        """What passes the gate of the round that has just ended."""
        gate, cohort = self.gate, self._driver.cohort
        if not gate.is_closed or cohort is None or not cohort.is_released:
            return gate.row(row)
        # A private round leaves in its cohort only the figures that it has given noise.
        return gate.row(row) | cohort.tracked.means()

    def add_round(self, row: Tree, is_last: bool) -> None:
        shown = self.shown(row)
        self.journal.add_round(row if self._stores_all else shown)
        self._show_round(shown, is_last)

    def amend_last_round(self, row: Tree) -> None:
        self.journal.amend_round(row if self._stores_all else self.shown(row))
        self._show_round(self.shown(row), is_last=True)

    def _show_round(self, row: Tree, is_last: bool) -> None:
        for name, table in self._driver.heat_maps.items():
            if self.gate.lets_field(name):
                self._add_picture(name, pictures.as_png(pictures.heat_map(table, name)), row["round"])
        self._driver.heat_maps.clear()
        is_due = time.monotonic() - self._last_picture > PICTURE_SECONDS and not self.gate.is_closed
        if (is_last or is_due) and self.gate.lets("test/loss"):
            self._draw_predictions(row["round"])
            self._last_picture = time.monotonic()
        if self._driver.wants_model_saved:
            self._write_model()
        for delivery in self._deliveries:
            delivery.add_round(row)
            delivery.send()

    def _add_picture(self, tag: str, png: bytes, round_id: int) -> None:
        self.journal.add_picture(tag, png, round_id)
        for delivery in self._deliveries:
            delivery.add_picture(tag, png, round_id)

    def finish(self) -> None:
        self._write_model(is_final=True)
        if self._driver.client_figures and not self.gate.is_closed:
            self._folder.write_json(self._folder.client_figures, self._driver.client_figures)
        self.journal.forget_repeated(self._session.scoreboard.rounds)
        self.write_summary("finished")

    def write_summary(self, status: str, error: str = "") -> None:
        board, conf = self._session.scoreboard, self._session.plan.conf
        versions = {"easyfl_ext": __version__, "torch": str(torch.__version__), "numpy": np.__version__}
        summary = {
            "format": FORMAT,
            "status": status,
            "algorithm": conf.algorithm,
            **({"displaced_by": displaced} if (displaced := displacing_classes(conf)) else {}),
            **({DECODERS: paths} if (paths := numbered_decoders(self._driver.model)) else {}),
            KEPT: self._driver.layout_of(self._driver.model).local,
            "rounds": board.rounds,
            "stopped_by": board.stopped_by or None,
            "metrics": board.last,
            "best": board.best,
            **self._driver.test_details,
            "seconds": board.seconds,
            "versions": {**versions, "python": platform.python_version()},
            **({"baselines": baselines} if (baselines := self._session.plan.data.baselines) else {}),
            **({"directions": ways} if (ways := self._session.plan.objective.directions) else {}),
            **{name: value for feature in self._session.plan.features for name, value in feature.summary().items()},
            **({"pretrained": source} if (source := self._session.plan.frozen.pretrained) else {}),
            **({"error": without_credentials(error)} if error else {}),
        }
        added = {key: value for key, value in self._session.server.summary.items() if key not in summary}
        shown = self.gate.summary(summary | added)
        try:
            self._folder.write_json(self._folder.summary, summary | added if self._stores_all else shown)
            if status == "finished":
                self._folder.erase_secret()
        finally:
            self._tell_trackers(shown)

    def _tell_trackers(self, summary: Tree) -> None:
        """Each opens its run as this one starts, and closes it however this one ends."""
        if summary["status"] == "running":
            for delivery in self._deliveries:
                delivery.send()
            return
        while self._deliveries:
            self._deliveries.pop(0).finish(summary)

    def _write_model(self, is_final: bool = False) -> None:
        notes = model_notes(self._config, self._session.server.summary)
        self._store.write_model(self._driver.model, self._session.plan.frozen, notes, is_final)

    @torch.no_grad()
    def _draw_predictions(self, round_id: int) -> None:
        """For multi-task runs on images whose global model is whole."""
        plan, server = self._session.plan, self._session.server
        is_on_images = any(tensor.ndim == 4 for tensor in list_tensors(plan.batch[0])[:1])
        if not (plan.objective.is_multi_task and is_on_images and "test/loss" in self._session.scoreboard.last):
            return
        if plan.data.test is None or not is_core(type(server).test_in_server):
            return
        samples, model = plan.data.test.samples(), ModelCopier(self._driver.model).copy().eval()
        with seeded(plan.conf.seed, "predictions"):
            rows = torch.linspace(0, len(samples) - 1, PICTURE_SAMPLES).long()
            x, y = move_batch(samples.fetch(rows), "cpu", floating_type(model))[:2]
            output = plan.objective.call(model, x, y)
        pairs = {name: plan.objective.compared(output, y, name) for name in plan.objective.tasks}
        shown = {name: cast(torch.Tensor, pair[0]).float() for name, pair in pairs.items() if _is_comparable(*pair)}
        png = pictures.as_png(pictures.predictions(list_tensors(x)[0].float(), cast(Tree, y), shown))
        self._add_picture("predictions", png, round_id)
        write_atomically(self._folder.path / "predictions.png", png)


def model_notes(config: Tree, summary: Tree) -> Tree:
    """The server's summary for the model's file. A server that builds its model from it needs the whole."""
    gate = Gate.of(config, summary)
    return (
        gate.summary(summary) if gate.is_closed and is_built_in(stored_server(config).restore_architecture) else summary
    )


def _for_trackers(config: Tree) -> Tree:
    return {
        key: _for_trackers(value) if isinstance(value, dict) else without_secrets(value, (str(key),))
        for key, value in config.items()
        if key not in ("sink_args", "noise_seed")
    }


def _is_comparable(output: object, target: object) -> bool:
    if not (isinstance(output, torch.Tensor) and isinstance(target, torch.Tensor)):
        return False
    if target.is_floating_point():
        return output.numel() == target.numel()
    return output.ndim > 1 and output.numel() == target.numel() * output.shape[1]
