"""Applies a table run's saved preprocessing and models to new rows."""

import logging
import os
import re
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.config.decoding import logged_encoding
from easyfl_ext.config.resolve import as_tree, read_layers, resolve
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import resuming
from easyfl_ext.coordinator.result import stored_spec
from easyfl_ext.datasets.partition import group_positions
from easyfl_ext.datasets.readers.files import unpacked_name
from easyfl_ext.datasets.readers.table.columns import Column, assignment, code_names, listed, refuse_codes
from easyfl_ext.datasets.readers.table.dataset import EXTRA_KEY
from easyfl_ext.datasets.readers.table.preprocessing import Categories, Preprocessing, Scale
from easyfl_ext.datasets.readers.table.source import FORM_KEYS, TableSource
from easyfl_ext.datasets.readers.table.suspect_values import is_plain_code, likely_codes, spelling_key
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import name_key, shown
from easyfl_ext.datasets.readers.table_files.numbers import EVERY_COLUMN
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.planning.site_part import SERVER_KEY
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools.csv_file import write_csv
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
#: How many deviations from the training mean make a code of a value that stands apart in its file, and of any other.
FAR, VERY_FAR = 3, 6
#: From this many values on, a file says something about a column's distribution.
SEVERAL = 5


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
    saved = stored_spec(folder).extra.get(EXTRA_KEY)
    if saved is None:
        raise ConfigError(
            f"predict reads tables, and {folder.path} was not trained with data.dataset=table. "
            "In Python, easyfl_ext.load_model(run_dir) gives its model."
        )
    changes = read_layers(overrides)
    data = changes["data"] if isinstance(changes.get("data"), dict) else {}
    form = {key: data.pop(key) for key in FORM_KEYS if key in data}
    for key in folder.read_json(folder.manifest).get(SERVER_KEY, {}).get("unlike_forms", ()):
        if key not in form:
            raise ConfigError(f"The sites' files differ in data.{key}. Add data.{key}=... for this file.")
    conf, preprocessing = resuming.stored_config(folder, changes)[1], Preprocessing.from_plain(saved)
    file = Path(file).expanduser()
    out = Path(out or f"{unpacked_name(file.resolve()).stem}_predictions.csv").expanduser()
    _check_destination(out, file, folder, conf)
    models = SavedModels(folder, conf, changes)
    client_column = conf.data.client_column if saved["has_own_clients"] else ""
    expected = [*preprocessing.features, *filter(None, [client_column])]
    # The run's encoding holds only for a file that is not Unicode, and one that is given here for any file.
    encoding = conf.data.encoding or (saved["code_page"] if "code_page" in saved else logged_encoding(folder.log))
    code_page = "" if encoding.lower().startswith("utf") else encoding
    stored = as_tree(conf)
    if isinstance(codes := stored["data"]["missing_values"], dict):
        # A new file need not have the columns that the model does not read.
        read = {*map(name_key, expected), EVERY_COLUMN}
        stored["data"]["missing_values"] = {name: own for name, own in codes.items() if name_key(name) in read}
    source = TableSource(file, expected, resolve(stored, {"data": {"encoding": "", **form}})[0].data, code_page)
    clients = _find_clients(source, models, str(client) or models.own_client(), client_column, saved["has_own_clients"])
    answers = Answers(preprocessing, list(conf.client.tasks), len(source), models.objective)
    features = _read_features(source, preprocessing)
    if not extrapolate:
        _refuse_other_units(source, preprocessing, features)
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


def _read_features(source: TableSource, preprocessing: Preprocessing) -> dict[str, Column]:
    features: dict[str, Column] = {}
    suspects = {}
    for name, encoding in preprocessing.features.items():
        source.require(name)
        if isinstance(encoding, Categories):
            # An earlier release kept the 1.0 of a file whose numbers all ended so.
            codes, written = source.categories(name)
            known = {value.removesuffix(".0"): value for value in encoding.values} | {
                own: own for own in encoding.values
            }
            features[name] = column = TextColumn(codes, [known.get(value, value) for value in written])
            _check_unseen(source, name, column.values, encoding)
        else:
            features[name] = values = source.numbers(name)
            suspects[name] = code_names(_new_codes(values, encoding))
    refuse_codes(source, suspects)
    return features


