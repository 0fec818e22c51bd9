"""metrics.jsonl and TensorBoard's events. A resume cuts both back to its checkpoint."""

import io
import json
import logging
import os
import struct
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from easyfl_ext.storage.files import to_json, write_atomically, writing
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
EVENTS_PREFIX = "events.out.tfevents."
_LOST = "%s has lost rounds that the checkpoint had seen. They stay missing from it."


class Journal:
    """Opens the logs of a run, cut back to the checkpoint to go on from: its `rounds`, and the `sizes` it noted.

    Unless it `is_timed`, all events bear the time of the start.
    """

    def __init__(
        self, folder: RunFolder, rounds: int, sizes: Mapping[str, int], has_events: bool = True, is_timed: bool = True
    ) -> None:
        started = time.time()
        self._now = time.time if is_timed else lambda: started
        self._folder, self._undone = folder.path, folder.undone
        with writing(self._folder):
            _set_aside_from(rounds, folder)
            self._closed_sizes = _cut_back(list(self._folder.glob(f"{EVENTS_PREFIX}*.easyfl_ext")), sizes)
            self._metrics: BinaryIO = open(folder.metrics, "ab", buffering=0)  # noqa: SIM115 (see close)
            # A new file, as a TensorBoard that is watching has read past the cut. It reads files in order of name.
            name = f"{EVENTS_PREFIX}{int(started)}.{len(sizes):04d}.easyfl_ext"
            self._events = open(self._folder / name, "ab", buffering=0) if has_events else None  # noqa: SIM115
        self._write_event(file_version="brain.Event:2")

    def add_round(self, row: Mapping[str, float]) -> None:
        _append(self._metrics, f"{to_json(row)}\n".encode())
        self._add_scalars(row)

    def amend_round(self, row: Mapping[str, float]) -> None:
        """Add figures to the last round that was logged."""
        path = Path(self._metrics.name)
        with writing(path):
            self._metrics.close()
            lines = _lines_by_round(path)
            logged = json.loads(lines.get(int(row["round"]), "{}"))
            lines[int(row["round"])] = f"{to_json({**logged, **row})}\n".encode()
            write_atomically(path, *lines.values())
            self._metrics = open(path, "ab", buffering=0)  # noqa: SIM115 (see close)
        self._add_scalars({tag: value for tag, value in row.items() if tag == "round" or tag not in logged})

    def forget_repeated(self, rounds: int) -> None:
        """Of the lines that were set aside, keep those alone that the run, now at its end, has not logged again."""
        with writing(self._undone):
            if left := [line for number, line in _lines_by_round(self._undone).items() if number >= rounds]:
                write_atomically(self._undone, *left)
            else:
                self._undone.unlink(missing_ok=True)

    def add_picture(self, tag: str, png: bytes, step: int) -> None:
        width, height = struct.unpack(">II", png[16:24])
        image = Summary.Image(height=height, width=width, colorspace=4, encoded_image_string=png)
        self._write_event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def add_settings(self, settings: Mapping[str, object]) -> None:
        """The run's config by dotted key, for the HParams tab."""
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        shown: Tree = {}
        # A key without a number is left out: as text it would turn the column to text, and hide runs that have one.
        for key, value in settings.items():
            if not isinstance(value, int | float | None):
                shown[key] = str(value)
            elif value is not None and abs(value) <= sys.float_info.max:
                shown[key] = value
        self._write_event(summary=hparams_pb(shown, trial_id=self._folder.name))

    def make_durable(self) -> dict[str, int]:
        """Sync the logs, and return their lengths by file name."""
        sizes = dict(self._closed_sizes)
        for file in filter(None, (self._metrics, self._events)):
            with writing(Path(file.name)):
                os.fsync(file.fileno())
                sizes[Path(file.name).name] = file.tell()
        return sizes

    def close(self) -> None:
        for file in filter(None, (self._metrics, self._events)):
            with suppress(OSError):
                file.close()

    def _add_scalars(self, row: Mapping[str, float]) -> None:
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in row.items() if tag != "round"]
        self._write_event(step=int(row["round"]), summary=Summary(value=scalars))

    def _write_event(self, **fields: object) -> None:
        if self._events is None:
            return
        record = io.BytesIO()
        RecordWriter(record).write(Event(wall_time=self._now(), **fields).SerializeToString())
        _append(self._events, record.getvalue())


def _append(file: BinaryIO, content: bytes) -> None:
    with writing(Path(file.name)):
        while content:
            content = content[file.write(content) :]


def _lines_by_round(path: Path) -> dict[int, bytes]:
    """The lines that are whole."""
    lines = {}
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError, KeyError, TypeError):
            lines[int(json.loads(line)["round"])] = line + b"\n"
    return lines


def _set_aside_from(rounds: int, folder: RunFolder) -> None:
    """Move the lines after the checkpoint to a file of their own, as the resume may never get that far again."""
    lines = _lines_by_round(folder.metrics)
    if later := {number: line for number, line in lines.items() if number >= rounds}:
        undone = _lines_by_round(folder.undone) | later
        write_atomically(folder.undone, *(undone[number] for number in sorted(undone)))
        logger.info("Rounds logged after the checkpoint: %d. %s keeps them meanwhile.", len(later), folder.undone.name)
    kept = [line for number, line in lines.items() if number < rounds]
    if len(kept) < rounds:
        logger.warning(_LOST, folder.metrics)
    if folder.metrics.exists() and folder.metrics.read_bytes() != b"".join(kept):
        write_atomically(folder.metrics, *kept)


def _cut_back(paths: list[Path], sizes: Mapping[str, int]) -> dict[str, int]:
    kept = {}
    for path in paths:
        if path.name not in sizes:
            path.unlink(missing_ok=True)
            continue
        kept[path.name] = min(path.stat().st_size, sizes[path.name])
        if kept[path.name] < sizes[path.name]:
            logger.warning(_LOST, path)
        os.truncate(path, kept[path.name])
    return kept
