"""Molecules as fingerprints, with a task for each measured property. docs/guides/molecules.md explains it."""

import heapq
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.partition import client_id
from easyfl_ext.datasets.readers.table.columns import (
    MOST_TARGETS,
    Column,
    Columns,
    is_filled,
    listed,
    read_clients,
    read_target,
    stated_types,
)
from easyfl_ext.datasets.readers.table.dataset import TRAINING_SHARE, rows_by_client, training_rows
from easyfl_ext.datasets.readers.table.losses import column_task
from easyfl_ext.datasets.readers.table.preprocessing import Categories, Preprocessing, class_indices
from easyfl_ext.datasets.readers.table.source import TableSource
from easyfl_ext.datasets.readers.table.suspect_values import is_likely_id
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.errors import ConfigError, DataError, import_extra
from easyfl_ext.registry import register_dataset
from easyfl_ext.tasks.labels import IGNORED, count_labelled
from easyfl_ext.tasks.task import BINARY, Task
from easyfl_ext.tasks.task_setup import with_metrics
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
ASSAYS = (
    *("NR-AR", "NR-AR-LBD", "NR-AhR", "NR-Aromatase", "NR-ER", "NR-ER-LBD", "NR-PPAR-gamma"),
    *("SR-ARE", "SR-ATAD5", "SR-HSE", "SR-MMP", "SR-p53"),
)
FINGERPRINT_SIZE, FINGERPRINT_RADIUS = 1024, 2
# Few molecules are toxic, so an accuracy would flatter a model that always says no.
_ASSAY = Task(BINARY.loss, count=count_labelled, optional=True, kind=BINARY.kind)


class _Molecules(IndexedDataset):
    default_num_of_clients = 8
    own_split_type = "scaffold"


@register_dataset(name="molecules")
def molecules(conf: DictConfig) -> DataBundle:
    """The molecules of `data.root`, with a task for each of `data.targets`, or else for each other column."""
    data = conf.data
    source = _open(data, data.smiles_column, data.targets)
    if not data.targets:
        data.targets = list(map(escaped, _other_columns(source, data)))
    types = stated_types(data)
    targets = {name: _read_target(source, name, types.get(name, "")) for name in data.targets}
    fitted = [name for name, values in targets.items() if not _is_assay(values, types.get(name, ""))]
    return _bundle(source, data.smiles_column, targets, fitted, data)


@register_dataset(name="tox21")
def tox21(conf: DictConfig) -> DataBundle:
    """`molecules` whose targets are all yes or no: Tox21's assays, unless `data.targets` names others."""
    data = conf.data
    if len(data.features) > 1:
        raise ConfigError("For tox21, data.features is the one column that holds the molecules as SMILES.")
    column, assays = next(iter(data.features), data.smiles_column), list(data.targets or ASSAYS)
    source = _open(data, column, assays)
    return _bundle(source, column, {assay: _read_labels(source, assay) for assay in assays}, [], data)


def _open(data: DictConfig, column: str, targets: Sequence[str]) -> TableSource:
    if not data.root:
        raise ConfigError(f"data.dataset={data.dataset} needs data.root: a table with a column of SMILES.")
    source = TableSource(data.root, [column, *targets], data, numbers_repeats=True)
    if not source.has(column):
        raise DataError(
            f"{source.path} has no column {shown(column)}. Name the column of SMILES in data.smiles_column: "
            f"there are {listed(source.columns, 40)}."
        )
    source.require(column)
    named = [source.find(name) for name in (column, *filter(None, [data.client_column]), *targets)]
    for name in (name for name, count in Counter(named).items() if count > 1):
        raise ConfigError(f"The column {shown(name)} is named twice among the targets, the SMILES and the client.")
    return source


def _other_columns(source: TableSource, data: DictConfig) -> list[str]:
    """All but the SMILES, the client, and what is nothing to predict."""
    taken = {source.find(name) for name in (data.smiles_column, data.client_column) if name}
    reasons = {name: _why_no_target(source, name) for name in source.columns if name not in taken}
    for reason in filter(None, dict.fromkeys(reasons.values())):
        names = [name for name in reasons if reasons[name] == reason]
        logger.info("Not taken for targets, being %s: %s. data.targets overrules this.", reason, listed(names))
    targets = [name for name, reason in reasons.items() if not reason]
    if not 0 < len(targets) <= MOST_TARGETS:
        raise DataError(
            f"{source.path} has {len(targets):,} columns to predict. Name 1 to {MOST_TARGETS:,} in data.targets."
        )
    return targets


