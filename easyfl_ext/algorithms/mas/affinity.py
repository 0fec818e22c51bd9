"""Lookahead: how a step on one task alone changes the losses of all (Fifty et al., 2021, arXiv 2109.04617)."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from easyfl_ext.training import Draws


class Lookahead:
    """Make it just before a training batch's forward pass, and `measure` before the backward one.

    The training pass supplies the losses and their graph, so each source task costs one more forward pass. That pass
    runs on stepped copies of the encoder's tensors and on copies of the buffers, so the model is never touched.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        self._draws = Draws()

    def measure(
        self,
        given: tuple[tuple[object, ...], dict[str, object]],
        losses: Mapping[str, Tensor],
        task_losses: Callable[[object], Mapping[str, Tensor]],
        rate: float | Tensor,
        weight_decay: float,
    ) -> Tensor:
        """(1 - L_target(stepped) / L_target) / rate, by source and then target in the order of `losses`.

        `given` are the arguments and keywords of the training pass.
        """
        in_encoder = {id(parameter) for parameter in self._model.get_submodule("encoder").parameters()}
        encoder = {
            name: parameter
            for name, parameter in self._model.named_parameters()
            if id(parameter) in in_encoder and parameter.requires_grad
        }
        before, after = torch.stack(list(losses.values())).detach().double(), []
        for loss in losses.values():
            stepped = _stepped(encoder, loss, rate, weight_decay)
            buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
            # The same draws give the same dropout mask as the training pass had.
            with self._draws.again(), torch.no_grad():
                ahead = task_losses(functional_call(self._model, {**stepped, **buffers}, *given))
            after.append(torch.stack([ahead[target] for target in losses]))
        # A loss of zero cannot fall by any share of itself.
        return torch.where(before == 0, 0.0, (1 - torch.stack(after).double() / before) / rate)


def _stepped(
    encoder: Mapping[str, Tensor], loss: Tensor, rate: float | Tensor, weight_decay: float
) -> dict[str, Tensor]:
    if not encoder or not loss.requires_grad:
        return {}
    gradients = torch.autograd.grad(loss, list(encoder.values()), retain_graph=True, allow_unused=True)
    return {
        name: parameter.detach() - rate * (gradient + weight_decay * parameter.detach())
        for (name, parameter), gradient in zip(encoder.items(), gradients, strict=True)
        if gradient is not None
    }


def transference_tag(source: str, target: str) -> str:
    return f"transference/{source}/{target}"
