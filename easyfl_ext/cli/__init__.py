"""The command line, `easyfl-ext`."""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from easyfl_ext.cli.arguments import AddCommand, import_file
from easyfl_ext.cli.commands import add_commands
from easyfl_ext.cli.deploy import add_deploy_commands
from easyfl_ext.coordinator import runs
from easyfl_ext.errors import EasyFLError, TrainingError
from easyfl_ext.version import __version__

IMPORT_HELP = "a Python file with your registrations, run first"


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits 2 for a mistake in the config, the data or the run folder, 1 for a failed run and 130 for Ctrl-C.

    Args:
        arguments: The words of a command, from a program that goes on afterwards. Without them the process is ours.
    """
    if arguments is None:
        # Python's last collections would spend a third of a second on torch's objects.
        atexit.register(gc.freeze)
    parser = _parser()
    options, rest = parser.parse_known_args(arguments)
    if any(word.startswith("-") for word in rest) or (rest and "config" not in options):
        parser.error(f"unrecognized arguments: {' '.join(rest)}. Config keys are set as key=value.")
    if rest:
        options.config += rest
    try:
        files = [*options.early_imports, *options.imports]
        runs.resume_flags[:] = [word for file in files for word in ("--import", str(import_file(Path(file))))]
        return int(options.command(options) or 0)
    except EasyFLError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python's last flush must not fail too.
        if arguments is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    finally:
        runs.resume_flags.clear()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="easyfl-ext", description="Simulate federated learning.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "--import", dest="early_imports", action="append", default=[], metavar="FILE.py", help=IMPORT_HELP
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_commands(_adding_to(commands.add_parser))
    description = "train across real machines, each of which keeps its data"
    deploy = commands.add_parser("deploy", help=description, description=description)
    add_deploy_commands(_adding_to(deploy.add_subparsers(required=True, metavar="COMMAND").add_parser))
    return parser


def _adding_to(add_parser: Callable[..., argparse.ArgumentParser]) -> AddCommand:
    def add(name: str, command: object, description: str) -> argparse.ArgumentParser:
        sub = add_parser(name, help=description, description=description)
        sub.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE.py", help=IMPORT_HELP)
        sub.set_defaults(command=command)
        return sub

    return add
