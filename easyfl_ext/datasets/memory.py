"""Refuses what is asked for by a number in the config and could never fit in memory, before any of it is made."""

import sys
from contextlib import suppress
from pathlib import Path

import psutil

from easyfl_ext.errors import ConfigError

#: An id, with its places in a few lists and dicts.
ID_BYTES = 400
#: A container's limit, under cgroup v2 and v1.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def check_fits(size: int, what: str, fix: str) -> None:
    """Raise a `ConfigError` if something takes more memory than this process may ever have.

    Args:
        size: in bytes.
        what: starts the message, as in "1,000 models".
        fix: ends it, with the key to change.
    """
    if size > (allowed := allowed_memory()):
        raise ConfigError(
            f"{what} would take about {size // 2**20:,} MiB of memory, and there are {allowed // 2**20:,} MiB. {fix}"
        )


def check_rows(count: int) -> None:
    """A run lists every sample's row a few times over, even where the samples are read lazily."""
    check_fits(16 * count, f"The row numbers of {count:,} samples", "Give a data set with a smaller __len__.")


def check_image_size(size: int, images: int, pixel_bytes: int = 12) -> None:
    """Refuse a `data.image_size` at which so many images cannot be held at once."""
    check_fits(images * pixel_bytes * size**2, f"Images of {size:,} x {size:,} pixels", "Lower data.image_size.")


def allowed_memory() -> int:
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        # Without a limit the file is absent, or says "max".
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)
