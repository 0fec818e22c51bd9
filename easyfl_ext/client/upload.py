"""Captures what a client sends, as the server will receive it."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.context import Dispatch, Site
from easyfl_ext.compression.link import transmit
from easyfl_ext.datasets.samples import list_tensors
from easyfl_ext.errors import TrainingError
from easyfl_ext.models.weights import ModelStamp, Weights, all_finite, distinct, load_weights, moved, named_tensors
from easyfl_ext.training.kept import KeptModel


@dataclass
class Upload:
    """A client's difference from the global model, or its whole `model` for a server that asks for those."""

    update: Weights
    model: nn.Module | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    bytes: int = 0
    size: int = 0
    buffer_weight: float = 0.0
    #: What the weights are multiplied by for the decoders of tasks that some of the client's samples lack.
    shares: dict[str, float] = field(default_factory=dict)


def capture_upload(
    client: BaseClient, site: Site, dispatch: Dispatch, kept: dict[str, Any], sends_model: bool, own: KeptModel | None
) -> Upload | None:
    """The upload, or None if it cannot be sent. What a codec loses is noted in `kept`, the client's saved state.

    `own` keeps the model that the client was given.
    """
    model = client.compressed_model if client.compressed_model is not None else client.model
    if not isinstance(model, nn.Module):
        raise TrainingError(f"compressed_model must be an nn.Module at the upload, not {type(model).__name__}.")
    layout, extras = dispatch.layout, _as_tensors(client.extras)
    if sends_model and not site.codec:
        update = {}
    elif own is not None and own.model is model and own.is_intact():
        update = dispatch.update_of(own)
    else:
        update = layout.update(model, dispatch.weights)
    weight = float(client.aggregation_weight)
    if not math.isfinite(weight) or (site.codec and not all_finite(update.values())):
        return None
    size = dispatch.model_bytes
    if not sends_model and type(client).compression is not BaseClient.compression:
        tensors = named_tensors(model)
        size = sum(tensors[name].nbytes for name in layout.sent)
    if site.codec and layout.parameters:
        # Buffers travel exactly: a rounded variance could turn negative.
        sent = transmit(site.codec, {name: update[name] for name in layout.parameters}, kept.get("lost", {}))
        if not all_finite(sent.arrived.values()):
            return None
        update.update(sent.arrived)
        size = sent.size + sum(dispatch.weights[name].nbytes for name in layout.buffers)
        if site.error_feedback:
            kept["lost"] = sent.lost
    whole = None
    if sends_model:
        whole = _without_private_parts(model, dispatch)
        if site.codec:
            load_weights(whole, moved(dispatch.weights, update))
        else:
            unsent = dispatch.weights.keys() - set(layout.sent)
            size = sum(tensor.nbytes for name, tensor in distinct(named_tensors(whole)).items() if name not in unsent)
            # A quantised layer keeps its weights in a tuple.
            size += payload_bytes([value for value in whole.state_dict().values() if isinstance(value, tuple)])
        update = {}
    return Upload(update, whole, extras, weight, size + payload_bytes(extras))


def decoder_shares(site: Site, dispatch: Dispatch, cid: str) -> dict[str, float]:
    """For each tensor of an optional task's decoder, the share of the client's samples that have the task."""
    optional = [name for name, task in site.objective.tasks.items() if task.optional and name]
    if not optional:
        return {}
    samples, shares = site.data.train.samples(cid), {}
    targets = samples.fetch(torch.arange(len(samples)))[1]
    for task in optional:
        share = float(site.objective.count(task, targets, len(samples))) / len(samples)
        shares.update(
            dict.fromkeys(dispatch.decoder_tensors.get(task, ()), float(share > 0) if site.weighs_equally else share)
        )
    return shares


def payload_bytes(payload: Any) -> int:
    return sum(tensor.nbytes for tensor in list_tensors(payload))


def _as_tensors(extras: Any) -> Any:
    if isinstance(extras, dict):
        return {name: _as_tensors(value) for name, value in extras.items()}
    if isinstance(extras, Tensor):
        return extras.detach().clone()
    try:
        return torch.as_tensor(copy.copy(extras), dtype=torch.float64)
    except (TypeError, ValueError):
        raise TrainingError(f"extras holds tensors and numbers, in dicts, not {type(extras).__name__}.") from None


@torch.no_grad()
def _without_private_parts(model: nn.Module, dispatch: Dispatch) -> nn.Module:
    """A copy of `model` in which whatever is not sent, such as a personal head, is the global model's."""
    whole = ModelStamp(model).copy()
    originals, sent = distinct(named_tensors(dispatch.model)), set(dispatch.layout.sent)
    for name, tensor in named_tensors(whole).items():
        if name in originals and tensor.shape == originals[name].shape:
            if name not in sent:
                tensor.copy_(originals[name])
            if tensor.is_floating_point():
                tensor.requires_grad_(originals[name].requires_grad)
    return whole
