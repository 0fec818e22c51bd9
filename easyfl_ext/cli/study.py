"""The commands `sweep` and `report`."""

import argparse
import shlex
import sys
from pathlib import Path

from easyfl_ext.cli.arguments import AddCommand, split_config
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.tools.reports import report
from easyfl_ext.tools.sweeps import sweep


def add_commands(add: AddCommand) -> None:
    sweeping = add("sweep", _sweep, "run a grid of configs across the cores; run it again to go on")
    sweeping.add_argument("config", nargs="*", help="a YAML file, then key=a,b,c for each key to vary or set")
    sweeping.add_argument("--jobs", type=int, help="how many runs go on at once (default: one for each core)")
    reporting = add("report", _report, "compare runs over their seeds, in tables and figures")
    reporting.add_argument("folders", nargs="+", metavar="DIR", help="a folder that holds runs, at any depth")
    reporting.add_argument("--out", help="where the files go (default: DIR/report)")
    reporting.add_argument(
        "--metric", action="append", default=[], help="a column to show, such as accuracy or 'rmse/*'; may be repeated"
    )
    reporting.add_argument("--no-figures", action="store_true", help="write the tables alone, which is quicker")


def _sweep(options: argparse.Namespace) -> int:
    files, grid = split_config(options.config)
    result = sweep(read_layers(*files), grid, options.jobs)
    if len(result.failed) < len(result.runs):
        print(f"To compare the runs:\n  easyfl-ext report {shlex.quote(_from_here(result.folder))}")
    if result.failed:
        names = "".join(f"\n  {_from_here(run.run_dir)}" for run in result.failed)
        count = f"{len(result.failed)} of {len(result.runs)}"
        print(f"Error: {count} runs failed. The same command tries them again.{names}", file=sys.stderr)
    return 1 if result.failed else 0


def _report(options: argparse.Namespace) -> None:
    made = report(options.folders, options.out, options.metric, not options.no_figures)
    # A console that lacks ± or † gets a stand-in, not a traceback.
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(made.text.encode(encoding, "replace").decode(encoding))
    print(f"\nOpen {_from_here(made.files[0])}. Beside it are the same tables as Markdown, CSV and LaTeX.")


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
