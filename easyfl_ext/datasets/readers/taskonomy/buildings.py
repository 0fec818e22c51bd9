"""`data.taskonomy.buildings`: the buildings to use, as a list or as a file with a name on each line."""

from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from easyfl_ext.config.checking import as_texts
from easyfl_ext.config.decoding import guess_encoding
from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.readers.taskonomy.folders import Building
from easyfl_ext.errors import DataError, suggest

KEY = "data.taskonomy.buildings"
#: What editors and spreadsheets leave around a name.
_PADDING = " \t\xa0\ufeff\x1a\"',;"


def listed_buildings(found: Sequence[Building], conf: DictConfig) -> list[Building]:
    """Those of `found` that the config names. A file's names take its place there, so a resume does not need it."""
    given, by_name = conf.data.taskonomy.buildings, {building.name: building for building in found}
    if not given:
        return list(found)
    is_file = isinstance(given, str)
    places = _read_names(Path(given).expanduser()) if is_file else dict.fromkeys(as_texts(KEY, given), KEY)
    for name, place in places.items():
        if name not in by_name:
            raise DataError(
                f"{place} names the building '{name[:80]}', which has no rgb folder in {conf.data.root}. "
                f"Download it, or leave it out. {suggest(name, by_name)}"
            )
    if is_file:
        conf.data.taskonomy.buildings = escaped(sorted(places))
    return [building for building in found if building.name in places]


def _read_names(path: Path) -> dict[str, str]:
    """Each name, with where it stands. Empty lines and comments after # are passed over."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DataError(
            f"{KEY} is {path}, which cannot be read: {error.strerror}. Give a file, or a list as in [cosmos,darden]."
        ) from None
    lines = raw.decode(guess_encoding(raw, path, "save the file as UTF-8"), "replace").splitlines()
    names = (line.partition("#")[0].strip(_PADDING) for line in lines)
    if places := {name: f"Line {number} of {path}" for number, name in enumerate(names, 1) if name}:
        return places
    raise DataError(f"{path} names no building. Give one on each line, or unset {KEY}.")
