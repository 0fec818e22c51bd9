"""A run's devices: generated, or read from a trace."""

import functools
import hashlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from omegaconf import DictConfig

from easyfl_ext.clock.devices import Devices, Fleet, Profile, generated_devices, sometimes_away
from easyfl_ext.clock.trace import read_trace
from easyfl_ext.config.resolve import as_tree, built_in_section
from easyfl_ext.config.schema import ClockConfig
from easyfl_ext.config.settings import as_settings
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError, DataError, suggest
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.seeding import derive_seed
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
GENERATED = ("equal", "lognormal")
#: Where clients can be away, a round may have to ask each of them whether it is there.
MOST_ASKED = 10_000_000


def make_fleet(plan: RunPlan) -> Fleet:
    conf, section = plan.conf, built_in_section(plan.conf, "clock")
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
    clients = len(plan.data.train.users)
    if has_absences and clients > MOST_ASKED and not predates(3):
        raise ConfigError(
            f"Absences can be simulated for up to {MOST_ASKED:,} clients, and there are {clients:,}. "
            "Lower data.num_of_clients, or leave out clock.away_share and a trace's absences."
        )
    started = int(min(options.over_selection * plan.cohort, clients))
    check_fits(started * ID_BYTES, f"A round that starts {started:,} clients", "Lower clock.over_selection.")
    return Fleet(options, devices, has_absences, digest)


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
