"""The client: the stages of a turn, each of which a subclass may override."""

import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easyfl_ext.client.penalty import Penalty
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.config.settings import Settings
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Batch
from easyfl_ext.easyfl.client import EasyFLClient
from easyfl_ext.errors import TrainingError
from easyfl_ext.figures.ledger import settle
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.inspection import is_core, lacks_consent
from easyfl_ext.tasks import CLASSIFICATION, SINGLE, Objective, get_losses
from easyfl_ext.tasks.scope import TurnScope, turn_scope
from easyfl_ext.training import loop, rates
from easyfl_ext.training.batches import batch_mover, is_pair, model_output, sample_count
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.training.fast.replay import Program
from easyfl_ext.training.fast.reused_models import KeptModel
from easyfl_ext.training.optimizers import make_optimizer
from easyfl_ext.training.step import Step, losses_code
from easyfl_ext.training.task_weighting import TaskWeighting, weighted, weighting_of
from easyfl_ext.types import CPU, Device, Tree
from easyfl_ext.weights import Weights, difference, load_weights, named_tensors

STEP_HOOKS = ("pre_step", "post_step", "step_kind")
#: The hooks that can change what a step does.
_BEFORE_STEPS = (
    *("__init__", "download", "decompression", "pre_train", "train", "pretrain_setup", "load_loss_fn", "run_epochs"),
    *("compute_loss", *STEP_HOOKS),
)
#: A zero that can be told by identity from any figure that a `test` sets.
NOT_MEASURED = float("0")
#: From (output, target) to a batch's mean loss.
LossFunction = Callable[..., Tensor]


