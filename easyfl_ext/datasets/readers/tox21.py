"""Tox21: molecules as fingerprints, with a yes-or-no task for each toxicity assay. docs/guides/tox21.md explains it."""

import heapq
import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.partition import client_id
from easyfl_ext.datasets.readers.table.columns import Columns, read_clients
from easyfl_ext.datasets.readers.table.dataset import TRAINING_SHARE, rows_by_client, training_rows
from easyfl_ext.datasets.readers.table.source import TableSource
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


@register_dataset(name="tox21")
def tox21(conf: DictConfig) -> DataBundle:
    """The molecules of `data.root`. `data.features` may name their column, and `data.targets` other assays."""
    data = conf.data
    if not data.root:
        raise ConfigError("data.dataset=tox21 needs data.root: MoleculeNet's tox21.csv, or a table like it.")
    if len(data.features) > 1:
        raise ConfigError("For tox21, data.features is the one column that holds the molecules as SMILES.")
    column, assays = next(iter(data.features), "smiles"), list(data.targets or ASSAYS)
    source = TableSource(data.root, [column, *assays], data)
    source.require(column)
    smiles, labels = source.text(column), {assay: _read_labels(source, assay) for assay in assays}
    columns = Columns({column: smiles}, dict(labels), read_clients(source, data.client_column))
    by_scaffold = data.split_type == "scaffold"
    if by_scaffold and columns.clients:
        raise ConfigError(f"{source.path} has clients of its own. Unset data.split_type to keep them.")
    fingerprints, scaffolds, names = _describe(smiles.values, by_scaffold)
    usable = _usable_rows(source, column, smiles, fingerprints.any(1).numpy())
    columns, codes = columns.select(usable), smiles.codes[usable]
    y = {assay: torch.from_numpy(values[usable]).float().nan_to_num(IGNORED) for assay, values in labels.items()}
    if by_scaffold:
        clients = data.num_of_clients or _Molecules.default_num_of_clients
        rows = _keeping_together([scaffolds[code] for code in codes], clients)
    else:
        rows = rows_by_client(columns.clients)
    if data.train_test_split is None:
        data.train_test_split = TRAINING_SHARE
    return DataBundle(
        _Molecules(TensorSamples(fingerprints[codes], y), rows),
        tasks=with_metrics(dict.fromkeys(assays, _ASSAY), ["auc"]),
        outputs=dict.fromkeys(assays, (1,)),
        digest=columns.digest(),
        after_division=None
        if predates(3)
        else partial(_held_out_anew, np.unique(names, return_inverse=True)[1][codes]),
    )


def _held_out_anew(molecules: np.ndarray, divided: DataBundle) -> DataBundle:
    """Without the held-out rows whose molecule some client trains on, as those would flatter the model."""
    is_new = torch.from_numpy(~np.isin(molecules, molecules[training_rows(divided)]))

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
            raise DataError(f"{found}. Name the column of SMILES in data.features.")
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
