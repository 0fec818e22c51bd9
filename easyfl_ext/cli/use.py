"""The commands `predict` and `evaluate`."""

import argparse
import math

from easyfl_ext.cli.arguments import AddCommand
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools import evaluate, predict
from easyfl_ext.tracking.console import run_logging
from easyfl_ext.tracking.text import table


def add_commands(add: AddCommand) -> None:
    command = add("predict", _predict, "write a table run's predictions for a file's rows")
    command.add_argument("run_dir")
    command.add_argument("file", help="a table, or a folder with a file for each client")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.decimal=,")
    command.add_argument("--out", help="the CSV file to write (default: <name of file>_predictions.csv)")
    command.add_argument("--client", default="", metavar="ID", help="whose personal model serves every row")
    command = add("evaluate", _evaluate, "measure a finished run's figures again, from its saved model")
    command.add_argument("run_dir")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.root=NEW_PLACE")


def _predict(options: argparse.Namespace) -> None:
    with run_logging("INFO"):
        out = predict(options.run_dir, options.file, options.out, client=options.client, overrides=options.config)
    print(f"Written to {out}")


def _evaluate(options: argparse.Namespace) -> None:
    with run_logging("WARNING"):
        figures = evaluate(options.run_dir, options.config)
    logged = RunFolder(options.run_dir).read_summary().get("metrics", {})
    tags = list({**logged, **figures})
    if not tags:
        print("The run has no held-out data, so there is nothing to evaluate.")
        return
    print(table(["", "now", "logged"], [[tag, figures.get(tag), logged.get(tag)] for tag in tags]))
    # The log holds null for a figure that is not finite.
    now = {tag: value if math.isfinite(value) else None for tag, value in figures.items()}
    if changed := [tag for tag in tags if now.get(tag) != logged.get(tag)]:
        print(
            f"{len(changed)} of {len(tags)} figures differ from the log, first {changed[0]}: "
            f"{now.get(changed[0])} against {logged.get(changed[0])}. Other hardware, versions or threads change "
            "only the last digits; more than that means that the saved model or the data has changed."
        )
    else:
        print("Every figure equals the logged one.")
