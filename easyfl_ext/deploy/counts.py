"""How many of a site's rows each thing would rest on."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.labels import IGNORED, target_of, with_ignored_as

logger = logging.getLogger(__name__)
SPLITS = ("train", "client_test", "val")


@dataclass
class RowCounts:
    #: Both by split. `labelled` counts the rows that have the task which fewest have, of those that any has.
    sizes: dict[str, int]
    labelled: dict[str, int]
    #: Under `data.group_column`, how many people the rows of each split are from.
    groups: dict[str, int] = field(default_factory=dict)

    def sources(self, split: str) -> int:
        """The rows, or else the people, on which a figure of this split rests."""
        return min(self.labelled[split], self.groups.get(split, self.sizes[split]))

    @classmethod
    def of(cls, data: DataBundle, cid: str, objective: Objective | None = None) -> "RowCounts":
        splits = {name: getattr(data, name) for name in SPLITS}
        sizes = {name: own.size(cid) if own is not None and own.has_client(cid) else 0 for name, own in splits.items()}
        tasks = {name: task for name, task in objective.tasks.items() if task.count} if objective else {}
        labelled = {}
        for split, size in sizes.items():
            held = Counter[str]()
            for name, labels in _labels(data, cid, split, {n: t.ignored for n, t in tasks.items()}) if size else ():
                held[name] += int(((labels != IGNORED) & (labels == labels)).any(1).sum())
            labelled[split] = min(filter(None, held.values()), default=size)
        if (groups := data.row_keys.groups) is not None:
            rows = {name: cast(IndexedDataset, splits[name]).rows[cid].numpy() for name in sizes if sizes[name]}
            return cls(sizes, labelled, {name: len(set(groups[own].tolist())) for name, own in rows.items()})
        return cls(sizes, labelled)


def frequent_outputs(
    data: DataBundle, cid: str, objective: Objective, outputs: dict[str, tuple[int, ...]], least: int
) -> dict[str, tuple[int, ...]]:
    """`outputs`, with the classes counted up to the highest label that `least` rows have."""
    tasks = {name: own.ignored for name, own in objective.tasks.items() if own.classifies and name not in data.outputs}
    held = {name: Counter[int]() for name in tasks}
    for split in (name for name, size in RowCounts.of(data, cid).sizes.items() if size):
        for name, labels in _labels(data, cid, split, tasks):
            held[name].update(int(label) for row in labels for label in row.unique())
    told = dict(outputs)
    for name, counts in held.items():
        classes = 1 + max([0, *(label for label, count in counts.items() if count >= least)])
        if classes < outputs[name][0]:
            told[name] = (classes, *outputs[name][1:])
            logger.info(
                "Fewer than site.min_count=%d rows have any label above %d. The run can start only if another site "
                "has enough of the highest, or the data set declares its outputs.",
                *(least, classes - 1),
            )
    return told


def _labels(data: DataBundle, cid: str, split: str, tasks: dict[str, tuple[int, ...]]) -> Iterator[tuple[str, Tensor]]:
    """Batch by batch, each task's targets with a row for each sample. `tasks` has the labels that each ignores."""
    if not tasks:
        return
    samples = getattr(data, split).samples(cid)
    for rows, batch in samples.scan(torch.arange(len(samples)), 512):
        for name, ignored in tasks.items():
            target = target_of(batch[1], name)
            if isinstance(target, Tensor) and target.shape[:1] == rows.shape:
                yield name, with_ignored_as(target, ignored).reshape(len(rows), -1)
