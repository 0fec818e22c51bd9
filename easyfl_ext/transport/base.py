"""What a server needs of the way to its clients."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NoReturn, Protocol, TypeVar, cast, runtime_checkable

from torch import Tensor, nn

from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.errors import ConfigError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, Reply, decode
from easyfl_ext.training.fast.stacked_trainer import StackedUpdates
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout

# Chunks follow from the number of clients alone, never from the workers, since they fix the order of the sums.
LARGEST_CHUNK, FEWEST_CHUNKS = 8, 16


class PartialSum(Protocol):
    def add(self, reply: Reply) -> None: ...

    def tensors(self) -> list[Tensor]: ...


@runtime_checkable
class StackSum(Protocol):
    """A `PartialSum` that, if it `takes_stacks`, needs no client's update by itself."""

    @property
    def takes_stacks(self) -> bool: ...

    def add_stack(self, replies: Sequence[Reply], updates: StackedUpdates, buffers: Sequence[Tensor]) -> None: ...


Sum = TypeVar("Sum", bound=PartialSum, covariant=True)


class Summing(Protocol[Sum]):
    """How the server wants updates combined."""

    def start(self, layout: Layout) -> Sum: ...


@dataclass
class SummedChunk(Generic[Sum]):
    """Some clients' replies, in order. Their updates and extras have gone into `total`, unless weights were wanted."""

    replies: list[Reply]
    total: Sum
    #: By client, the very module that it uploaded, where a transport can carry one.
    models: dict[str, nn.Module] = field(default_factory=dict)


class Transport(ABC):
    """Carries instructions to clients and their replies back. Only the four abstract methods are needed."""

    @abstractmethod
    def clients(self, split: str) -> Sequence[str]:
        """The ids of the clients that have a set.

        Args:
            split: `train`, `client_test` or `val`.
        """

    @abstractmethod
    def size(self, cid: str, split: str) -> int:
        """How many samples a client has in a set.

        Args:
            cid: The client's id.
            split: As for `clients`.
        """

    @abstractmethod
    def exchange(self, instruction: Instruction, cids: Sequence[str]) -> Iterator[Reply]:
        """Each client's reply, in the order of `cids`.

        Args:
            instruction: The same for all of them.
            cids: The clients' ids.
        """

    @abstractmethod
    def commit(self, cid: str) -> None:
        """Tell a client that its last training reply was accepted, so that it keeps its new state.

        Args:
            cid: The client's id.
        """

    def discard(self, cid: str) -> None:  # noqa: B027 (optional)
        """Say that a client's last training reply will not be accepted, so that its new state need not be held."""

    def tasks(self, cid: str) -> Collection[str] | None:
        """The tasks that a client has training samples of. None where it has all, or they are not known.

        Args:
            cid: The client's id.
        """
        return None

    # Shortcuts. They may be quicker than `exchange`, and give the same bits.

    def train(
        self, download: ReceivedModel, cids: Sequence[str], summing: Summing[Sum], repeats: float
    ) -> Iterator[SummedChunk[Sum]]:
        """The replies in chunks, each summed.

        Args:
            download: The instruction, with the global model.
            cids: The clients' ids, in the order of the sums.
            summing: Starts each chunk's sum.
            repeats: How often such an exchange is yet to come.
        """
        replies, size = self._replies(download, cids), chunk_size(len(cids))
        for start in range(0, len(cids), size):
            delivery = SummedChunk([next(replies) for _ in cids[start : start + size]], summing.start(download.layout))
            for reply in delivery.replies:
                add_to_sum(delivery.total, reply, download.instruction)
            yield delivery

    def test(self, download: ReceivedModel, cids: Sequence[str], repeats: float) -> Iterator[Reply]:
        return self._replies(download, cids)

    def exchange_apart(self, common: Instruction, instructions: Mapping[str, Instruction]) -> Iterator[Reply]:
        """As `exchange`, for clients that get different weights in one step.

        Args:
            common: The instruction that theirs were made from.
            instructions: By client. Each must reach that client alone.
        """
        for cid, instruction in instructions.items():
            yield from self.exchange(instruction, [cid])

    def _replies(self, download: ReceivedModel, cids: Sequence[str]) -> Iterator[Reply]:
        downloads = {cid: download.for_client(cid) for cid in cids}
        if all(one is download for one in downloads.values()):
            return self.exchange(download.instruction, cids)
        instructions = {cid: one.instruction for cid, one in downloads.items()}
        return map(download.complete, self.exchange_apart(download.instruction, instructions))

    def train_apart(self, download: ReceivedModel, turns: Mapping[str, bytes], repeats: float) -> Iterator[Reply]:
        """Each client's whole reply to an encoded instruction of its own, for a model shaped as `download`'s."""
        for cid, encoded in turns.items():
            yield from self.exchange(cast(Instruction, decode(encoded)), [cid])

    def evaluate(self, download: ReceivedModel, batch_size: int, repeats: float) -> Metrics:
        """The global model on the whole of a held-out set."""
        split, pooled = download.instruction.split, Metrics()
        for reply in self.test(download, [cid for cid in self.clients(split) if self.size(cid, split)], repeats):
            pooled.merge(reply.measured)
        return pooled

    # For a transport whose clients keep their states themselves.

    def remember(self, rounds: int) -> Tree:
        """Plain values for the checkpoint after so many rounds, by which `recall` finds the clients as they are."""
        return {}

    def recall(self, memory: Tree) -> None:  # noqa: B027 (optional)
        """Go back to a checkpoint."""

    # Looks into a client, which only a simulation can give.

    def training_data(self) -> FederatedDataset | None:
        return None

    def client_model(self, download: ReceivedModel, cid: str) -> nn.Module:
        _needs_simulation("A client's personal model stays with it")

    def read_attribute(self, download: ReceivedModel, cid: str, name: str) -> object:
        _needs_simulation(f"A server cannot read a client's '{name}'. Send it in extras, or track it")

    def write_attribute(self, download: ReceivedModel, cid: str, name: str, value: object) -> None:
        _needs_simulation(f"A server cannot set a client's '{name}'. Send it in broadcast")


def chunk_size(clients: int) -> int:
    return max(1, min(LARGEST_CHUNK, clients // FEWEST_CHUNKS))


def add_to_sum(total: PartialSum, reply: Reply, instruction: Instruction) -> None:
    """Move a reply's update and extras into a sum, so that they need not travel or be held."""
    if reply.status == "done" and not instruction.wants_weights:
        total.add(reply)
        reply.update, reply.extras = {}, {}


def _needs_simulation(what: str) -> NoReturn:
    raise ConfigError(f"{what}: only messages pass between the server and the clients of this run.")
