"""The command line, `easyfl-ext`."""

import argparse
import importlib.util
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import cloudpickle

from easyfl_ext import registry
from easyfl_ext.config.resolve import read_layers, resolve
from easyfl_ext.config.sources import Tree
from easyfl_ext.coordinator import RunResult, runs
from easyfl_ext.coordinator.assembly import load_data
from easyfl_ext.datasets import overview
from easyfl_ext.errors import ConfigError, EasyFLError, TrainingError
from easyfl_ext.storage.files import writing
from easyfl_ext.tracking.console import run_logging
from easyfl_ext.version import __version__

CONFIG_HELP = "a YAML file, then key=value overrides; each is optional"


def main(arguments: Sequence[str] | None = None) -> int:
    """Exits 2 for a mistake in the config, the data or the run folder, 1 for a failed run and 130 for Ctrl-C."""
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
    finally:
        runs.resume_flags.clear()


def import_file(path: Path) -> Path:
    """Run a user's file as a module whose classes can travel to workers that cannot import it."""
    path = path.expanduser().absolute()
    name = path.stem if path.stem not in sys.modules and path.stem.isidentifier() else f"_imported_{abs(hash(path))}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"--import takes a Python file, and {path} is none.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    cloudpickle.register_pickle_by_value(module)
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="easyfl-ext", description="Simulate federated learning.")
    parser.add_argument("--version", action="version", version=__version__)
    import_help = "a Python file with your registrations, run first"
    parser.add_argument(
        "--import", dest="early_imports", action="append", default=[], metavar="FILE.py", help=import_help
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, command: object, description: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=description, description=description)
        sub.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE.py", help=import_help)
        sub.set_defaults(command=command)
        return sub

    add("run", _run, "train").add_argument("config", nargs="*", help=CONFIG_HELP)
    resume = add("resume", _resume, "go on with a run from its newest checkpoint")
    resume.add_argument("run_dir")
    resume.add_argument("config", nargs="*", help="key=value overrides, such as server.rounds=200")
    add("list", _list, "name the algorithms, models, data sets, tasks and codecs")
    data = add("data", _data, "print and draw the clients' sizes and label mix")
    data.add_argument("config", nargs="*", help=CONFIG_HELP)
    data.add_argument("--out", default="partition.png", help="where the picture goes (default: %(default)s)")
    return parser


def split_config(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The leading files and the overrides among a command's words."""
    files = [word for word in words[:1] if "=" not in word or Path(word).is_file()]
    return files, list(words[len(files) :])


def _config(words: Sequence[str]) -> Tree:
    files, overrides = split_config(words)
    return read_layers(*files, overrides)


def _run(options: argparse.Namespace) -> None:
    _show(runs.run(_config(options.config)))


def _resume(options: argparse.Namespace) -> None:
    _show(runs.resume(options.run_dir, options.config))


def _show(result: RunResult) -> None:
    folder = result.run_dir
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    print(
        f"\n{result.describe()}\n\nTo see the curves and pictures:\n  {_tensorboard()} --logdir {shlex.quote(str(shown))}"
    )


def _tensorboard() -> str:
    """The command as it works in the user's shell, whether or not the environment is active there."""
    beside = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not beside.exists():
        return "tensorboard"
    return shlex.quote(str(beside.relative_to(Path.cwd()) if beside.is_relative_to(Path.cwd()) else beside))


def _list(options: argparse.Namespace) -> None:
    for entries in registry.ALL:
        if entries.named:
            print(f"{entries.kind}s: {', '.join(entries)}")


def _data(options: argparse.Namespace) -> None:
    conf, _ = resolve(_config(options.config))
    with run_logging(conf.tracking.log_level):
        data, _ = load_data(conf)
    print(overview.describe(data))
    with writing(Path(options.out)):
        overview.draw(data, options.out)
    print(f"Drawn in {options.out}")
