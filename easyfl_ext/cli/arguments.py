"""What the commands share: reading a config and users' files from their words."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import cloudpickle

from easyfl_ext.config.resolve import read_layers
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree

#: Carries out a command with its parsed options, and returns an exit status or None.
Command = Callable[[argparse.Namespace], int | None]


def import_file(path: Path) -> Path:
    """Run a user's file as a module whose classes can travel to workers that cannot import it."""
    path = path.expanduser().absolute()
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else f"_imported_{abs(hash(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not os.path.isfile(path) or spec is None or spec.loader is None:
        raise ConfigError(f"--import takes a Python file, and {path} is none.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return path


def split_config(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The leading files and the overrides among a command's words."""
    # Not Path.is_file, which raises for a word that is too long to be a name.
    files = [word for word in words[:1] if "=" not in word or os.path.isfile(word)]
    return files, list(words[len(files) :])


def read_config(words: Sequence[str]) -> Tree:
    files, overrides = split_config(words)
    return read_layers(*files, overrides)
