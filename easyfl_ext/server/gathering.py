"""Runs a round's cohort and gathers its uploads, leaving out clients that cannot train, drop out or fail."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from easyfl_ext.client.context import Dispatch
from easyfl_ext.client.turn import Outcome
from easyfl_ext.client.upload import Upload, payload_bytes
from easyfl_ext.datasets.finite import first_non_finite
from easyfl_ext.errors import TrainingError
from easyfl_ext.metrics import Metrics
from easyfl_ext.models.weights import Weights, all_finite, named_tensors
from easyfl_ext.seeding import derive_seed, seeded
from easyfl_ext.server.aggregation import Aggregate, Rule
from easyfl_ext.server.federation import Federation

logger = logging.getLogger(__name__)


@dataclass
class Gathered:
    """A round's accepted uploads: their aggregate, and by client their sizes, weights and, if asked for, models."""

    #: The weights that were sent out, from which the updates are measured.
    start: Weights
    aggregate: Aggregate
    sizes: dict[str, int] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    models: dict[str, nn.Module] = field(default_factory=dict)
    #: What came with each of `models`, by the model's id.
    uploads: dict[int, Upload] = field(default_factory=dict)
    metrics: Metrics = field(default_factory=Metrics)
    bytes_up: int = 0
    bytes_down: int = 0


class Gathering:
    """`decompress` is the server's hook, if it has one. With `keeps_models` the uploads are listed, not summed."""

    def __init__(
        self,
        federation: Federation,
        dispatch: Dispatch,
        server_conf: Any,
        decompress: Callable[[nn.Module], nn.Module | None] | None,
        keeps_models: bool,
    ) -> None:
        self._federation, self._dispatch, self._conf = federation, dispatch, server_conf
        self._decompress, self._keeps_models = decompress, keeps_models
        aggregate = Aggregate(dispatch.layout, Rule.of(server_conf), federation.server_device)
        self._gathered = Gathered(dispatch.weights, aggregate)
        self._bad_data: list[str] = []

    def run(self, cids: Sequence[str]) -> Gathered:
        dispatch, gathered = self._dispatch, self._gathered
        cohort = [cid for cid in self._present(cids) if self._can_train(cid)]
        gathered.bytes_down = len(cohort) * (dispatch.model_bytes + payload_bytes(dispatch.broadcast))
        sends_models = self._keeps_models or self._decompress is not None
        repeats = self._conf.rounds - dispatch.round_id
        failures: list[str] = []
        for trained in self._federation.train(dispatch, cohort, gathered.aggregate.rule, sends_models, repeats):
            gathered.aggregate.merge(trained.aggregate)
            for failure in trained.failures:
                logger.warning("Skipped: %s", failure)
            failures += trained.failures
            for outcome in trained.outcomes:
                self._judge(outcome)
        if cohort and not gathered.sizes:
            if len(failures) == len(cohort):
                raise TrainingError(f"Every client of round {dispatch.round_id} failed. The first: {failures[0]}")
            if self._bad_data:
                raise TrainingError(
                    f"No client of round {dispatch.round_id} returned finite weights, and {self._bad_data[0]}. "
                    "Fill in or remove such samples."
                )
            raise TrainingError(
                f"No client of round {dispatch.round_id} returned finite weights: training has diverged. "
                "Try a lower learning rate (client.optimizer.lr), or client.clip_grad."
            )
        if not cohort:
            logger.warning("Round %d has no usable client, so the model stays as it was.", dispatch.round_id)
        return gathered

    def _present(self, cids: Sequence[str]) -> list[str]:
        rate, address = self._conf.dropout_rate, (self._federation.site.seed, self._dispatch.round_id)
        return [cid for cid in cids if not rate or derive_seed(*address, cid, "dropout") / 2**63 >= rate]

    def _can_train(self, cid: str) -> bool:
        size, conf = self._federation.site.data.train.size(cid), self._dispatch.conf
        if size == 0:
            reason = "has no training samples"
        elif conf["drop_last"] and size < conf["batch_size"]:
            reason = f"has fewer samples ({size}) than a batch, and client.drop_last is on"
        elif size == 1 and self._dispatch.has_batch_norm:
            reason = "has one sample, which BatchNorm cannot train on"
        else:
            return True
        self._federation.warn_once(f"Client '{cid}' {reason}. It is skipped and has no weight.")
        return False

    def _judge(self, outcome: Outcome) -> None:
        """Commit a client's upload and its new state together, or drop both."""
        gathered, cid, upload = self._gathered, outcome.cid, outcome.upload
        if upload is None or (upload.model is not None and not self._take_model(cid, upload.model, upload)):
            logger.warning(
                "Client '%s' returned NaN or infinity in round %d. Its upload and its new state are dropped.",
                *(cid, self._dispatch.round_id),
            )
            site = self._federation.site
            if found := first_non_finite(site.data.train.samples(cid), site.objective.tasks_with_gaps):
                self._bad_data.append(f"the data of client '{cid}' holds {found[1]}")
                self._federation.warn_once(f"The likely cause: {self._bad_data[-1]}.")
            return
        self._federation.store.put(cid, outcome.state)
        gathered.sizes[cid], gathered.weights[cid] = upload.size, upload.weight
        gathered.metrics.merge(outcome.metrics)
        gathered.bytes_up += upload.bytes
        for warning in outcome.warnings:
            self._federation.warn_once(warning)

    def _take_model(self, cid: str, model: nn.Module, upload: Upload) -> bool:
        dispatch = self._dispatch
        if self._federation.server_device != "cpu":
            model.to(self._federation.server_device)
        if self._decompress is not None:
            with seeded(self._federation.site.seed, dispatch.round_id, cid, "decompression"):
                restored = self._decompress(model)
            model = model if restored is None else restored
        constants = dispatch.weights.keys() - set(dispatch.layout.sent)
        tensors = [value for name, value in named_tensors(model).items() if name not in constants]
        if not all_finite(tensor.detach() for tensor in tensors if not tensor.is_quantized):
            return False
        if self._keeps_models:
            self._gathered.models[cid], self._gathered.uploads[id(model)] = model, upload
        else:
            upload.update = dispatch.layout.update(model, dispatch.weights)
        self._gathered.aggregate.add(upload)
        return True
