"""What the commands share: their parsers, and reading a config and users' files from their words."""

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

CONFIG_HELP = "a YAML file, then key=value overrides; each is optional"
#: (name, function of the parsed options that returns an exit status or None, description) -> the command's parser
AddCommand = Callable[[str, Callable[[argparse.Namespace], int | None], str], argparse.ArgumentParser]


def add_trust(*commands: argparse.ArgumentParser) -> None:
    for command in commands:
        command.add_argument(
            "--trust", action="store_true", help="let the run's folder call functions that your program does not define"
        )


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
