"""Tries a model before training, for faults that would raise no error, or only a late one."""

import bisect
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from easyfl_ext.config.settings import Settings
from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.datasets.readers.text import EXTRA_KEY
from easyfl_ext.errors import ConfigError
from easyfl_ext.tasks import Objective
from easyfl_ext.tasks.labels import IGNORED
from easyfl_ext.tasks.nested import Batch, held_tensors
from easyfl_ext.training import rates
from easyfl_ext.training.batches import move_batch
from easyfl_ext.training.optimizers import make_optimizer
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, floating_type

#: Enough for momentum to gather.
_STEPS = 8


def try_training(
    model: nn.Module, spec: DataSpec, batch: Batch, objective: Objective, conf: Settings, takes_loss: bool
) -> None:
    """`conf` is the clients'. A model that fails on `batch` as it is is left to the checks of fit."""
    if predates(3):
        return
    rates.check_start(conf)
    text, x = spec.extra.get(EXTRA_KEY), batch[0]
    if isinstance(text, dict) and isinstance(x, Mapping) and "attention_mask" in x:
        _try_texts(ModelCopier(model).copy().eval(), batch, objective, text)
    if getattr(model, "takes_own_tokens", False):
        _try_own_tokens(ModelCopier(model).copy().eval(), batch, objective)
    if takes_loss and any(own.requires_grad and own.itemsize < 4 for own in model.parameters()):
        _try_steps(ModelCopier(model).copy().eval(), batch, objective, conf.optimizer)


def _try_own_tokens(model: nn.Module, batch: Batch, objective: Objective) -> None:
    """Labels for each token may be meant for another task than next tokens, such as tagging or masked words."""
    x, y = batch[0], cast(Tensor, batch[1])
    tokens = x.get("input_ids") if isinstance(x, Mapping) else held_tensors(x)[0]
    if not isinstance(tokens, Tensor) or tokens.shape != y.shape:
        return
    if objective.call.target_name and ((y != tokens) & (y != IGNORED)).any():
        raise ConfigError(
            f"model=hf predicts next tokens, so `labels` must repeat `input_ids`, unshifted, with {IGNORED} where no "
            "loss is wanted. For another task on tokens, register the model yourself."
        )
    text = {"is_language": True, "longest": tokens.shape[1] + 1, "highest_id": int(tokens.max())}
    _try_texts(model, ({"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}, y), objective, text)


def _try_texts(model: nn.Module, batch: Batch, objective: Objective, text: Tree) -> None:
    x, y = cast(dict[str, Tensor], batch[0]), cast(Tensor, batch[1])
    first = x["input_ids"][0, : int(x["attention_mask"][0].sum())]

    def stretched(length: int) -> Tensor:
        """A real text's first and last token, which may frame it, and between them its middle one."""
        return torch.cat([first[:1], first[len(first) // 2].repeat(max(length - 2, 0)), first[-1:]])[None, :length]

    def scores(tokens: Tensor) -> Tensor:
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        return cast(Tensor, objective.answer(objective.call(model, inputs, tokens if text["is_language"] else y[:1])))

    @torch.no_grad()
    def fails(length: int) -> bool:
        try:
            scores(stretched(length))
        except Exception:
            return True
        return False

    longest = text["longest"] - text["is_language"]
    if fails(longest):
        if fails(len(first)):
            return
        most = bisect.bisect_left(range(longest), True, lo=len(first), key=fails) - 1
        raise ConfigError(f"The model fails on a text of more than {most} tokens. Set data.max_length={most}.")
    if (
        text["is_language"]
        and longest > 1
        and _sees_ahead(model, scores, stretched(longest)[:, :8], text["highest_id"])
    ):
        raise ConfigError(
            "The model's scores depend on later tokens, so it cannot learn to predict next tokens: it would read "
            "them. Name a column to classify in data.targets, or use a causal model such as distilbert/distilgpt2."
        )


def _sees_ahead(model: nn.Module, scores: Callable[[Tensor], Tensor], tokens: Tensor, highest_id: int) -> bool:
    half, other = tokens.shape[1] // 2, tokens.clone()
    other[:, half:] = (other[:, half:] + 1) % (highest_id + 1)
    with torch.no_grad():
        before, after = scores(tokens), scores(other)
    if not isinstance(before, Tensor) or before.shape[:2] != tokens.shape:
        return False
    if before[:, :half].allclose(after[:, :half], rtol=0, atol=0, equal_nan=True):
        return False
    # That may be rounding, as where a mixture of experts groups its tokens. A gradient is exactly zero all the same.
    vectors: list[Tensor] = []

    def note(module: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        if not (given and torch.equal(given[0].flatten(), other.flatten())):
            return None
        vectors.append(output.detach().requires_grad_())
        return vectors[-1].clone()

    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_hook(note)
    earlier = scores(other)[:, :half].float().logsumexp(-1).sum()
    gradients = torch.autograd.grad(earlier, vectors, materialize_grads=True) if vectors else ()
    return not gradients or any((own.reshape(other.numel(), -1)[half:].abs() > 0).any() for own in gradients)


def _try_steps(model: nn.Module, batch: Batch, objective: Objective, settings: Settings) -> None:
    """Take a few steps along one gradient, exactly and with the weights' own rounding, and compare the two."""
    x, y = move_batch(batch, "cpu", floating_type(model))[:2]
    try:
        loss = objective(objective.call(model, x, y), y)
        loss.backward()
    except Exception:
        return
    weights = {name: own for name, own in model.named_parameters() if own.grad is not None}
    shares, sizes = {}, {}
    for name, weight in weights.items() if settings.type not in ("LBFGS", "SparseAdam") else ():
        start = weight.detach().float()
        exact, rounded = start.clone(), weight.detach().clone()
        exact.grad = cast(Tensor, weight.grad).to_dense().float()
        optimizer = make_optimizer([exact], settings, settings.lr)
        for _ in range(_STEPS):
            before = exact.clone()
            optimizer.step()
            rounded += exact - before
        if size := float((exact - start).square().mean()):
            shares[name], sizes[name] = float(((rounded - start) * (exact - start)).mean()) / size, size
    for name, share in shares.items():
        # A tensor with next to no gradient, such as a bias before a norm, loses nothing that matters.
        if share < 0.5 and sizes[name] > 0.01 * max(sizes.values()):
            raise ConfigError(
                f"The model's '{name}' is {str(weights[name].dtype)[6:]}, which rounds away {1 - share:.0%} of its "
                f"steps at client.optimizer.lr={settings.lr:g}. Make the weights that train float32, and set "
                "execution.mixed_precision=true to compute in bfloat16."
            )
