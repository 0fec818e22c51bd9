"""What a sweep refuses before its first run starts."""

import json
from contextlib import nullcontext

from omegaconf import OmegaConf

from easyfl_ext.config.comparison import as_typed, default_settings
from easyfl_ext.config.settings import flatten
from easyfl_ext.coordinator import resuming, runs
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.planning.own_code import code_record, code_versions, watching_code
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tools.sweeps.plan import PlannedRun, blaming, masked
from easyfl_ext.types import Tree
from easyfl_ext.version import FORMAT

_WAY_OUT = "Move that folder away, or give this sweep a folder of its own with task_id=NAME."


def check_runs(planned: list[PlannedRun]) -> None:
    """Prepare a run of each setting. Also see that the folders that exist hold these very runs, on this very data.

    Loading data is the costly part, so further seeds are prepared only to compare stored data not yet compared.
    """
    checked_settings, checked_data = set(), set()
    for run in sorted(planned, key=lambda run: not run.is_started):
        with blaming(run.varied):
            setting, data, manifest = _as_key({**run.settings, "seed": None}), "", {}
            if run.is_started:
                manifest = run.folder.read_json(RunFolder.existing(run.folder.path).manifest)
                _check_same_config(run, manifest)
                data = _as_key([run.tree["data"], run.tree["seed"], manifest.get("data"), code_versions(manifest)])
                # What an earlier release was allowed says nothing of a new seed.
                setting += "" if manifest["format"] == FORMAT else " as begun"
            else:
                _refuse_if_used(run)
            if setting not in checked_settings or (data and data not in checked_data):
                _prepare(run, manifest)
                checked_settings.add(setting)
                checked_data.add(data)


def _refuse_if_used(run: PlannedRun) -> None:
    try:
        run.folder.refuse_if_used()
    except ConfigError:
        # Another sweep may have begun it this very moment.
        if not run.is_started:
            raise


def _as_key(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _check_same_config(run: PlannedRun, manifest: Tree) -> None:
    stored = flatten(run.folder.read_config())
    asked = default_settings(stored.get("algorithm", "")) | stored | manifest.get("filled_in", {})
    for key, value in run.settings.items():
        if value != asked.get(key) and key not in resuming.ROUNDING_KEYS:
            has, wants = (as_typed(masked({key: one})[key]) for one in (asked.get(key), value))
            wants = "another" if wants == has else wants
            raise ConfigError(f"{run.folder.path} now has {key}={has}, and the sweep asks for {wants}. {_WAY_OUT}")


def _prepare(run: PlannedRun, manifest: Tree) -> None:
    conf = OmegaConf.create(run.tree)
    as_begun = run.folder.as_begun() if manifest else nullcontext()
    with runs.logged(conf, []), watching_code(conf, run.code), as_begun:
        plan = runs.prepare(conf)
        if not manifest:
            return
        code = code_record(plan)
        for stored in code_versions(manifest):
            if kinds := [kind for kind in code | stored if code.get(kind) != stored.get(kind)]:
                raise ConfigError(f"{run.folder.path} was trained with other code for its {kinds[0]}. {_WAY_OUT}")
        if "data" not in manifest:
            raise DataError(f"{run.folder.checkpoints} is gone or another's, so its data is not known. {_WAY_OUT}")
        try:
            resuming.as_stored(plan, runs.prepare, run.folder)
        except DataError:
            raise DataError(f"The data has changed since {run.folder.path} was run on it. {_WAY_OUT}") from None
