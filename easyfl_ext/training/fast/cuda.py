"""Every call that lanes and replay make to CUDA. The tests put a counterpart for the CPU in `Stream`'s place."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from easyfl_ext.seeding import preserved_streams

#: How CUDA and its libraries report a lack of memory that torch's allocator has not seen itself.
_SHORTAGES = (
    *("CUDA error: out of memory", "CUDA driver error: out of memory", "CUDA ran out of memory"),
    *("_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED"),
    # Torch has then tried each of cuDNN's algorithms, and passed over their errors.
    *("unable to find an engine to execute", "Unable to find a valid cuDNN algorithm"),
)


class Stream:
    """A queue of work on the card, with a random state of its own, so that dropout does not depend on other lanes."""

    #: Whether torch's CPU generator is one that a replay would not draw from.
    has_own_generator = True

    def __init__(self, device: str) -> None:
        index = torch.device(device).index
        index = torch.cuda.current_device() if index is None else index
        self._stream, self._generator = torch.cuda.Stream(index), torch.cuda.default_generators[index]
        self._random = self._generator.clone_state()
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._rewound: Iterator[torch.Generator] = iter(())

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Queue the block's work here, behind what the main stream has been given so far."""
        main, shared = torch.cuda.current_stream(), self._generator.graphsafe_get_state()
        self._stream.wait_stream(main)
        torch.cuda.set_stream(self._stream)
        self._generator.graphsafe_set_state(self._random)
        try:
            yield
        finally:
            self._generator.graphsafe_set_state(shared)
            torch.cuda.set_stream(main)

    def rejoin(self) -> None:
        """Have the current stream wait for what this one has been given so far."""
        torch.cuda.current_stream().wait_stream(self._stream)

    @contextmanager
    def forbidding_reads(self) -> Iterator[None]:
        """Raise where the host would wait for the card. In a capture that would be a failure, and harder to undo."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def capture(self, function: Callable[[], Any], rewinds: int) -> tuple["Graph", Any]:
        """The graph of `function`, which calls `rewound` that many times, and its result, which each replay refills."""
        graph = Graph(self._random, [self._random.clone_state() for _ in range(rewinds)])
        self._rewound = iter(graph.rewound)
        # A lane replays one graph at a time and copies its results out at once, so its graphs can share memory.
        pool = next((other.graph.pool() for other in self._graphs), None)
        try:
            # On the lane's own stream: graphs captured on one stream share cuBLAS's workspace, and would race.
            with torch.cuda.graph(graph.graph, pool, self._stream, capture_error_mode="thread_local"):
                result = function()
        except BaseException:
            # A failed capture can leave its generator state unusable for good.
            self._random, self._graphs = torch.Generator(self._generator.device), weakref.WeakSet()
            self._generator.graphsafe_set_state(self._random)
            raise
        self._graphs.add(graph)
        return graph, result

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Within a capture: the block draws again what the graph drew first."""
        self._generator.graphsafe_set_state(next(self._rewound))
        try:
            yield
        finally:
            self._generator.graphsafe_set_state(self._random)


class Graph:
    def __init__(self, random: torch.Generator, rewound: list[torch.Generator]) -> None:
        self.graph, self._random, self.rewound = torch.cuda.CUDAGraph(), random, rewound
        # Newer versions of torch find a graph's generator states themselves, and deprecate the call.
        if hasattr(self.graph, "register_generator_state"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for state in (random, *rewound):
                    self.graph.register_generator_state(state)

    def replay(self) -> None:
        for state in self.rewound:
            state.set_state(self._random.get_state())
        self.graph.replay()


def stream_class(device: str) -> type[Stream] | None:
    """What lanes on `device` are made of, or None where work is done as it is asked for."""
    return Stream if device.startswith("cuda") else None


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that led to it. A failure within a capture is followed by that of the capture's end."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def lacks_memory(error: BaseException) -> bool:
    return any(
        isinstance(cause, torch.cuda.OutOfMemoryError) or any(text in str(cause) for text in _SHORTAGES)
        for cause in causes(error)
    )


def refused_allocations(device: str) -> int:
    """How often this process has been refused memory, also where the error was caught."""
    return torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0) if device.startswith("cuda") else 0


def held_memory(device: str) -> int:
    return torch.cuda.memory_reserved(device) if device.startswith("cuda") else 0


def free_memory(device: str) -> int:
    return torch.cuda.mem_get_info(device)[0]


def is_usable(device: str) -> bool:
    """Some errors leave a process unable to use the card again, or to draw random numbers on it."""
    try:
        with preserved_streams():
            torch.rand(1, device=device).item()
    except RuntimeError:
        return False
    return True


def give_back_memory(device: str) -> None:
    """Of what is no longer used. On a card that has failed there is nothing to gain, and its first error tells more."""
    if device.startswith("cuda"):
        # A full collection takes long with many libraries loaded, and few turns leave cycles.
        gc.collect(1)
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
