"""The measures of transference: how much tasks help each other on one batch."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.func import functional_call

from easyfl_ext.training import Draws, gradients_of, trainable


class Lookahead:
    """How a step on one task alone changes the losses of all (Fifty et al., 2021, arXiv 2109.04617).

    Make it just before a training batch's forward pass, and `measure` before the backward one.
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
        encoder = encoder_parameters(self._model)
        before, after = torch.stack(list(losses.values())).detach().double(), []
        for loss in losses.values():
            stepped = {
                name: encoder[name].detach() - rate * (gradient + weight_decay * encoder[name].detach())
                for name, gradient in gradients(loss, encoder, self._model).items()
            }
            buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
            # The same draws give the same dropout mask as the training pass had.
            with self._draws.again(), torch.no_grad():
                ahead = task_losses(functional_call(self._model, {**stepped, **buffers}, *given))
            after.append(torch.stack([ahead[target] for target in losses]))
        # A loss of zero cannot fall by any share of itself.
        return torch.where(before == 0, 0.0, (1 - torch.stack(after).double() / before) / rate)


class Cosine:
    """The cosine between two tasks' gradients in the encoder. It needs no step, so no rate can mislead it."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._encoder = model, encoder_parameters(model)

    def measure(self, given: object, losses: Mapping[str, Tensor], *_: object) -> Tensor:
        """By pair in the order of `losses`, and zero where a task has no gradient."""
        by_task = [gradients(loss, self._encoder, self._model) for loss in losses.values()]
        products = next(iter(losses.values())).new_zeros(len(losses), len(losses), dtype=torch.float64)
        for name, parameter in self._encoder.items():
            parts = [own[name].to_dense() if name in own else torch.zeros_like(parameter) for own in by_task]
            rows = torch.stack(parts).reshape(len(losses), -1).double()
            products += rows @ rows.T
        lengths = products.diagonal().sqrt()
        return torch.where(products == 0, 0.0, products / lengths.outer(lengths))


MEASURES: dict[str, type[Lookahead] | type[Cosine]] = {"lookahead": Lookahead, "cosine": Cosine}


def encoder_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Those that train, by their names in the whole model."""
    inside = {id(parameter) for parameter in model.get_submodule("encoder").parameters()}
    return {name: own for name, own in model.named_parameters() if id(own) in inside and own.requires_grad}


def gradients(loss: Tensor, parameters: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """For those of the model's `parameters` that the loss has used. Its graph stays for the training step."""
    if not parameters or not loss.requires_grad:
        return {}
    found = gradients_of(loss, trainable(model), retain_graph=True)
    return {name: found[parameter] for name, parameter in parameters.items() if parameter in found}


def transference_tag(source: str, target: str) -> str:
    return f"transference/{source}/{target}"
