"""Applies a table run's saved preprocessing and models to new rows."""

import logging
import os
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig

from easyfl_ext.config.sources import Source
from easyfl_ext.datasets.partition import group_positions
from easyfl_ext.datasets.readers.files import unpacked_name
from easyfl_ext.datasets.readers.table.columns import Column, listed
from easyfl_ext.datasets.readers.table.preprocessing import Preprocessing
from easyfl_ext.datasets.readers.table.source import TableSource
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools.csv_file import write_csv
from easyfl_ext.tools.new_rows import open_rows
from easyfl_ext.tools.predicted_columns import Answers
from easyfl_ext.tools.saved_models import SavedModels, finished_run
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.weights.named import floating_type

logger = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
GLOBAL, PERSONAL = "global", "personal"
SERVED_BY = ("none", GLOBAL, PERSONAL)
#: A batch holds about this many input values, whatever the table's width.
BATCH_VALUES, LARGEST_BATCH = 2**22, 8192


def predict(
    run_dir: PathLike,
    file: PathLike,
    out: PathLike | None = None,
    *,
    client: str = "",
    overrides: Source = None,
    extrapolate: bool = False,
    trust: bool = False,
) -> Path:
    """Write the rows of `file`, with a finished table run's predictions for them, to a CSV file. Returns its path.

    Args:
        run_dir: the run's folder.
        file: a table, or a folder with a file for each client. It needs the run's features, and no target.
        out: by default `<name of file>_predictions.csv` in the current folder.
        client: whose personal model serves every row, in place of the client column.
        overrides: `data.decimal`, `columns`, `encoding`, `missing_values` or `real_values` for this file, or what
            `resume` takes.
        extrapolate: go on although a column's values lie far outside the training range.
        trust: let the folder's saved objects call functions that your program does not name.
    """
    folder = finished_run(run_dir, trust)
    file = Path(file).expanduser()
    out = Path(out or f"{unpacked_name(file.resolve()).stem}_predictions.csv").expanduser()
    rows = open_rows(folder, file, overrides)
    source, conf, preprocessing, models = rows.source, rows.conf, rows.preprocessing, rows.models
    _check_destination(out, file, folder, conf)
    client_column = conf.data.client_column if rows.has_own_clients else ""
    clients = _find_clients(source, models, str(client) or models.own_client(), client_column, rows.has_own_clients)
    answers = Answers(preprocessing, list(conf.client.tasks), len(source), models.objective)
    features = rows.features(extrapolate)
    with repeatable(conf.execution.threads, "cpu"), preserved_streams():
        served_by = _answer(models, preprocessing, features, clients, answers)
    columns = _copied_columns(source)
    added = {"file": source.file_stems()} if source.is_folder else {}
    for name, column in {**added, **answers.columns(), "model": served_by}.items():
        while name in columns:
            name += "_"
        columns[name] = column
    write_csv(out, columns)
    return out


def _check_destination(out: Path, file: Path, folder: RunFolder, conf: DictConfig) -> None:
    if out.is_dir():
        raise ConfigError(f"{out} is a folder. Give --out the name of a file.")
    if out.exists() and not out.is_file():
        raise ConfigError(f"{out} is not a regular file. Give --out the name of one.")
    trained_on = [(Path(conf.data.root), "the run's training data")] if conf.data.root else []
    for data, role in ((file, "the input"), *trained_on):
        if _is_same(out, data):
            raise ConfigError(f"{out} is {role}, which is never overwritten. Give --out another file.")
        if data.is_dir() and _is_same(out.resolve().parent, data):
            raise ConfigError(f"In the folder of {role}, {out} would be read as a client. Give --out another place.")
    if out.exists() and out.suffix != ".csv" and out.resolve().is_relative_to(folder.path.resolve()):
        raise ConfigError(f"{out} is one of the run's own files. Give --out another file.")


def _is_same(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)


def _find_clients(source: TableSource, models: SavedModels, given: str, column: str, has_own: bool) -> TextColumn:
    """Each row's client, with -1 where that is unknown or makes no difference."""
    everyone = np.zeros(len(source), dtype=np.int32)
    if given:
        if models.personal(given) is None:
            raise ConfigError(f"The run has no personal model for the client {shown(given)}. Correct or drop --client.")
        return TextColumn(everyone, [given])
    if not models.has_personal:
        return TextColumn(everyone - 1, [])
    if column and source.has(column):
        return source.text(column)
    if not column and (has_own or source.is_folder):
        return source.file_stems()
    fix = f"Add the column {shown(column)}, or give --client ID." if column else "Give --client ID, such as f0000000."
    if models.shared is None:
        raise DataError(f"This run has only personal models, and {source.path} does not say whose rows it holds. {fix}")
    logger.warning("%s does not say whose rows it holds, so no personal model is used. %s", source.path, fix)
    return TextColumn(everyone - 1, [])


@torch.no_grad()
def _answer(
    models: SavedModels,
    preprocessing: Preprocessing,
    features: dict[str, Column],
    clients: TextColumn,
    answers: Answers,
) -> TextColumn:
    """Fill in `answers`, a client at a time. Returns the kind of model that served each row."""
    served_by, strangers = np.zeros(len(clients.codes), dtype=np.int32), []
    size = max(1, min(LARGEST_BATCH, BATCH_VALUES // preprocessing.width))
    for cid, rows in zip(
        ["", *clients.values], group_positions(clients.codes + 1, len(clients.values) + 1), strict=True
    ):
        model, kind = models.personal(cid) if cid else None, PERSONAL
        if model is None:
            model, kind = models.shared, GLOBAL
            strangers += [cid] if len(rows) and clients.values else []
        if model is None:
            continue
        served_by[rows] = SERVED_BY.index(kind)
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            x = preprocessing.inputs(features, batch).to(floating_type(model))
            try:
                output = models.objective.call(model, x)
            except TypeError as error:
                raise ConfigError(f"The model needs more than the features ({error}). Give that a default.") from error
            answers.add(batch, output)
    if models.shared is None and not served_by.any():
        raise DataError(
            f"This run has only personal models, and none for {listed(strangers or [''], 5)}. "
            "Write the ids as in the training data, or give --client ID."
        )
    if strangers:
        outcome = "get no prediction, as the run has no global one" if models.shared is None else "get the global one"
        logger.warning("There is no personal model for %s. Those rows %s.", listed(strangers, 5), outcome)
    counts = zip(SERVED_BY, np.bincount(served_by, minlength=len(SERVED_BY)), strict=True)
    logger.info("Rows by model: %s", ", ".join(f"{kind} {count:,}" for kind, count in counts if count))
    return TextColumn(served_by, list(SERVED_BY))


def _copied_columns(source: TableSource) -> dict[str, Column]:
    columns: dict[str, Column] = {}
    for name in source.columns:
        try:
            columns[name] = source.text(name)
        except DataError:
            logger.warning("The column %s holds neither numbers nor text, and is not copied.", shown(name))
    return columns
