"""Builds the data set in two steps: the rows for the run to divide, then their encoding, from the training ones."""

import logging
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.config.resolve import as_tree
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.partition import SPLIT_TYPES, group_positions
from easyfl_ext.datasets.readers.table.baselines import baselines
from easyfl_ext.datasets.readers.table.columns import Columns, is_filled, listed, read_columns
from easyfl_ext.datasets.readers.table.losses import column_task, output_width
from easyfl_ext.datasets.readers.table.preprocessing import Categories, Preprocessing, Rows, Scale, class_indices
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.arrow import release_memory
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.registry import register_dataset
from easyfl_ext.tasks.objective import SINGLE, read_weights

logger = logging.getLogger(__name__)
TRAINING_SHARE = 0.8
#: Where in a run's `spec.extra` the preprocessing is kept.
EXTRA_KEY = "table"


@register_dataset(name="table")
def table(conf: DictConfig) -> DataBundle:
    """Rows of `data.root`, by `data.client_column`, with a task for each of `data.targets`."""
    columns = read_columns(conf.data)
    return undivided(columns, conf, partial(_fit_and_encode, columns, conf))


def undivided(columns: Columns, conf: DictConfig, after_division: Callable[[DataBundle], DataBundle]) -> DataBundle:
    release_memory()
    if conf.data.train_test_split is None and not conf.data.folds:
        conf.data.train_test_split = TRAINING_SHARE
    # Dividing needs only the classes, by which held-out rows are stratified and simulated clients skewed.
    classes = {
        name: class_indices(target) for name, target in columns.targets.items() if isinstance(target, TextColumn)
    }
    if columns.events is not None:
        classes = {SINGLE: torch.from_numpy(columns.events).long()}
    rows = IndexedDataset(TensorSamples(torch.empty(len(columns), 0), classes), rows_by_client(columns.clients))
    return DataBundle(
        rows,
        digest=columns.digest(),
        after_division=after_division,
        source_rows=columns.source_rows,
        row_keys=columns.keys,
    )


def rows_by_client(clients: TextColumn | None) -> dict[str, Tensor]:
    if clients is None:
        return {}
    groups = group_positions(clients.codes, len(clients.values))
    return {cid: torch.from_numpy(rows) for cid, rows in zip(clients.values, groups, strict=True) if len(rows)}


def training_rows(divided: DataBundle) -> Rows:
    return np.concatenate([rows.numpy() for rows in cast(IndexedDataset, divided.train).rows.values()])


def _fit_and_encode(columns: Columns, conf: DictConfig, divided: DataBundle) -> DataBundle:
    preprocessing = Preprocessing.fit(columns, training_rows(divided))
    return encode(columns, preprocessing, columns.targets_with_gaps(), conf, divided)


def encode(
    columns: Columns, preprocessing: Preprocessing, with_gaps: Collection[str], conf: DictConfig, divided: DataBundle
) -> DataBundle:
    count = len(columns)
    preprocessing.check_size(count)
    if columns.events is not None:
        preprocessing = preprocessing.with_follow_up(conf.data.hazard_intervals)
    # Unseen clients' rows come in a second call, which needs no log and no baselines.
    is_first = divided.unseen_test is None or divided.unseen_test is not divided.client_test
    if is_first:
        _announce(preprocessing, columns)
    y, encodings, tasks = {}, {}, {}
    for name, task in preprocessing.tasks.items():
        column, encodings[task] = columns.targets[name], preprocessing.targets[name]
        y[task] = preprocessing.encoded_target(name, column, columns.events)
        tasks[task] = column_task(encodings[task], has_gaps=name in with_gaps)
    pool = TensorSamples(preprocessing.inputs(columns.features, np.arange(count)), y.get(SINGLE, y))
    train = IndexedDataset(pool, cast(IndexedDataset, divided.train).rows)
    held_out = cast(list[IndexedDataset | None], [divided.client_test, divided.val])
    test, val = (split and IndexedDataset(pool, split.rows) for split in held_out)
    in_use = [task for task in conf.client.tasks if task in tasks] or list(tasks)
    weights = {} if SINGLE in tasks else read_weights(as_tree(conf.client)["task_weights"], in_use)
    has_own_clients = columns.clients is not None and conf.data.split_type not in SPLIT_TYPES
    # The picture of the partition shows the first classified target.
    classes = next((encoding.values for encoding in encodings.values() if isinstance(encoding, Categories)), [])
    facts = {**preprocessing.to_plain(), "has_own_clients": has_own_clients, "code_page": columns.code_page}
    return replace(
        divided,
        train=train,
        test=test,
        client_test=test,
        val=val,
        tasks=tasks,
        outputs={task: (output_width(kept),) for task, kept in encodings.items()},
        is_fitted=True,
        extra={EXTRA_KEY: facts, "classes": classes},
        baselines=baselines(train, test, {task: (y[task], encodings[task]) for task in in_use}, weights)
        if test and is_first and columns.events is None
        else {},
    )


def _announce(preprocessing: Preprocessing, columns: Columns) -> None:
    for kind, words in ((Scale, "numbers"), (Categories, "categories")):
        if names := [name for name, encoding in preprocessing.features.items() if isinstance(encoding, kind)]:
            logger.info("Features read as %s: %s", words, listed(names, 40))
    if gaps := [name for name, column in columns.features.items() if not is_filled(column).all()]:
        logger.info("There are gaps in %s. A model reads a number there as the training mean.", listed(gaps))
