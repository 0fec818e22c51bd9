"""`data.event_column`: whether each row's time, the one target, ended in the event or was censored."""

import logging

import numpy as np
from numpy.typing import NDArray
from omegaconf import DictConfig

from easyfl_ext.datasets.readers.table.source import TableSource, recoded
from easyfl_ext.datasets.readers.table.suspect_values import spelling_key
from easyfl_ext.datasets.readers.table_files.names import name_key, shown
from easyfl_ext.errors import DataError

logger = logging.getLogger(__name__)
_WORDS = {"0": 0, "false": 0, "no": 0, "1": 1, "true": 1, "yes": 1}


def read_events(source: TableSource, data: DictConfig, times: NDArray[np.float64]) -> NDArray[np.float64]:
    """1 for an event and 0 for a censored time. Where the cell is empty the time says nothing, and is blanked."""
    name, (target,) = data.event_column, data.targets
    source.require(name)
    positive = set(map(spelling_key, source.positive.get(name_key(name), ())))
    if source.is_numeric(name) and not positive:
        events = source.numbers(name)
    else:
        column = source.categories(name)
        meanings = {
            value: int(spelling_key(value) in positive) if positive else _WORDS.get(value.lower(), 2)
            for value in column.values
        }
        codes = recoded(column, meanings)
        events = np.where(codes < 0, np.nan, codes)
    if (is_odd := ~np.isnan(events) & ~np.isin(events, (0, 1))).any():
        raise DataError(
            f"{source.where(int(is_odd.argmax()), name)} is neither 1, for an event, nor 0, for a censored time. "
            f"List the values that mean an event, as in data.positive={{{name}: [2]}}."
        )
    if (is_odd := (times < 0) | np.isinf(times)).any():
        raise DataError(
            f"{source.where(int(is_odd.argmax()), target)} is no time from 0 on. Mend it or, if it is a code for a "
            "missing value, list it in data.missing_values."
        )
    times[np.isnan(events)] = np.nan
    count = int(events[~np.isnan(times)].sum())
    logger.info("Target %s: the time to an event, which %s rows have by %s.", shown(target), f"{count:,}", shown(name))
    return events
