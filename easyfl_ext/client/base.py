"""The client: the stages of a turn, each of which a subclass may override."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from easyfl_ext.client import schedule
from easyfl_ext.client.batches import autocast, evaluate, local_epochs, moved_batches, sample_count, widened
from easyfl_ext.client.penalty import Penalty
from easyfl_ext.distributed import CPU
from easyfl_ext.metrics import Metrics
from easyfl_ext.models.weights import Weights, difference, named_tensors
from easyfl_ext.scope import turn_scope
from easyfl_ext.tasks import CLASSIFICATION, SINGLE, Objective, get_losses

#: A zero that can be told by identity from any figure that a `test` sets.
NOT_MEASURED = float("0")


class BaseClient:
    """A client that trains the global model on its own data, as in FedAvg.

    An instance lives for one turn. Whatever a subclass sets on `self` is saved after a training turn and is back,
    after `__init__`, at the next one, unless the class names it in `transient`.
    """

    #: Attributes that are not saved between turns.
    transient: ClassVar[Collection[str]] = ()

    def __init__(
        self, cid: str, conf: Any, train_data: Any, test_data: Any, device: Any, sleep_time: float = 0, **kwargs: Any
    ) -> None:
        self.cid = cid
        self.conf = conf
        self.train_data = train_data
        self.test_data = test_data
        self.device = device
        self.model: Any = None
        self.compressed_model: Any = None
        self.train_loader: Any = None
        self.test_loader: Any = None
        self.loss_fn: Any = None
        self.train_loss: Any = []
        self.train_time = 0.0
        self.test_loss = NOT_MEASURED
        self.test_accuracy = NOT_MEASURED
        #: The server's `broadcast`, and tensors or numbers that the server gets summed over the round's clients.
        self.received: dict[str, Any] = {}
        self.extras: dict[str, Any] = {}
        #: This upload's weight in the mean of the parameters: the client's size, or 1 under `equal`.
        self.aggregation_weight = 1.0
        self.steps_taken = 0
        self._objective: Objective | None = turn_scope().objective
        self._global_source: Any = None
        self._test_metrics = Metrics()
        self._loss_tag = "train/loss"
        if hasattr(conf, "optimizer") and schedule.rate_type(conf) == schedule.LR_CUSTOM:
            self._plateau = schedule.PlateauSchedule()

    # What an algorithm declares.

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Any) -> None:
        """Raise a `ConfigError`, before training starts, if this client cannot work with the model or the config."""

    @classmethod
    def local_keys(cls, model: nn.Module, conf: Any) -> Collection[str]:
        """The `state_dict` names that stay with each client: kept from turn to turn, and never uploaded."""
        return ()

    def penalty(self) -> Penalty | None:
        """A proximal and a linear term to add to the loss. Unlike `compute_loss`, it keeps the batched path."""
        return None

    def personalize(self) -> None:
        """Turn `self.model` into this client's own before a personal evaluation. `local_keys` need no such step."""

    # The stages, in order.

    def download(self, model: nn.Module) -> None:
        """Take this turn's own copy of the global model."""
        self.compressed_model = model

    def decompression(self) -> None:
        self.model = self.compressed_model

    def pre_train(self) -> None:
        """Runs before `train`."""

    def train(self, conf: Any, device: Any = CPU) -> None:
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

    def test(self, conf: Any, device: Any = CPU) -> None:
        """Evaluate `self.model`, and set `test_loss` and `test_accuracy` (in percent)."""
        if self.test_loader is None:
            self.test_loader = self.test_data.loader(conf.test_batch_size, self.cid, shuffle=False)
        objective = self._task_objective(conf)
        self._test_metrics = evaluate(
            self.model.to(device), self.test_loader, objective, device, self.load_loss_fn(conf)
        )
        figures = objective.figures(self._test_metrics)
        self.test_loss = figures.get("loss", NOT_MEASURED)
        self.test_accuracy = figures.get("accuracy", NOT_MEASURED)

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

    def pretrain_setup(self, conf: Any, device: Any) -> tuple[Any, Optimizer]:
        """Put the model in training mode on `device`, and build the loader, the loss and the optimiser."""
        self.model.train().to(device)
        if self.train_loader is None:
            self.train_loader = self.load_loader(conf)
        return self.load_loss_fn(conf), self.load_optimizer(conf)

    def load_loss_fn(self, conf: Any) -> Any:
        """A function of (output, target): by default the weighted sum of the run's task losses."""
        return self._task_objective(conf)

    def load_optimizer(self, conf: Any) -> Optimizer:
        settings, rate = conf.optimizer, self.scheduled_rate(conf)
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if settings.type == "SGD":
            return torch.optim.SGD(parameters, rate, settings.momentum, weight_decay=settings.weight_decay)
        return getattr(torch.optim, settings.type)(parameters, rate, weight_decay=settings.weight_decay)

    def load_loader(self, conf: Any) -> Iterable[Any]:
        return self.train_data.loader(
            conf.batch_size, self.cid, seed=conf.seed, num_workers=conf.num_workers, drop_last=conf.drop_last
        )

    def scheduled_rate(self, conf: Any) -> float:
        """This round's learning rate under `optimizer.lr_type`."""
        kept = self._plateau.rate if hasattr(self, "_plateau") else None
        return float(kept or conf.optimizer.lr * schedule.round_factor(conf))

    def compute_loss(self, batch: Any) -> Tensor:
        """The mean loss of a batch (x, y), which is already on the device."""
        if self.loss_fn is None:
            self.loss_fn = self.load_loss_fn(self.conf)
        output = widened(self.model(batch[0]))
        if isinstance(self.loss_fn, Objective) and self.loss_fn.is_multi_task:
            return self.loss_fn.tracked(output, batch[1], sample_count(batch), turn_scope().metrics, self._loss_tag)[0]
        return self.loss_fn(output, batch[1])

    def run_epochs(
        self, optimizer: Optimizer, epochs: int, penalty: Penalty | None = None, tag: str = "train/loss"
    ) -> list[float]:
        """Minimise `compute_loss` plus `penalty` over `train_loader`. Returns each epoch's mean, logged as `tag`."""
        conf, metrics, means = self.conf, turn_scope().metrics, []
        outer_tag, self._loss_tag = self._loss_tag, tag
        add_penalty = penalty.gradient_adder(self.model, self._global_weights()) if penalty else None
        if "lr" not in metrics:
            metrics.add("lr", optimizer.param_groups[0]["lr"])
        for batches in local_epochs(self.train_loader, epochs, conf.local_steps):
            if schedule.has_run_out(conf, optimizer.param_groups[0]["lr"]):
                break
            losses, sizes = [], []
            for batch in moved_batches(batches, self.model, self.device):
                optimizer.zero_grad()
                with autocast(self.device):
                    loss = self.compute_loss(batch)
                if loss.requires_grad:
                    loss.backward()
                if add_penalty:
                    add_penalty()
                if conf.clip_grad:
                    nn.utils.clip_grad_norm_(self.model.parameters(), conf.clip_grad)
                optimizer.step()
                losses.append(loss.detach().reshape(()))
                sizes.append(sample_count(batch))
            if losses:
                # One read an epoch, so that no step waits for the device.
                values = torch.stack(losses).tolist()
                means.append(record_epoch(self, values, sizes, metrics, tag))
                if hasattr(self, "_plateau") and tag == "train/loss":
                    schedule.end_epoch(self._plateau, values, optimizer)
        optimizer.zero_grad()
        self._loss_tag = outer_tag
        return means

    # What a turn offers.

    def downloaded_model(self) -> Any:
        """A fresh copy of this round's global model, as it was before training."""
        return self._global_source.stamp.copy(self.device)

    def parameter_changes(self) -> Weights:
        """w - w_global for each trainable parameter, in at least float32."""
        tensors, start = named_tensors(self.model), self._global_weights()
        return {name: difference(tensors[name], start[name]) for name in self._global_source.layout.parameters}

    def track(self, name: str, value: Any) -> None:
        """Log a number under `name`. The round's figure is the mean over the clients that tracked it."""
        values = torch.as_tensor(value).detach().double()
        if values.numel():
            turn_scope().metrics.add(name, values.mean())

    def _global_weights(self) -> Weights:
        if self._global_source is None:
            return {name: value.detach().clone() for name, value in named_tensors(self.model).items()}
        return self._global_source.weights

    def _task_objective(self, conf: Any) -> Objective:
        if self._objective is not None:
            return self._objective
        if getattr(conf, "task_str", ""):
            return get_losses(conf.task_str, conf.rotate_loss, conf.task_weights)
        return Objective({SINGLE: CLASSIFICATION})


def record_epoch(client: BaseClient, losses: list[float], sizes: list[int], metrics: Metrics, tag: str) -> float:
    """Count an epoch's steps and log its mean loss over samples, which is returned."""
    mean = sum(loss * size for loss, size in zip(losses, sizes, strict=True)) / sum(sizes)
    metrics.add(tag, mean, sum(sizes))
    client.steps_taken += len(losses)
    return mean


#: The attributes that each turn sets anew, and that are therefore not saved.
MANAGED_ATTRIBUTES = frozenset(vars(BaseClient("", None, None, None, CPU)))
