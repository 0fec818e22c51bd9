"""The `wandb` sink, for Weights & Biases. Its run is not the global one, so a program's own is left alone."""

import inspect
import io
import os
import secrets
from collections.abc import Mapping, Sequence

from easyfl_ext.errors import ConfigError, import_extra, suggest
from easyfl_ext.tracking.trackers import TrackedRun, Tracker, register_tracker
from easyfl_ext.types import Tree

#: Arguments of `wandb.init` by which a resume finds its run.
_OURS = ("id", "resume", "reinit", "config")


@register_tracker("wandb")
class WandbTracker(Tracker):
    def __init__(self, **arguments: object) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._wandb, self._arguments = import_extra("wandb", "wandb"), arguments
        known = [name for name in inspect.signature(self._wandb.init).parameters if name not in _OURS]
        for name in (name for name in arguments if name not in known):
            raise ConfigError(f"tracking.sink_args.wandb has no key '{name}'. {suggest(name, known)}")
        if arguments.get("mode") not in (None, "online", "offline", "disabled", "shared"):
            raise ConfigError(f"tracking.sink_args.wandb.mode is online, offline or disabled, not {arguments['mode']}.")

    def start(self, run: TrackedRun) -> str:
        # Taking over the console would outlast a run that fails, and mingle the runs of a sweep.
        defaults = {"project": "easyfl_ext", "dir": str(run.folder), "name": run.name, "settings": {"console": "off"}}
        defaults = {key: value for key, value in defaults.items() if f"WANDB_{key.upper()}" not in os.environ}
        ours = {"id": run.id or secrets.token_hex(6), "resume": "allow" if run.id else None, "reinit": "create_new"}
        self._run = self._wandb.init(
            **{"allow_val_change": True, **defaults, **self._arguments}, **ours, config=run.config
        )
        self._run.define_metric("*", step_metric="round")
        self._step = self._run.step
        return str(self._run.id)

    def log(self, rows: Sequence[Mapping[str, float]]) -> None:
        for row in rows:
            self._log(dict(row), int(row["round"]))

    def log_picture(self, tag: str, png: bytes, round_id: int) -> None:
        from PIL import Image

        self._log({"round": round_id, tag: self._wandb.Image(Image.open(io.BytesIO(png)))}, round_id)

    def finish(self, summary: Tree) -> None:
        self._run.summary.update({"status": summary["status"], **summary["metrics"]})
        self._run.finish(exit_code=int(summary["status"] != "finished"))

    def _log(self, values: Mapping[str, object], round_id: int) -> None:
        """W&B drops a step that is behind its own. The charts go by `round`, which is always right."""
        self._step = max(self._step, round_id)
        self._run.log(values, step=self._step)
