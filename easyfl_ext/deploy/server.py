"""A deployed run's server: the simulation's round loop, with real sites behind its transport."""

import logging
import os
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from easyfl_ext.config.resolve import as_tree, built_in_section, leaves_rounds_open, read_layers, resolve
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import Source
from easyfl_ext.conflicts import refuse
from easyfl_ext.coordinator import checks, resuming, runs
from easyfl_ext.coordinator.result import RunResult
from easyfl_ext.coordinator.session import Session
from easyfl_ext.deploy import without_data
from easyfl_ext.deploy.description import model_facts
from easyfl_ext.deploy.handshake import Start, settings_of
from easyfl_ext.deploy.link import Link
from easyfl_ext.deploy.masked_sites import MaskedSites
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.deploy.transport import Agreement, Sites
from easyfl_ext.errors import ConfigError
from easyfl_ext.planning.building import announce, resolve_client_share
from easyfl_ext.planning.choices import choose_classes, problems
from easyfl_ext.planning.encoded import keeps_features
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.site_part import SERVER_KEY
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.storage.checkpoints import CheckpointShelf
from easyfl_ext.storage.files import json_ready
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.vetting import addresses
from easyfl_ext.tracking.console import run_logging
from easyfl_ext.training.numerics import repeatable, resolve_device
from easyfl_ext.transforms.codecs import make_codec
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: What the engine may keep in a run folder before the run has started.
ENGINE_FILES = ("deployment.json", "kits")
#: How long a site has to store the final model: this many seconds, and one more for every so many bytes.
FINISH_SECONDS, FINISH_BYTES_A_SECOND = 30.0, 10**6


def check(conf: Source) -> None:
    """Refuse a config that cannot run on real sites."""
    checks.refuse_at_sites(resolve(conf)[0])


def serve(conf: Source, link: Link, folder: Path | None = None, *, trust: bool = False) -> RunResult:
    """Carry out a run with the sites behind `link`, or go on with the one that the run folder holds."""
    resolved, warnings = resolve(conf)
    checks.refuse_at_sites(resolved)
    asked = _asked(resolved)
    if leaves_rounds_open(read_layers(conf)):
        resolved.server.rounds = None
    if folder is not None:
        place = Path(folder).expanduser().absolute()
        resolved.tracking.log_dir, resolved.task_id = escaped(str(place.parent)), escaped(place.name)
    earlier = RunFolder(Path(resolved.tracking.log_dir) / resolved.task_id)
    if resolved.task_id and earlier.config.exists():
        before = _record(RunFolder.existing(earlier.path))["asked"]
        # Format 2 had no such key.
        before = {"server.secure_aggregation": "auto"} | before
        changes = {key: value for key, value in asked.items() if before.get(key) != value}
        return resume(earlier.path, link, changes | addresses(as_tree(resolved)), trust=trust)
    with runs.logged(resolved, warnings) as log:
        run_folder = RunFolder.reserve(resolved, beside=ENGINE_FILES)
        session = runs.begin(resolved, run_folder, partial(_prepare, link, run_folder.path.name, asked), log)
        _tell_sites(session)
    return RunResult(run_folder, session)


def resume(run_dir: str | os.PathLike[str], link: Link, overrides: Source = None, *, trust: bool = False) -> RunResult:
    """As `easyfl_ext.resume`. A finished run is delivered to the sites that have not got it yet."""
    folder = RunFolder.existing(run_dir, trust)
    _record(folder)
    session = runs.go_on(folder, overrides, partial(_prepare_again, link))
    if session is None and not _untold(folder):
        return runs.open_run(run_dir, trust=trust)
    level = folder.read_config()["tracking"]["log_level"]
    conf = resuming.stored_config(folder, None)[1]
    with run_logging(level), runs.gated_logging(conf), preserved_streams(), folder.as_begun():
        if session is None:
            plan = _prepare_again(link, folder, conf)
            session = Session(plan, folder, CheckpointShelf(folder).final())
            session.driver.run("on_resume")
        _tell_sites(session)
    return RunResult(folder, session)


def _asked(conf: DictConfig) -> Tree:
    placing = ("task_id", "tracking.log_dir")
    return json_ready({key: value for key, value in flatten(as_tree(conf)).items() if key not in placing})


def _record(folder: RunFolder) -> Tree:
    record = folder.read_json(folder.manifest).get(SERVER_KEY)
    if record is None:
        raise ConfigError(f"{folder.path} is not a deployed server's run. Choose another task_id, or another folder.")
    return record


