"""The names of EasyFL's `BaseClient` that are no part of a turn's stages."""

import numbers
import time
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from torch import Tensor

from easyfl_ext.easyfl.attributes import DATABASE, DISTRIBUTED, REMOTE, Absent, Computed, EasyFLNames
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.tasks.scope import turn_scope

_UPLOAD = "What is uploaded is compressed_model, extras and aggregation_weight, or test_loss and test_accuracy."


class EasyFLClient(EasyFLNames):
    _built_in_test_seconds: float
    is_remote = False
    _sleep_time: float = 0
    _tracker = None
    _is_train = Computed[bool](lambda _: turn_scope().address[-1:] != ("test",))
    sleep_time = Computed[float](lambda client: client._sleep_time)
    test_time = Computed[float](lambda client: client._built_in_test_seconds)

    @cached_property
    def train_accuracy(self) -> list[float]:
        """For a `train` of your own to fill, with a figure an epoch. It is logged as `train/accuracy`."""
        return []

    def simulate_straggler(self) -> None:
        """Wait for the `sleep_time` that `__init__` was given. `pretrain_setup` calls it."""
        if self._sleep_time:
            time.sleep(self._sleep_time)

    run_train = Absent("Override the stages: download, decompression, pre_train, train, post_train and compression.")
    run_test = Absent("Override the stages: download, decompression, pre_test, test and post_test.")
    upload = Absent(_UPLOAD)
    construct_upload_request = Absent(_UPLOAD)
    _upload_holder = Absent(_UPLOAD)
    save_metrics = Absent(DATABASE)
    round_time = Absent(f"A turn's seconds are in train_time. {DISTRIBUTED}")
    profiled = Absent(DISTRIBUTED)
    operate = Absent(REMOTE)
    upload_remotely = Absent(REMOTE)
    start_service = Absent(REMOTE)
    connect_to_server = Absent(REMOTE)
    local_port = Absent(REMOTE)
    _server_addr = Absent(REMOTE)
    _tracker_addr = Absent(REMOTE)
    _server_stub = Absent(REMOTE)


def log_train_accuracy(figures: object, epochs: int, size: int, metrics: Metrics) -> None:
    """A list that is never emptied also holds earlier turns' epochs. What is no number is the subclass's own affair."""
    latest: Sequence[Any] = figures[-epochs:] if isinstance(figures, list | tuple) else [figures]
    are_numbers = all(isinstance(one, numbers.Real) or (isinstance(one, Tensor) and not one.ndim) for one in latest)
    if latest and are_numbers and "train/accuracy" not in metrics:
        metrics.add("train/accuracy", sum(map(float, latest)) / len(latest), size)
