"""The commands `list` and `data`."""

import argparse
from pathlib import Path

from easyfl_ext import registry
from easyfl_ext.cli.arguments import CONFIG_HELP, AddCommand, read_config
from easyfl_ext.config.resolve import resolve
from easyfl_ext.coordinator.assembly import load_data
from easyfl_ext.datasets import overview
from easyfl_ext.plugins import load_plugins
from easyfl_ext.storage.files import writing
from easyfl_ext.tracking.console import run_logging


def add_commands(add: AddCommand) -> None:
    add("list", _list, "name the algorithms, models, data sets, tasks and codecs")
    data = add("data", _data, "print and draw the clients' sizes and label mix")
    data.add_argument("config", nargs="*", help=CONFIG_HELP)
    data.add_argument("--out", default="partition.png", help="where the picture goes (default: %(default)s)")


def _list(options: argparse.Namespace) -> None:
    load_plugins()
    for entries in registry.ALL:
        if entries.named:
            print(f"{entries.kind}s: {', '.join(entries)}")


def _data(options: argparse.Namespace) -> None:
    conf, _ = resolve(read_config(options.config))
    with run_logging(conf.tracking.log_level):
        data, _ = load_data(conf)
    print(overview.describe(data))
    with writing(Path(options.out)):
        overview.draw(data, options.out)
    print(f"Drawn in {options.out}")
