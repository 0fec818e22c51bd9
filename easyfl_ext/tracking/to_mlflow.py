"""The `mlflow` sink. It uses a client of its own, so a program's active MLflow run is left alone."""

import io
import itertools
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from urllib.parse import urlparse

import filelock

from easyfl_ext.config.comparison import as_typed
from easyfl_ext.config.environment import default_variables
from easyfl_ext.config.settings import flatten
from easyfl_ext.errors import import_extra
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tracking.trackers import TrackedRun, Tracker, register_tracker
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}
_VARIABLES = {
    # Both would draw from Python's global random stream while clients train.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
    # MLflow has retired this store, which is used only where the user names a folder.
    "MLFLOW_ALLOW_FILE_STORE": "true",
}


@register_tracker("mlflow")
class MLflowTracker(Tracker):
    @default_variables(_VARIABLES)
    def __init__(self, uri: str = "", experiment: str = "", tags: Mapping[str, object] | None = None) -> None:
        self._mlflow = mlflow = import_extra("mlflow", "mlflow")
        self._uri = str(uri or (mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else ""))
        self._experiment = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "easyfl_ext")
        self._tags = _named(flatten(tags or {}))
        self._is_folder = bool(self._uri) and urlparse(self._uri).scheme in ("", "file")
        if not self._uri or self._uri.startswith(_SQLITE):
            import_extra("alembic", "mlflow")

    @default_variables(_VARIABLES)
    def start(self, run: TrackedRun) -> str:
        # Beside the run, and not in the working folder, so that a resume finds it from anywhere.
        uri = self._uri or f"{_SQLITE}{run.folder.parent / 'mlflow.db'}"
        database = Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None
        # A sweep's workers would all make the tables at once.
        with filelock.FileLock(f"{database}.lock") if database else nullcontext():
            self._client = client = self._mlflow.MlflowClient(uri)
            self._id = run.id if self._exists(run.id) else self._create(run, database)
        # In the order in which they first came, so that a resume gives each tag the name that it had.
        self._series, self._pictures = _Names(are_files=self._is_folder), _Names()
        for row in RunFolder(run.folder).read_history():
            for tag in row:
                self._series[tag]
        client.update_run(self._id, "RUNNING")
        entities, logged = self._mlflow.entities, client.get_run(self._id).data.params
        settings = _named(flatten(run.config))
        params = [entities.Param(key, value) for key, value in settings.items() if key not in logged]
        # MLflow lets no parameter change, so what a resume has changed becomes a tag.
        changed = {key: value for key, value in settings.items() if logged.get(key, value) != value}
        tags = [entities.RunTag(*tag) for tag in {**changed, **self._tags, "run_dir": str(run.folder)}.items()]
        client.log_batch(self._id, params=params, tags=tags, synchronous=True)
        logger.info("MLflow run %s%s.", self._id, f", in {uri}" if database else "")
        return self._id

    @default_variables(_VARIABLES)
    def log(self, rows: Sequence[Mapping[str, float]]) -> None:
        now, metric = int(1000 * time.time()), self._mlflow.entities.Metric
        figures = [(tag, value, int(row["round"])) for row in rows for tag, value in row.items() if tag != "round"]
        metrics = [metric(self._series[tag], float(value), now, step) for tag, value, step in figures]
        self._client.log_batch(self._id, metrics, synchronous=True)

    @default_variables(_VARIABLES)
    def log_picture(self, tag: str, png: bytes, round_id: int) -> None:
        from PIL import Image

        self._client.log_image(self._id, Image.open(io.BytesIO(png)), f"{self._pictures[tag]}/round_{round_id}.png")

    @default_variables(_VARIABLES)
    def finish(self, summary: Tree) -> None:
        self._client.set_terminated(self._id, _STATUSES[summary["status"]])

    def _exists(self, run_id: str) -> bool:
        try:
            return bool(run_id) and self._client.get_run(run_id).info.lifecycle_stage == "active"
        except self._mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def _create(self, run: TrackedRun, database: Path | None) -> str:
        if found := self._client.get_experiment_by_name(self._experiment):
            experiment = found.experiment_id
        else:
            pictures = (database.parent / "mlartifacts").as_uri() if database else None
            experiment = self._client.create_experiment(self._experiment, pictures)
        return str(self._client.create_run(experiment, run_name=run.name).info.run_id)


class _Names(dict[str, str]):
    """MLflow refuses a whole batch for one name with another character, or one that reads as a path's `..`."""

    def __init__(self, are_files: bool = False) -> None:
        self._are_files = are_files

    def __missing__(self, tag: str) -> str:
        parts = (re.sub(r"[^\w.\- ]|^\.|^$", "_", part) for part in str(tag).split("/"))
        plain = "/".join(parts)[:250].rstrip("/")
        flat = plain.replace("/", ".") if self._are_files else plain
        names = itertools.chain([plain, flat], (f"{flat[:240]}-{number}" for number in itertools.count(2)))
        return self.setdefault(tag, next(filter(self._is_free, names)))

    def _is_free(self, name: str) -> bool:
        """Some stores do not tell capitals from small letters, and a file cannot also be a folder."""
        ours, taken = f"{name.lower()}/", [f"{other.lower()}/" for other in self.values()]
        if self._are_files:
            return not any(ours.startswith(other) or other.startswith(ours) for other in taken)
        return ours not in taken


def _named(settings: Tree) -> dict[str, str]:
    names = _Names()
    return {names[key]: as_typed(value) for key, value in settings.items()}
