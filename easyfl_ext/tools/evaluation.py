"""Evaluates a saved model as its run last did."""

import os

from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator.runs import open_session
from easyfl_ext.coordinator.scoreboard import EVALUATION_PREFIXES
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.tools.saved_models import finished_run
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.weights import load_exactly


def evaluate(run_dir: str | os.PathLike[str], overrides: Source = None) -> dict[str, float]:
    """A finished run's last figures, by tag, measured again from model.safetensors and the clients' states.

    Nothing is written. `overrides` are those that `resume` takes, such as `data.root` where the data has moved.
    """
    folder = finished_run(run_dir)
    folder.read_model_notes()  # A lost model should not wait for the data to load.
    session = open_session(folder, overrides)
    server, conf = session.server, session.assembly.conf
    load_exactly(session.driver.model, FrozenStore(folder).read_model(session.assembly.frozen)[0])
    with repeatable(conf.execution.threads, conf.device), preserved_streams():
        session.announce_resume()
        session.evaluate()
    return {tag: value for tag, value in server.round_metrics.items() if tag.startswith(EVALUATION_PREFIXES)}
