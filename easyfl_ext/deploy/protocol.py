"""What a server and its sites say to each other: a JSON header, and after it perhaps a message."""

import hashlib
import json
import struct
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from easyfl_ext.datasets.bundle import DataSpec
from easyfl_ext.datasets.readers.table.shared import SharedTable, Survey
from easyfl_ext.datasets.readers.table.source import FORM_KEYS
from easyfl_ext.messages import MessageError, parsed
from easyfl_ext.types import Tree
from easyfl_ext.version import __version__

#: Both sides must have the same, so a change to what they say needs a new release.
VERSION = f"easyfl_ext {__version__}"
MB = 2**20
#: A header, and what any message may hold beside a model's tensors.
ALLOWANCE = 32 * MB
#: What a site tells of how its table is written. `real_values` stays there, as it quotes cells.
TOLD_FORM_KEYS = tuple(key for key in FORM_KEYS if key != "real_values")
Step = Literal["greet", "keys", "tally", "describe", "build", "turn", "finish"]
Header = TypeVar("Header", "ServerRequest", "SiteAnswer")
_LENGTH = struct.Struct("<Q")


class Declined(MessageError):
    """A site will not take part in this run."""


class Waiting(Exception):
    """A site's people have yet to decide on a study. The text is its id."""


@dataclass
class SignedKey:
    """A site's certificate as PEM, and in hexadecimal its public key for one run's masks, with its signature."""

    certificate: str
    public: str
    signature: str


@dataclass
class Terms:
    """What has been settled about a run. Every request holds them, so a site that has just started needs no other."""

    #: A random id, and the name of the server's run folder.
    run: str
    name: str
    #: The training keys of the server's config.
    settings: Tree
    table: SharedTable | None = None
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: The run's sites in order, whether they mask what they send, and each one's key for that.
    sites: list[str] = field(default_factory=list)
    is_masked: bool = False
    keys: dict[str, SignedKey] = field(default_factory=dict)

    def digest(self) -> str:
        # Sites have stored the digests of format 2, whose terms had none of the last three.
        known = {
            name: value for name, value in vars(self).items() if value or name not in ("sites", "is_masked", "keys")
        }
        return hashlib.sha256(json.dumps(known, default=vars).encode()).hexdigest()


@dataclass
class ServerRequest:
    step: Step
    terms: Terms
    #: The site's last state that the server has accepted, which commits it, and those that checkpoints still name.
    state: str = ""
    keep: list[str] = field(default_factory=list)
    #: For `finish`, how many rounds the run has had.
    rounds: int = 0
    #: For a site that missed the start, or was left out of it: the `Description` that it must fit, as plain values.
    expected: Tree = field(default_factory=dict)
    #: For a masked sum, the table of its `Holders`.
    holders: dict[str, str] = field(default_factory=dict)


@dataclass
class SiteAnswer:
    """A site has `refused` a request or `declined` the run, and `failed` where its own code or data was at fault."""

    status: Literal["done", "waiting", "refused", "declined", "failed"] = "done"
    reason: str = ""
    #: A `Greeting`, `SignedKey`, `Statistics`, `Holdings` or `Description`, as plain values.
    content: Tree = field(default_factory=dict)
    #: The name of the state that a training turn has staged.
    state: str = ""
    #: In a masked sum, the slots that the site holds.
    slots: list[str] = field(default_factory=list)


@dataclass
class Greeting:
    client: str
    torch: str
    table: Survey | None
    #: Of a table, the site's values for the keys in `TOLD_FORM_KEYS`.
    form: Tree


@dataclass
class Holdings:
    #: The number of samples in `train`, `client_test` and `val`.
    sizes: dict[str, int]
    outputs: dict[str, tuple[int, ...]]
    #: The held-out sets that the site has, but tells no figure of. Their sizes are told as 0.
    withheld: list[str]


@dataclass
class TaskFacts:
    """What a server needs of a task to combine figures."""

    kind: str
    classifies: bool
    scores: list[str]
    directions: dict[str, str]


@dataclass
class Problem:
    """What the sites solve together, and so must all have alike."""

    spec: DataSpec
    is_fitted: bool
    tasks: dict[str, TaskFacts]
    task_weights: dict[str, float]
    answer_items: Tree
    #: The keys of the algorithm's section that its checks on a batch have filled in.
    filled_in: Tree


@dataclass
class ModelFacts:
    name: str
    #: `model_args` without their texts, which may be paths.
    arguments: Tree
    #: By name, each tensor's type and shape.
    tensors: dict[str, str]
    local: list[str]
    personalizes: bool


@dataclass
class Description:
    dataset: str
    problem: Problem
    model: ModelFacts
    #: The digests of the frozen weights that the site has built.
    frozen: list[str]
    #: The tasks that the site trains, where it lacks some and may tell. It is then sent no other decoder.
    tasks: list[str] | None = None


def pack(header: ServerRequest | SiteAnswer, *message: bytes | memoryview) -> bytes:
    text = json.dumps({"version": VERSION, **vars(header)}, default=vars).encode()
    return b"".join((_LENGTH.pack(len(text)), text, *message))


def unpack(kind: type[Header], payload: bytes) -> tuple[Header, memoryview]:
    """Undo `pack`, or raise a `MessageError`."""
    try:
        if (length := _LENGTH.unpack_from(payload)[0]) > ALLOWANCE:
            raise ValueError
        header = json.loads(payload[_LENGTH.size : _LENGTH.size + length])
        version = header.pop("version", "an unknown version")
    except (ValueError, TypeError, AttributeError, RecursionError, struct.error):
        raise MessageError("it does not begin with a header") from None
    if version != VERSION:
        raise MessageError(
            f"it comes from {printable(version)}, and this is {VERSION}. "
            "Install the same release at the server and at every site"
        )
    return parsed(kind, header), memoryview(payload)[_LENGTH.size + length :]


def printable(text: object, longest: int | None = 600) -> str:
    """The other side's words, fit for one line of a log."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text)[:longest])
