"""What passes between a server and a client: tensors and plain values, and never code."""

import builtins
from collections.abc import Hashable
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from torch import Tensor

from easyfl_ext.errors import TrainingError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.storage import values
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, Weights

__all__ = ["Instruction", "Reply", "decode", "encode"]


class MessageError(TrainingError):
    """A message cannot be used. The text says why, and tells nothing of the receiver's data."""


@dataclass(frozen=True)
class Instruction:
    """What a server asks of some clients."""

    action: Literal["train", "test"]
    round_id: int
    #: The global model's tensors, to be read only, but for those in `frozen`.
    weights: Weights
    #: Which of them come back, and which stay with a client.
    layout: Layout
    #: The client's config, from the server's `client_config`.
    conf: Tree
    broadcast: Tree = field(default_factory=dict)
    #: The server's summary, from which its `restore_architecture` gives the model's present shape.
    summary: Tree = field(default_factory=dict)
    #: In training: the reply should hold the trained weights in place of their change.
    wants_weights: bool = False
    #: In a test: which of the client's held-out sets, and whether with its personal model.
    split: str = "client_test"
    personal: bool = False
    #: In an asynchronous run, how many steps the global model has taken in this round.
    step: int = 0
    #: The weights that a client has already, each as the digests and the factors of a `FrozenReference`.
    frozen: dict[str, tuple[tuple[str, ...], tuple[Tensor, ...]]] = field(default_factory=dict)
    #: Which of the server's models this is, where it has several.
    group: str = ""
    #: In a test: what the client's `answer_question` is asked, in place of an evaluation.
    question: str = ""


@dataclass
class Reply:
    """One client's answer. Unless its `status` is `done`, nothing of the turn counts."""

    cid: str
    status: Literal["done", "not_finite", "failed"] = "done"
    #: Why the turn failed.
    error: str = ""
    #: How far each tensor of the layout has moved, or else, if they were asked for, the `weights` themselves.
    update: Weights = field(default_factory=dict)
    weights: Weights = field(default_factory=dict)
    #: Tensors in dicts, which the server gets summed over the round.
    extras: Tree = field(default_factory=dict)
    #: The weight in the mean of the parameters, and in that of the buffers.
    weight: float = 1.0
    buffer_weight: float = 0.0
    #: What those are multiplied by for the decoders of tasks that some of the client's samples lack.
    shares: dict[str, float] = field(default_factory=dict)
    #: The client's number of training samples.
    size: int = 0
    #: Between real sites, the codec's bytes, which stand for the parameters' part of `update`.
    code: builtins.bytes = b""
    #: The size of the upload, after any codec.
    bytes: int = 0
    #: The batches that the step loop trained on. It sees none of a loop of the user's own.
    batches: int = 0
    #: The batches that the client's shuffled loaders gave out. The clock takes these where the loop is a user's own.
    loaded: int = 0
    #: The updates of a group are combined apart from all others'.
    group: str = ""
    #: The figures of a test, and whatever the turn logged.
    measured: Metrics = field(default_factory=Metrics)
    tracked: Metrics = field(default_factory=Metrics)
    warnings: list[str] = field(default_factory=list)


@dataclass
class SummedReply(Reply):
    """The figures of so many clients together, where no one's own are to be seen."""

    clients: int = 0


def encode(message: Instruction | Reply) -> bytes:
    """A message as JSON and safetensors.

    Args:
        message: An instruction or a reply.
    """
    tensors: list[Tensor] = []
    tree = {}
    for name in (part.name for part in fields(message)):
        value = getattr(message, name)
        plain = value.as_plain() if isinstance(value, Metrics) else vars(value) if isinstance(value, Layout) else value
        try:
            tree[name] = values.encode(plain, tensors)
        except values.NotPlainError:
            raise TrainingError(
                f"A message holds tensors, arrays, numbers and text, in lists and dicts. Its {name} holds more."
            ) from None
    return values.join([type(message).__name__, tree], tensors)


def decode(payload: bytes | memoryview) -> Instruction | Reply:
    """Undo `encode`, or raise a `MessageError` unless each part has its type. No code runs. Tensors are on the CPU.

    Args:
        payload: Bytes from `encode`, which need not be trusted.
    """
    try:
        (kind, tree), tensors = values.split(payload)
        once = _UsedOnce(tensors)
        parts = {name: values.decode(value, once) for name, value in tree.items()}
        cls = {Instruction.__name__: Instruction, Reply.__name__: Reply}[kind]
    except Exception as error:  # Whatever the bytes are, they are only not a message.
        raise MessageError(f"it is not JSON and safetensors as a message has them ({type(error).__name__})") from None
    return parsed(cls, parts)


class _UsedOnce(list[Any]):
    """A message that named one tensor many times could unfold to any size."""

    def __getitem__(self, place: Any) -> Any:
        tensor, self[place] = super().__getitem__(place), None
        return tensor.detach()


@dataclass
class _PlainMetrics:
    sums: dict[str, tuple[float, float]]
    tallies: dict[str, Tensor]
    kept: dict[str, list[object]]


def parsed(kind: Any, value: Any, where: str = "") -> Any:
    """Plain values from elsewhere as the type `kind`, which may be a dataclass, or else a `MessageError`."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind in (Any, object):
        return value
    if kind is Metrics:
        return Metrics.of_plain(vars(parsed(_PlainMetrics, value, where)))
    if origin in (Union, UnionType):
        return None if value is None and NoneType in arguments else parsed(arguments[0], value, where)
    if (
        is_dataclass(kind)
        and isinstance(value, dict)
        and value.keys() == (hints := _hints(cast(Hashable, kind))).keys()
    ):
        return cast(type, kind)(**{name: parsed(hints[name], value[name], f"{where}.{name}") for name in hints})
    if origin is dict and isinstance(value, dict):
        keys, items = arguments
        # A tree's keys are the user's.
        return value if items is Any else {parsed(keys, k, where): parsed(items, v, where) for k, v in value.items()}
    if origin in (list, tuple) and isinstance(value, list | tuple):
        kinds = arguments[:1] * len(value) if origin is list or arguments[-1] is ... else arguments
        if len(kinds) == len(value):
            return origin(parsed(own, item, where) for own, item in zip(kinds, value, strict=True))
    elif origin is Literal and isinstance(value, str) and value in arguments:
        return value
    elif kind in (int, float) and type(value) is int:
        if abs(value) < 2**63:
            return kind(value)
    elif type(value) is kind:
        return value
    raise MessageError(f"its {where.lstrip('.') or 'content'} is not of the type {getattr(kind, '__name__', kind)}")


@cache
def _hints(kind: Hashable) -> Tree:
    return get_type_hints(kind)
