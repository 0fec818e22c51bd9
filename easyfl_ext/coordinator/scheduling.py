"""Chooses a run's schedule and its clock, and refuses what cannot be combined with them."""

import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from omegaconf import DictConfig

from easyfl_ext.clock.devices import Devices, Fleet, Profile, generated_devices, sometimes_away
from easyfl_ext.clock.timing import Clock
from easyfl_ext.clock.trace import read_trace
from easyfl_ext.config.resolve import as_tree, built_in_section, privacy_unit
from easyfl_ext.config.schema import ClockConfig
from easyfl_ext.config.settings import as_settings, escaped
from easyfl_ext.coordinator import privacy
from easyfl_ext.coordinator.session import Session
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.inspection import names_by_class, overrides
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.schedules import AsynchronousServer, Schedule, SynchronousRounds
from easyfl_ext.schedules.asynchronous import AsynchronousRounds
from easyfl_ext.seeding import derive_seed
from easyfl_ext.server.aggregation import Rule
from easyfl_ext.server.base import BaseServer
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
GENERATED = ("equal", "lognormal")
#: Where clients can be away, a round may have to ask each of them whether it is there.
MOST_ASKED = 10_000_000
#: A server's hooks that an asynchronous run cannot call, with what each takes for granted.
SYNCHRONOUS_HOOKS = {
    "selection": "a cohort is chosen together",
    "distribution_to_train": "a cohort trains together",
    "compression": "a cohort downloads one model",
    "decompression": "whole models come back",
    "aggregation": "whole models of one version come back",
    "aggregate": "whole models of one version come back",
    "group_for_download": "a round's uploads are combined group by group",
    "combine_groups": "a round's uploads are combined group by group",
    "restore_architecture": "the architecture can change between rounds",
}


def check(plan: RunPlan) -> None:
    """Runs before training starts."""
    conf = plan.conf
    if issubclass(plan.server_class, AsynchronousServer):
        _check_asynchronous(plan, plan.server_class)
    if (options := built_in_section(conf, "clock")) is None:
        return
    if options.speeds.lower() in GENERATED:
        options.speeds = options.speeds.lower()
    else:
        options.speeds = escaped(str(Path(options.speeds).expanduser().absolute()))
    if options.speeds != "lognormal" and options.spread != ClockConfig.spread:
        logger.warning("clock.spread has no effect without clock.speeds=lognormal.")
    if privacy_unit(conf) == "client" and options.over_selection > 1:
        raise ConfigError(
            "This run cannot be private: under clock.over_selection one client pushes out another, which the "
            "guarantee does not allow for. Use clock.deadline instead."
        )


def make_fleet(plan: RunPlan) -> Fleet | None:
    """The devices of a run that has a clock. A stored run opens without them, and so without its trace file."""
    conf, is_asynchronous = plan.conf, issubclass(plan.server_class, AsynchronousServer)
    section = built_in_section(conf, "clock")
    if section is None and not is_asynchronous:
        return None
    options = as_settings(asdict(ClockConfig()) if section is None else as_tree(section))
    if options.speeds in GENERATED:
        devices, has_absences, digest = generated_devices(options, conf.seed), False, ""
    else:
        profiles, is_by_client = read_trace(options)
        devices = _assigned(profiles, is_by_client, plan.data.train.users, conf)
        has_absences = any(profile.present for profile in profiles.values())
        digest = hashlib.sha256(repr(profiles).encode()).hexdigest()
    if options.away_share:
        if has_absences:
            raise ConfigError(f"{options.speeds} says when its devices are away. Leave out clock.away_share.")
        devices, has_absences = sometimes_away(devices, options, conf.seed), True
    if has_absences and privacy_unit(conf):
        raise ConfigError(
            "This run cannot be private: who is away in a round would depend on how long the others' data took. "
            "Leave out clock.away_share and a trace's absences."
        )
    clients = len(plan.data.train.users)
    if has_absences and clients > MOST_ASKED and not predates(3):
        raise ConfigError(
            f"Absences can be simulated for up to {MOST_ASKED:,} clients, and there are {clients:,}. "
            "Lower data.num_of_clients, or leave out clock.away_share and a trace's absences."
        )
    started = int(min(options.over_selection * plan.cohort, clients))
    check_fits(started * ID_BYTES, f"A round that starts {started:,} clients", "Lower clock.over_selection.")
    return Fleet(options, devices, has_absences, digest)


