"""metrics.jsonl and TensorBoard's events. Both only grow, so a checkpoint need only note their lengths."""

import io
import logging
import os
import struct
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from easyfl_ext.storage.files import to_json, writing

logger = logging.getLogger(__name__)
EVENTS_PREFIX = "events.out.tfevents."


class Journal:
    """Opens the logs of a run, cut back to `sizes`, the lengths that the checkpoint to go on from has noted."""

    def __init__(self, metrics_path: Path, sizes: Mapping[str, int]) -> None:
        self._folder = metrics_path.parent
        with writing(self._folder):
            self._closed_sizes = _cut_back([metrics_path, *self._folder.glob(f"{EVENTS_PREFIX}*.easyfl_ext")], sizes)
            self._metrics: BinaryIO = open(metrics_path, "ab", buffering=0)  # noqa: SIM115 (see close)
            # A new file, as a TensorBoard that is watching has read past the cut. It reads files in order of name.
            name = f"{EVENTS_PREFIX}{int(time.time())}.{len(self._closed_sizes):04d}.easyfl_ext"
            self._events: BinaryIO = open(self._folder / name, "ab", buffering=0)  # noqa: SIM115 (see close)
        self._write_event(file_version="brain.Event:2")

    def add_round(self, row: Mapping[str, float]) -> None:
        _append(self._metrics, f"{to_json(row)}\n".encode())
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in row.items() if tag != "round"]
        self._write_event(step=int(row["round"]), summary=Summary(value=scalars))

    def add_picture(self, tag: str, png: bytes, step: int) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self._write_event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """The run's config by dotted key, for the HParams tab."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        shown = {key: value if isinstance(value, int | float) else str(value) for key, value in settings.items()}
        self._write_event(summary=hparams_pb(shown, trial_id=self._folder.name))

    def make_durable(self) -> dict[str, int]:
        """Sync the logs, and return their lengths by file name."""
        sizes = dict(self._closed_sizes)
        for file in (self._metrics, self._events):
            with writing(Path(file.name)):
                os.fsync(file.fileno())
                sizes[Path(file.name).name] = file.tell()
        return sizes

    def close(self) -> None:
        for file in (self._metrics, self._events):
            with suppress(OSError):
                file.close()

    def _write_event(self, **fields: Any) -> None:
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=time.time(), **fields).SerializeToString())
        _append(self._events, record.getvalue())


def _append(file: BinaryIO, content: bytes) -> None:
    with writing(Path(file.name)):
        while content:
            content = content[file.write(content) :]


def _cut_back(paths: list[Path], sizes: Mapping[str, int]) -> dict[str, int]:
    kept = {}
    for path in paths:
        if path.name not in sizes:
            path.unlink(missing_ok=True)
        elif not path.exists() or path.stat().st_size < sizes[path.name]:
            logger.warning("%s has lost rounds that the checkpoint had seen. They stay missing from it.", path)
            if path.suffix == ".jsonl" and path.exists():
                os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
        else:
            os.truncate(path, sizes[path.name])
            kept[path.name] = sizes[path.name]
    return kept
