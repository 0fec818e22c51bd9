"""EasyFL's data names `femnist` and `shakespeare`, and the `data` attribute that its named sets have."""

import logging
import string
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.conversion import to_samples
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.readers.files import split_folders, visible_entries
from easyfl_ext.datasets.readers.leaf import read_leaf
from easyfl_ext.datasets.samples import Batch, TensorSamples
from easyfl_ext.easyfl.arrays import ArraySamples
from easyfl_ext.errors import DataError
from easyfl_ext.registry import register_dataset
from easyfl_ext.tasks.labels import IGNORED
from easyfl_ext.tasks.nested import list_tensors
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
#: LEAF's 80 characters, numbered in the order of their codes.
ALPHABET = "".join(sorted(string.ascii_letters + string.digits + "\n !\"&'(),-.:;>?[]}"))
_NUMBERS = {letter: number for number, letter in enumerate(ALPHABET)}
_MOST_STRAYS = 0.01


class NamedDataset(IndexedDataset):
    """One of the sets that EasyFL has by name."""

    @property
    def data(self) -> Mapping[str, object]:
        """Inputs as "x" and targets as "y": by client, if there are any. A client's are copied when asked for."""
        return _ByClient(self) if self.rows else self.copy_of(torch.arange(len(self.pool)))

    def copy_of(self, rows: Tensor) -> Tree:
        pool = self.pool
        if isinstance(pool, ArraySamples):
            return {"x": pool.as_array(pool.x[rows]), "y": list_tensors(pool.y)[0][rows].cpu().numpy()}
        return dict(zip("xy", (part.cpu().numpy() for part in list_tensors(pool.fetch(rows))), strict=True))


class _ByClient(Mapping[str, Tree]):
    def __init__(self, data: NamedDataset) -> None:
        self._data = data

    def __getitem__(self, cid: str) -> Tree:
        return self._data.copy_of(self._data.rows[cid])

    def __iter__(self) -> Iterator[str]:
        return iter(self._data.rows)

    def __len__(self) -> int:
        return len(self._data.rows)


@register_dataset(name="femnist")
def femnist(conf: DictConfig) -> DataBundle:
    """LEAF's handwritten characters, with a writer a client."""
    return _as_named(read_leaf(_find_shards("femnist", conf.data)))


@register_dataset(name="shakespeare")
def shakespeare(conf: DictConfig) -> DataBundle:
    """LEAF's next-character task on Shakespeare's plays, with a role a client."""
    letters = Counter[str]()
    bundle = read_leaf(_find_shards("shakespeare", conf.data), lambda data, owner: _read_text(data, owner, letters))
    if strays := "".join(sorted(letters.keys() - _NUMBERS.keys())):
        share = sum(letters[stray] for stray in strays) / letters.total()
        if share > _MOST_STRAYS and not predates(3):
            raise DataError(
                f"{share:.0%} of the targets are outside LEAF's 80 characters, such as {strays[:10]!r}, so this is not "
                "LEAF's Shakespeare. Use data.dataset=text, or encode it yourself and register it."
            )
        logger.warning("Characters outside LEAF's 80 count as no target, and as spaces in an input: %r.", strays[:40])
    for data in (bundle.train, bundle.test, bundle.val):
        if isinstance(data, IndexedDataset) and isinstance(data.pool, TensorSamples):
            data.pool.decode = _as_indices
    return replace(_as_named(bundle), outputs={"": (len(ALPHABET),)}, default_model="rnn")


def _as_named(bundle: DataBundle) -> DataBundle:
    for split in ("train", "test", "val"):
        if data := getattr(bundle, split):
            setattr(bundle, split, NamedDataset(data.pool, data.rows))
    return bundle


def _as_indices(x: Tensor, y: Tensor) -> Batch:
    """They are held as bytes, in an eighth of the memory."""
    return x.long(), y


def _read_text(data: object, owner: str, targets: Counter[str]) -> TensorSamples:
    x, y = (data.get("x"), data.get("y")) if isinstance(data, dict) else (None, None)
    are_texts = isinstance(x, list) and isinstance(y, list) and all(isinstance(text, str) for text in (*x, *y))
    if not are_texts or x is None or y is None or len(set(map(len, x))) > 1 or set(map(len, y)) - {1}:
        raise DataError(f"x of {owner} must be texts of one length, and y the character after each, as LEAF has them.")

    def numbered(texts: list[str]) -> np.ndarray:
        joined = "".join(texts)
        table = {ord(letter): _NUMBERS.get(letter, _NUMBERS[" "]) for letter in set(joined)}
        return np.frombuffer(joined.translate(table).encode("ascii"), np.uint8)

    targets.update(y)
    stray = _NUMBERS[" "] if predates(3) else IGNORED
    labels = np.array([_NUMBERS.get(letter, stray) for letter in y], np.int64)
    return to_samples({"x": numbered(x).reshape(len(x), len(x[0]) if x else 0), "y": labels}, owner)


def _find_shards(name: str, keys: DictConfig) -> Path:
    """The folder with train/: as LEAF leaves it, or one that EasyFL has prepared, in data.root or in its NAME/."""
    root = Path(keys.root or "data").expanduser().absolute()
    for home in filter(Path.is_dir, (root / name, root)):
        for folder in filter(Path.is_dir, (home, home / "data")):
            if "train" in split_folders(folder):
                return folder
        prepared = [entry for entry in visible_entries(home) if entry.name.startswith(f"{name}_")]
        if prepared := [folder for folder in prepared if (folder / "train").is_dir()]:
            return _choose_prepared(prepared, keys)
    raise DataError(
        f"{name} is not in {root}, and is not downloaded. Set data.root to the folder with LEAF's JSON shards in "
        "train/ and test/, or to EasyFL's data folder."
    )


def _choose_prepared(folders: list[Path], keys: DictConfig) -> Path:
    """EasyFL names a folder NAME_SPLIT_CLIENTS_LEAST_CLASSES_AMOUNT_..., after the keys that it has applied."""

    def fits(parts: list[str]) -> bool:
        amounts = [f"{keys.data_amount:g}"] if keys.data_amount < 1 else parts[5:6]
        return keys.split_type in (None, parts[1]) and parts[5:6] == amounts

    fitting = [folder for folder in folders if fits(folder.name.split("_"))]
    if len(fitting) != 1:
        raise DataError(
            f"data.split_type and data.data_amount fit {len(fitting)} of the folders that EasyFL has prepared in "
            f"{folders[0].parent}: {', '.join(folder.name for folder in folders)}. Set data.root to one, without them."
        )
    logger.info("Reading %s, which EasyFL has divided and sampled already. data.root names another.", fitting[0])
    keys.root, keys.split_type, keys.data_amount = escaped(str(fitting[0])), None, 1.0
    return fitting[0]
