"""Each command's arguments, and what it prints."""

import argparse
import math
import shlex
import shutil
import sys
from pathlib import Path

from easyfl_ext import registry
from easyfl_ext.cli.arguments import CONFIG_HELP, AddCommand, add_trust, read_config, split_config
from easyfl_ext.config.plugins import load_plugins
from easyfl_ext.config.resolve import read_layers, resolve
from easyfl_ext.config.sources import merge
from easyfl_ext.coordinator import RunResult, runs
from easyfl_ext.datasets import overview
from easyfl_ext.deploy import KIT_NOTE
from easyfl_ext.planning.building import load_data
from easyfl_ext.privacy.gate import Gate
from easyfl_ext.storage.files import writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools import evaluate, export, predict
from easyfl_ext.tools.reports import report
from easyfl_ext.tools.sweeps import sweep
from easyfl_ext.tracking.console import run_logging, table
from easyfl_ext.tracking.journal import EVENTS_PREFIX


def add_commands(add: AddCommand) -> None:
    add("run", _run, "train").add_argument("config", nargs="*", help=CONFIG_HELP)
    add("check", _check, "give a run's plan, or every conflict in its config, without training").add_argument(
        "config", nargs="*", help=CONFIG_HELP
    )
    resume = add("resume", _resume, "go on with a run from its newest checkpoint")
    resume.add_argument("run_dir")
    resume.add_argument("config", nargs="*", help="key=value overrides, such as server.rounds=200")
    add_trust(resume)
    add("list", _list, "name the algorithms, models, data sets, tasks and codecs")
    data = add("data", _data, "print and draw the clients' sizes and label mix")
    data.add_argument("config", nargs="*", help=CONFIG_HELP)
    data.add_argument("--out", default="partition.png", help="where the picture goes (default: %(default)s)")
    command = add("predict", _predict, "write a table run's predictions for a file's rows")
    command.add_argument("run_dir")
    command.add_argument("file", help="a table, or a folder with a file for each client")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.decimal=,")
    command.add_argument("--out", help="the CSV file to write (default: <name of file>_predictions.csv)")
    command.add_argument("--client", default="", metavar="ID", help="whose personal model serves every row")
    add_trust(command)
    command = add("evaluate", _evaluate, "measure a finished run's figures again, from its saved model")
    command.add_argument("run_dir")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.root=NEW_PLACE")
    add_trust(command)
    command = add("export", _export, "write a finished run's model as other tools load it")
    command.add_argument("run_dir")
    command.add_argument("out", help="a new or empty folder")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.root=NEW_PLACE")
    command.add_argument("--client", default="", metavar="ID", help="whose personal model to write")
    command.add_argument("--merge", action="store_true", help="write a whole model with its adapters merged in")
    add_trust(command)
    sweeping = add("sweep", _sweep, "run a grid of configs across the cores; run it again to go on")
    sweeping.add_argument(
        "config",
        nargs="*",
        help="a YAML file, then key=a,b,c for each key to vary or set, or ALGORITHM:key=a,b for one",
    )
    sweeping.add_argument("--jobs", type=int, help="how many runs go on at once (default: one for each core)")
    add_trust(sweeping)
    reporting = add("report", _report, "compare runs over their seeds, in tables and figures")
    reporting.add_argument("folders", nargs="+", metavar="DIR", help="a folder that holds runs, at any depth")
    reporting.add_argument("--out", help="where the files go (default: DIR/report)")
    reporting.add_argument(
        "--metric",
        action="append",
        default=[],
        help="a column, such as accuracy, 'rmse/*' or val/loss; may be repeated",
    )
    reporting.add_argument(
        "--pool",
        action="append",
        default=[],
        metavar="COLUMN",
        help="average over a column of versions, such as 'client code'; may be repeated",
    )
    reporting.add_argument("--no-figures", action="store_true", help="write the tables alone, which is quicker")
    reporting.add_argument(
        "--tune", action="store_true", help="keep each method's best setting and round, chosen on validation figures"
    )
    reporting.add_argument(
        "--by", default="", help="what to tune by: a metric, or rounds, bytes or seconds to --target"
    )
    for flag, effect in (("--per", "a key whose values are tuned apart"), ("--over", "a key to tune, such as model")):
        reporting.add_argument(flag, action="append", default=[], metavar="KEY", help=f"{effect}; may be repeated")
    reporting.add_argument("--target", type=float, help="add the cost to reach this value of the first metric")
    reporting.add_argument(
        "--against",
        action="append",
        default=[],
        metavar="ALGORITHM",
        help="a baseline for paired intervals and delta-m",
    )


def _run(options: argparse.Namespace) -> None:
    show(runs.run(read_config(options.config)))


