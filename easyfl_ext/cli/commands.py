"""What each command does and prints. Its arguments are in `parser.py`."""

import argparse
import math
import shlex
import shutil
import sys
from pathlib import Path

from easyfl_ext import registry
from easyfl_ext.cli.arguments import Command, read_config, split_config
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
from easyfl_ext.tools.reports import Report, report
from easyfl_ext.tools.sweeps import sweep
from easyfl_ext.tracking.console import run_logging, table
from easyfl_ext.tracking.journal import EVENTS_PREFIX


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
        samples = overview.draw_samples(data, options.out)
    print(f"Drawn in {options.out}" + (f", with some clients' images in {samples}" if samples else ""))


def _predict(options: argparse.Namespace) -> None:
    with run_logging("INFO"):
        out = predict(
            options.run_dir,
            options.file,
            options.out,
            client=options.client,
            overrides=options.config,
            extrapolate=options.extrapolate,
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
        figures = evaluate(
            options.run_dir, options.config, table=options.table, extrapolate=options.extrapolate, trust=options.trust
        )
    if options.table:
        print(table(["", options.table], list(map(list, figures.items()))))
        return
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
    result = sweep(read_layers(*files), grid, options.jobs, trust=options.trust, shard=options.shard)
    if len(result.failed) < len(result.runs):
        if options.report:
            _show_report(report(result.folder))
        else:
            print(f"To compare the runs:\n  easyfl-ext report {shlex.quote(from_here(result.folder))}")
    if result.failed:
        names = "".join(f"\n  {from_here(run.run_dir)}" for run in result.failed)
        count = f"{len(result.failed)} of {len(result.runs)}"
        print(f"Error: {count} runs failed. The same command tries them again.{names}", file=sys.stderr)
    return 1 if result.failed else 0


def _report(options: argparse.Namespace) -> None:
    questions = {name: getattr(options, name) for name in ("tune", "by", "per", "over", "target", "against", "pool")}
    questions |= {"names": dict(options.name), "columns": options.columns}
    _show_report(report(options.folders, options.out, options.metric, not options.no_figures, **questions))


def _show_report(made: Report) -> None:
    # A console that lacks ± or † gets a stand-in, not a traceback.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(made.text.encode(encoding, "replace").decode(encoding))
    print(f"\nOpen {from_here(made.files[0])}. Beside it are the same tables as Markdown, CSV and LaTeX.")


def from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


COMMANDS: dict[str, Command] = {
    "run": _run,
    "check": _check,
    "resume": _resume,
    "list": _list,
    "data": _data,
    "predict": _predict,
    "evaluate": _evaluate,
    "export": _export,
    "sweep": _sweep,
    "report": _report,
}