def _new_codes(values: NDArray[np.float64], scale: Scale) -> list[float]:
    """The likely codes for a missing value that training had nothing like."""
    if not scale.deviation:  # The model does not read this column.
        return []
    distance, apart = np.abs(scale.standardised(values)), np.isin(values, likely_codes(values))
    lone = filter(is_plain_code, np.unique(values[distance > VERY_FAR]).tolist())
    return sorted({*values[apart & (distance > FAR)].tolist(), *lone})


def _refuse_other_units(source: TableSource, preprocessing: Preprocessing, features: dict[str, Column]) -> None:
    """File by file, as one hospital of several may have changed its units."""
    ends = np.cumsum([len(table) for table in source.tables])[:-1]
    for name, scale in preprocessing.features.items():
        if not isinstance(scale, Scale):
            continue
        for table, cells in zip(source.tables, np.split(cast(np.ndarray, features[name]), ends), strict=True):
            if _lie_outside(values := cells[~np.isnan(cells)], scale):
                raise DataError(
                    f"{table.path}: {shown(name)} runs from {values.min():.4g} to {values.max():.4g}, far outside the "
                    f"training range: {scale.mean:.4g} on average, with a deviation of {scale.deviation:.4g}. Give "
                    "it in the units of training. If the values are right, add --extrapolate, or extrapolate=True."
                )


def _lie_outside(values: NDArray[np.float64], scale: Scale) -> bool:
    """A run keeps no least or greatest value, as each is one person's. So the range goes by mean and deviation."""
    is_flag = np.isin(values, (0, 1)).all() and 0 < scale.mean < 1
    if not len(values) or not scale.deviation or is_flag:
        return False
    distance, is_several = np.abs(scale.standardised(values)), len(values) >= SEVERAL
    # By Chebyshev's inequality, at most 1/64 of the training rows lie beyond 8 deviations, and 1/16 beyond 4.
    if (distance > 8).mean() > 0.1 or (is_several and (distance > 4).mean() > 0.5):
        return True
    # A larger unit crowds an amount near 0, which need not be many deviations from its mean.
    is_amount = scale.mean > (1.5 if is_several else 2.5) * scale.deviation
    return bool(is_amount and np.median(values) > 0 and np.quantile(values, 0.9) < scale.mean / 5)


def _check_unseen(source: TableSource, name: str, values: list[str], encoding: Categories) -> None:
    """A new category is ordinary. One that the model knows under another spelling would get a wrong prediction."""
    unseen = sorted(set(values) - set(encoding.values))
    doubtful = [value for value in unseen if value not in source.form["real_values"]]
    known = {_outline(value): value for value in encoding.values}
    misspelt = [value for value in doubtful if _outline(value) in known]
    if misspelt or (doubtful and encoding.values and unseen == values and not encoding.other):
        usual = [known[_outline(value)] for value in misspelt] or encoding.values
        meant = assignment("data.real_values", source.form["real_values"] + (misspelt or doubtful)[:12])
        raise DataError(
            f"{source.path}: training never saw {listed(misspelt or doubtful, 5)} in {shown(name)}, but "
            f"{listed(usual, 5)}. Write them as in training, or check data.encoding. If they are new, add {meant}."
        )
    if unseen:
        outcome = shown(encoding.other) if encoding.other else "empty"
        logger.warning("Training never saw %s in %s. Such cells count as %s.", listed(unseen, 5), shown(name), outcome)


def _outline(value: str) -> str:
    """Equal also for Latin words whose accented letters were read in different encodings."""
    key = spelling_key(value)
    return re.sub(r"[^\x00-\x7f]+", "?", key) if re.search("[a-z]{2}", key) else key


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
