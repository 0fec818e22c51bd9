"""Replays a step as a graph, once it is established that this changes nothing.

Each kind of step is first taken in the ordinary way, and watched. The second one is captured, and the graph is kept
only if its replay leaves the very bytes that the ordinary step does. Only ordinary steps count until then.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from easyfl_ext.datasets.samples import list_tensors, map_tensors
from easyfl_ext.errors import first_line
from easyfl_ext.seeding import RandomState
from easyfl_ext.training.fast.cuda import Graph, Stream, lacks_memory
from easyfl_ext.training.fast.state_watcher import StateWatcher
from easyfl_ext.training.fast.tracing import NotReplayableError, Trace, rewinding_by

#: From a step's inputs to its results: tensors and plain values, in lists, tuples and dicts.
StepFunction = Callable[[Any], Any]
#: A program tries this many kinds of step, and beyond them only those that come twice running. Rarer ones, such as
#: the last batches of unequal clients, stay ordinary.
MOST_KINDS = 12
#: A lane that has made this many graphs starts afresh, as most are then out of date.
MOST_GRAPHS = 96
#: A capture costs about ten ordinary steps. A lane gives up on steps whose graphs keep going out of date sooner.
CAPTURE_COST = 10


@dataclass
class Program:
    """What a series of steps runs. Steps with equal keys, variants and shapes of input are of one kind.

    `state` is what a step must leave as it found it, beside all that the users' `code` reaches. A program that
    `is_open` may use more than its key tells, so each epoch's first step is compared with the graph.
    """

    key: Hashable
    state: Sequence[object]
    code: Sequence[object]
    #: Large objects within `state` that are no concern of a step, such as the data.
    unwatched: Sequence[object] = ()
    is_open: bool = False
    #: What precedes "replayed" and "ordinary" in the lane's counts.
    counted_as: str = ""
    #: The object whose hooks the step runs. They may set its attributes for a time, as APFL swaps its model.
    owner: object = None


@dataclass
class _Kind:
    operations: list[object] | None = None
    graph: Graph | None = None
    inputs: list[Tensor] = field(default_factory=list)
    results: Any = None
    obstacle: str | None = None
    checked_in: object = None

    def reset(self) -> None:
        self.operations, self.graph, self.inputs, self.results = None, None, [], None


class Replayer:
    """One lane's graphs. `counts` has the number of steps that were replayed, captured and ordinary."""

    def __init__(self, stream: Stream, device: str, counts: Counter[str]) -> None:
        self.stream, self.device, self.counts = stream, device, counts
        self.captures = self.replays = 0
        #: Also those that are out of date. Ending one frees cuBLAS's workspace, which the stream's others still use.
        self.graphs: list[Graph] = []
        self._programs: dict[Hashable, tuple[StateWatcher, dict[Hashable, _Kind]]] = {}

    def forget(self) -> None:
        """End all graphs together. What cannot be replayed stays known."""
        for _, kinds in self._programs.values():
            for kind in kinds.values():
                kind.reset()
        self.graphs.clear()

    def start(self, program: Program, warn: Callable[[str], None]) -> "Replay":
        if len(self.graphs) >= MOST_GRAPHS or len(self._programs) >= MOST_GRAPHS:
            self.forget()
            self._programs.clear()
        key = program.key, _kernel_settings()
        if key not in self._programs or self._programs[key][0].has_changed():
            self._programs[key] = StateWatcher(program.code, follows_code=True), {}
        return Replay(self, program, *self._programs[key], warn)