def _prepare(link: Link, name: str, asked: Tree, conf: DictConfig) -> RunPlan:
    refuse(problems(conf))
    _fit_to_sites(conf, link)
    classes = choose_classes(conf)
    resolve_client_share(conf, len(link.sites))
    _tell_of_unsent_keys(conf)
    start = Start(link, conf, name, _choose_masks(conf, len(link.sites)))
    agreement = start.agree(classes[1])
    with repeatable(1, conf.device), preserved_streams():
        plan = without_data.build_plan(conf, classes, agreement)
        start.check_models(model_facts(plan), agreement.members)
        plan.asked = asked
        plan.start()
        _complete(plan, link, None)
    # The checks may have changed how clients weigh.
    agreement.terms.settings["server"] = settings_of(conf)["server"]
    if not set(plan.frozen.initial.values()) <= set(agreement.description.frozen):
        if keeps_features(plan):
            raise ConfigError(
                "Some site has built another frozen encoder than the server, and would keep its features. Give every "
                "party the same model and init_from, or set model_args.cache_features=false."
            )
        logger.warning("Some site has built other frozen weights than the server, so every request carries them.")
    return plan


def _choose_masks(conf: DictConfig, sites: int) -> list[str]:
    """Settle `auto`. Returns what stands in the way of masks."""
    if conf.server.secure_aggregation is False:
        return ["server.secure_aggregation is false."]
    obstacles = checks.against_masks(conf, sites)
    refuse(obstacles if conf.server.secure_aggregation is True else ())
    conf.server.secure_aggregation = not obstacles
    if obstacles:
        logger.info("The run has no masks, so each site must consent. %s", obstacles[0])
    else:
        logger.info("The sites mask what they send, and this server gets only sums.")
    return obstacles


def _prepare_again(link: Link, folder: RunFolder, conf: DictConfig) -> RunPlan:
    manifest, record = folder.read_json(folder.manifest), _record(folder)
    agreement = Agreement.stored(record)
    if as_tree(conf)["metrics"] != folder.read_config()["metrics"]:
        raise ConfigError("metrics cannot change when a deployed run resumes, as the sites have agreed on them.")
    if gone := [site for site in agreement.members if site not in link.sites]:
        raise ConfigError(f"The run has the site '{gone[0]}', which this federation lacks. Use the run's own kit.")
    checks.refuse_at_sites(conf)
    _fit_to_sites(conf, link)
    resuming.check_registrations(conf, manifest, needs_data=False)
    with repeatable(1, conf.device), preserved_streams():
        plan = without_data.build_plan(conf, choose_classes(conf), agreement)
        _complete(plan, link, folder)
    resuming.check_same_run(plan, manifest)
    return plan


def _fit_to_sites(conf: DictConfig, link: Link) -> None:
    make_codec(conf.compression.upload, conf.compression.ratio)
    if (conf.server.min_sites or 0) > len(link.sites):
        raise ConfigError(f"server.min_sites is {conf.server.min_sites}, but there are {len(link.sites)} sites.")
    if conf.test_mode != "test_in_client":
        logger.info("The server has no data, so test_mode is test_in_client: each site evaluates on its held-out rows.")
    if conf.execution.batched is True:
        logger.warning("execution.batched is on, but clients at different sites cannot be stacked.")
    conf.device, conf.test_mode = resolve_device(conf.device), "test_in_client"
    conf.execution.backend, conf.execution.address, conf.execution.batched = "inline", "", False


def _tell_of_unsent_keys(conf: DictConfig) -> None:
    rest = flatten(split(as_tree(conf))[1])
    sections = [name for name in conf if name not in ("server", "execution", "checkpoint", "stop", "tracking")]
    places = [key for key, value in rest.items() if key.partition(".")[0] in sections and os.sep in str(value)]
    if places := [key for key in places if key not in ("task_id", "init_from") and not key.startswith("model_args.")]:
        logger.info("A server sets no path at a site, so each takes %s from its own config.", ", ".join(places))
    if built_in_section(conf, "site") is not None:
        logger.info("Each site takes the section site from its own config. Only deploy local passes this one on.")
    if (attack := built_in_section(conf, "attack")) is not None and attack.type != "none":
        logger.info("The attack runs at the sites whose own config has it. Its success is not measured.")


def _complete(plan: without_data.ServerPlan, link: Link, folder: RunFolder | None) -> None:
    plan.sites = (MaskedSites if plan.agreement.terms.is_masked else Sites)(link, plan.agreement, plan)
    announce(plan)
    checks.complete(plan, folder)


def _untold(folder: RunFolder) -> list[str]:
    told = folder.read_json(folder.told) if folder.told.exists() else {}
    return [site for site in _record(folder)["members"] if told.get(site) != folder.read_summary()["rounds"]]


def _tell_sites(session: Session) -> None:
    folder, sites, rounds = session.folder, session.transport, session.scoreboard.rounds
    assert isinstance(sites, Sites)
    download, untold = session.driver.download(sites.clients("train")), _untold(folder)
    size = sum(tensor.nbytes for tensor in download.instruction.weights.values()) * len(untold)
    told = sites.finish(download, rounds, untold, FINISH_SECONDS + size / FINISH_BYTES_A_SECOND)
    left = [site for site in untold if site not in told]
    folder.write_json(folder.told, {site: rounds for site in _record(folder)["members"] if site not in left})
    if left:
        logger.warning(
            "The final model has not reached %s. Once that is running again: easyfl-ext resume %s",
            *(", ".join(left), folder.path),
        )
