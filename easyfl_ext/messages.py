"""What passes between a server and a client: tensors and plain values, and never code."""

from dataclasses import dataclass, field, fields
from typing import Literal

from torch import Tensor

from easyfl_ext.errors import TrainingError
from easyfl_ext.metrics import Metrics
from easyfl_ext.storage import values
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, Weights

__all__ = ["Instruction", "Reply", "decode", "encode"]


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
    #: The weights that a client has already, each as the digests and the factors of a `Recipe`.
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
    #: The size of the upload, after any codec.
    bytes: int = 0
    #: The batches that the step loop trained on. It sees none of a loop of the user's own.
    batches: int = 0
    #: The updates of a group are combined apart from all others'.
    group: str = ""
    #: The figures of a test, and whatever the turn logged.
    measured: Metrics = field(default_factory=Metrics)
    tracked: Metrics = field(default_factory=Metrics)
    warnings: list[str] = field(default_factory=list)


def encode(message: Instruction | Reply) -> bytes:
    """A message as JSON and safetensors."""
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


def decode(payload: bytes) -> Instruction | Reply:
    """Undo `encode`. No code runs, and every tensor is on the CPU."""
    (kind, tree), tensors = values.split(payload)
    parts: Tree = {name: values.decode(value, tensors) for name, value in tree.items()}
    if kind == Instruction.__name__:
        return Instruction(layout=Layout(**parts.pop("layout")), **parts)
    measured, tracked = (Metrics.of_plain(parts.pop(name)) for name in ("measured", "tracked"))
    return Reply(measured=measured, tracked=tracked, **parts)
