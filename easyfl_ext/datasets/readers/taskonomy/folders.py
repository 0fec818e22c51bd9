"""Finds buildings and their files in the layouts that Taskonomy is downloaded in."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from easyfl_ext.errors import DataError
from easyfl_ext.tasks.taskonomy import CHANNELS

RGB, DEPTH = "rgb", "depth_zbuffer"
MASK_FOLDERS = ("mask", "mask_valid")
LAYOUTS = "<root>/<task>/<building>/, <root>/<building>/<task>/ or <root>/<task>/taskonomy/<building>/"
_FILE_NAME = re.compile(r"(point_[^_]+_view_[^_]+)_domain_(.+)\.png")
#: What follows `_domain_` where that is not the folder's name. Some downloads name their masks after the depth.
_DOMAINS = {
    "segment_semantic": ("segmentsemantic", "segment_semantic"),
    **dict.fromkeys(MASK_FOLDERS, (*MASK_FOLDERS, DEPTH)),
}


@dataclass(frozen=True)
class Building:
    """A building's folders, by task. An image is named by its view, such as "point_3_view_0"."""

    name: str
    folders: dict[str, Path]

    def views(self, task: str) -> set[str]:
        """The views that have a file for `task`."""
        names = _list(self.folders[task]) if task in self.folders else []
        matches = filter(None, map(_FILE_NAME.fullmatch, names))
        return {match[1] for match in matches if match[2] in _DOMAINS.get(task, (task,))}

    def file(self, task: str, view: str) -> Path:
        """The view's file for `task`, or where it should be."""
        paths = [self.folders[task] / f"{view}_domain_{domain}.png" for domain in _DOMAINS.get(task, (task,))]
        return next(filter(os.path.lexists, paths), paths[0])

    def mask_files(self, view: str) -> list[Path]:
        paths = (self.file(folder, view) for folder in MASK_FOLDERS if folder in self.folders)
        return list(filter(os.path.lexists, paths))


def point_of(view: str) -> str:
    return view.partition("_view_")[0]


def find_buildings(data_root: str) -> list[Building]:
    """The buildings that have an rgb folder, in order of name."""
    if not data_root:
        raise DataError(
            "The taskonomy data set is not downloaded for you. Set data.root to its folder, "
            "or use data.dataset=rooms, which is generated."
        )
    root = Path(data_root).expanduser().absolute()
    if not os.path.isdir(root):
        raise DataError(f"data.root is {root}, which is not a folder. Set it to where Taskonomy is.")
    names = set(_list(root))
    for parent in (root / RGB, root / RGB / "taskonomy"):
        names.update(_list(parent) if os.path.isdir(parent) else [])
    candidates = (Building(name, _find_folders(root, name)) for name in sorted(names - {"taskonomy"}))
    buildings = [building for building in candidates if RGB in building.folders]
    if not buildings:
        raise DataError(f"{root} has no building with an rgb folder. Set data.root so that the files are in {LAYOUTS}.")
    return buildings


def _find_folders(root: Path, building: str) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for task in (*CHANNELS, *MASK_FOLDERS):
        for folder in (root / task / building, root / building / task, root / task / "taskonomy" / building):
            if os.path.isdir(folder):
                folders.setdefault(task, folder)
    return folders


def _list(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise DataError(f"Cannot list {folder} ({error.strerror}). Make it readable, or move it away.") from None