class Replay:
    """A series of steps of one program."""

    def __init__(
        self,
        replayer: Replayer,
        program: Program,
        watch: StateWatcher,
        kinds: dict[Hashable, _Kind],
        warn: Callable[[str], None],
    ) -> None:
        self._replayer, self._program, self._watch, self._kinds, self._warn = replayer, program, watch, kinds, warn
        self._last_key: Hashable = None
        self.next_epoch()

    def next_epoch(self) -> None:
        self._epoch = object() if self._program.is_open else None

    def run(self, function: StepFunction, inputs: object, variant: Hashable = None) -> Any:
        replayer, key = self._replayer, (variant, _outline(inputs))
        kind = self._kinds.get(key)
        if kind is None and (len(self._kinds) < MOST_KINDS or key == self._last_key):
            kind = self._kinds[key] = _Kind()
        self._last_key = key
        if kind is not None and kind.operations is not None and self._watch.has_changed():
            kind.obstacle = "something that the step uses changes between steps"
            kind.reset()
        if kind is not None and kind.graph is not None and kind.checked_in is self._epoch:
            for static, tensor in zip(kind.inputs, list_tensors(inputs), strict=True):
                static.copy_(tensor)
            kind.graph.replay()
            replayer.replays += 1
            replayer.counts[f"{self._program.counted_as}replayed"] += 1
            return map_tensors(Tensor.clone, kind.results)
        replayer.counts[f"{self._program.counted_as}ordinary"] += 1
        if kind is None or kind.obstacle:
            results = function(own_copy(inputs))
        elif kind.operations is None or kind.checked_in is not self._epoch:
            results = self._rehearse(kind, function, inputs)
        else:
            results = self._capture(kind, function, inputs)
        if kind is not None and kind.obstacle:
            self._warn(not_replayed(kind.obstacle))
        return results

    def _rehearse(self, kind: _Kind, function: StepFunction, inputs: object) -> Any:
        """Take the step. Only if it left Python's state alone can it run again, as a dry run, without harm."""
        stream, watch, streams = self._replayer.stream, self._watch_state(), RandomState()
        results = function(own_copy(inputs))
        if watch.has_changed():
            kind.obstacle = "the step changes Python's state, as counting its calls does"
        elif not streams.is_current_on_host(with_torch=stream.has_own_generator):
            kind.obstacle = "the step draws from a generator on the CPU, such as random's"
        elif watch.blind_spot:
            kind.obstacle = f"the step can reach a {watch.blind_spot}, whose state cannot be checked"
        else:
            with self._giving_up(kind, watch):
                operations = self._trace(kind, function, inputs)[0].operations
                if operations != kind.operations:
                    kind.operations, kind.graph, kind.results = operations, None, None
                kind.checked_in = self._epoch
        return results

    def _capture(self, kind: _Kind, function: StepFunction, inputs: object) -> Any:
        replayer, stream, replayed = self._replayer, self._replayer.stream, None
        with self._giving_up(kind, self._watch_state()):
            if (replayer.captures - MOST_GRAPHS) * CAPTURE_COST > replayer.replays:
                raise NotReplayableError("the step changes so often that its graphs do not repay their capture")
            trace, static = self._trace(kind, function, inputs)
            if trace.operations != kind.operations:
                raise NotReplayableError("the step's operations differ from one batch to the next")
            replayer.captures += 1
            rewind = stream.rewound if trace.draws else contextlib.nullcontext
            try:
                with stream.forbidding_reads(), rewinding_by(contextlib.nullcontext):
                    function(static)
                trace.undo()
                with rewinding_by(rewind):
                    try:
                        graph, results = stream.capture(lambda: function(static), trace.rewinds * trace.draws)
                    except BaseException:
                        # The lane now has another random state, which its graphs do not know.
                        replayer.forget()
                        raise
                replayer.graphs.append(graph)
                trace.undo()
                graph.replay()
                replayed = _bytes_of([*trace.memory(), *list_tensors(results)]), RandomState()
            finally:
                trace.undo()
        if replayed is None:
            return function(own_copy(inputs))
        expected = function(static)
        is_same = _are_equal(replayed[0], _bytes_of([*trace.memory(), *list_tensors(expected)]))
        if is_same and replayed[1].is_current() and _outline(results) == _outline(expected):
            kind.graph, kind.results = graph, results
            replayer.counts["captured"] += 1
        else:
            kind.obstacle = "a replay differs from the ordinary step, as it does where a kernel is not repeatable"
        return map_tensors(Tensor.clone, expected)

    def _trace(self, kind: _Kind, function: StepFunction, inputs: object) -> tuple[Trace, Any]:
        """A dry run on the kind's own input buffers. Returns its trace, and those buffers in the inputs' form."""
        if _has_objects(inputs):
            raise NotReplayableError("a batch holds something other than tensors")
        kind.inputs = kind.inputs or list_tensors(own_copy(inputs))
        buffers = iter(kind.inputs)
        static = map_tensors(lambda tensor: next(buffers).copy_(tensor), inputs)
        trace = Trace(self._replayer.device)
        if _has_objects(trace.run(lambda: function(static)), (str, int, float, type(None))):
            raise NotReplayableError("the model's output holds something other than tensors")
        return trace, static

    @contextlib.contextmanager
    def _giving_up(self, kind: _Kind, watch: StateWatcher) -> Iterator[None]:
        """Whatever goes wrong with a graph costs only speed. A lack of memory is the engine's to mend."""
        attributes = getattr(self._program.owner, "__dict__", {})
        before = dict(attributes)
        try:
            yield
        except Exception as error:
            if lacks_memory(error):
                raise
            is_known = isinstance(error, NotReplayableError)
            kind.obstacle = str(error) if is_known else f"the capture failed ({first_line(error)[:200]})"
            kind.reset()
            # A step that stops halfway has not put back what it changed for a time.
            watch.restore()
            attributes.clear()
            attributes.update(before)

    def _watch_state(self) -> StateWatcher:
        program = self._program
        return StateWatcher([*program.state, *program.code], True, program.unwatched)


def not_replayed(obstacle: str) -> str:
    return f"Some steps are not replayed: {obstacle}. The result is the same; execution.graphs=false skips the try."


def _kernel_settings() -> Hashable:
    """What a user's code may switch, and a graph would keep as it was."""
    backends = torch.backends.cuda.matmul, getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
    precision = "fp32_precision" if hasattr(torch.backends, "fp32_precision") else "allow_tf32"
    return torch.is_grad_enabled(), torch.backends.cudnn.enabled, *(getattr(own, precision) for own in backends)


def own_copy(inputs: object) -> Any:
    """A graph's inputs start at an aligned address, and a GPU may choose other kernels for views that do not."""
    return map_tensors(Tensor.clone, inputs)


def _outline(value: object) -> Hashable:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, dict):
        return tuple(value), _outline(tuple(value.values()))
    return tuple(map(_outline, value)) if isinstance(value, list | tuple) else None


def _has_objects(value: Any, allowed: tuple[type, ...] = ()) -> bool:
    if type(value) in (list, tuple, dict):
        return any(_has_objects(part, allowed) for part in (value.values() if isinstance(value, dict) else value))
    return not isinstance(value, (Tensor, *allowed))


def _bytes_of(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().reshape(-1).clone().view(torch.uint8) for tensor in tensors]


def _are_equal(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