def _why_no_target(source: TableSource, name: str) -> str:
    text = source.categories(name)
    first, _, number = name.rpartition(".")
    if number.isdigit() and first in source.columns and _are_equal(source, name, first):
        return "copies of another column"
    if len(text.values) < 2:
        return "empty or constant"
    if source.is_numeric(name):
        return "ids or names" if is_likely_id(name, source.numbers(name)) else ""
    return "ids or names" if len(text.values) > is_filled(text).sum() / 2 else ""


def _are_equal(source: TableSource, name: str, other: str) -> bool:
    if source.is_numeric(name) and source.is_numeric(other):
        return np.array_equal(source.numbers(name), source.numbers(other), equal_nan=True)
    first, second = source.categories(name), source.categories(other)
    return first.values == second.values and np.array_equal(first.codes, second.codes)


def _read_target(source: TableSource, name: str, stated: str) -> Column:
    """As a table's, but 0 and 1 stay numbers: such an assay has one output."""
    column = read_target(source, name, stated)
    if isinstance(column, TextColumn):
        return source.numbers(name) if column.values == ["0", "1"] else column
    if np.nanmin(column) == np.nanmax(column):
        raise DataError(f"{source.path}: the target {shown(name)} never varies. Take it out of data.targets.")
    return column


def _is_assay(column: Column, stated: str) -> bool:
    if isinstance(column, TextColumn) or stated == "regression":
        return False
    return bool(np.isin(column[is_filled(column)], (0, 1)).all())


def _bundle(
    source: TableSource, column: str, targets: Mapping[str, Column], fitted: Collection[str], data: DictConfig
) -> DataBundle:
    """The rows, yet to be divided. The `fitted` targets are amounts or classes, and the others yes or no."""
    smiles = source.text(column)
    columns = Columns({column: smiles}, dict(targets), read_clients(source, data.client_column))
    by_scaffold = data.split_type == "scaffold"
    if by_scaffold and columns.clients:
        raise ConfigError(f"{source.path} has clients of its own. Unset data.split_type to keep them.")
    fingerprints, scaffolds, names = _describe(smiles.values, by_scaffold)
    usable = _usable_rows(source, column, smiles, fingerprints.any(1).numpy())
    columns, codes = columns.select(usable), smiles.codes[usable]
    if by_scaffold:
        clients = data.num_of_clients or _Molecules.default_num_of_clients
        rows = _keeping_together([scaffolds[code] for code in codes], clients)
    else:
        rows = rows_by_client(columns.clients)
    if data.train_test_split is None:
        data.train_test_split = TRAINING_SHARE
    y = {name: _unscaled(values) for name, values in columns.targets.items()}
    identities = None if predates(3) else np.unique(names, return_inverse=True)[1][codes]
    return DataBundle(
        _Molecules(TensorSamples(fingerprints[codes], y), rows),
        digest=columns.digest(),
        after_division=partial(_with_tasks, {name: columns.targets[name] for name in fitted}, y, identities),
    )


def _unscaled(column: Column) -> Tensor:
    if isinstance(column, TextColumn):
        return class_indices(column)
    return torch.from_numpy(column).float().nan_to_num(IGNORED)


def _with_tasks(
    fitted: dict[str, Column], y: dict[str, Tensor], identities: np.ndarray | None, divided: DataBundle
) -> DataBundle:
    """The final bundle, whose amounts are standardised by the training rows."""
    if identities is not None:
        divided = _held_out_anew(identities, divided)
    preprocessing = Preprocessing.fit(Columns({}, fitted, None), training_rows(divided))
    tasks = dict.fromkeys(y, _ASSAY)
    outputs: dict[str, tuple[int, ...]] = dict.fromkeys(y, (1,))
    for name, encoding in preprocessing.targets.items():
        # Every split reads this one dict.
        y[name] = preprocessing.encoded_target(name, fitted[name])
        tasks[name] = column_task(encoding, has_gaps=not is_filled(fitted[name]).all())
        outputs[name] = (encoding.width if isinstance(encoding, Categories) else 1,)
    has_classes = any(task.classifies or task is _ASSAY for task in tasks.values())
    return replace(
        divided,
        tasks=with_metrics(tasks, ["auc"] * has_classes),
        outputs=outputs,
        is_fitted=bool(fitted),
        extra={"targets": preprocessing.to_plain()["targets"]} if fitted else {},
    )


