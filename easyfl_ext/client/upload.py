"""Turns what a client's hooks have left into its reply."""

import copy
import math

import torch
from torch import Tensor, nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.environment import TurnEnvironment
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.datasets.samples import list_tensors, map_tensors
from easyfl_ext.errors import TrainingError
from easyfl_ext.messages import Reply
from easyfl_ext.training.fast.reused_models import KeptModel
from easyfl_ext.types import Tree
from easyfl_ext.weights.frozen import FrozenWeights
from easyfl_ext.weights.named import ModelCopier, Weights, distinct, load_weights, moved, named_tensors, share_weights


def capture_upload(
    client: BaseClient,
    reply: Reply,
    runtime: TurnEnvironment,
    download: ReceivedModel,
    memory: Tree,
    own: KeptModel | None,
    has_update: bool,
) -> nn.Module | None:
    """Fill in `reply`, and apply the transforms. Returns the whole model, for a server that wants the weights.

    `memory` is saved with the client, and `own` keeps the model that the client was given.
    """
    model = client.compressed_model if client.compressed_model is not None else client.model
    if not isinstance(model, nn.Module):
        raise TrainingError(f"compressed_model must be an nn.Module at the upload, not {type(model).__name__}.")
    layout, sends_model = download.layout, download.instruction.wants_weights
    reply.group = download.instruction.group
    reply.extras, reply.weight = _as_tensors(client.extras), float(client.aggregation_weight)
    if has_update and (runtime.transforms or not sends_model):
        is_intact = own is not None and own.model is model and own.is_intact()
        reply.update = download.update_of(own) if own and is_intact else layout.update(model, download.weights)
    if not math.isfinite(reply.weight):
        reply.status = "not_finite"
    reply.bytes, reply.shares = download.model_bytes, _decoder_shares(runtime, download, reply.cid)
    for transform in runtime.transforms:
        if reply.status == "done":
            transform.before_sending(reply, download.instruction, memory)
    if sends_model and _has_own_shapes(memory.get("local", {}), download):
        model, own_model = download.copier.copy(copy_frozen=runtime.frozen.placed), named_tensors(model)
        load_weights(model, {name: own_model[name] for name in layout.sent})
    whole = _without_private_parts(model, download, runtime.frozen) if sends_model else None
    if whole is not None and runtime.transforms:
        load_weights(whole, moved(download.weights, reply.update))
        reply.update = {}
    elif whole is not None:
        unsent = download.weights.keys() - set(layout.sent)
        sent = [tensor for name, tensor in distinct(named_tensors(whole)).items() if name not in unsent]
        # A quantised layer keeps its weights in a tuple.
        reply.bytes = payload_bytes([sent, [value for value in whole.state_dict().values() if type(value) is tuple]])
    elif reply.bytes == download.model_bytes and type(client).compression is not BaseClient.compression:
        tensors = named_tensors(model)
        reply.bytes = sum(tensors[name].nbytes for name in layout.sent)
    reply.bytes += payload_bytes(reply.extras)
    return whole


def capture_answer(answer: Tree, reply: Reply) -> None:
    reply.extras = map_tensors(Tensor.cpu, _as_tensors(answer))
    reply.bytes = payload_bytes(reply.extras)


def payload_bytes(payload: object) -> int:
    return sum(tensor.nbytes for tensor in list_tensors(payload))


def _decoder_shares(runtime: TurnEnvironment, download: ReceivedModel, cid: str) -> dict[str, float]:
    """For each tensor of an optional task's decoder, the share of the client's samples that have the task."""
    shares = {}
    for task, share in runtime.task_shares(cid).items():
        names = download.decoder_tensors.get(task) or runtime.objective.decoders.get(task) or []
        shares.update(dict.fromkeys(names, float(share > 0) if runtime.weighs_equally else share))
    return shares


def _as_tensors(extras: Tree) -> Tree:
    return {
        name: _as_tensors(value) if isinstance(value, dict) else _as_tensor(value) for name, value in extras.items()
    }


def _as_tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().clone()
    try:
        return torch.as_tensor(copy.copy(value), dtype=torch.float64)
    except (TypeError, ValueError):
        raise TrainingError(f"extras holds tensors and numbers, in dicts, not {type(value).__name__}.") from None


def _has_own_shapes(local: Weights, download: ReceivedModel) -> bool:
    """Whether a client's local parts are such that the global model's values cannot take their place."""
    shapes = {name: download.weights[name].shape for name in download.layout.local}
    return bool(local) and {name: tensor.shape for name, tensor in local.items()} != shapes


@torch.no_grad()
def _without_private_parts(model: nn.Module, download: ReceivedModel, frozen: FrozenWeights) -> nn.Module:
    """A copy of `model` in which whatever is not sent, such as a personal head, is the global model's."""
    whole = ModelCopier(model).copy(copy_frozen=frozen.placed)
    originals, sent = distinct(named_tensors(download.model)), set(download.layout.sent)
    alike = {
        name: own
        for name, own in named_tensors(whole).items()
        if name in originals and own.shape == originals[name].shape
    }
    share_weights(whole, {name: frozen.placed(originals[name], "cpu") for name in alike if name not in sent})
    for name, tensor in alike.items():
        if tensor.is_floating_point():
            tensor.requires_grad_(originals[name].requires_grad)
    return whole
