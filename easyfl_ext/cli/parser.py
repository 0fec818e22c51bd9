"""The commands' arguments. Nothing here imports torch, so that help and usage errors come at once."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from easyfl_ext.version import __version__

CONFIG_HELP = "a YAML file, then key=value overrides; each is optional"
IMPORT_HELP = "a Python file with your registrations, run first"
#: (name, description) -> the command's parser
AddCommand = Callable[[str, str], argparse.ArgumentParser]


def is_the_command() -> bool:
    """Whether this process was started as `easyfl-ext` or as `python -m easyfl_ext`."""
    # A worker is given its parent's `argv`, and a program may set its own. Python's record of the start is true.
    program, started = sys.argv[0] if sys.argv else "", sys.orig_argv[-len(sys.argv) :][:1]
    if program == "-m":  # Python is still looking for the module, which is the last of its own words.
        return started == ["easyfl_ext"]
    return Path(program).name in ("easyfl-ext", "easyfl-ext.exe") and started in ([program], [f"{program}.exe"])


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Exits for `--help`, `--version` and a usage error. `command` holds the command's words, as "deploy init"."""
    parser = argparse.ArgumentParser(prog="easyfl-ext", description="Simulate federated learning.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "--import", dest="early_imports", action="append", default=[], metavar="FILE.py", help=IMPORT_HELP
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_commands(_adding_to(commands.add_parser))
    description = "train across real machines, each of which keeps its data"
    deploy = commands.add_parser("deploy", help=description, description=description)
    _add_deploy_commands(_adding_to(deploy.add_subparsers(required=True, metavar="COMMAND").add_parser, "deploy "))
    options, rest = parser.parse_known_args(arguments)
    if any(word.startswith("-") for word in rest) or (rest and "config" not in options):
        parser.error(f"unrecognized arguments: {' '.join(rest)}. Config keys are set as key=value.")
    if rest:
        options.config += rest
    return options


def _adding_to(add_parser: Callable[..., argparse.ArgumentParser], group: str = "") -> AddCommand:
    def add(name: str, description: str) -> argparse.ArgumentParser:
        sub = add_parser(name, help=description, description=description)
        sub.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE.py", help=IMPORT_HELP)
        sub.set_defaults(command=group + name)
        return sub

    return add


def _add_trust(*commands: argparse.ArgumentParser) -> None:
    for command in commands:
        command.add_argument(
            "--trust", action="store_true", help="let the run's folder call functions that your program does not define"
        )


def _add_commands(add: AddCommand) -> None:
    add("run", "train").add_argument("config", nargs="*", help=CONFIG_HELP)
    add("check", "give a run's plan, or every conflict in its config, without training").add_argument(
        "config", nargs="*", help=CONFIG_HELP
    )
    resume = add("resume", "go on with a run from its newest checkpoint")
    resume.add_argument("run_dir")
    resume.add_argument("config", nargs="*", help="key=value overrides, such as server.rounds=200")
    _add_trust(resume)
    add("list", "name the algorithms, models, data sets, tasks and codecs")
    data = add("data", "print and draw the clients' sizes and label mix, and some of their images")
    data.add_argument("config", nargs="*", help=CONFIG_HELP)
    data.add_argument("--out", default="partition.png", help="where the picture goes (default: %(default)s)")
    command = add("predict", "write a table run's predictions for a file's rows")
    command.add_argument("run_dir")
    command.add_argument("file", help="a table, or a folder with a file for each client")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.decimal=,")
    command.add_argument("--out", help="the CSV file to write (default: <name of file>_predictions.csv)")
    command.add_argument("--client", default="", metavar="ID", help="whose personal model serves every row")
    command.add_argument("--extrapolate", action="store_true", help="go on with values far outside the training range")
    _add_trust(command)
    command = add("evaluate", "measure a finished run's figures again, from its saved model")
    command.add_argument("run_dir")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.root=NEW_PLACE")
    command.add_argument(
        "--table", default="", metavar="FILE", help="new rows with their targets, to test the model on"
    )
    command.add_argument("--extrapolate", action="store_true", help="go on although a column lies far from training's")
    _add_trust(command)
    command = add("export", "write a finished run's model as other tools load it")
    command.add_argument("run_dir")
    command.add_argument("out", help="a new or empty folder")
    command.add_argument("config", nargs="*", help="key=value overrides, such as data.root=NEW_PLACE")
    command.add_argument("--client", default="", metavar="ID", help="whose personal model to write")
    command.add_argument("--merge", action="store_true", help="write a whole model with its adapters merged in")
    _add_trust(command)
    sweeping = add("sweep", "run a grid of configs across the cores; run it again to go on")
    sweeping.add_argument(
        "config",
        nargs="*",
        help="a YAML file, then key=a,b,c for each key to vary or set, or ALGORITHM:key=a,b for one",
    )
    sweeping.add_argument("--jobs", type=int, help="how many runs go on at once (default: one for each core)")
    sweeping.add_argument(
        "--shard", type=_shard, default=(0, 1), metavar="I/N", help="run the I-th of N parts of the grid, from 0"
    )
    sweeping.add_argument("--report", action="store_true", help="then write the folder's report, with its defaults")
    _add_trust(sweeping)
    reporting = add("report", "compare runs over their seeds, in tables and figures")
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
    reporting.add_argument(
        "--name",
        action="append",
        default=[],
        type=_display_name,
        metavar="TYPED=SHOWN",
        help="a display name for an algorithm, a metric, a task or a column, as in mine=Ours; may be repeated",
    )
    reporting.add_argument(
        "--columns", type=int, default=2, help="how many of a paper's two columns a figure may span (default: 2)"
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


def _add_deploy_commands(add: AddCommand) -> None:
    init = add("init", "make a kit for the server and each site; run it again after a change to the file")
    init.add_argument("file", help="a YAML file with the server's host and port, and a list of sites")
    init.add_argument("--out", default="kits", help="the folder of the kits (default: %(default)s)")
    init.add_argument("--renew", action="store_true", help="give every kit a new key and certificate")
    server = add("server", "lead a run across the sites; run it again to go on")
    site = add("site", "take part in a run with this machine's data; run it again to go on")
    for party in (server, site):
        party.add_argument("kit", help="this party's folder, from deploy init")
        party.add_argument("config", nargs="*", help=CONFIG_HELP)
    site.add_argument("--serve", action="store_true", help="stay for one study after another; each waits for approval")
    site.add_argument("--end-with-parent", action="store_true", help=argparse.SUPPRESS)
    local = add("local", "train as run does, with a process for each client and TLS between them")
    local.add_argument("config", nargs="*", help=CONFIG_HELP)
    review = add("review", "read the study that waits at a site, and approve or decline it")
    review.add_argument("kit", help="the site's kit, or its folder under FLARE")
    review.add_argument("study", nargs="?", help="a study's id (default: list all, and show the one that waits)")
    decision = review.add_mutually_exclusive_group()
    decision.add_argument("--approve", action="store_true", help="let this study run, with these keys alone")
    decision.add_argument("--decline", metavar="REASON", help="refuse or stop it; the server is told the reason")
    status = add("status", "show who is connected, the round, and what is being waited for")
    status.add_argument("kit", help="this party's folder")
    job = add("flare-job", "write a study as a job for an NVIDIA FLARE installation that you have")
    job.add_argument("config", nargs="*", help=CONFIG_HELP)
    job.add_argument("--sites", required=True, metavar="A,B,C", help="the names of FLARE's clients that take part")
    job.add_argument("--out", default="job", help="the job's folder (default: %(default)s)")
    _add_trust(server, site, local)


def _shard(word: str) -> tuple[int, int]:
    index, _, count = word.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise argparse.ArgumentTypeError(f"write I/N with I from 0 to N - 1, as in 0/4, not '{word}'")
    return int(index), int(count)


def _display_name(word: str) -> tuple[str, str]:
    typed, _, shown = word.rpartition("=")
    if not (typed and shown):
        raise argparse.ArgumentTypeError(f"write TYPED=SHOWN, as in mine=Ours, not '{word}'")
    return typed, shown