def _check(options: argparse.Namespace) -> None:
    # The log's lines would only repeat the plan.
    print(runs.check(merge(read_layers(read_config(options.config)), {"tracking": {"log_level": "WARNING"}})))


def _resume(options: argparse.Namespace) -> None:
    if (RunFolder(options.run_dir).path / KIT_NOTE).exists():
        from easyfl_ext.deploy import parties

        show(parties.resume(options.run_dir, options.config, trust=options.trust))
    else:
        show(runs.resume(options.run_dir, options.config, trust=options.trust))


def show(result: RunResult) -> None:
    print(f"\n{result.describe()}")
    if any(result.run_dir.glob(f"{EVENTS_PREFIX}*")):
        command = f"{_tensorboard()} --logdir {shlex.quote(from_here(result.run_dir))}"
        print(f"\nTo see the curves and pictures:\n  {command}")


def _tensorboard() -> str:
    """The command as it works in the user's shell, whether or not the environment is active there."""
    beside = Path(sys.executable).with_name("tensorboard")
    if shutil.which("tensorboard") or not beside.exists():
        return "tensorboard"
    return shlex.quote(from_here(beside))


def _list(options: argparse.Namespace) -> None:
    load_plugins()
    for entries in registry.ALL:
        if entries.named:
            plural = f"{entries.kind[:-1]}ies" if entries.kind.endswith("y") else f"{entries.kind}s"
            print(f"{plural}: {', '.join(entries)}")


def _data(options: argparse.Namespace) -> None:
    conf, _ = resolve(read_config(options.config))
    with run_logging(conf.tracking.log_level):
        data, _ = load_data(conf)
    print(overview.describe(data))
    with writing(Path(options.out)):
        overview.draw(data, options.out)
    print(f"Drawn in {options.out}")


def _predict(options: argparse.Namespace) -> None:
    with run_logging("INFO"):
        out = predict(
            options.run_dir,
            options.file,
            options.out,
            client=options.client,
            overrides=options.config,
            trust=options.trust,
        )
    print(f"Written to {out}")


def _export(options: argparse.Namespace) -> None:
    with run_logging("INFO"):
        out = export(
            options.run_dir,
            options.out,
            client=options.client,
            merge=options.merge,
            overrides=options.config,
            trust=options.trust,
        )
    print(f"Written to {out}: {', '.join(sorted(path.name for path in out.iterdir()))}")


def _evaluate(options: argparse.Namespace) -> None:
    with run_logging("WARNING"):
        figures = evaluate(options.run_dir, options.config, trust=options.trust)
    folder = RunFolder.existing(options.run_dir, options.trust)
    summary = folder.read_summary()
    # An earlier release logged a private run's raw figures.
    gate = Gate.of(folder.read_config(), summary)
    logged = {tag: value for tag, value in summary.get("metrics", {}).items() if gate.lets(tag) or tag in figures}
    tags = list({**logged, **figures})
    if not tags:
        print("The run has no held-out data, so there is nothing to evaluate.")
        return
    print(table(["", "now", "logged"], [[tag, figures.get(tag), logged.get(tag)] for tag in tags]))
    # The log holds null for a figure that is not finite.
    now = {tag: value if math.isfinite(value) else None for tag, value in figures.items()}
    if changed := [tag for tag in tags if now.get(tag) != logged.get(tag) and (tag in logged or gate.lets(tag))]:
        print(
            f"{len(changed)} of {len(tags)} figures differ from the log, first {changed[0]}: "
            f"{now.get(changed[0])} against {logged.get(changed[0])}. Other hardware, versions or threads change "
            "only the last digits; more than that means that the saved model or the data has changed."
        )
    elif logged:
        print("Every figure equals the logged one.")


def _sweep(options: argparse.Namespace) -> int:
    files, grid = split_config(options.config)
    result = sweep(read_layers(*files), grid, options.jobs, trust=options.trust)
    if len(result.failed) < len(result.runs):
        print(f"To compare the runs:\n  easyfl-ext report {shlex.quote(from_here(result.folder))}")
    if result.failed:
        names = "".join(f"\n  {from_here(run.run_dir)}" for run in result.failed)
        count = f"{len(result.failed)} of {len(result.runs)}"
        print(f"Error: {count} runs failed. The same command tries them again.{names}", file=sys.stderr)
    return 1 if result.failed else 0


def _report(options: argparse.Namespace) -> None:
    questions = {name: getattr(options, name) for name in ("tune", "by", "per", "over", "target", "against", "pool")}
    made = report(options.folders, options.out, options.metric, not options.no_figures, **questions)
    # A console that lacks ± or † gets a stand-in, not a traceback.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(made.text.encode(encoding, "replace").decode(encoding))
    print(f"\nOpen {from_here(made.files[0])}. Beside it are the same tables as Markdown, CSV and LaTeX.")


def from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
