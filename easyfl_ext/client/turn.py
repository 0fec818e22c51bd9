"""A client's turn as a function: (global weights, saved state, data, seed) -> (upload, new state, metrics)."""

import copy
import functools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import nn

from easyfl_ext.client.base import (
    MANAGED_ATTRIBUTES,
    NOT_MEASURED,
    BaseClient,
    attach,
    learner_of,
    measured_by,
    source_of,
)
from easyfl_ext.client.environment import TurnEnvironment
from easyfl_ext.client.local_parts import load_local
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.time_limit import time_limit
from easyfl_ext.client.upload import capture_answer, capture_upload
from easyfl_ext.config.resolve import built_in_section
from easyfl_ext.datasets.samples import list_tensors
from easyfl_ext.easyfl.client import log_train_accuracy
from easyfl_ext.errors import ClientError, ConfigError, DataError, TurnTimeout, blame
from easyfl_ext.figures.ledger import Later, Ledger, settle
from easyfl_ext.figures.metrics import Metrics, prefixed
from easyfl_ext.inspection import is_core, lacks_consent
from easyfl_ext.messages import Reply
from easyfl_ext.seeding import seed_globals
from easyfl_ext.storage.attributes import AttributeKeeper
from easyfl_ext.storage.state_store import Location, SavedState
from easyfl_ext.tasks.measuring import UNTRAINED
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.training import rates
from easyfl_ext.training.fast.lanes import Lane
from easyfl_ext.training.fast.reused_models import KeptModel
from easyfl_ext.training.loop import Learner
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, Weights, snapshot

if TYPE_CHECKING:
    from easyfl_ext.datasets.federated import FederatedDataset

TRAIN_RECORD = ("train_loss", "train_time")


@dataclass
class Outcome:
    """What a turn leaves: its reply, the client's new state, and the uploaded model if the server wants weights."""

    reply: Reply
    state: SavedState | None = None
    model: nn.Module | None = None

    def judged(self, ledger: Ledger) -> "Outcome":
        """Read the turn's ledger. Of a turn that was not finite, nothing is left."""
        ledger.read()
        is_dropped = self.reply.status == "done" and not ledger.is_finite
        return Outcome(Reply(self.reply.cid, "not_finite")) if is_dropped else self


