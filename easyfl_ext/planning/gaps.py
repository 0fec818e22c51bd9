"""Finds the tasks that some samples lack, and which of a model's tensors belong to each."""

import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.missing_tasks import deal_tasks
from easyfl_ext.datasets.samples import TensorSamples, surveyed_rows
from easyfl_ext.errors import ConfigError
from easyfl_ext.planning.choices import is_built_in_data
from easyfl_ext.planning.targets import first_batch, present_tasks
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.decoders import decoder_paths
from easyfl_ext.tasks.gaps import is_filled, is_present, with_gaps
from easyfl_ext.tasks.labels import IGNORED
from easyfl_ext.tasks.nested import Batch, Target, entry, list_tensors
from easyfl_ext.training.batches import move_batch
from easyfl_ext.training.gradients import gradients_of, trainable
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, floating_type, named_tensors

logger = logging.getLogger(__name__)
#: Where a task has other amounts below this, the user must say whether -100 is an amount or a gap.
_NEAR_IGNORED = -50


def with_dealt_tasks(data: DataBundle, names: list[str], conf: DictConfig, seed: int) -> tuple[DataBundle, list[str]]:
    """The data under `data.tasks_per_client`, and the tasks that were dealt."""
    if (each := conf.data.get("tasks_per_client")) is None:
        return data, []
    with seeded(conf.seed, "tasks"):
        y = first_batch(data.train)[1]
    if not isinstance(y, Mapping):
        raise ConfigError("data.tasks_per_client deals several tasks to the clients, and this data has one. Unset it.")
    tasks = names or present_tasks(data, y, names)
    return (data, []) if each >= len(tasks) else (deal_tasks(data, tasks, each, seed), tasks)


def allow_gaps(objective: Objective, data: DataBundle, dealt: list[str], conf: DictConfig) -> None:
    """Let the tasks that some sample lacks pass over it."""
    if dealt and set(dealt) != objective.tasks.keys():
        raise ConfigError("The model lacks some of the tasks that data.tasks_per_client deals. Set client.tasks.")
    tasks, by_nan, by_label, real = objective.tasks, set(dealt), set[str](), set[str]()
    # A built-in data set says itself which of its tasks are optional.
    if objective.is_multi_task and not (is_built_in_data(conf) or predates(3)):
        # By task with amounts, whether any lies near the ignored label.
        label, amounts = conf.data.ignored_label, defaultdict[str, bool](bool)
        # Beside classes, the label is theirs alone: as an amount, 0 or -1 may mean what it says.
        if label is not None and not any(label in task.ignored for task in tasks.values()):
            tasks.update({name: replace(task, ignored=(*task.ignored, label)) for name, task in tasks.items()})
        with seeded(conf.seed, "tasks"):
            for name, target in _targets(data, [name for name, task in tasks.items() if not task.optional]):
                if not is_filled(target).all():
                    by_nan.add(name)
                if (is_filled(target) & ~is_present(target, tasks[name].ignored)).any():
                    by_label.add(name)
                if target.is_floating_point() and not tasks[name].ignored:
                    amounts[name] |= bool(((target < _NEAR_IGNORED) & (target != IGNORED)).any())
        if str(IGNORED) in conf.data.real_values:
            real = set(amounts)
        elif label != IGNORED and (unclear := sorted(name for name in by_label if amounts.get(name))):
            raise ConfigError(
                f"The task '{unclear[0]}' holds -100, and other amounts near it. If that marks a gap, set "
                "data.ignored_label=-100. If it is an amount, set data.real_values=[-100]."
            )
        if lacking := (by_nan | by_label - real) - set(dealt):
            logger.info("Some samples lack %s, and count only in their other tasks.", ", ".join(sorted(lacking)))
    tasks.update({name: with_gaps(tasks[name], name in real) for name in by_nan | by_label - real})


def _targets(data: DataBundle, tasks: Collection[str]) -> Iterator[tuple[str, Tensor]]:
    """Batches of these tasks' targets, from every split."""
    for y in itertools.chain.from_iterable(map(_surveyed, data.distinct_splits())):
        yield from ((name, own) for name in tasks if isinstance(own := entry(y, name), Tensor) and own.numel())


def _surveyed(data: FederatedDataset) -> Iterator[Target]:
    """All the targets that are in memory, or else some of each client's."""
    if not data.size(None):
        return
    source = data.pool if isinstance(data, IndexedDataset) else data.samples()
    while hasattr(source, "base"):
        source = source.base
    if isinstance(source, TensorSamples) and source.decode is None:
        yield source.y
        return
    samples = data.samples()
    for row in surveyed_rows(map(data.size, data.users), len(samples)).split(1):
        # A sample that cannot be read is for the turn that needs it to report, or to skip.
        with suppress(Exception):
            yield samples.fetch(row)[1]


def find_decoders(model: nn.Module, batch: Batch, objective: Objective) -> None:
    """For a model without `decoders`: a task's decoder is the modules that no other task's output depends on."""
    if not any(task.present for task in objective.tasks.values()) or decoder_paths(model):
        return
    trial = ModelCopier(model).copy().eval()
    x, y = move_batch(batch, "cpu", floating_type(trial))[:2]
    try:
        output = objective.call(trial, x, y)
    except Exception as error:
        raise ConfigError(
            "Some clients lack a task, and the model does not show which of its parts are that task's. "
            "Keep them in model.decoders, a ModuleDict by task."
        ) from error
    modules: dict[str, set[str]] = {}
    for task in objective.tasks:
        sums = [part.sum() for part in list_tensors(objective.task_answer(output, task)) if part.requires_grad]
        gradients = gradients_of(torch.stack(sums).sum(), trainable(trial), retain_graph=True) if sums else {}
        modules[task] = {name.rpartition(".")[0] for name, own in trial.named_parameters() if own in gradients}
    users = Counter(module for reached in modules.values() for module in reached)
    for task, reached in modules.items():
        alone = {module for module in reached if users[module] == 1}
        objective.decoders[task] = [name for name in named_tensors(trial) if name.rpartition(".")[0] in alone]


@torch.no_grad()
def has_chained_decoders(model: nn.Module, batch: Batch, objective: Objective) -> bool:
    """Whether some task's answer goes through another task's decoder, which a client without that task then needs."""
    paths = {task: path for task, path in decoder_paths(model).items() if task in objective.tasks}
    if not (paths and objective.tasks_with_gaps):
        return False

    def answers(spoilt: Collection[str], tasks: Collection[str]) -> list[Tensor]:
        trial, prefixes = ModelCopier(model).copy().eval(), tuple(paths[task] for task in spoilt)
        tensors = named_tensors(trial)
        shared = {id(tensor) for name, tensor in tensors.items() if not name.startswith(prefixes)}
        for tensor in tensors.values():
            if id(tensor) not in shared and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        with seeded("decoders"):
            output = objective.call(trial, *move_batch(batch, "cpu", floating_type(trial))[:2])
        return list_tensors([objective.task_answer(output, task) for task in tasks])

    # Any two tasks' places differ in some bit, so a few halvings try every pair.
    for bit, side in itertools.product(range((len(paths) - 1).bit_length()), (0, 1)):
        spoilt = [task for place, task in enumerate(paths) if place >> bit & 1 == side]
        rest = [task for task in objective.tasks if task not in spoilt]
        try:
            if not all(map(torch.equal, answers(spoilt, rest), answers((), rest))):
                return True
        except Exception:  # Such a model cannot be shown to do without a decoder.
            return True
    return False
