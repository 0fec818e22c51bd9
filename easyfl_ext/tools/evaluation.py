"""Evaluates a saved model as its run last did."""

import os
from pathlib import Path

from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator.runs import gated_logging, open_plan
from easyfl_ext.coordinator.scoreboard import EVALUATION_PREFIXES
from easyfl_ext.coordinator.session import Session
from easyfl_ext.errors import ConfigError
from easyfl_ext.privacy.gate import KEY, Gate
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.tools.saved_models import finished_run
from easyfl_ext.tools.validation import validate
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.weights import load_exactly


def evaluate(
    run_dir: str | os.PathLike[str],
    overrides: Source = None,
    *,
    table: str | os.PathLike[str] = "",
    extrapolate: bool = False,
    trust: bool = False,
) -> dict[str, float]:
    """A finished run's last figures, by tag, measured again from model.safetensors and the clients' states.

    Args:
        run_dir: the run's folder. Nothing is written to it.
        overrides: what `resume` takes, such as `data.root` where the data has moved.
        table: rows that the run never saw, with their targets, on which to test a table run's global model instead.
            The tags are then `unseen/...`, and `overrides` are those of `predict`.
        extrapolate: go on although a column of that table lies far outside the training range.
        trust: let the folder's saved objects call functions that your program does not name.
    """
    folder = finished_run(run_dir, trust)
    folder.read_model_notes()  # A lost model should not wait for the data to load.
    if table:
        return validate(folder, Path(table).expanduser(), overrides, extrapolate)
    plan = open_plan(folder, overrides)
    conf = plan.conf
    with gated_logging(conf), preserved_streams(), folder.as_begun():
        session = Session(plan, folder, CheckpointShelf(folder).final())
        load_exactly(session.driver.model, FrozenStore(folder).read_model(plan.frozen)[0])
        with repeatable(conf.execution.threads, conf.device):
            session.driver.run("on_resume")
            session.evaluate()
    gate = Gate.of(as_tree(conf), session.server.summary)
    figures = {tag: value for tag, value in session.driver.figures.items() if tag.startswith(EVALUATION_PREFIXES)}
    if figures and not gate.row(figures):
        raise ConfigError(
            f"This run is private, and its guarantee covers none of its test figures. To see them: {KEY}=true"
        )
    return gate.row(figures)
