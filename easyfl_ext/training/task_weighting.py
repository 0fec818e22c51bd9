"""`client.task_weighting`: methods that weigh the tasks' losses anew on every batch.

Each yields one factor a task, so a step stays one backward pass of one loss, and all else that a client does to a step
applies as ever. What a method learns stays with its client.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor, nn

from easyfl_ext.config.settings import Settings
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.scope import turn_scope
from easyfl_ext.training.gradients import gradients_of, trainable
from easyfl_ext.types import Tree
from easyfl_ext.weights.named import sum_type

MAIN_TAG = "train/loss"
#: What a method keeps, by task and then by name.
Memory = dict[str, dict[str, float]]


class TaskWeighting:
    def __init__(self, rate: float) -> None:
        self.rate, self.was_used = rate, False
        # By the loss's tag, so that a second model, such as Ditto's personal one, has weights of its own.
        self._memories: dict[str, Memory] = {}

    def factors(self, losses: Mapping[str, Tensor], model: nn.Module, memory: Memory) -> dict[str, float]:
        """This batch's factor for each of `losses`. `memory` also has the model's tasks that the batch lacks."""
        raise NotImplementedError

    def weigh(self, losses: Mapping[str, Tensor], model: nn.Module, tag: str) -> Tensor | None:
        """The sum to descend, or None where there is nothing to learn from."""
        self.was_used = True
        values = torch.stack(list(losses.values())).detach()
        # A task without a label in this batch has a loss of zero.
        counts = ((values != 0) & values.isfinite()).tolist()
        present = {task: loss for (task, loss), ok in zip(losses.items(), counts, strict=True) if ok}
        if not (present := {task: loss for task, loss in present.items() if loss.requires_grad}):
            return None
        kept = self._memories.setdefault(tag, {})
        with torch.autocast(values.device.type, enabled=False):
            factors = self.factors(present, model, {task: kept.setdefault(task, {}) for task in losses})
        for task, factor in factors.items() if tag == MAIN_TAG else ():
            turn_scope().metrics.add(f"task_weight/{task}", factor)
        return sum(loss * factors.get(task, 1.0) for task, loss in losses.items())  # type: ignore[return-value]

    def state_dict(self) -> Tree:
        return self._memories

    def load_state_dict(self, state: Tree) -> None:
        self._memories = {tag: {task: dict(own) for task, own in kept.items()} for tag, kept in state.items()}

    def adam_step(self, own: dict[str, float], gradient: float) -> float:
        """The change that Adam, with torch's defaults, makes to one task's number."""
        own["steps"] = own.get("steps", 0) + 1
        own["mean"] = 0.9 * own.get("mean", 0.0) + 0.1 * gradient
        own["square"] = 0.999 * own.get("square", 0.0) + 0.001 * gradient * gradient
        spread = math.sqrt(own["square"] / (1 - 0.999 ** own["steps"]))
        return -self.rate * own["mean"] / (1 - 0.9 ** own["steps"]) / (spread + 1e-8)


class Uncertainty(TaskWeighting):
    """Kendall et al., 2018, arXiv 1705.07115: minimise the sum of exp(-s) L + s, with each task's s learnt from 0."""

    def factors(self, losses: Mapping[str, Tensor], model: nn.Module, memory: Memory) -> dict[str, float]:
        factors = {}
        for task, loss in losses.items():
            own = memory[task]
            factors[task] = math.exp(-own.setdefault("s", 0.0))
            own["s"] += self.adam_step(own, 1 - factors[task] * loss.item())
        return factors


class GradNorm(TaskWeighting):
    """Chen et al., 2018, arXiv 1711.02257: a task that learns slowly gets a larger share of the shared gradient."""

    ASYMMETRY, LEAST_WEIGHT = 1.5, 1e-3

    def factors(self, losses: Mapping[str, Tensor], model: nn.Module, memory: Memory) -> dict[str, float]:
        # A group that MAS has split off takes its tasks' weights along, and they must sum to its own size.
        _rescale(list(memory.values()), len(memory))
        factors = {task: memory[task]["weight"] for task in losses}
        left = {task: abs(loss.item() / memory[task].setdefault("first", loss.item())) for task, loss in losses.items()}
        if len(losses) > 1 and (norms := _shared_norms(losses, model)):
            mean_size, mean_left = fmean(factors[task] * norms[task] for task in losses), fmean(left.values())
            for task in losses:
                own, target = memory[task], mean_size * (left[task] / mean_left) ** self.ASYMMETRY
                excess = factors[task] * norms[task] - target
                change = self.adam_step(own, norms[task] * ((excess > 0) - (excess < 0)))
                own["weight"] = max(own["weight"] + change, self.LEAST_WEIGHT)
            _rescale([memory[task] for task in losses], sum(factors.values()))
        return factors


