"""Builds a client's optimiser, and takes its steps on buffers that a worker keeps."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from easyfl_ext.config.settings import Settings
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.figures.metrics import Number
from easyfl_ext.torch_internals import foreach_add, foreach_add_, foreach_mul_, foreach_zero_, may_have_step_hooks
from easyfl_ext.types import Tree
from easyfl_ext.weights import ModelCopier

_UNUSUAL_OPTIONS = ("dampening", "maximize", "amsgrad", "differentiable")


def make_optimizer(parameters: Sequence[Tensor], settings: Settings, rate: float) -> Optimizer:
    """The `torch.optim` class that `client.optimizer` names, with its arguments."""
    cls, arguments = getattr(torch.optim, settings.type), dict(getattr(settings, "args", None) or {})
    if cls is SGD:
        arguments = {"momentum": settings.momentum, "nesterov": getattr(settings, "nesterov", False), **arguments}
    # Some classes have no weight decay, and others have one by default, which the config's zero must turn off.
    if cls in (SGD, Adam, AdamW) or settings.weight_decay or "weight_decay" in inspect.signature(cls).parameters:
        arguments = {"weight_decay": settings.weight_decay, **arguments}
    arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in arguments.items()}
    optimizer = cls.__new__(cls)
    # Torch's wrapper around this method imports its compiler, which costs each process seconds.
    vars(optimizer)["add_param_group"] = functools.partial(inspect.unwrap(cls.add_param_group), optimizer)
    optimizer.__init__(parameters, lr=rate, **arguments)
    del optimizer.add_param_group
    return optimizer


def check_optimizer(model: torch.nn.Module, settings: Settings) -> None:
    """Refuse settings that torch would refuse only in the first turn. Unusual ones are tried on a copy of `model`."""
    accepted = list(inspect.signature(getattr(torch.optim, settings.type)).parameters)[2:]
    for name in settings.args:
        if name == "lr":
            raise ConfigError("The rate goes in client.optimizer.lr, where the schedules find it, not in its args.")
        if name not in accepted:
            raise ConfigError(
                f"{settings.type} has no argument client.optimizer.args.{name}. {suggest(name, accepted)}"
            )
    if settings.nesterov and (settings.type != "SGD" or not settings.args.get("momentum", settings.momentum)):
        raise ConfigError("client.optimizer.nesterov needs type SGD and a momentum above 0. For Adam, use type NAdam.")
    if settings.type in ("SGD", "Adam", "AdamW") and not settings.args:
        return
    model = ModelCopier(model).copy()
    sparse = {id(module.weight) for module in model.modules() if getattr(module, "sparse", False) is True}
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        is_sparse = id(parameter) in sparse and settings.type == "SparseAdam"
        parameter.grad = torch.zeros_like(parameter).to_sparse(1) if is_sparse else torch.zeros_like(parameter)
    try:
        make_optimizer(parameters, settings, settings.lr).step(lambda: 0.0)
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        raise ConfigError(f"client.optimizer: {settings.type} cannot train this model so ({error}).") from None


class Buffers:
    """The state and the rates of one optimiser, which stay where they are from turn to turn, as graphs need."""

    def __init__(self) -> None:
        self.state: list[dict[str, Tensor]] = []
        self.rates: list[Tensor] = []


class Updater:
    """Steps any optimiser by its own methods."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        #: Whether gradients of embeddings may stay sparse.
        self.takes_sparse = type(optimizer) not in (Adam, AdamW) and not any(
            group.get("weight_decay") for group in optimizer.param_groups
        )
        self.takes_sparse &= isinstance(optimizer, SGD | torch.optim.Adagrad | torch.optim.SparseAdam) or (
            not type(optimizer).__module__.startswith("torch.")
        )

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def follow_changes(self) -> None:
        """Take up a change to the optimiser's rates or state. It runs between steps, never within a graph."""

    def hand_back_state(self) -> None:
        """Leave the optimiser a state that is its own, which the user's code may keep."""

    def rate(self) -> Number:
        """The first group's rate, in the form in which a step may use it."""
        return self.optimizer.param_groups[0]["lr"]

    def step(self) -> None:
        self.optimizer.step()


