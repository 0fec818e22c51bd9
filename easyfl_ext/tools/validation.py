"""External validation: a finished table run's global model on the rows of a site that took no part."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.sources import Source
from easyfl_ext.datasets.readers.table.columns import code_names, is_filled, listed, refuse_codes, typed_target
from easyfl_ext.datasets.readers.table.events import read_events
from easyfl_ext.datasets.readers.table.losses import column_task
from easyfl_ext.datasets.readers.table.preprocessing import Categories, FollowUp, Scale
from easyfl_ext.datasets.readers.table.row_keys import group_column, refuse_repeated_ids
from easyfl_ext.datasets.readers.table.source import recoded
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.server.evaluation import whole_figures
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tasks.details import add_details
from easyfl_ext.tasks.objective import SINGLE, read_weights
from easyfl_ext.tasks.task_setup import listed_metrics, with_metrics
from easyfl_ext.tools.new_rows import NewRows, new_codes, open_rows
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.types import Tree

PREFIX, BATCH = "unseen", 4096


def validate(folder: RunFolder, file: Path, overrides: Source, extrapolate: bool) -> dict[str, float]:
    rows = open_rows(folder, file, overrides, with_targets=True)
    conf, preprocessing, objective = rows.conf, rows.preprocessing, rows.models.objective
    if (model := rows.models.shared) is None:
        raise ConfigError("This run has only personal models, and none for a site that took no part.")
    if not rows.data.group_column:
        refuse_repeated_ids(rows.source, rows.data, None, {})
    y: dict[str, Tensor] = {}
    is_labelled = np.zeros(len(rows.source), dtype=bool)
    for name, task in preprocessing.tasks.items():
        if task == SINGLE or task in conf.client.tasks:
            y[task], filled = _target(rows, name)
            objective.tasks[task] = column_task(
                preprocessing.targets[name], has_gaps=task != SINGLE and not filled.all()
            )
            is_labelled |= filled
    if not len(kept := np.flatnonzero(is_labelled)):
        raise DataError(f"{file}: no row has a target. To predict them, use easyfl-ext predict.")
    settings = as_tree(conf)
    objective.tasks = with_metrics(objective.tasks, listed_metrics(settings.get("metrics")))
    objective.weights = {} if SINGLE in y else read_weights(settings["client"]["task_weights"], list(y))
    y = {task: target[kept] for task, target in y.items()}
    samples = TensorSamples(preprocessing.inputs(rows.features(extrapolate), kept), y.get(SINGLE, y))
    with repeatable(conf.execution.threads, "cpu"), preserved_streams():
        metrics = evaluate(model, map(samples.fetch, torch.arange(len(kept)).split(BATCH)), objective, "cpu")
        target = next(iter(preprocessing.targets.values()))
        # A Cox model gives no hazards, and the loss is of those.
        has_loss = (
            not isinstance(target, FollowUp) or model(samples.fetch(torch.arange(1))[0]).numel() == target.intervals
        )
    figures = {tag: value for tag, value in whole_figures(metrics, objective).items() if has_loss or tag != "loss"}
    found = {f"{PREFIX}/rows": float(len(kept))} | {f"{PREFIX}/{tag}": value for tag, value in figures.items()}
    details: Tree = {"intervals": {}}
    if not group_column(rows.data):  # A patient's rows are not independent.
        add_details(details, metrics, objective, figures, PREFIX)
    intervals = details["intervals"]
    return found | {f"{tag}_{end}": ends[end] for tag, ends in intervals.items() for end in ("lower", "upper")}


def _target(rows: NewRows, name: str) -> tuple[Tensor, np.ndarray]:
    """As the run encoded it, and which rows have it."""
    source, encoding, events = rows.source, rows.preprocessing.targets[name], None
    source.require(name)
    column, _ = typed_target(source, name, "classification" if isinstance(encoding, Categories) else "regression")
    if isinstance(encoding, Categories) and isinstance(column, TextColumn):
        present = [column.values[code] for code in np.unique(column.codes) if code >= 0]
        if unknown := [value for value in present if value not in encoding.values]:
            raise DataError(
                f"{source.path}: the target {shown(name)} holds {listed(unknown)}, and the model's classes are "
                f"{listed(encoding.values)}. Write them as in training, or set data.positive."
            )
        column = TextColumn(recoded(column, {value: at for at, value in enumerate(encoding.values)}), encoding.values)
    elif isinstance(encoding, Scale) and not isinstance(column, TextColumn):
        refuse_codes(source, {name: code_names(new_codes(column, encoding))})
        if isinstance(encoding, FollowUp):
            if not rows.data.event_column:
                raise ConfigError("Name the column that tells an event from a censored time: data.event_column=NAME.")
            events = read_events(source, rows.data, column)
    return rows.preprocessing.encoded_target(name, column, events), is_filled(column)