def schedule(session: Session) -> Schedule:
    federation = session.federation
    if fleet := make_fleet(session.plan):
        federation.clock = clock = Clock(federation, fleet)
        options, digest = fleet.options, fleet.digest
        if digest and federation.schedule_state.setdefault("trace", digest) != digest:
            raise DataError(f"{options.speeds} is not the trace that the run was started on. Restore it.")
        logger.info("Time is simulated (clock.speeds=%s), and logged as clock/seconds.", options.speeds)
        if isinstance(session.server, AsynchronousServer):
            federation.is_asynchronous = True
            return AsynchronousRounds(clock)
    return privacy.schedule(session.plan) if federation.is_private else SynchronousRounds()


def _assigned(profiles: Mapping[str, Profile], is_by_client: bool, clients: Sequence[str], conf: DictConfig) -> Devices:
    if not is_by_client:
        pool = list(profiles.values())
        return functools.partial(_drawn, pool, conf.seed)
    if (missing := next((cid for cid in clients if cid not in profiles), None)) is not None:
        raise DataError(
            f"{conf.clock.speeds} has no row for client '{missing}'. {suggest(missing, profiles)} Add one, or name "
            "the column 'device' to have each client draw one of the rows."
        )
    if len(profiles) > len(clients):
        stray = min(profiles.keys() - set(clients))
        logger.warning("%s has rows for ids that are no clients, such as '%s'.", conf.clock.speeds, stray)
    return profiles.__getitem__


def _drawn(pool: Sequence[Profile], seed: int, cid: str) -> Profile:
    return pool[derive_seed(seed, cid, "device") % len(pool)]


def _check_asynchronous(plan: RunPlan, cls: type[AsynchronousServer]) -> None:
    conf = plan.conf
    if reason := _obstacle(plan, cls):
        raise ConfigError(f"This run cannot be asynchronous: {reason}, or use a synchronous algorithm.")
    if conf.execution.batched is True:
        logger.warning("execution.batched is on, but clients that start from different models cannot be stacked.")
    conf.execution.batched = False
    concurrency = min(cls.concurrency(conf), len(plan.data.train.users))
    section = f" ({conf.algorithm}.concurrency)" if "concurrency" in conf.get(conf.algorithm, ()) else ""
    check_fits(concurrency * ID_BYTES, f"{concurrency:,} clients at once", f"Lower the concurrency{section}.")
    logger.info("%d clients train at once%s, and a round is %d arrivals.", concurrency, section, plan.cohort)


def _obstacle(plan: RunPlan, cls: type[AsynchronousServer]) -> str | None:
    conf, clock, rule = plan.conf, built_in_section(plan.conf, "clock"), Rule.of(plan.conf)
    if privacy_unit(conf):
        return "the privacy accountants count rounds with one cohort each. Leave out privacy"
    if clock is not None and (clock.deadline is not None or clock.over_selection > 1):
        return "no round waits, so none has a deadline or spare clients. Drop clock.deadline and clock.over_selection"
    if plan.adversary and plan.adversary.attack.uses("collude"):
        return f"the attack {conf.attack.type} waits for a round's honest updates. Choose another"
    if hooks := overrides(cls, BaseServer, *SYNCHRONOUS_HOOKS):
        return f"{cls.__name__}.{hooks[0]} assumes that {SYNCHRONOUS_HOOKS[hooks[0]]}. Leave that hook out"
    if cls.keep_uploads:
        return f"{cls.__name__} keeps whole models, which here are of different versions. Drop keep_uploads"
    if any("shift_frozen" in names for names in names_by_class(cls, BaseServer).values()):
        return f"{cls.__name__} changes frozen weights, of which there is only one version. Leave that out"
    size = min(cls.buffer_size(conf), plan.cohort)
    if rule.holds_updates and (smallest := plan.cohort % size or size) < max(2, rule.fewest(smallest)):
        return f"{rule.strategy} compares updates, and a step here may have only {smallest}. Use fedbuff"
    return None
