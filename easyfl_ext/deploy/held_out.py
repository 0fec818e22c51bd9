"""A site's record of which of its rows a run trains on, and which it holds out. It never leaves the site."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

import torch

from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.readers.table.columns import open_table
from easyfl_ext.datasets.readers.table.source import TableSource
from easyfl_ext.datasets.readers.text import open_texts
from easyfl_ext.datasets.samples import SubsetSamples
from easyfl_ext.planning.choices import is_built_in_data
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.storage.files import PRIVATE, write_atomically

FILE = "splits.csv"


def record_splits(plan: RunPlan, folder: Path) -> None:
    """Write a line for each sample into the site's run folder, unless that has been done.

    Under `site.client` that is every client's, as `evaluate` on the folder takes them all.
    """
    if (folder / FILE).exists():
        return
    data, conf = plan.data, plan.conf
    # A pool is named after the first split that draws on it.
    pools, samples = dict[int, str](), list[tuple[str, int, str, str]]()
    for split, held in (("train", data.train), ("val", data.val), ("test", data.client_test)):
        if held is not None:
            for client in held.users:
                pool, rows = _rows_in_pool(held, client)
                samples += [(pools.setdefault(id(pool), split), row, client, split) for row in rows]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if conf.data.dataset in ("table", "text") and is_built_in_data(conf):
        source = open_texts(conf.data) if conf.data.dataset == "text" else open_table(conf.data, True)[0]
        places = list(_places(source))
        places = places if data.source_rows is None else [places[row] for row in data.source_rows]
        writer.writerow(["file", "row", "line", "client", "split"])
        writer.writerows((*places[row], client, split) for _, row, client, split in sorted(samples))
    else:
        writer.writerows([("source", "sample", "client", "split"), *sorted(samples)])
    write_atomically(folder / FILE, text.getvalue().encode(errors="surrogateescape"), mode=PRIVATE)


def _rows_in_pool(data: FederatedDataset, client: str) -> tuple[object, list[int]]:
    """What the data was built from, and the client's indices in that."""
    if not isinstance(data, IndexedDataset):
        return data, list(range(data.size(client)))
    pool, rows = data.samples(client), torch.arange(data.size(client))
    while isinstance(pool, SubsetSamples):
        rows, pool = pool.rows[rows], pool.base
    return pool, rows.tolist()


def _places(source: TableSource) -> Iterator[tuple[str, int, int]]:
    for table in source.tables:
        yield from ((table.path.name, row, table.line_of(row)) for row in range(len(table)))
