"""Sizes past which a file is refused before it can exhaust the machine."""

from pathlib import Path

from easyfl_ext.errors import DataError

LIMITS = {
    "bytes": 8 * 2**30,
    "rows": 200_000_000,
    "columns": 20_000,
    "cells": 1_000_000_000,
    "characters in one line": 4 * 2**20,
}


def check_limit(path: Path, unit: str, count: int) -> None:
    if count > LIMITS[unit]:
        raise DataError(f"{path} is past the limit of {LIMITS[unit]:,} {unit}. Use a part of the data.")


def check_shape(path: Path, rows: int, columns: int) -> None:
    check_limit(path, "rows", rows)
    check_limit(path, "columns", columns)
    check_limit(path, "cells", rows * columns)
