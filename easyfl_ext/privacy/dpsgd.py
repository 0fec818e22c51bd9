"""DP-SGD within a client (Abadi et al., 2016, arXiv 1607.00133), on per-sample gradients from Opacus."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.optim import Optimizer

from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config.settings import Settings
from easyfl_ext.conflicts import Combination, Setting
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.samples import Batch
from easyfl_ext.errors import ConfigError, import_extra
from easyfl_ext.inspection import overrides
from easyfl_ext.needs import Need
from easyfl_ext.privacy.steady import SteadyModels, renorm_all_rows
from easyfl_ext.privacy.streams import noise_like, poisson_sample, secret_streams
from easyfl_ext.seeding import seed_globals
from easyfl_ext.tasks.scope import turn_scope
from easyfl_ext.torch_internals import tree_flatten, tree_unflatten
from easyfl_ext.training import gradients_of, loop
from easyfl_ext.training.batches import batch_mover
from easyfl_ext.training.step import Step
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, sum_type

#: Where in the broadcast a turn finds its `key`, its `noise_multiplier` and the `steps` that it was charged for.
TERMS = "privacy/terms"
#: Some samples' summed loss, and for each parameter their gradients, stacked.
Gradients = tuple[Tensor, list[Tensor]]


def steps_an_epoch(sample_rate: float) -> int:
    return round(1 / sample_rate)


def steps_a_turn(client_class: type[BaseClient], conf: Settings) -> int:
    epoch = steps_an_epoch(conf.privacy.sample_rate)
    return sum(conf.local_steps or epochs * epoch for epochs in client_class.run_epochs_calls(conf) if epochs)


def with_dp_sgd(cls: type[BaseClient]) -> type[BaseClient]:
    """The class with DP-SGD behind it. It keeps its name, by which a stored run knows it."""
    bases = (DPSGDClient,) if cls is BaseClient else (cls, DPSGDClient)
    # A run that an earlier release began goes on as it did.
    return type(cls.__name__, bases, {"__module__": cls.__module__, "only_logs": cls.only_logs or predates(3)})


@dataclass
class PoissonBatches:
    """An epoch's batches, with rows for samples. Each takes every sample with probability `rate`, and may be empty."""

    samples: int
    rate: float
    stream: Generator

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(steps_an_epoch(self.rate)):
            rows = torch.tensor(poisson_sample(self.samples, self.rate, self.stream), dtype=torch.long)
            yield rows, rows


def _refuse_raw_use(client: "DPSGDClient", name: str) -> None:
    if client.is_sealed():
        Combination({Setting.SAMPLE_PRIVACY: ""}).require(Need.RAW_DATA, f"{type(client).__name__}'s use of {name}")


def _sealed(name: str, open_in: str | None = None) -> Any:
    """An attribute that would give a training turn's hooks their data without noise."""

    def read(client: "DPSGDClient") -> object:
        if turn_scope().stage != open_in:
            _refuse_raw_use(client, name)
        return vars(client)[name]

    return property(read, lambda client, value: vars(client).__setitem__(name, value))


@dataclass
class _SealedLoader:
    """Stands for a training turn's batches, which DP-SGD draws itself."""

    client: "DPSGDClient"

    def __iter__(self) -> Iterator[Batch]:
        _refuse_raw_use(self.client, "train_loader")
        return iter(BaseClient.load_loader(self.client, self.client.conf))

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse_raw_use(self.client, "train_loader")
        return getattr(BaseClient.load_loader(self.client, self.client.conf), name)


class DPSGDClient(BaseClient):
    """Sees its data only through noisy gradients, so whatever it makes of them is private too."""

    train_data, test_data = _sealed("train_data"), _sealed("test_data", open_in="test_local")

    @property
    def train_loss(self) -> list[float]:
        # A class that lists its calls to run_epochs is given their losses anyway, in its train.
        if not (turn_scope().stage == "train" and overrides(type(self), BaseClient, "run_epochs_calls")):
            _refuse_raw_use(self, "train_loss")
        return vars(self)["train_loss"]

    @train_loss.setter
    def train_loss(self, losses: object) -> None:
        vars(self)["train_loss"] = losses

    def is_sealed(self) -> bool:
        """Other turns upload no weights, and save nothing."""
        return turn_scope().address[3:4] == ("train",) and not self.only_logs

    def load_loader(self, conf: Settings) -> Iterable[Batch]:
        return _SealedLoader(self) if self.is_sealed() else super().load_loader(conf)

    def run_epochs(
        self, optimizer: Optimizer, epochs: int, penalty: Penalty | None = None, tag: str = "train/loss"
    ) -> list[float]:
        if self._global_source.instruction.action == "test":  # Such a turn uploads no weights, and saves nothing.
            return super().run_epochs(optimizer, epochs, penalty, tag)
        terms, options, scope = self.received[TERMS], self.conf.privacy, turn_scope()
        parameters = [own for group in optimizer.param_groups for own in group["params"] if own.requires_grad]
        address = (self.cid, self.conf.round_id, terms["steps"])
        bound_to = parameters if terms["noise_multiplier"] and options.noise_seed is None else []
        sampling, noise = secret_streams(terms["key"], address, bound_to)
        # With dropout masks that anyone can work out, the others' gradients would show whether a sample was taken.
        seed_globals(sampling.bytes(16).hex())
        size, gradients = vars(self)["train_data"].size(self.cid), SampleGradients(self, parameters, options.vectorized)

        def set_gradients(batch: Batch, *_: object) -> Tensor:
            terms["steps"] -= 1
            if terms["steps"] < 0:
                raise ConfigError(
                    "The turn takes more steps than its privacy budget was charged for. "
                    "Let the client's run_epochs_calls list every call to run_epochs, and leave the epochs as they are."
                )
            rows = cast(Tensor, batch[1]).cpu()
            loss, totals = gradients.clipped_sum(rows, options.clip_norm)
            for parameter, total in zip(parameters, totals, strict=True):
                total += noise_like(total, terms["noise_multiplier"] * options.clip_norm, noise)
                parameter.grad = (total / (options.sample_rate * size)).to(parameter.dtype)
            return loss / max(len(rows), 1)

        if "lr" not in scope.metrics:
            scope.metrics.add("lr", optimizer.param_groups[0]["lr"])
        step = Step(self.model, optimizer, set_gradients, self.device, self.conf.clip_grad)
        self._add_step_hooks(step)
        self._add_penalty(step, penalty)
        step.describe = lambda: "DP-SGD's batches differ in size"
        learner = self._learner(tag)
        learner.loader = PoissonBatches(size, options.sample_rate, sampling)
        means = loop.train(step, learner, self.conf, epochs)
        renorm_all_rows(self.model)
        return list(map(float, means))


