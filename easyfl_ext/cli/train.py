"""The commands `run` and `resume`."""

import argparse
import shlex
import shutil
import sys
from pathlib import Path

from easyfl_ext.cli.arguments import CONFIG_HELP, AddCommand, read_config
from easyfl_ext.coordinator import RunResult, runs


def add_commands(add: AddCommand) -> None:
    add("run", _run, "train").add_argument("config", nargs="*", help=CONFIG_HELP)
    resume = add("resume", _resume, "go on with a run from its newest checkpoint")
    resume.add_argument("run_dir")
    resume.add_argument("config", nargs="*", help="key=value overrides, such as server.rounds=200")


def _run(options: argparse.Namespace) -> None:
    _show(runs.run(read_config(options.config)))


def _resume(options: argparse.Namespace) -> None:
    _show(runs.resume(options.run_dir, options.config))


def _show(result: RunResult) -> None:
    folder = result.run_dir
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    command = f"{_tensorboard()} --logdir {shlex.quote(str(shown))}"
    print(f"\n{result.describe()}\n\nTo see the curves and pictures:\n  {command}")


def _tensorboard() -> str:
    """The command as it works in the user's shell, whether or not the environment is active there."""
    beside = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not beside.exists():
        return "tensorboard"
    return shlex.quote(str(beside.relative_to(Path.cwd()) if beside.is_relative_to(Path.cwd()) else beside))
