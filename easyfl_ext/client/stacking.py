"""The batched path: when it is certain to apply, and how turns go through it."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.client.base import STEP_HOOKS, BaseClient, source_of
from easyfl_ext.client.environment import TurnEnvironment
from easyfl_ext.client.penalty import Penalty
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.turn import Turn
from easyfl_ext.config.settings import Settings
from easyfl_ext.errors import first_line
from easyfl_ext.inspection import lacks_consent, overrides
from easyfl_ext.seeding import RandomState, preserved_streams
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.torch_internals import CAN_STACK, Convolution, module_hooks, original_module, version_of
from easyfl_ext.training import rates
from easyfl_ext.training.batches import move_batch
from easyfl_ext.training.fast.lanes import Lane
from easyfl_ext.training.fast.reused_models import Blueprint
from easyfl_ext.training.fast.stacked_factors import StepRule
from easyfl_ext.training.fast.stacked_trainer import ParameterStack, StackedTrainer, StackedUpdates, stack_parameters
from easyfl_ext.training.loop import run_steps
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, floating_type, has_batch_norm

#: Whoever overrides one of these may train in a way that the stack would not follow.
TRAINING_METHODS = (
    *("download", "decompression", "pre_train", "train", "pretrain_setup", "run_epochs", "compute_loss"),
    *("load_loss_fn", "load_optimizer", "load_loader", "scheduled_rate", *STEP_HOOKS),
    *("simulate_straggler", "_sleep_time", "shape_local_parts"),
)
#: Whoever overrides one of these may look at the trained model.
LATER_METHODS = ("post_train", "compression", "encryption", "post_upload")
#: Beyond these, a lone client already keeps a core busy, and stacking only costs memory.
LARGEST_MODEL, LARGEST_BATCH, SMALLEST_COHORT = 1_000_000, 64, 8
TRIAL_STEPS, TRIAL_RATE = 2, 0.01


def config_obstacle(conf: Settings) -> str | None:
    """Why a client with this config must take the ordinary path, if it must."""
    if conf["optimizer"]["type"] != "SGD":
        return f"the optimiser is {conf['optimizer']['type']}, not SGD"
    if conf["optimizer"]["nesterov"] or conf["optimizer"]["args"]:
        return "the optimiser has nesterov or args"
    if conf["virtual_batch_multiplier"] > 1:
        return "client.virtual_batch_multiplier accumulates gradients"
    if conf["optimizer"]["lr_type"] == rates.LR_CUSTOM:
        return "the custom schedule gives each client its own rate"
    return "client.clip_grad needs whole gradients" if conf["clip_grad"] else None


def client_obstacle(client_class: type) -> str | None:
    changed = overrides(client_class, BaseClient, *TRAINING_METHODS)
    return f"{client_class.__name__} overrides {', '.join(changed)}" if changed else None


def lack_of_gain(model: nn.Module, batch_size: int, cohort: int) -> str | None:
    """Why `execution.batched: auto` leaves the batched path off where it would be right."""
    if any(isinstance(module, Convolution) for module in model.modules()):
        return "convolutions gain nothing from stacking"
    if sum(parameter.numel() for parameter in model.parameters()) > LARGEST_MODEL or batch_size > LARGEST_BATCH:
        return "the model or its batches are too large to gain from stacking"
    return f"a round has fewer than {SMALLEST_COHORT} clients" if cohort < SMALLEST_COHORT else None


def model_obstacle(model: nn.Module, objective: Objective, batch: Batch, device: str) -> str | None:
    """Why this model cannot be stacked. It is tried: stacked steps must equal ordinary ones."""
    if not CAN_STACK:
        return "this version of torch hides a model's hooks"
    if objective.is_multi_task:
        return "the model has several tasks"
    if any(isinstance(part, torch.jit.ScriptModule) or original_module(part) is not part for part in model.modules()):
        return "the model is compiled or scripted"
    if has_batch_norm(model):
        return "the model has BatchNorm"
    if any(getattr(module, "sparse", False) is True for module in model.modules()):
        return "the model has sparse gradients"
    if floating_type(model) not in (torch.float32, torch.float64):
        return "the model is in half precision"
    if any(any(module_hooks(module)) for module in model.modules()):
        return "the model has hooks"
    try:
        with preserved_streams():
            return _trial_obstacle(ModelCopier(model), objective, batch, device)
    except Exception as error:
        if "randomness" in str(error):
            return "the model draws random numbers, as dropout does"
        return f"vmap cannot run the model ({first_line(error)[:100]})"


def _trial_obstacle(copier: ModelCopier, objective: Objective, batch: Batch, device: str) -> str | None:
    alone = copier.copy(device).train()
    stacked = stack_parameters(alone, 2, device)
    traces_before = _traces(alone)
    x, y = move_batch(batch, device, floating_type(alone))[:2]
    streams = RandomState()
    for _ in range(TRIAL_STEPS):
        alone.zero_grad()
        objective(objective.call(alone, x, y), y).backward()
        for parameter in alone.parameters():
            if parameter.grad is not None:
                parameter.data.sub_(parameter.grad, alpha=TRIAL_RATE)
    if not streams.is_current():
        return "the model draws random numbers, as dropout does"
    if _traces(alone) != traces_before:
        return "the model's forward changes its own buffers or attributes"
    # With starts, the most weights stay factors, and so the most ways of looking at them show.
    starts = None if predates(3) or device != "cpu" else {name: values[0].clone() for name, values in stacked.items()}
    trainer = StackedTrainer(copier.copy(device), stacked, objective, StepRule(TRIAL_RATE), starts=starts)
    for _ in range(TRIAL_STEPS):
        trainer.take(slice(0, 2), [[(x, y)]] * 2)
    for stack in trainer.updates.stacks.values() if trainer.updates else ():
        stack.settle()
    trainer.close()
    for name, expected in alone.named_parameters():
        if name in stacked and not torch.allclose(stacked[name][1], expected, rtol=1e-4, atol=1e-5):
            return "a stacked step of this model differs from an ordinary one"
    return None


def _traces(model: nn.Module) -> list[object]:
    """Something that changes if a forward pass leaves a mark on the model."""
    plain = [
        (name, len(value) if isinstance(value, list | dict) else value if isinstance(value, int | float) else id(value))
        for module in model.modules()
        for name, value in vars(module).items()
    ]
    return [*plain, *((id(tensor), version_of(tensor)) for tensor in (*model.buffers(), *model.parameters()))]


class NotStackableError(Exception):
    """A client's `__init__` or saved state has changed how it trains."""