class SampleGradients:
    """The gradients of a client's loss on each sample alone: many at once by Opacus, or else one by one.

    Whatever a pass changes in the model is undone. An error would tell of the sample that caused it.
    """

    def __init__(self, client: BaseClient, parameters: Sequence[Tensor], vectorized: bool) -> None:
        self._client, self._parameters, model = client, parameters, client.model
        self._data: FederatedDataset = vars(client)["train_data"]
        self._samples, self._move = self._data.samples(client.cid), batch_mover(model, client.device)
        if client.loss_fn is None:
            client.loss_fn = client.load_loss_fn(client.conf)
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._twin: nn.Module | None = None
        if vectorized and all(id(parameter) in names for parameter in parameters):
            # Opacus's hooks go on a copy that shares the weights, so the client's model stays as it is.
            shared = {name: parameter.data for name, parameter in model.named_parameters()}
            self._twin = ModelCopier(model).copy(client.device, shared)
            self._twins = [self._twin.get_parameter(names[id(parameter)]) for parameter in parameters]
            import_extra("opacus", "privacy").GradSampleModule(self._twin, loss_reduction="sum", strict=False)

    def clipped_sum(self, rows: Tensor, limit: float) -> Gradients:
        """A sample whose gradient is not finite adds nothing: a rejected turn would give it away."""
        totals = [torch.zeros_like(own, dtype=sum_type(own.dtype)) for own in self._parameters]
        losses = torch.zeros((), device=totals[0].device)
        renorm_all_rows(self._client.model)
        for loss, gradients in self._in_parts(rows) if len(rows) else ():
            with torch.autocast(totals[0].device.type, enabled=False):
                flat = [own.reshape(len(own), -1).to(total) for own, total in zip(gradients, totals, strict=True)]
                norms = torch.stack([own.norm(dim=1) for own in flat]).norm(dim=0)
                if not (is_finite := norms.isfinite()).all():
                    flat, norms = [own[is_finite] for own in flat], norms[is_finite]
                shares = (limit / norms).clamp(max=1)
                for own, total in zip(flat, totals, strict=True):
                    total += (shares.to(own) @ own).view(total.shape)
            losses += loss
        return losses, totals

    def _in_parts(self, rows: Tensor) -> Iterator[Gradients]:
        models = (self._twin, *vars(self._client).values())
        steady = SteadyModels({own for own in models if isinstance(own, nn.Module)}, unwatched=[self._client])
        for part in rows.split(self._client.conf.batch_size):
            if self._twin is not None:
                found = self.of(part)
                # What one sample wrote into the model may have reached the others of its pass.
                if not steady.undo():
                    yield found
                    continue
            for row in part.split(1):
                found = self.of(row, is_alone=True)
                steady.undo()
                yield found

    def of(self, rows: Tensor, is_alone: bool = False) -> Gradients:
        client, augment = self._client, self._data.augment
        batch = self._move(augment(*self._samples.fetch(rows)) if augment else self._samples.fetch(rows))
        if self._twin is None or is_alone:
            found = gradients_of(loss := client.compute_loss(batch), self._parameters)
            stacks = [found[own][None] if own in found else None for own in self._parameters]
        else:
            loss, stacks = self._by_opacus(self._twin, batch, len(rows))
        pairs = zip(stacks, self._parameters, strict=True)
        return loss.detach(), [own.new_zeros(len(rows), *own.shape) if got is None else got for got, own in pairs]

    def _by_opacus(self, twin: nn.Module, batch: Batch, count: int) -> tuple[Tensor, list[Tensor | None]]:
        client = self._client
        model, loss_fn = client.model, client.loss_fn
        client.model, client.loss_fn = twin, _summed_over_samples(loss_fn, count)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Full backward hook")
                if (loss := client.compute_loss(batch)).requires_grad:
                    loss.backward()
        finally:
            client.model, client.loss_fn = model, loss_fn
        stacks = [getattr(own, "grad_sample", None) for own in self._twins]
        for own in twin.parameters():
            vars(own)["grad_sample"] = own.grad = None
        return loss, stacks


def _summed_over_samples(loss_fn: Callable[..., Tensor], count: int) -> Callable[..., Tensor]:
    """A batch's mean may divide by its number of labels, and so let one sample change the others' gradients."""

    def summed(output: object, target: object) -> Tensor:
        leaves, shape = tree_flatten((output, target))
        parts = [[None] * count if own is None else own.split(1) for own in leaves]
        samples = (tree_unflatten(list(sample), shape) for sample in zip(*parts, strict=True))
        return torch.stack([loss_fn(*sample) for sample in samples]).sum()

    return summed
