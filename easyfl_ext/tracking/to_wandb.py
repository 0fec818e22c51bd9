"""The `wandb` sink, for Weights & Biases. Its run is not the global one, so a program's own is left alone."""

import hashlib
import inspect
import io
import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from easyfl_ext.config.environment import default_variables
from easyfl_ext.errors import ConfigError, import_extra, suggest
from easyfl_ext.tracking.trackers import TrackedRun, Tracker, register_tracker
from easyfl_ext.types import Tree

#: Arguments of `wandb.init` by which a resume finds its run.
_OURS = ("id", "resume", "reinit", "config")
#: Left to itself, W&B sends the command line, the host, git, the code, the packages, system figures and the console.
_SETTINGS = {
    **dict.fromkeys(
        ("disable_code", "disable_git", "disable_job_creation", "label_disable", "sagemaker_disable"), True
    ),
    **dict.fromkeys(("x_disable_machine_info", "x_disable_meta", "x_disable_stats"), True),
    **dict.fromkeys(("save_code", "sync_tensorboard", "x_save_requirements"), False),
    **dict.fromkeys(("host", "program", "docker", "git_commit", "git_remote_url"), ""),
    "console": "off",
    "capture_loggers": {},
}
#: Arguments that would overrule those settings.
_OVERRULED = ("save_code", "sync_tensorboard", "tensorboard", "monitor_gym", "settings")
_VARIABLES = {"WANDB_ERROR_REPORTING": "false"}


@register_tracker("wandb")
class WandbTracker(Tracker):
    @default_variables(_VARIABLES)
    def __init__(self, **arguments: Any) -> None:
        self._wandb, self._arguments = import_extra("wandb", "wandb"), arguments
        known = [name for name in inspect.signature(self._wandb.init).parameters if name not in _OURS]
        for name in (name for name in arguments if name not in known):
            raise ConfigError(f"tracking.sink_args.wandb has no key '{name}'. {suggest(name, known)}")
        self._settings = arguments.get("settings") or {}
        if not isinstance(self._settings, dict):
            raise ConfigError("tracking.sink_args.wandb.settings must hold keys, as in settings.quiet=true.")
        if arguments.get("mode") not in (None, "online", "offline", "disabled", "shared"):
            raise ConfigError(f"tracking.sink_args.wandb.mode is online, offline or disabled, not {arguments['mode']}.")

    @default_variables(_VARIABLES)
    def start(self, run: TrackedRun) -> str:
        defaults = {"project": "easyfl_ext", "dir": str(run.folder), "name": run.name}
        defaults = {key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ}
        given = {key: value for key, value in self._arguments.items() if key not in _OVERRULED}
        # An id ends in the place where its run lies, as elsewhere it is a new run. An earlier release's names no place.
        place = self._place(defaults)
        run_id = run.id if run.id.endswith(place) or "-" not in run.id else ""
        ours = {"id": run_id or secrets.token_hex(6) + place, "resume": "allow" if run_id else None}
        self._run = self._wandb.init(
            **{"allow_val_change": True, **defaults, **given},
            **ours,
            reinit="create_new",
            config=run.config,
            settings=self._settings | _SETTINGS,
        )
        self._run.define_metric("*", step_metric="round")
        self._step = self._run.step
        return str(self._run.id)

    @default_variables(_VARIABLES)
    def log(self, rows: Sequence[Mapping[str, float]]) -> None:
        for row in rows:
            self._log(dict(row), int(row["round"]))

    @default_variables(_VARIABLES)
    def log_picture(self, tag: str, png: bytes, round_id: int) -> None:
        from PIL import Image

        self._log({"round": round_id, tag: self._wandb.Image(Image.open(io.BytesIO(png)))}, round_id)

    @default_variables(_VARIABLES)
    def finish(self, summary: Tree) -> None:
        self._run.summary.update({"status": summary["status"], **summary["metrics"]})
        self._run.finish(exit_code=int(summary["status"] != "finished"))

    def _place(self, defaults: Tree) -> str:
        chosen = {**defaults, **self._settings, **self._arguments}
        usual = {"base_url": "", "entity": "", "project": "", "mode": "online"}
        parts = [chosen.get(key) or os.environ.get(f"WANDB_{key.upper()}") or usual[key] for key in usual]
        return f"-{hashlib.sha256(repr(parts).encode()).hexdigest()[:6]}"

    def _log(self, values: Mapping[str, object], round_id: int) -> None:
        """W&B drops a step that is behind its own. The charts go by `round`, which is always right."""
        self._step = max(self._step, round_id)
        self._run.log(values, step=self._step)