def needs_no_models(runtime: TurnEnvironment, download: ReceivedModel) -> bool:
    """Whether all clients start from one model, and nothing on their side looks at it once it is trained."""
    instruction, client_class = download.instruction, runtime.client_class
    return runtime.sums_stacks and not (
        runtime.transforms
        or instruction.wants_weights
        or instruction.group
        or instruction.conf["local_test"]
        or download.by_client
        or download.unsent
        or download.layout.local
        or overrides(client_class, BaseClient, *LATER_METHODS)
        or lacks_consent(client_class, "self_contained", ["penalty"])
    )


def _fits_stack(turn: Turn, is_summed: bool) -> bool:
    client = turn.client
    return (
        client.conf == turn.download.instruction.conf
        and client.train_data is turn.runtime.device_data.train
        and client.train_loader is None
        and client.loss_fn is None
        and not any(name in vars(client) for name in TRAINING_METHODS)
        and not (is_summed and (source_of(client) is not turn.download or vars(client).keys() & LATER_METHODS))
    )


def in_stack_order(turns: Sequence[Turn]) -> list[Turn]:
    """In order of size, clients with equal batches are neighbours at every step."""
    return sorted(turns, key=lambda turn: -turn.runtime.data.train.size(turn.cid))


def train_together(turns: Sequence[Turn], lane: Lane, is_summed: bool) -> StackedUpdates | None:
    """Take turns, which are `in_stack_order` and share a ledger, to the end of their `train` stage.

    Their models are rows of one stack. If `is_summed`, they share one that stays as it is, and their updates are
    returned instead.
    """
    runtime, download = turns[0].runtime, turns[0].download
    rows = [0] * len(turns) if is_summed else list(range(len(turns)))
    bench, penalties = ParameterStack.of(lane, cast(Blueprint, download.blueprint), rows[-1] + 1), []
    for row, turn in zip(rows, turns, strict=True):
        with turn.active():
            turn.begin(bench.models[row], bench.kept[row] if bench.kept else None)
            if not (bench.kept and all(bench.kept[row].flags()[0])):
                turn.client.model.train()
            penalties.append(turn.client.penalty() or Penalty())
    conf, proximal = turns[0].client.conf, penalties[0].proximal
    if obstacle := config_obstacle(conf):
        raise NotStackableError(obstacle)
    if not all(_fits_stack(turn, is_summed) for turn in turns) or any(own.proximal != proximal for own in penalties):
        raise NotStackableError("a client has its own config, loader, loss or proximal term")
    rate, optimizer = turns[0].client.scheduled_rate(conf), conf.optimizer
    rule = StepRule(rate, optimizer.momentum, optimizer.weight_decay + proximal, proximal if is_summed else 0.0)
    offsets: list[dict[str, Tensor | None]]
    if is_summed:
        starts = {name: values[0] for name, values in bench.values.items()}
        stacked = {name: start.new_empty(len(turns), *start.shape) for name, start in starts.items()}
        offsets = [
            {name: term.to(starts[name]) for name, term in own.linear.items() if name in starts} for own in penalties
        ]
    else:
        starts, stacked = None, {name: values[: len(turns)] for name, values in bench.values.items()}
        offsets = [
            {name: penalty.offset(name, turn.download.weights[name]) for name in stacked}
            for turn, penalty in zip(turns, penalties, strict=True)
        ]
    # A server may send each client weights of its own.
    differing = stacked if any(turn.download is not download for turn in turns) else download.layout.local
    trainer = StackedTrainer(bench.template, stacked, runtime.objective, rule, offsets, differing, lane, starts)
    del offsets
    trainer.replay_on(bench, turns[0].scope)
    updates = trainer.updates
    run_steps(trainer, [turn.join_stack(rate) for turn in turns], conf, conf.local_epoch)
    return updates
