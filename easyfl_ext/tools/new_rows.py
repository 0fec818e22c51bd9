"""Reads a new table as a finished run read its own, and refuses what the model would misread."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.config.decoding import logged_encoding
from easyfl_ext.config.resolve import as_tree, read_layers, resolve
from easyfl_ext.config.settings import escaped
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import resuming
from easyfl_ext.coordinator.result import stored_spec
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
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools.saved_models import SavedModels

logger = logging.getLogger(__name__)
#: How many deviations from the training mean make a code of a value that stands apart in its file, and of any other.
FAR, VERY_FAR = 3, 6
#: From this many values on, a file says something about a column's distribution.
SEVERAL = 5
#: A real server's config need not have these.
_TARGET_KEYS = ("positive", "event_column", "group_column")


@dataclass(frozen=True)
class NewRows:
    source: TableSource
    #: The section `data` for this file, and the run's whole config.
    data: DictConfig
    conf: DictConfig
    preprocessing: Preprocessing
    models: SavedModels
    has_own_clients: bool

    def features(self, extrapolate: bool) -> dict[str, Column]:
        features = _read_features(self.source, self.preprocessing)
        if not extrapolate:
            _refuse_other_units(self.source, self.preprocessing, features)
        return features


def open_rows(folder: RunFolder, file: Path, overrides: Source, with_targets: bool = False) -> NewRows:
    saved = stored_spec(folder).extra.get(EXTRA_KEY)
    if saved is None:
        who = "evaluate --table" if with_targets else "predict"
        raise ConfigError(
            f"{who} reads tables, and {folder.path} was not trained with data.dataset=table. "
            "In Python, easyfl_ext.load_model(run_dir) gives its model."
        )
    changes = read_layers(overrides)
    data = changes["data"] if isinstance(changes.get("data"), dict) else {}
    form = {key: data.pop(key) for key in (*FORM_KEYS, *_TARGET_KEYS * with_targets) if key in data}
    for key in folder.read_json(folder.manifest).get(SERVER_KEY, {}).get("unlike_forms", ()):
        if key not in form:
            raise ConfigError(f"The sites' files differ in data.{key}. Add data.{key}=... for this file.")
    conf, preprocessing = resuming.stored_config(folder, changes)[1], Preprocessing.from_plain(saved)
    models = SavedModels(folder, conf, changes)
    client_column = conf.data.client_column if saved["has_own_clients"] else ""
    targets = [*preprocessing.targets, form.get("event_column", conf.data.event_column)] * with_targets
    expected = [*preprocessing.features, *filter(None, [client_column, *targets])]
    # The run's encoding holds only for a file that is not Unicode, and one that is given here for any file.
    encoding = conf.data.encoding or (saved["code_page"] if "code_page" in saved else logged_encoding(folder.log))
    code_page = "" if encoding.lower().startswith("utf") else encoding
    stored = as_tree(conf)
    if isinstance(codes := stored["data"]["missing_values"], dict):
        # A new file need not have the columns that the model does not read.
        read = {*map(name_key, expected), EVERY_COLUMN}
        stored["data"]["missing_values"] = {name: own for name, own in codes.items() if name_key(name) in read}
    keys = resolve(stored, {"data": {"encoding": "", **form}})[0].data
    keys.targets = escaped(list(preprocessing.targets))
    return NewRows(
        TableSource(file, expected, keys, code_page), keys, conf, preprocessing, models, saved["has_own_clients"]
    )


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
            suspects[name] = code_names(new_codes(values, encoding))
    refuse_codes(source, suspects)
    return features


def new_codes(values: NDArray[np.float64], scale: Scale) -> list[float]:
    """The likely codes for a missing value that training had nothing like."""
    if not scale.deviation:  # The model does not read this column.
        return []
    distance, apart = np.abs(scale.standardised(values)), np.isin(values, likely_codes(values))
    lone = filter(is_plain_code, np.unique(values[distance > VERY_FAR]).tolist())
    return sorted({*values[apart & (distance > FAR)].tolist(), *lone})


def _refuse_other_units(source: TableSource, preprocessing: Preprocessing, features: dict[str, Column]) -> None:
    """File by file, as one hospital of several may have changed its units."""
    ends = np.cumsum([len(table) for table in source.tables])[:-1]
    meant = [float(cell) for cell in source.form["real_values"] if re.fullmatch(r"-?\d+(\.\d+)?", cell)]
    for name, scale in preprocessing.features.items():
        if not isinstance(scale, Scale):
            continue
        for table, cells in zip(source.tables, np.split(cast(np.ndarray, features[name]), ends), strict=True):
            if _lie_outside(values := cells[~np.isnan(cells) & ~np.isin(cells, meant)], scale):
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