def _held_out_anew(identities: np.ndarray, divided: DataBundle) -> DataBundle:
    """Without the held-out rows whose molecule some client trains on, as those would flatter the model."""
    is_new = torch.from_numpy(~np.isin(identities, identities[training_rows(divided)]))

    def kept(split: FederatedDataset | None) -> IndexedDataset | None:
        if split is None:
            return None
        held = cast(IndexedDataset, split)
        return IndexedDataset(held.pool, {cid: rows[is_new[rows]] for cid, rows in held.rows.items()})

    test, val = kept(divided.client_test), kept(divided.val)
    if test and divided.client_test and (repeats := divided.client_test.size() - test.size()):
        if not test.size():
            raise DataError("Every test molecule is a training molecule too. Give each molecule one row.")
        logger.info("%s test rows repeat a training molecule, and count in no figure.", f"{repeats:,}")
    return replace(divided, test=test, client_test=test, val=val)


def _read_labels(source: TableSource, assay: str) -> np.ndarray:
    labels = source.numbers(source.find(assay))
    if (wrong := ~np.isin(labels, (0, 1)) & ~np.isnan(labels)).any():
        raise DataError(
            f"{source.where(int(wrong.argmax()), assay)}: a label is 1, 0 or empty, not {labels[wrong][0]:g}. "
            "If it means missing, list it in data.missing_values."
        )
    if not (0 in labels and 1 in labels):
        raise DataError(f"{source.path}: {shown(assay)} needs both 0s and 1s. Name the other assays in data.targets.")
    return labels


def _describe(smiles: Sequence[str], with_scaffolds: bool) -> tuple[Tensor, list[str], list[str]]:
    """Each molecule's Morgan fingerprint, as log(1 + count), its Murcko scaffold, and its one canonical SMILES.

    What is no molecule has zeros.
    """
    import_extra("rdkit", "chemistry")
    from rdkit import Chem, rdBase
    from rdkit.Chem import rdFingerprintGenerator
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    generator = rdFingerprintGenerator.GetMorganGenerator(radius=FINGERPRINT_RADIUS, fpSize=FINGERPRINT_SIZE)
    rules = Chem.SmilesParserParams()
    # Else a stray space would cut a molecule short.
    rules.parseName = False  # type: ignore[assignment]
    counts, scaffolds = np.zeros((len(smiles), FINGERPRINT_SIZE), np.float32), [""] * len(smiles)
    names = list(smiles)
    with rdBase.BlockLogs():
        for place, text in enumerate(smiles):
            if molecule := text.isascii() and Chem.MolFromSmiles(text, rules):
                counts[place] = generator.GetCountFingerprintAsNumPy(molecule)
                names[place] = Chem.MolToSmiles(molecule)
                scaffolds[place] = MurckoScaffoldSmiles(mol=molecule) if with_scaffolds else ""
    return torch.from_numpy(counts).log1p_(), scaffolds, names


def _usable_rows(source: TableSource, column: str, smiles: TextColumn, is_molecule: np.ndarray) -> np.ndarray:
    usable = np.append(is_molecule, False)[smiles.codes]
    if not usable.all():
        found = (
            f"{(~usable).sum():,} of {len(usable):,} rows hold no molecule that RDKit can read, "
            f"the first at {source.where(int(usable.argmin()), column)}"
        )
        if usable.mean() < 0.5:
            raise DataError(f"{found}. Name the column of SMILES in data.smiles_column.")
        logger.warning("%s. They are left out.", found)
    return usable


def _keeping_together(scaffolds: Sequence[str], clients: int) -> dict[str, Tensor]:
    """Each scaffold's rows go to one client: the commonest first, and each to the client with the fewest so far."""
    families = defaultdict(list)
    for row, scaffold in enumerate(scaffolds):
        families[scaffold].append(row)
    if len(families) < clients:
        raise DataError(f"{len(families):,} scaffolds cannot fill {clients:,} clients. Lower data.num_of_clients.")
    held: list[list[int]] = [[] for _ in range(clients)]
    sizes = [(0, client) for client in range(clients)]
    for scaffold in sorted(families, key=lambda name: (-len(families[name]), name)):
        client = sizes[0][1]
        held[client] += families[scaffold]
        heapq.heapreplace(sizes, (len(held[client]), client))
    return {client_id(client): torch.tensor(sorted(rows)) for client, rows in enumerate(held)}
