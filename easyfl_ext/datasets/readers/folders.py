"""The folders of a data set that lies under `data.root`."""

from pathlib import Path

from easyfl_ext.errors import ConfigError, DataError

_SPLIT_NAMES = {"train": "train", "test": "test", "val": "val", "valid": "val", "validation": "val"}
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini")


def root_folder(root: str, dataset: str, layout: str) -> Path:
    """`data.root` as an absolute path, which holds in a worker too. `layout` says what belongs in it."""
    if not root:
        raise ConfigError(f"data.dataset={dataset} needs data.root: a folder with {layout}.")
    folder = Path(root).expanduser().absolute()
    if not folder.is_dir():
        raise DataError(f"data.root ({folder}) is not a folder. Give one with {layout}.")
    return folder


def visible_entries(folder: Path) -> list[Path]:
    """What a folder holds, by name, without hidden files and those that file managers leave behind."""
    try:
        entries = sorted(folder.iterdir(), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}.") from None
    return [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_FILES]


def split_folders(root: Path) -> dict[str, Path]:
    """The folders under `root` that are named for a split, by "train", "test" and "val"."""
    found: dict[str, Path] = {}
    for entry in visible_entries(root):
        split = _SPLIT_NAMES.get(entry.name.lower())
        if split and entry.is_dir() and found.setdefault(split, entry) != entry:
            raise DataError(f"Both {found[split]} and {entry} hold the {split} data. Keep one of them.")
    return found
