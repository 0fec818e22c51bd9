"""Large products with a weight that gets no gradient, through oneDNN, which on AMD's processors is quicker than MKL.

Torch gives a 1 x 1 convolution to oneDNN, which copies the filter into a layout of its own, and reads the image as it
lies. So the weight is the image and the batch is the filter, and a weight is held once, for both passes.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from easyfl_ext.tasks.scope import turn_scope
from easyfl_ext.torch_internals import is_compiled

#: Below these, MKL is as quick.
FEWEST_ROWS, NARROWEST = 128, 768
#: A weight is taken in blocks of so many rows, so that what a block gives stays in the cache.
BLOCK = 2048
#: On one image, oneDNN has shapes at which it is three times as slow.
IMAGES = 16
#: With many more rows at once, the way by pixels is slower than MKL.
FILTERS = 256


def gains_from_onednn(model: nn.Module) -> bool:
    """By the processor and the model's shapes. Other makers' processors have not been measured."""
    # Under any function mode, torch's encoder leaves its path for inference, which gives other values for padding.
    if any(
        isinstance(part, torch.jit.ScriptModule | nn.TransformerEncoder) or is_compiled(part)
        for part in model.modules()
    ):
        return False
    if any(map(_is_large, model.parameters())) and torch.backends.mkl.is_available():
        with suppress(OSError):
            return torch.backends.mkldnn.is_available() and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def chosen_kernel() -> AbstractContextManager[object]:
    """Runs a forward pass with the products of `execution.kernel`."""
    return _ThroughOneDNN() if turn_scope().uses_onednn else nullcontext()


class _ThroughOneDNN(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (functional.linear, torch.addmm) and not kwargs and set(types) <= {Tensor, nn.Parameter}:
            # GPT-2's layers call addmm, on a weight that lies the other way round.
            x, weight, *rest = args if function is functional.linear else (*args[1:], args[0])
            bias = rest[0] if rest else None
            if _suits(x, weight, bias):
                output = _Product.apply(x.flatten(0, -2), weight.T if function is functional.linear else weight)
                return (output if bias is None else output.add_(bias)).unflatten(0, x.shape[:-1])
        return function(*args, **(kwargs or {}))


def _is_large(weight: Tensor) -> bool:
    return weight.ndim == 2 and weight.dtype is torch.float32 and min(weight.shape) >= NARROWEST


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        # Within `torch.func`, any other tensor may hide a batch axis, or that it needs a gradient.
        all(own is None or type(own) is nn.Parameter for own in (weight, bias))
        and not torch.compiler.is_compiling()
        and _is_large(weight)
        and (bias is None or bias.ndim == 1)
        and not (weight.requires_grad and torch.is_grad_enabled())
        and not (torch.is_autocast_enabled("cpu") or x.is_nested)
        and all(own.is_cpu and own.layout is torch.strided and own.is_contiguous() for own in (x, weight))
        and all(own is None or own.dtype is torch.float32 for own in (x, bias))
        and x.shape[:-1].numel() >= FEWEST_ROWS
    )


class _Product(torch.autograd.Function):
    """x @ weight. It saves what `mm` would, as a checkpointed block runs again on that."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        if weight.is_contiguous():
            parts = map(_by_planes, x.split(BLOCK, 1), weight.split(BLOCK))
            # A view could not be changed in place by the caller.
            return functools.reduce(Tensor.add_, parts).detach()
        output = x.new_empty(len(x), weight.shape[1])
        for part, block in zip(output.split(BLOCK, 1), weight.T.split(BLOCK), strict=True):
            if len(block) % IMAGES:
                part.copy_(x @ block.T)
                continue
            for into, rows in zip(part.split(FILTERS), x.split(FILTERS), strict=True):
                into.unflatten(1, (IMAGES, -1)).copy_(_by_pixels(rows, block))
        return output

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Product.apply(gradient, ctx.saved_tensors[0].T), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent @ ctx.saved_tensors[0]


def _by_planes(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight, with each row of the weight a channel of one image."""
    # A dilation means nothing to a 1 x 1 filter. Without one, torch gives a lone thread's lone image to MKL.
    return functional.conv2d(weight[None, :, :, None], x.contiguous()[:, :, None, None], dilation=2)[0, :, :, 0]


def _by_pixels(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T as (rows, images, pixels), with each row of the weight a pixel."""
    images = weight.view(IMAGES, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
    return functional.conv2d(images, x.contiguous()[:, :, None, None])[..., 0].transpose(0, 1)