class KeptUpdater(Updater):
    """SGD, Adam or AdamW with its state in `buffers`. The optimiser stays an ordinary one, whose `state` holds them.

    `fused` kernels read the rate on the device, so that a schedule needs no new graph. Ordinary steps on such a
    device use them too, or the bits would differ.
    """

    def __init__(self, optimizer: Optimizer, buffers: Buffers, fused: bool) -> None:
        super().__init__(optimizer)
        self._buffers, self._fused, self._filled_rates = buffers, fused, list[float]()
        self.takes_sparse &= not fused
        self.parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not buffers.state:
            buffers.state = [self._new_state(own, group) for group in optimizer.param_groups for own in group["params"]]
            device = self.parameters[0].device
            buffers.rates = [
                torch.zeros((), dtype=torch.float32, device=device) for _ in optimizer.param_groups if fused
            ]
        self._refill()

    @staticmethod
    def suits(optimizer: Optimizer, fused: bool) -> bool:
        """Whether the optimiser's `step` is certain to do what ours does. Adam gains only where it is fused."""
        return (
            (type(optimizer) is SGD or (fused and type(optimizer) in (Adam, AdamW)))
            and "step" not in vars(optimizer)
            and not may_have_step_hooks(optimizer)
            and not any(group.get(name) for group in optimizer.param_groups for name in _UNUSUAL_OPTIONS)
            and not any(isinstance(value, Tensor) for group in optimizer.param_groups for value in group.values())
            and all(group["params"] for group in optimizer.param_groups)
            and not (fused and any(own.is_complex() for group in optimizer.param_groups for own in group["params"]))
        )

    @staticmethod
    def key(optimizer: Optimizer) -> Hashable:
        """All that decides what a step does, but for the rates."""
        return type(optimizer), *(
            (
                tuple(map(id, group["params"])),
                *(repr(group.get(name)) for name in ("momentum", "nesterov", "weight_decay", "betas", "eps")),
                group.get("decoupled_weight_decay"),
            )
            for group in optimizer.param_groups
        )

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def hand_back_state(self) -> None:
        for state in self.optimizer.state.values():
            state.update({name: value.clone() for name, value in state.items() if isinstance(value, Tensor)})

    def follow_changes(self) -> None:
        if not self.optimizer.state and any(self._buffers.state):
            self._refill()
        if self._fused and (rates := [group["lr"] for group in self.optimizer.param_groups]) != self._filled_rates:
            for tensor, rate in zip(self._buffers.rates, rates, strict=True):
                tensor.fill_(rate)
            self._filled_rates = rates

    def rate(self) -> Number:
        return self._buffers.rates[0] if self._fused else super().rate()

    @torch.no_grad()
    def step(self) -> None:
        states = iter(self._buffers.state)
        for place, group in enumerate(self.optimizer.param_groups):
            used = [(own, own.grad, state) for own, state in zip(group["params"], states, strict=False)]
            used = [entry for entry in used if entry[1] is not None]
            if used:
                rate = self._buffers.rates[place] if self._fused else group["lr"]
                update = self._sgd if type(self.optimizer) is SGD else self._adam
                weights, gradients, own_states = map(list, zip(*used, strict=True))
                update(weights, gradients, own_states, group, rate)

    def _sgd(self, weights: list[Tensor], gradients: Any, states: list[Tree], group: Tree, rate: Any) -> None:
        momentum, decay, nesterov = group["momentum"], group["weight_decay"], group["nesterov"]
        if momentum and not states[0]:
            # A hook has turned momentum on.
            for weight, state in zip(weights, states, strict=True):
                state.update(self._new_state(weight, group))
        velocities = [state["momentum_buffer"] for state in states] if momentum else []
        if self._fused:
            options = {"weight_decay": decay, "momentum": momentum, "dampening": 0.0, "nesterov": nesterov}
            sgd(weights, gradients, velocities or [None] * len(weights), fused=True, lr=rate, maximize=False, **options)
            return
        # The operations of torch's own loop, and so its bits, in a few calls.
        if decay:
            gradients = foreach_add(gradients, weights, alpha=decay)
        if momentum:
            foreach_mul_(velocities, momentum)
            foreach_add_(velocities, gradients)
            gradients = foreach_add(gradients, velocities, alpha=momentum) if nesterov else velocities
        foreach_add_(weights, gradients, alpha=-rate)

    def _adam(self, weights: list[Tensor], gradients: list[Tensor], states: list[Tree], group: Tree, rate: Any) -> None:
        first, second, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
        update = adamw if type(self.optimizer) is AdamW or group.get("decoupled_weight_decay") else adam
        (beta1, beta2), options = group["betas"], {name: group[name] for name in ("weight_decay", "eps")}
        options |= {"fused": True, "capturable": True, "amsgrad": False, "maximize": False}
        update(weights, gradients, first, second, [], steps, beta1=beta1, beta2=beta2, lr=rate, **options)

    def _new_state(self, parameter: Tensor, group: Tree) -> dict[str, Tensor]:
        if type(self.optimizer) is SGD:
            return {"momentum_buffer": torch.zeros_like(parameter)} if group["momentum"] else {}
        step = torch.zeros((), dtype=torch.float32, device=parameter.device)
        return {"step": step, "exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}

    @torch.no_grad()
    def _refill(self) -> None:
        """Start from the optimiser's own state, which is zero unless it has stepped before."""
        own_state, blank = self.optimizer.state, []
        for parameter, kept in zip(self.parameters, self._buffers.state, strict=True):
            if kept:
                earlier = own_state[parameter]
                for name, tensor in kept.items():
                    if earlier.get(name) is None:
                        blank.append(tensor)
                    elif earlier[name] is not tensor:
                        tensor.copy_(torch.as_tensor(earlier[name]).to_dense())
                earlier.update(kept)
        if blank:
            foreach_zero_(blank)
