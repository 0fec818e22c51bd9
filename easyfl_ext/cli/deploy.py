"""`easyfl-ext deploy`. What it needs of the extras is imported only when one of its commands runs."""

import argparse
from pathlib import Path

from easyfl_ext.cli.arguments import CONFIG_HELP, AddCommand, add_trust, read_config
from easyfl_ext.cli.commands import from_here, show
from easyfl_ext.errors import ConfigError
from easyfl_ext.tracking.console import table


def add_deploy_commands(add: AddCommand) -> None:
    init = add("init", _init, "make a kit for the server and each site; run it again after a change to the file")
    init.add_argument("file", help="a YAML file with the server's host and port, and a list of sites")
    init.add_argument("--out", default="kits", help="the folder of the kits (default: %(default)s)")
    init.add_argument("--renew", action="store_true", help="give every kit a new key and certificate")
    server = add("server", _server, "lead a run across the sites; run it again to go on")
    site = add("site", _site, "take part in a run with this machine's data; run it again to go on")
    for party in (server, site):
        party.add_argument("kit", help="this party's folder, from deploy init")
        party.add_argument("config", nargs="*", help=CONFIG_HELP)
    site.add_argument("--serve", action="store_true", help="stay for one study after another; each waits for approval")
    site.add_argument("--end-with-parent", action="store_true", help=argparse.SUPPRESS)
    local = add("local", _local, "train as run does, with a process for each client and TLS between them")
    local.add_argument("config", nargs="*", help=CONFIG_HELP)
    review = add("review", _review, "read the study that waits at a site, and approve or decline it")
    review.add_argument("kit", help="the site's kit, or its folder under FLARE")
    review.add_argument("study", nargs="?", help="a study's id (default: list all, and show the one that waits)")
    decision = review.add_mutually_exclusive_group()
    decision.add_argument("--approve", action="store_true", help="let this study run, with these keys alone")
    decision.add_argument("--decline", metavar="REASON", help="refuse or stop it; the server is told the reason")
    status = add("status", _status, "show who is connected, the round, and what is being waited for")
    status.add_argument("kit", help="this party's folder")
    job = add("flare-job", _flare_job, "write a study as a job for an NVIDIA FLARE installation that you have")
    job.add_argument("config", nargs="*", help=CONFIG_HELP)
    job.add_argument("--sites", required=True, metavar="A,B,C", help="the names of FLARE's clients that take part")
    job.add_argument("--out", default="job", help="the job's folder (default: %(default)s)")
    add_trust(server, site, local)


def _init(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy.kits import AUTHORITY, Plan, make_kits, read_settings

    plan, folder = read_settings(Plan, options.file), Path(options.out).expanduser()
    if not plan.port:
        raise ConfigError(f"{options.file}: port cannot be 0, as the sites must know it.")
    kits = make_kits(plan, folder, options.renew)
    print(table(["kit", "valid until"], [[from_here(kit.path), f"{kit.expiry:%Y-%m-%d}"] for kit in kits.values()]))
    print(
        f"\nGive each party its own kit and no other, and keep {from_here(folder / AUTHORITY)} to yourself.\n"
        f"The sites must be able to reach TCP port {plan.port} of {plan.host}."
    )


def _server(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy.kits import Kit
    from easyfl_ext.deploy.parties import run_server

    show(run_server(Kit(options.kit), read_config(options.config), trust=options.trust))


def _site(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy.kits import Kit
    from easyfl_ext.deploy.parties import run_site
    from easyfl_ext.deploy.processes import end_with_parent

    if options.end_with_parent:
        end_with_parent()
    run_site(Kit(options.kit), read_config(options.config), serves=options.serve, trust=options.trust)


def _review(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy.kits import Kit
    from easyfl_ext.deploy.studies import Studies

    kit = Kit(options.kit)
    if not (kit.settings.exists() or (kit.path / "sent.jsonl").exists()):
        raise ConfigError(f"{kit.path} is neither a site's kit nor its folder.")
    studies, decides = Studies(kit.runs if kit.settings.exists() else kit.path), options.decline is not None
    if options.approve or decides:
        if not options.study:
            raise ConfigError(f"Name the study by its id, which easyfl-ext deploy review {options.kit} shows.")
        studies.find(options.study).decide(status := "declined" if decides else "approved", options.decline or "")
        print(f"Study {options.study} is {status}.")
        return
    listed = [studies.find(options.study)] if options.study else studies.all()
    rows = [[one.id, one.record["keys"]["study"], one.record["time"], one.decision["status"]] for one in listed]
    print(table(["id", "study", "asked", "status"], rows) if rows else "No study has asked this site for approval.")
    for study in (study for study in listed if options.study or study.decision["status"] == "waiting"):
        command = f"easyfl-ext deploy review {options.kit} {study.id}"
        print(f"\n{study.record['text']}\n\nTo decide:\n  {command} --approve\n  {command} --decline REASON")


def _status(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy.kits import Kit
    from easyfl_ext.deploy.status import status_text

    print(status_text(Kit(options.kit)))


def _local(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy.parties import run_local

    show(run_local(read_config(options.config), trust=options.trust))


def _flare_job(options: argparse.Namespace) -> None:
    from easyfl_ext.deploy import flare_job

    folder = Path(options.out).expanduser().absolute()
    flare_job.write_job(read_config(options.config), [name.strip() for name in options.sites.split(",")], folder)
    print(f"The job is in {from_here(folder)}. It holds no code.\n\n{flare_job.NEEDS}")
