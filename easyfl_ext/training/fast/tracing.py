"""A dry run of a step: which operations it makes, whether a graph could hold them, and a way to undo it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from easyfl_ext.datasets.samples import list_tensors
from easyfl_ext.seeding import RandomState, preserved_streams
from easyfl_ext.torch_internals import TO_COPY, DispatchMode, address_of, is_shared, storage_id

READS_A_VALUE = "the step reads a tensor's value, as a branch on the data does"
_READING_METHODS = frozenset({"tolist", "numpy", "__array__", "__repr__", "__format__", "cpu"})
_aten = torch.ops.aten
_COPIES = (TO_COPY, _aten.copy_.default)
#: How a step that is being traced or captured goes back to its first random draws.
rewinder: ContextVar[Callable[[], Any] | None] = ContextVar("rewinder", default=None)


class NotReplayableError(Exception):
    """Its text says why, and completes "Some steps are not replayed: "."""


class Draws:
    """A place in the random streams, for a step that must see the same dropout masks in several passes."""

    def __init__(self) -> None:
        self._state = None if rewinder.get() else RandomState()

    @contextmanager
    def again(self) -> Iterator[None]:
        """A graph can only go back to its start. If draws lay in between, the check of its first replay shows it."""
        rewind = rewinder.get()
        with preserved_streams() if rewind is None else rewind():
            if self._state is not None:
                self._state.restore()
            yield


@contextmanager
def rewinding_by(rewind: Callable[[], Any]) -> Iterator[None]:
    token = rewinder.set(rewind)
    try:
        yield
    finally:
        rewinder.reset(token)


class Trace(DispatchMode):
    """`operations` describes a step in full, apart from the values of tensors. Equal lists mean the same graph.

    Memory that the step finds, and does not make, is named by its address, and is copied so that `undo` can work.
    """

    def __init__(self, device: str) -> None:
        super().__init__()
        self.operations: list[object] = []
        self.draws, self.rewinds = False, 0
        self._device_type, self._streams = torch.device(device).type, RandomState()
        self._names: dict[int, object] = {}
        self._found: list[tuple[Tensor, Tensor]] = []

    def run(self, function: Callable[[], Any]) -> Any:
        try:
            with rewinding_by(self._rewound), _ReadingMethods(), self:
                return function()
        finally:
            self.undo()

    def undo(self) -> None:
        """Put memory and the random streams back as they were before the step."""
        for memory, before in self._found:
            memory.copy_(before)
        self._streams.restore()

    def memory(self) -> list[Tensor]:
        """The bytes that the step may have written."""
        return [memory for memory, _ in self._found]

    def __torch_dispatch__(self, operation: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        inputs = list_tensors((args, kwargs))
        self._refuse_reads(operation, args, inputs)
        if operation is _aten.lift_fresh.default:
            described = self._describe_constant(args[0])
        else:
            described = self._describe((args, tuple(kwargs.items())))
        result = operation(*args, **kwargs)
        self.operations.append((operation, described))
        self.draws |= torch.Tag.nondeterministic_seeded in operation.tags
        given = set(map(_storage_id, inputs))
        for place, tensor in enumerate(list_tensors(result)):
            if tensor.layout is not torch.strided:
                raise NotReplayableError("the step makes sparse tensors")
            if _storage_id(tensor) not in given:
                self._names[_storage_id(tensor)] = (len(self.operations), place)
        return result

    def _refuse_reads(self, operation: Any, args: Any, inputs: list[Tensor]) -> None:
        if any(tensor.layout is not torch.strided for tensor in inputs):
            raise NotReplayableError("the step uses sparse tensors")
        has_free_shape = torch.Tag.dynamic_output_shape in operation.tags
        if operation is _aten.index.Tensor:
            has_free_shape = any(index.dtype in (torch.bool, torch.uint8) for index in list_tensors(args[1]))
        is_on_device = any(tensor.device.type == self._device_type for tensor in inputs)
        if operation in _COPIES and any(tensor.device.type != self._device_type for tensor in inputs):
            raise NotReplayableError("the step copies a tensor from the CPU")
        if is_on_device and (has_free_shape or torch.Tag.data_dependent_output in operation.tags):
            raise NotReplayableError(READS_A_VALUE)

    def _describe_constant(self, tensor: Tensor) -> object:
        if tensor.ndim or not tensor.is_cpu:
            raise NotReplayableError("the step builds a tensor from Python's values")
        self._names[_storage_id(tensor)] = (len(self.operations), -1)
        return repr(tensor.item())

    def _describe(self, value: object) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(self._describe, value))
        if isinstance(value, torch.Generator):
            raise NotReplayableError("the step draws from a generator of its own")
        if not isinstance(value, Tensor):
            # NaN differs from itself.
            return repr(value) if isinstance(value, float) else value
        if _storage_id(value) not in self._names:
            self._note_found(value)
        return self._names[_storage_id(value)], value.dtype, value.shape, value.stride(), value.storage_offset()

    def _note_found(self, tensor: Tensor) -> None:
        if tensor.device.type != self._device_type and tensor.numel():
            raise NotReplayableError("the step uses a tensor that is not on the device")
        self._names[_storage_id(tensor)] = address_of(tensor) if tensor.numel() else 0
        # Frozen weights are still shared only if no step has written to them.
        if tensor.numel() and not is_shared(tensor):
            memory = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
            self._found.append((memory, memory.clone()))

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        self.rewinds += 1
        yield


class _ReadingMethods(TorchFunctionMode):
    """Some reads are no operation of torch's dispatcher."""

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in _READING_METHODS:
            raise NotReplayableError(READS_A_VALUE)
        return function(*args, **(kwargs or {}))


def _storage_id(tensor: Tensor) -> int:
    return storage_id(tensor.untyped_storage())