class Turn:
    """One client, made for one turn. Training is `begin`, `train` and `finish`, so that several can train at once.

    A visit only reads or writes the client's state.
    """

    client: BaseClient

    def __init__(
        self,
        runtime: TurnEnvironment,
        download: ReceivedModel,
        cid: str,
        state: SavedState | None,
        lane: Lane | None = None,
        is_visit: bool = False,
    ) -> None:
        self._common, download = download, download.for_client(cid)
        self.runtime, self.download, self.cid, self._state = runtime, download, cid, state
        self._instruction = instruction = download.instruction
        purpose = "visit" if is_visit else instruction.question or instruction.action
        self.scope = TurnScope(
            (runtime.seed, instruction.round_id, cid, purpose, *([instruction.step] if instruction.step else ())),
            objective=runtime.objective,
            avoid_lone_samples=(purpose == "train" or bool(instruction.question)) and download.has_batch_norm,
            min_count=site["min_count"] if (site := built_in_section(instruction.conf, "site")) else 1,
            is_masked=runtime.is_masked,
            channels_last=runtime.uses_channels_last(download),
            mixed_precision=runtime.mixed_precision,
            uses_onednn=runtime.uses_onednn,
            lane=lane,
        )
        # A visit may be on a thread that signals do not reach.
        self._timeout = None if is_visit else runtime.turn_timeout
        self._stage = "__init__"
        self._beside: Tree = {}
        self._kept: KeptModel | None = None
        self._local = download.layout.local

    def run(self, checks_upload: bool = True) -> Outcome:
        """The whole turn. Under `server.on_client_error: skip`, an error becomes the reply."""
        try:
            with self.active():
                if self._instruction.action == "test":
                    return Outcome(self.answer() if self._instruction.question else self.test())
                self.begin()
                self.train()
                return self.finish(checks_upload)
        except (ClientError, DataError) as error:
            if not self.runtime.skips_errors or self.runtime.engine.must_handle(error):
                raise
            return Outcome(Reply(self.cid, "failed", str(error)))

    @contextmanager
    def active(self) -> Iterator[None]:
        """Run a part of the turn, under its scope and its time limit, with errors laid at the client's door."""
        try:
            with self.scope.entered(), time_limit(self._timeout):
                yield
        except (Exception, TurnTimeout) as error:
            raise blame(error, f"Client '{self.cid}'", self._instruction.round_id, self._stage, ClientError) from error

    def wake(self, model: nn.Module | None = None) -> nn.Module:
        """Build the client and restore what it saved. Returns its copy of the global model, with its local parts."""
        runtime, data, is_stacked = self.runtime, self.runtime.device_data, model is not None
        if model is None:
            lane = self.scope.lane
            model = self.download.copy_of_model(lane)
            self._kept = lane.lent[0] if lane and lane.lent else None
        else:
            self.download.fitted(model)
        # No round in the address: what __init__ draws is the same at every turn.
        seed_globals(runtime.seed, self.cid, "init")
        conf = self.download.copy_conf()
        test_data = cast("FederatedDataset", getattr(data, self._instruction.split) or data.test)
        self.client = client = runtime.client_class(self.cid, conf, data.train, test_data, runtime.device)
        if "aggregation_weight" not in vars(client) or "extras" not in vars(client):
            raise TypeError("Its __init__ must call super().__init__(cid, conf, train_data, test_data, device).")
        attach(client, self.download, self.scope)
        references = {"conf": conf, "train_data": data.train, "test_data": test_data, "objective": runtime.objective}
        self._keeper = AttributeKeeper(client, f"client '{self.cid}'", MANAGED_ATTRIBUTES, references, runtime.frozen)
        if runtime.shapes_local_parts:
            self._call("shape_local_parts", model)
            self._local = Layout.of(model.to(runtime.device), client.local_keys(model, conf)).local
        self._stage = "restore"
        if self._state is not None:
            blob = self._state.read(runtime.state_folder) if isinstance(self._state, Location) else self._state
            self._beside = self._keeper.restore(blob, model, runtime.device, runtime.may_unpickle)
            if local := self._beside.get("local"):
                load_local(model, {name: local[name] for name in self._local if name in local}, not is_stacked)
        client.received = copy.deepcopy(self._instruction.broadcast)
        return model

    def begin(self, model: nn.Module | None = None, kept: KeptModel | None = None) -> None:
        """The stages before `train`. A stack brings the client's copy of the global `model`, and what keeps it."""
        self._kept = kept
        self._download(self.wake(model=model))
        self._size = self.runtime.data.train.size(self.cid)
        self.scope.tasks = tuple(tasks) if (tasks := self.runtime.tasks_of(self.cid)) else None
        self._base_weight = 1.0 if self.runtime.weighs_equally else float(self._size)
        self.client.aggregation_weight = self._base_weight
        self._call("pre_train")
        self._keeper.rebind(self.client.model)
        self._stage, self._started = "train", time.perf_counter()

    def train(self) -> None:
        client = self.client
        self.scope.may_defer = _is_standard(client, "train", "run_epochs")
        self._call("train", client.conf, client.device)
        self.scope.may_defer = False

    def join_stack(self, rate: float) -> Learner:
        """In place of `train`: the client's part in a stack's loop."""
        client = self.client
        with self.active():
            self.scope.metrics.add("lr", rate)
            client.train_loader, client.loss_fn = client.load_loader(client.conf), self.runtime.objective
            learner = learner_of(client)
        learner.active, client.train_loss = self.active, learner.means
        return learner

    def finish(self, checks_upload: bool, has_update: bool = True) -> Outcome:
        """The stages after `train`.

        The outcome is complete once the ledger has been read, and counts only if that found everything finite.
        Without `checks_upload`, the caller checks the sum that the upload goes into. Without `has_update`, the
        client's stack holds its update.
        """
        client = self.client
        if not self._defers_losses() and type(losses := vars(client).get("train_loss")) is list:
            settle(losses)
        client.train_time = time.perf_counter() - self._started
        # A fresh address, so that these stages draw the same whichever path did the training.
        seed_globals(*self.scope.address, "finish")
        self._call("post_train")
        self._record_training()
        if client.conf.local_test:
            self._call("test_local")
            data = vars(client)["test_data"]
            size = data.size(self.cid) if data and data.has_client(self.cid) else 1
            measured = self._test_metrics(size)
            figures = self.runtime.objective.figures(measured)
            defined = {tag: value for tag, value in figures.items() if tag not in measured.undefined}
            for tag, value in prefixed("local", defined).items():
                self.scope.metrics.add(tag, value, size)
        trained = client.model
        if self._local:
            self._beside["local"] = snapshot(trained, self._local)
        self._call("compression")
        self._call("encryption")
        self._stage = "upload"
        reply = Reply(self.cid, buffer_weight=self._base_weight, size=self._size, batches=self.scope.batches)
        reply.loaded = self.scope.loaded
        reply.tracked, reply.warnings = self.scope.metrics, self.scope.warnings
        whole = capture_upload(client, reply, self.runtime, source_of(client), self._beside, self._kept, has_update)
        for release in self.scope.after_upload:
            release()
        self._call("post_upload")
        if reply.status != "done":
            return Outcome(Reply(self.cid, reply.status))
        sent = [*reply.update.values(), *list_tensors(reply.extras)] if checks_upload else []
        self.scope.ledger.require_finite([*sent, *self._beside.get("local", {}).values()])
        return Outcome(self._common.complete(reply), self.save(trained), whole)

    def save(self, model: nn.Module | None) -> SavedState | None:
        self._stage = "save"
        return self._keeper.save(model, self._beside)

    def train_record(self) -> Tree:
        """The `train_loss` and `train_time` of the client's last accepted turn, where the run keeps them."""
        return self._beside.setdefault("record", {})

    def test(self) -> Reply:
        """A whole test turn. It saves nothing."""
        self.receive(self._instruction.personal)
        self._call("pre_test")
        self._call("test", self.client.conf, self.client.device)
        self._call("post_test")
        measured = self._test_metrics(getattr(self.runtime.data, self._instruction.split).size(self.cid))
        if self.scope.is_untrained:
            measured.tally(UNTRAINED, torch.ones((), dtype=torch.long))
        self._call("post_upload")
        self.scope.ledger.read()
        return Reply(self.cid, measured=measured, tracked=self.scope.metrics.settled(), warnings=self.scope.warnings)

    def answer(self) -> Reply:
        """A whole turn in which the client only answers a question. It saves nothing."""
        self.receive(personal=False)
        self._stage = "answer_question"
        reply = Reply(self.cid, warnings=self.scope.warnings)
        capture_answer(self.client.answer_question(self._instruction.question), reply)
        self.scope.ledger.read()
        return reply

    def receive(self, personal: bool) -> nn.Module:
        """The model that the client would evaluate."""
        self._download(self.wake())
        if personal:
            is_new = bool(self._local) and "local" not in self._beside
            fresh = self._local_weights() if is_new else {}
            self._call("personalize")
            if is_new:
                # `personalize` may train them, as fine-tuning does.
                tuned = self._local_weights()
                kept = [name for name, weight in fresh.items() if name in tuned and weight.equal(tuned[name])]
                self.scope.is_untrained |= bool(kept) or not fresh
        return self.client.model

    def _local_weights(self) -> Weights:
        parameters = self.client.model.named_parameters()
        return {name: own.detach().clone() for name, own in parameters if own.requires_grad and name in self._local}

    def _defers_losses(self) -> bool:
        """Whether `train_loss` is still the framework's property, which turns losses on the device into numbers."""
        return is_core(getattr(type(self.client).train_loss, "fget", None))

    def _download(self, model: nn.Module) -> None:
        seed_globals(*self.scope.address)
        self._call("download", model)
        self._call("decompression")
        self._keeper.rebind(self.client.model)

    def _call(self, stage: str, *arguments: object) -> None:
        self._stage = self.scope.stage = stage
        getattr(self.client, stage)(*arguments)

    def _record_training(self) -> None:
        """Fill in what a `train` of the user's own has not logged."""
        client, metrics = self.client, self.scope.metrics
        # Not through the property, which would read the ledger.
        reported = vars(client)["train_loss"] if self._defers_losses() else client.train_loss
        losses = [
            _as_number(loss)
            for loss in (reported if isinstance(reported, list | tuple) else [reported])
            if loss is not None
        ]
        if losses:
            self.scope.ledger.then(functools.partial(_log_unless_logged, metrics, losses, self._size))
        if "train_accuracy" in vars(client):
            log_train_accuracy(client.train_accuracy, client.conf.local_epoch, self._size, metrics)
        if "lr" not in metrics:
            metrics.add("lr", client.conf.optimizer.lr * rates.round_factor(client.conf))
        if (
            self.runtime.requires_weighting
            and (weighting := self.scope.task_weighting)
            and not weighting.was_used
            and not _is_standard(client, "train", "compute_loss", "load_loss_fn")
        ):
            raise ConfigError(
                f"client.task_weighting has no effect on {type(client).__name__}, which takes its loss neither "
                "from the built-in compute_loss, with the tasks' own losses, nor from a Trainer. Leave the key out, "
                "or pass your loss through easyfl_ext.training.weighted. If only some turns use it, list it in "
                "config_keys."
            )
        if self.runtime.keeps_train_record:
            self.train_record().update(train_loss=losses, train_time=client.train_time)

    def _test_metrics(self, size: int) -> Metrics:
        """The figures of `test`, where the attributes, which a subclass may have set, have the last word."""
        metrics = measured_by(self.client)
        measured = self.runtime.objective.figures(metrics)
        for tag, value in (("loss", self.client.test_loss), ("accuracy", self.client.test_accuracy)):
            if value is not NOT_MEASURED and value is not None and float(value) != measured.get(tag):
                metrics.discard(tag)
                metrics.add(tag, float(value), size)
        return metrics


def _is_standard(client: BaseClient, *hooks: str) -> bool:
    return all(is_core(getattr(client, hook)) for hook in hooks) or not lacks_consent(client, "standard_steps", hooks)


def _as_number(loss: object) -> float | Later:
    if type(loss) is float or type(loss) is Later:
        return loss
    return float(torch.as_tensor(loss, dtype=torch.float64).detach().mean())


def _log_unless_logged(metrics: Metrics, losses: list[float | Later], size: int) -> None:
    if "train/loss" not in metrics:
        metrics.add("train/loss", sum(map(float, losses)) / len(losses), size)