class BaseClient(EasyFLClient):
    """A client that trains the global model on its own data, as in FedAvg.

    An instance lives for one turn. Whatever a subclass sets on `self` is saved after a training turn and is back,
    after `__init__`, at the next one, unless the class names it in `transient`.
    """

    #: What it needs of a run, beside what its bases do: some `Need`s, or a class method from the config to them.
    needs: ClassVar[Any] = ()
    #: Attributes that are not saved between turns.
    transient: ClassVar[Collection[str]] = ()
    #: Dotted config keys, or whole sections, of this class's own, so that none is taken for a slip.
    config_keys: ClassVar[Collection[str]] = ()
    #: Set it on a mixin whose hooks call `super()`, so that they may stand in front of another class's.
    calls_super: ClassVar[bool] = False
    #: Set it on a class whose `compute_loss` and step hooks only compute with tensors, so that a GPU may replay them.
    replayable: ClassVar[bool] = False
    #: Set it on a class whose hooks call the model and the losses as the base class does, take batches in any memory
    #: layout, and pass losses on unread. It then gets the base class's checks before training, and its fast paths.
    standard_steps: ClassVar[bool] = False
    #: Set it on a class that changes only its model's values and flags, holds no part of the model or the optimiser
    #: past a turn, and uses no open file or changing global. Models are then reused unchecked, and workers forked.
    self_contained: ClassVar[bool] = False
    #: Hooks that this class's own `train` does not call, so that a mixin which relies on one is refused.
    unused_hooks: ClassVar[Collection[str]] = ()
    #: Hooks without which this class would be wrong, so that mixing it with one that leaves them unused is refused.
    needed_hooks: ClassVar[Collection[str]] = ()
    #: Set it on a class that reads its data or its losses outside a step only to log them.
    only_logs: ClassVar[bool] = False
    #: Set it on a class whose `personalize` reads its data or `received`, so that `predict` opens the run.
    personalizes_from_run: ClassVar[bool] = False

    def __init__(
        self,
        cid: str,
        conf: Settings,
        train_data: FederatedDataset,
        test_data: FederatedDataset,
        device: Device,
        sleep_time: float = 0,
        **kwargs: object,
    ) -> None:
        #: The client's id.
        self.cid = cid
        #: The `client` section, with `round_id`, `rounds`, `seed`, `task_id` and the algorithm's own section.
        self.conf = conf
        #: `train_data.loader(batch_size, cid)` gives this client's batches.
        self.train_data = train_data
        self.test_data = test_data
        self.device = device
        #: This turn's own copy of the global model.
        self.model = cast(nn.Module, None)
        #: What was downloaded, and at the end of the turn what is uploaded.
        self.compressed_model = cast(nn.Module, None)
        # Whoever writes a loop over these knows what their batches are.
        self.train_loader = self.test_loader = cast(Iterable[Any], None)
        self.loss_fn = cast(LossFunction, None)
        self.train_loss = []
        self.train_time = 0.0
        self.test_loss = NOT_MEASURED
        #: In percent.
        self.test_accuracy = NOT_MEASURED
        #: A copy of the server's `broadcast`.
        self.received: Tree = {}
        #: Tensors or numbers by name, which the server gets summed over the round's clients.
        self.extras: Tree = {}
        #: This upload's weight in the mean of the parameters: the client's size, or 1 under `equal`.
        self.aggregation_weight = 1.0
        #: The optimiser steps of `run_epochs` in this turn.
        self.steps_taken = 0
        self._objective: Objective | None = turn_scope().objective
        self._global_source = cast(ReceivedModel, None)
        self._test_metrics, self._built_in_test_seconds = Metrics(), 0.0
        self._loss_tag = "train/loss"
        if sleep_time:
            self._sleep_time = sleep_time
        if hasattr(conf, "optimizer") and rates.rate_type(conf) == rates.LR_CUSTOM:
            self._plateau = rates.PlateauSchedule()
        if weighting := weighting_of(conf):
            self._task_weighting = weighting

    @property
    def train_loss(self) -> list[float]:
        """The mean loss of each epoch. Built-in training leaves these on the device until someone asks."""
        losses = vars(self)["train_loss"]
        if type(losses) is list:
            settle(losses)
        return losses

    @train_loss.setter
    def train_loss(self, losses: object) -> None:
        vars(self)["train_loss"] = losses

    @train_loss.deleter
    def train_loss(self) -> None:
        self.train_loss = []

    # What an algorithm declares.

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Settings) -> None:
        """Raise a `ConfigError`, before training starts, if this client cannot work with the model or the config."""

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Settings) -> Collection[str]:
        """The `state_dict` names that stay with each client: kept from turn to turn, and never uploaded."""
        return ()

    @classmethod
    def run_epochs_calls(cls, conf: Settings) -> list[int]:
        """The epochs of each call to `run_epochs` in a turn. DP-SGD and the clock plan by them."""
        return [conf.local_epoch]

    def penalty(self) -> Penalty | None:
        """A proximal and a linear term to add to the loss. Unlike `compute_loss`, it keeps the batched path."""
        return None

    def personalize(self) -> None:
        """Turn `self.model` into this client's own before a personal evaluation. `local_keys` need no such step."""

    def shape_local_parts(self, model: nn.Module) -> None:
        """Give the layers in `local_keys` this client's own shapes. It runs in every turn, before they are restored.

        What it draws is the same each time, and it finds the attributes as `__init__` has left them.
        """

    def answer_question(self, question: str) -> Tree:
        """Tensors or numbers by name, for a server's `ask_clients`. `loss` is answered with `training_loss()`."""
        if question != "loss":
            raise TrainingError(f"The server asks for '{question}'. Give the client an answer_question that knows it.")
        return {"loss": self.training_loss()}

    # The stages, in order.

    def download(self, model: nn.Module) -> None:
        """Take this turn's own copy of the global model."""
        self.compressed_model = model

    def decompression(self) -> None:
        """Set `model` from what was downloaded."""
        self.model = self.compressed_model

    def pre_train(self) -> None:
        """Runs before `train`."""

    def train(self, conf: Settings, device: Device = CPU) -> None:
        """Train `self.model`, and set `train_loss` to the mean loss of each epoch."""
        loss_fn, optimizer = self.pretrain_setup(conf, device)
        if self.loss_fn is None:
            self.loss_fn = loss_fn
        self.train_loss = self.run_epochs(optimizer, conf.local_epoch, self.penalty())

    def post_train(self) -> None:
        """Runs after `train`."""

    def test_local(self) -> None:
        """Under `client.local_test`, evaluate the freshly trained model on the client's test data, as `local/...`."""
        if self.test_data is not None and self.test_data.has_client(self.cid):
            self.test(self.conf, self.device)

    def pre_test(self) -> None:
        """Runs before `test`."""

    def test(self, conf: Settings, device: Device = CPU) -> None:
        """Evaluate `self.model`, and set `test_loss` and `test_accuracy` (in percent)."""
        if self.test_loader is None:
            self.test_loader = self.test_data.loader(conf.test_batch_size, self.cid, shuffle=False)
        objective, started = self._task_objective(conf), time.perf_counter()
        self._put_model_on(device)
        self._test_metrics = evaluate(self.model, self.test_loader, objective, device, self.load_loss_fn(conf))
        figures = objective.figures(self._test_metrics)
        self.test_loss = figures.get("loss", NOT_MEASURED)
        self.test_accuracy = figures.get("accuracy", NOT_MEASURED)
        self._built_in_test_seconds = time.perf_counter() - started

    def post_test(self) -> None:
        """Runs after `test`."""

    def compression(self) -> None:
        """Set `compressed_model`, which is what is uploaded."""
        self.compressed_model = self.model

    def encryption(self) -> None:
        """The last chance to change the upload."""

    def post_upload(self) -> None:
        """Runs after the upload has been captured, so it may delete the models."""

    # The parts of training.

    def pretrain_setup(self, conf: Settings, device: Device) -> tuple[LossFunction, Optimizer]:
        """Put the model in training mode on `device`, and build the loader, the loss and the optimiser."""
        self.simulate_straggler()
        kept = self._put_model_on(device)
        if kept is None or not all(kept.flags()[0]):
            self.model.train()
        if self.train_loader is None:
            self.train_loader = self.load_loader(conf)
        return self.load_loss_fn(conf), self.load_optimizer(conf)

    def load_loss_fn(self, conf: Settings) -> LossFunction:
        """A function of (output, target): by default the weighted sum of the run's task losses."""
        return self._task_objective(conf)

    def load_optimizer(self, conf: Settings) -> Optimizer:
        """A new optimiser for the trainable parameters, as `client.optimizer` describes it."""
        kept = self._keeper_of_model()
        parameters = kept.parameters if kept else self.model.parameters()
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        return make_optimizer(trainable, conf.optimizer, self.scheduled_rate(conf))

    def load_loader(self, conf: Settings) -> Iterable[Batch]:
        """The client's shuffled training batches."""
        # A data set written for EasyFL may have a loader that takes neither.
        options = {name: value for name in ("num_workers", "drop_last") if (value := getattr(conf, name))}
        return self.train_data.loader(conf.batch_size, self.cid, seed=conf.seed, **options)

    def scheduled_rate(self, conf: Settings) -> float:
        """This round's learning rate under `optimizer.lr_type`."""
        kept = self._plateau.rate if hasattr(self, "_plateau") else None
        return float(kept or conf.optimizer.lr * rates.round_factor(conf))

    def step_kind(self) -> Hashable:
        """Runs before each step, and is never replayed. Steps for which it differs may do different things."""
        return None

    def pre_step(self) -> None:
        """Runs before each optimiser step, when the gradients are accumulated, penalised and clipped."""

    def post_step(self) -> None:
        """Runs after each optimiser step."""

    def compute_loss(self, batch: Batch) -> Tensor:
        """The mean loss of a batch (inputs, target), which is already on the device."""
        if self.loss_fn is None:
            self.loss_fn = self.load_loss_fn(self.conf)
        output = model_output(self.model, batch)
        if isinstance(self.loss_fn, Objective) and self.loss_fn.is_multi_task:
            found = self.loss_fn.tracked(output, batch[1], sample_count(batch), turn_scope().metrics, self._loss_tag)
            return weighted(*found, self.loss_fn, self.model, self._loss_tag)
        return self.loss_fn(output, batch[1])

    def run_epochs(
        self, optimizer: Optimizer, epochs: int, penalty: Penalty | None = None, tag: str = "train/loss"
    ) -> list[float]:
        """Minimise `compute_loss` plus `penalty` over `train_loader`. Returns each epoch's mean, logged as `tag`."""
        scope, loss = turn_scope(), self.compute_loss
        outer_tag, self._loss_tag = self._loss_tag, tag
        if "lr" not in scope.metrics:
            scope.metrics.add("lr", optimizer.param_groups[0]["lr"])
        step = Step(self.model, optimizer, lambda batch, *_: loss(batch), self.device, self.conf.clip_grad)
        step.describe = self._describe_steps
        self._add_step_hooks(step)
        if self.loss_fn is self._objective and self.loss_fn is not None and (count := self.loss_fn.single_count):
            step.count = lambda batch: count(batch[1]) if is_pair(batch) else sample_count(batch)
        self._add_penalty(step, penalty)
        means = loop.train(step, self._learner(tag, optimizer), self.conf, epochs)
        self._loss_tag = outer_tag
        return cast(list[float], means) if scope.may_defer else list(map(float, means))

    # What a turn offers.

    def downloaded_model(self) -> nn.Module:
        """A fresh copy of this round's global model, as it was before training."""
        return self._global_source.copy_of_model(turn_scope().lane)

    def parameter_changes(self) -> Weights:
        """w - w_global for each trainable parameter, in at least float32."""
        tensors, start = named_tensors(self.model), self._global_weights()
        return {name: difference(tensors[name], start[name]) for name in self._global_source.layout.parameters}

    def training_loss(self) -> float:
        """The mean loss of `self.model` on all this client's training samples, in evaluation mode."""
        batches = self.train_data.loader(self.conf.test_batch_size, self.cid, shuffle=False)
        objective = self._task_objective(self.conf)
        self._put_model_on(self.device)
        measured = evaluate(self.model, batches, objective, self.device, self.load_loss_fn(self.conf))
        return objective.figures(measured).get("loss", 0.0)

    def batches_on_device(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """A loader's batches as `compute_loss` gets them: on the device, and in the model's type."""
        return map(batch_mover(self.model, self.device), batches)

    def join_group(self, group: str, start: Weights | None = None) -> None:
        """Have this turn's update combined with those of `group` alone. See the server's `combine_groups`.

        The weights `start` take the place of the global ones, in `self.model` and as what the update is measured from.
        """
        source, model = self._global_source, self._global_source.model
        if source.instruction.wants_weights:
            raise TrainingError("join_group needs a server that takes updates, and this one takes whole models.")
        if start is not None:
            model = source.copier.copy(source.device)
            load_weights(model, start)
            load_weights(self.model, start)
        self._global_source = type(source)(replace(source.instruction, group=group), model, source.device)

    def track(self, name: str, value: object) -> None:
        """Log a number under `name`. The round's figure is the mean over the clients that tracked it."""
        if type(value) in (int, bool):
            turn_scope().metrics.add(name, float(cast(int, value)))
        elif (values := torch.as_tensor(value).detach().double()).numel():
            turn_scope().metrics.add(name, values.mean() if isinstance(value, Tensor) else values.mean().item())

    def require_finite(self, tensors: Iterable[Tensor]) -> None:
        """Have the whole turn dropped, as one with a NaN in its upload is, unless these tensors are finite."""
        turn_scope().ledger.require_finite(tensors)

    def _keeper_of_model(self) -> KeptModel | None:
        lane = turn_scope().lane
        return lane.keeper_of(self.model) if lane else None

    def _put_model_on(self, device: Device) -> KeptModel | None:
        """Returns the model's keeper, if it is there already. `to` is slow, and moves a recurrent layer's weights."""
        kept = self._keeper_of_model()
        if kept is None or str(device) != self._global_source.device:
            self.model.to(device)
            return None
        return kept

    def _learner(self, tag: str, optimizer: Optimizer | None = None) -> loop.Learner:
        scope = turn_scope()

        def after_epoch(epoch: loop.Epoch) -> None:
            self.steps_taken += epoch.steps
            self._finish_epoch()
            if optimizer is not None and hasattr(self, "_plateau") and tag == "train/loss":
                loop.follow_plateau(self._plateau, epoch, optimizer, scope)

        return loop.Learner(self.train_loader, scope, tag, after_epoch=after_epoch)

    def _finish_epoch(self) -> None:
        """Runs after each epoch of `run_epochs`."""

    def _adapt_step(self, step: Step) -> None:
        """Give the step of a trainer, such as MAS's, what this client adds to every step."""
        self._add_step_hooks(step)

    def _add_penalty(self, step: Step, penalty: Penalty | None) -> None:
        if penalty:
            step.proximal, step.offsets = penalty.proximal, penalty.offsets(self.model, self._global_weights())

    def _add_step_hooks(self, step: Step) -> None:
        if any(hooks := self._step_hooks()):
            (step.pre_step, step.post_step, step.kind), step.describe = hooks, self._describe_steps

    def _step_hooks(self) -> list[Callable[[], None] | None]:
        """The `STEP_HOOKS`, each where a subclass has written one."""
        return [None if is_core(hook := getattr(self, name)) else hook for name in STEP_HOOKS]

    def _describe_steps(self) -> Program | str:
        cls, objective = type(self), self._objective
        if own := lacks_consent(self, "replayable", ("compute_loss", *STEP_HOOKS)):
            return f"{cls.__name__} has its own {own[0]}, and does not set replayable = True"
        has_own_loss = getattr(self.compute_loss, "__func__", None) is not BaseClient.compute_loss
        losses = losses_code(self._task_objective(self.conf))
        is_plain = not (has_own_loss or any(self._step_hooks()) or self.loss_fn is not objective)
        if is_plain or not lacks_consent(self, "standard_steps", _BEFORE_STEPS):
            settings = {key: value for key, value in self.conf.items() if key not in ("round_id", "optimizer")}
            key = self._loss_tag, (has_own_loss or any(self._step_hooks())) and repr(settings)
            return Program(key, [], losses, owner=self)
        data = [self.train_data, self.test_data, self.train_loader, self.test_loader]
        return Program(self._loss_tag, [self, losses], [], [*data, self._global_source, objective], is_open=True)

    def _global_weights(self) -> Weights:
        if self._global_source is None:
            return {name: value.detach().clone() for name, value in named_tensors(self.model).items()}
        return self._global_source.weights

    def _task_objective(self, conf: Settings) -> Objective:
        if self._objective is not None:
            return self._objective
        if getattr(conf, "task_str", ""):
            return get_losses(conf.task_str, conf.rotate_loss, conf.task_weights)
        return Objective({SINGLE: CLASSIFICATION})


def attach(client: BaseClient, download: ReceivedModel, scope: TurnScope) -> None:
    """Make a new client the one of this turn."""
    client._global_source, scope.adapt_step = download, client._adapt_step
    if isinstance(weighting := getattr(client, "_task_weighting", None), TaskWeighting):
        scope.task_weighting = weighting


def source_of(client: BaseClient) -> ReceivedModel:
    """What the client's update is measured from."""
    return client._global_source


def learner_of(client: BaseClient) -> loop.Learner:
    """A client's part in a loop that trains several."""
    return client._learner("train/loss")


def measured_by(client: BaseClient) -> Metrics:
    """What the built-in `test` last measured."""
    return client._test_metrics


_NO_DATA = cast(FederatedDataset, None)
#: The attributes that each turn sets anew, and that are therefore not saved.
MANAGED_ATTRIBUTES = frozenset(vars(BaseClient("", Settings(), _NO_DATA, _NO_DATA, CPU)))