def _rescale(tasks: Sequence[dict[str, float]], total: float) -> None:
    scale = total / sum(own.setdefault("weight", 1.0) for own in tasks)
    for own in tasks:
        own["weight"] *= scale


def _shared_norms(losses: Mapping[str, Tensor], model: nn.Module) -> dict[str, float]:
    """Each task's gradient norm over the parameters that all these tasks reach. Empty if there are none."""
    by_task = [[None if part is None else part.norm() for part in _gradients(loss, model)] for loss in losses.values()]
    shared = [torch.stack(norms) for norms in zip(*by_task, strict=True) if all(norm is not None for norm in norms)]
    return dict(zip(losses, torch.stack(shared).norm(dim=0).tolist(), strict=True)) if shared else {}


class PCGrad(TaskWeighting):
    """Yu et al., 2020, arXiv 2001.06782: each task's gradient loses what opposes another's.

    A projected gradient is a mix of the original ones, so their inner products are enough to find the factors.
    """

    def __init__(self, rate: float) -> None:
        super().__init__(rate)
        self._order = numpy_generator(*turn_scope().address, "pcgrad")

    def factors(self, losses: Mapping[str, Tensor], model: nn.Module, memory: Memory) -> dict[str, float]:
        if len(losses) == 1:
            return dict.fromkeys(losses, 1.0)
        products, factors = _inner_products(losses, model).numpy(), [0.0] * len(losses)
        for task in range(len(losses)):
            factors[task] += 1
            # The inner products of this task's gradient, as projected so far, with the original ones.
            along = products[task].copy()
            for other in self._order.permutation(len(losses)):
                if other != task and along[other] < 0 < products[other, other]:
                    share = -along[other] / products[other, other]
                    along += share * products[other]
                    factors[other] += float(share)
        return dict(zip(losses, factors, strict=True))


def _inner_products(losses: Mapping[str, Tensor], model: nn.Module) -> Tensor:
    gradients = [_gradients(loss, model) for loss in losses.values()]
    products = torch.zeros(len(losses), len(losses), dtype=torch.float64, device=next(iter(losses.values())).device)
    for parts in zip(*gradients, strict=True):
        if reached := {task: part.flatten() for task, part in enumerate(parts) if part is not None}:
            rows, tasks = torch.stack(list(reached.values())), torch.tensor(list(reached), device=products.device)
            products[tasks[:, None], tasks] += rows @ rows.T
    return products.cpu()


def _gradients(loss: Tensor, model: nn.Module) -> list[Tensor | None]:
    """By trainable parameter, dense and in at least float32. None where the loss does not reach."""
    parameters = trainable(model)
    found = gradients_of(loss, parameters, retain_graph=True)
    return [found[own].to(sum_type(own.dtype)) if own in found else None for own in parameters]


METHODS: dict[str, type[TaskWeighting]] = {"gradnorm": GradNorm, "uncertainty": Uncertainty, "pcgrad": PCGrad}


def weighting_of(conf: Settings) -> TaskWeighting | None:
    """A new client's method, or None under `fixed`."""
    method = METHODS.get(str(getattr(conf, "task_weighting", "")))
    return method(getattr(conf, "task_weighting_lr", 0.025)) if method else None


def weighted(
    total: Tensor, losses: Mapping[str, Tensor], objective: Objective, model: nn.Module, tag: str = MAIN_TAG
) -> Tensor:
    """A batch's `total` with the gradient that the turn's method asks for. Its value stays, so figures compare.

    Args:
        total: The loss under fixed weights.
        losses: Each task's loss.
        objective: Has the tasks' fixed weights.
        model: The model that gave the losses.
        tag: What the loss is logged as.
    """
    if (weighting := turn_scope().task_weighting) is None or not losses:
        return total
    descended = weighting.weigh({task: objective.total({task: loss}) for task, loss in losses.items()}, model, tag)
    return total if descended is None else total.detach() + (descended - descended.detach())


def check_weighting(conf: Settings, objective: Objective) -> None:
    name, choices = conf.task_weighting, ["fixed", *METHODS]
    if name == "fixed":
        return
    if name not in choices:
        raise ConfigError(f"client.task_weighting cannot be '{name}'. {suggest(str(name), choices)}")
    if not objective.is_multi_task:
        raise ConfigError(f"client.task_weighting={name} weighs several tasks, but this run has one. Leave it out.")
    if conf.optimizer.type == "LBFGS":
        raise ConfigError(f"LBFGS needs one fixed loss, which client.task_weighting={name} is not. Use SGD or Adam.")
