"""What a few samples show of a model and its loss before a private run. The guarantee needs only `opacus_obstacle`."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from easyfl_ext.client import BaseClient
from easyfl_ext.datasets.samples import Batch
from easyfl_ext.inspection import is_built_in, lacks_consent, overrides
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.privacy.dpsgd import SampleGradients
from easyfl_ext.privacy.steady import SteadyModels, renorming
from easyfl_ext.seeding import seeded
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.torch_internals import tree_flatten
from easyfl_ext.training import gradients_of, trainable
from easyfl_ext.training.batches import batch_mover, model_output
from easyfl_ext.version import predates
from easyfl_ext.weights import ModelCopier, named_tensors

#: Gradients are compared at about this many places, and may differ by this share, as bfloat16's do.
PLACES, TOLERANCE = 200_000, 0.05
#: How many samples the model is tried on, and at most how many the loss.
TRIAL_SAMPLES, LOSS_SAMPLES = 4, 32


@contextmanager
def _trial(
    plan: RunPlan, samples: int, cls: type[BaseClient] = BaseClient, objective: Objective | None = None
) -> Iterator[tuple[BaseClient, torch.Tensor]]:
    """A client with a copy of the model, and rows from all over its data."""
    train, objective = plan.data.train, objective or plan.objective
    cid = max(itertools.islice(train.users, 100), key=lambda cid: min(train.size(cid), samples))
    size = train.size(cid)
    with TurnScope((), objective=objective).entered(), seeded(plan.conf.seed, "trial"):
        client = cls(cid, plan.client_conf, train, train, "cpu")
        client.model = ModelCopier(plan.model).copy().train()
        yield client, torch.linspace(0, size - 1, min(size, samples), dtype=torch.float64).long()


def _can_try(plan: RunPlan) -> bool:
    """A deployed server has no samples, and a run that an earlier release began must go on."""
    return plan.sites is None and not predates(3)


def changed_by_forward(plan: RunPlan) -> list[str]:
    # A user's own loop may call the model in another way. What it changes is kept from the global model all the same.
    if _can_try(plan):
        with suppress(Exception), _trial(plan, TRIAL_SAMPLES) as trial:
            return _changed_by_forward(*trial)
    return []


def couples_samples(plan: RunPlan) -> bool:
    cls, objective, samples = (
        plan.client_class,
        plan.objective,
        min(plan.conf.client.batch_size, LOSS_SAMPLES),
    )
    if not _can_try(plan):
        return False
    if unknown := lacks_consent(cls, "standard_steps", ("compute_loss", "load_loss_fn")):
        # It may need what only a turn has. Then the tasks' losses are tried in its place.
        with suppress(Exception), _trial(plan, samples, cls) as (client, rows):
            if "compute_loss" not in unknown:  # One such as FedSAM's is meant for single samples.
                vars(client)["compute_loss"] = partial(BaseClient.compute_loss, client)
            return _couples_samples(client, rows, has_several_tasks=objective.is_multi_task)
    names = [name for name, task in objective.tasks.items() if not is_built_in(task.loss)]
    for name in names or ([] if is_built_in(type(plan.model)) else list(objective.tasks)[:1]):
        alone = replace(objective, tasks={name: objective.tasks[name]})
        with suppress(Exception), _trial(plan, samples, objective=alone) as trial:
            if _couples_samples(*trial):
                return True
    return False


def opacus_obstacle(plan: RunPlan) -> str | None:
    if overrides(plan.client_class, BaseClient, "compute_loss"):
        return f"{plan.client_class.__name__} has its own compute_loss"
    if plan.conf.execution.mixed_precision:
        return "execution.mixed_precision is on"
    if plan.objective.takes_model_loss:
        return "the model gives one loss for its whole batch"
    with _trial(plan, TRIAL_SAMPLES) as (client, rows):
        if client.train_data.samples(client.cid).is_ragged:
            return "a batch's padding might let one sample change the others' gradients"
        if len(rows) < 2:
            return "the clients have too few samples"
        # The first rows, as a stored run was tried on.
        return _opacus_obstacle(client, torch.arange(len(rows)))


def _batch(client: BaseClient, rows: Tensor) -> Batch:
    return batch_mover(client.model, client.device)(client.train_data.samples(client.cid).fetch(rows))


def _changed_by_forward(client: BaseClient, rows: Tensor) -> list[str]:
    """The parameters and stored buffers that a pass in training changes, other than by `max_norm`."""
    model, steady = client.model, SteadyModels([client.model])
    model_output(model, _batch(client, rows))
    renormed = {layer.weight for layer in renorming(model)}
    stored = {name for name, own in named_tensors(model).items() if own not in renormed}
    return [name for name in steady.undo() if name in stored]


def _couples_samples(client: BaseClient, rows: Tensor, has_several_tasks: bool = False) -> bool:
    """Whether a batch's gradient is something else than the sum of its samples' own, as under Cox's loss.

    A mean may divide by its number of labels, so samples that have several labels may weigh differently.
    """
    client.model.eval()
    gradient = _gradient_of(client)
    if not (whole := gradient(rows)).any():
        return False
    try:
        alone = torch.stack([gradient(row) for row in rows.split(1)])
    except Exception:
        return True
    if not (is_finite := alone.isfinite().all(1)).any() or not alone[is_finite].any():
        return bool(whole.isfinite().all())
    # DP-SGD leaves out a sample whose gradient is not finite.
    rows, alone = rows[is_finite], alone[is_finite]
    whole, again = gradient(rows), gradient(rows)
    # Padding, the tasks' several means, or chance could explain any other difference.
    is_ragged = client.train_data.samples(client.cid).is_ragged
    if is_ragged or has_several_tasks or not torch.allclose(whole, again, 1e-3, 1e-9):
        return False
    labels = [own for own in tree_flatten(_batch(client, rows)[1])[0] if isinstance(own, Tensor)]
    has_one_label = bool(labels) and all(own.numel() == len(rows) for own in labels)
    parts = (alone.sum(0, keepdim=True) if has_one_label else alone).T
    nearest = parts @ torch.linalg.lstsq(parts, whole[:, None], driver="gelsd").solution[:, 0]
    return bool((whole - nearest).norm() > TOLERANCE * whole.norm() + 1e-4 * alone.norm(dim=1).mean())


def _gradient_of(client: BaseClient) -> Callable[[Tensor], Tensor]:
    parameters, steady = trainable(client.model), SteadyModels([client.model])
    most = max(PLACES // len(parameters), 1)

    def gradient(rows: Tensor) -> Tensor:
        found = gradients_of(client.compute_loss(_batch(client, rows)), parameters)
        steady.undo()
        flat = [(found[own] if own in found else torch.zeros_like(own)).flatten() for own in parameters]
        return torch.cat([own[:: len(own) // most + 1].double() for own in flat])

    return gradient


def _opacus_obstacle(client: BaseClient, rows: Tensor) -> str | None:
    """Why Opacus cannot find the gradients of a client's model. It is tried: they must equal those found one by one."""
    if client.train_data.augment and not is_built_in(client.train_data.augment):
        return "an augmentation of your own might mix samples"
    # An earlier release's run keeps the path that it began on.
    if not predates(3) and (layer := next(filter(_is_beyond_opacus, client.model.modules()), None)):
        return f"Opacus's gradients for {layer} are wrong for some samples"
    parameters = trainable(client.model)
    augment, client.train_data.augment = client.train_data.augment, None
    try:
        # Checkpointing, by which Opacus loses gradients, is often on in training mode alone.
        in_training = SampleGradients(client, parameters, vectorized=True).of(rows)[1]
        # Without dropout or augmentation both ways see the same. Opacus passes over layers that are not in training.
        for module in client.model.modules():
            module.training = any(own.requires_grad for own in module.parameters(recurse=False))
        alone, together = (SampleGradients(client, parameters, vectorized) for vectorized in (False, True))
        expected = [torch.cat(own) for own in zip(*(alone.of(row)[1] for row in rows.split(1)), strict=True)]
        for got, trained, wanted in zip(together.of(rows)[1], in_training, expected, strict=True):
            is_lost = wanted.norm() > 1e-6 and not trained.any() and not predates(3)
            if is_lost or got.shape != wanted.shape or (got - wanted).norm() > 1e-3 * wanted.norm() + 1e-6:
                return "Opacus's gradients for this model and data differ from those of single samples"
    except Exception as error:
        return f"Opacus cannot run the model ({type(error).__name__})"
    finally:
        client.train_data.augment = augment
    return None


def _is_beyond_opacus(layer: nn.Module) -> bool:
    """It knows of no padding row or scaling, and counts a token once in a bag. Few samples may show that."""
    if isinstance(layer, nn.Embedding):
        return layer.weight.requires_grad and (layer.padding_idx is not None or layer.scale_grad_by_freq)
    return isinstance(layer, nn.EmbeddingBag) and layer.weight.requires_grad
