"""The import paths in the last release's docs give their names."""

import importlib
from functools import reduce
from pathlib import Path

import pytest

import easyfl_ext

_LINES = Path(__file__).with_name("documented_paths.txt").read_text().splitlines()
NAMES = {module: names for module, *names in map(str.split, _LINES)}


def test_each_path_gives_its_names():
    modules = {path: importlib.import_module(path) for path in NAMES}
    assert [f"{path}.{name}" for path in NAMES for name in NAMES[path] if not hasattr(modules[path], name)] == []


@pytest.mark.parametrize("path", ["easyfl_ext.datasets.ratings", "easyfl_ext.datasets.tables"])
def test_a_short_path_is_a_module_of_its_own_and_needs_no_import(path):
    assert reduce(getattr, path.split(".")[1:], easyfl_ext).__name__ == path
