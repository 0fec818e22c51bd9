"""Codecs: each turns a client's update, as one flat vector, into bytes and back."""

import inspect
import math
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.errors import ConfigError
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.transforms.base import Transform
from easyfl_ext.types import Tree
from easyfl_ext.weights import Weights, all_finite


class Codec(Protocol):
    """Turns an update, as one flat float32 vector, into bytes and back."""

    def encode(self, update: Tensor) -> bytes:
        """The bytes that stand for a flat float32 vector on the CPU."""

    def decode(self, payload: bytes, size: int) -> Tensor:
        """The vector of `size` values that `payload` stands for."""


def register_codec(name: str, codec: Any = None) -> Any:
    """Make `compression.upload: NAME` available. Also a decorator.

    Args:
        name: The value of `compression.upload`.
        codec: A `Codec` or a class of them, which may declare `needs`. A class with a parameter `ratio` is given
            `compression.ratio`.
    """
    if codec is None:
        return lambda decorated: register_codec(name, decorated)
    if not (hasattr(codec, "encode") and hasattr(codec, "decode")) or isinstance(codec, str):
        raise ConfigError("register_codec takes a name and a class with encode(update) and decode(payload, size).")
    registry.codecs.add(codec, name)
    return codec


def make_codec(name: str, ratio: float) -> Codec | None:
    if name == "none":
        return None
    codec = registry.codecs[name]
    if isinstance(codec, type):
        return codec(ratio=ratio) if "ratio" in inspect.signature(codec).parameters else codec()
    return codec


@dataclass(frozen=True)
class Coding(Transform):
    """Replaces an update by what the server would decode, and counts the bytes of its code.

    With `error_feedback` (Seide et al., 2014), what the codec lost is added to the client's next update.
    Buffers travel exactly: a rounded variance could turn negative.
    """

    codec: Codec
    error_feedback: bool
    #: Whether the reply also gets the code itself, for a wire.
    keeps_code: bool = False

    def before_sending(self, reply: Reply, instruction: Instruction, memory: Tree) -> None:
        names, lost = instruction.layout.parameters, memory.get("lost", {})
        if not all_finite(reply.update.values()):
            reply.status = "not_finite"
        if not names or reply.status != "done":
            return
        owed = {name: reply.update[name] for name in names}
        # A server may have changed the architecture since.
        owed |= {
            name: owed[name] + lost[name] for name in lost if name in owed and lost[name].shape == owed[name].shape
        }
        flat = torch.cat([change.reshape(-1).float().cpu() for change in owed.values()])
        payload = self.codec.encode(flat.clone())
        if not isinstance(payload, bytes):
            raise TypeError(f"A codec's encode must return bytes, not {type(payload).__name__}.")
        arrived, reply.code = self.decoded(payload, owed), payload if self.keeps_code else b""
        if not all_finite(arrived.values()):
            reply.status = "not_finite"
        reply.update.update(arrived)
        reply.bytes += len(payload) - sum(instruction.weights[name].nbytes for name in names)
        if self.error_feedback:
            memory["lost"] = {name: owed[name] - arrived[name] for name in owed}

    def decoded(self, payload: bytes, like: Weights) -> Weights:
        sizes = [change.numel() for change in like.values()]
        pieces = self.codec.decode(payload, sum(sizes)).split(sizes)
        return {name: piece.view(like[name].shape).to(like[name]) for name, piece in zip(like, pieces, strict=True)}


def _to_bytes(*tensors: Tensor) -> bytes:
    return b"".join(tensor.contiguous().view(torch.uint8).numpy().tobytes() for tensor in tensors)


def _from_bytes(payload: bytes, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.frombuffer(payload, np.uint8).copy()).view(dtype)


@register_codec("fp16")
class HalfPrecision:
    def encode(self, update: Tensor) -> bytes:
        largest = torch.finfo(torch.float16).max
        return _to_bytes(update.clamp(-largest, largest).half())

    def decode(self, payload: bytes, size: int) -> Tensor:
        return _from_bytes(payload, torch.float16).float()


@register_codec("int8")
class EightBit:
    """A byte a value, and a float32 scale for each block, so that one large value coarsens only its neighbours."""

    BLOCK = 256

    def encode(self, update: Tensor) -> bytes:
        blocks = torch.nn.functional.pad(update, (0, -len(update) % self.BLOCK)).view(-1, self.BLOCK)
        scales = (blocks.abs().amax(1, keepdim=True) / 127).clamp_min(torch.finfo(torch.float32).tiny)
        return _to_bytes((blocks / scales).round().to(torch.int8).view(-1)[: len(update)], scales.view(-1))

    def decode(self, payload: bytes, size: int) -> Tensor:
        scales = _from_bytes(payload[size:], torch.float32).repeat_interleave(self.BLOCK)
        return _from_bytes(payload[:size], torch.int8) * scales[:size]


@register_codec("topk")
class TopK:
    """The share `ratio` of the values that are largest in size, at six bytes each: an int32 place and a bfloat16."""

    def __init__(self, ratio: float) -> None:
        self.ratio = ratio

    def encode(self, update: Tensor) -> bytes:
        places = update.abs().topk(math.ceil(self.ratio * len(update)), sorted=False).indices
        return _to_bytes(places.to(torch.int32), update[places].bfloat16())

    def decode(self, payload: bytes, size: int) -> Tensor:
        boundary = len(payload) // 6 * 4
        update = torch.zeros(size)
        update[_from_bytes(payload[:boundary], torch.int32)] = _from_bytes(payload[boundary:], torch.bfloat16).float()
        return update
