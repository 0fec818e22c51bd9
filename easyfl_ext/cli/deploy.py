"""`easyfl-ext deploy`. What it needs of the extras is imported only when one of its commands runs."""

import argparse
from pathlib import Path

from easyfl_ext.cli.arguments import Command, read_config
from easyfl_ext.cli.commands import from_here, show
from easyfl_ext.errors import ConfigError
from easyfl_ext.tracking.console import table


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


COMMANDS: dict[str, Command] = {
    "deploy init": _init,
    "deploy server": _server,
    "deploy site": _site,
    "deploy local": _local,
    "deploy review": _review,
    "deploy status": _status,
    "deploy flare-job": _flare_job,
}
