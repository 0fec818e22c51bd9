"""A pretend CUDA device on the CPU: real numbers, but tensors know their side, and streams keep vector clocks.

It raises where CUDA would refuse to mix devices, and lists in `RACES` accesses that no wait puts in order.
"""

import functools
import traceback
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode

from easyfl_ext.training.fast import cuda
from tests.training import cpu_graphs

aten, CARD, EITHER = torch.ops.aten, "card", "either"
RACES = {}
_ANY = torch.empty(0)
_COPIES = {aten.copy_.default, aten._foreach_copy_.default, aten.set_.source_Storage}
_INDEXED = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class State:
    making = None  # the side that a factory or a move was asked for
    stream = 0
    #: What torch's allocator would say: how often it was refused, what it holds, and what is free.
    refused, reserved, free = 0, 0, 2**34
    #: Once set, every operation on the card raises it, as after an illegal access.
    fault = None


#: By stream, how far it is known to be behind each other one; the same for the host; and the uses of freed memory.
CLOCKS, HOST, FREED = defaultdict(lambda: defaultdict(int)), defaultdict(int), defaultdict(list)


def storage_of(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return (tensor if tensor.layout is torch.strided else tensor._values()).untyped_storage()


def side(tensor):
    try:
        return getattr(storage_of(tensor), "side", None)
    except (RuntimeError, NotImplementedError, ValueError):
        return EITHER


def here():
    frames = [f for f in traceback.extract_stack() if "easyfl_ext/" in f.filename]
    return " < ".join(f"{f.filename.split('easyfl_ext/')[-1]}:{f.lineno}" for f in frames[:-4:-1])


def merge(into, other):
    for stream, time in other.items():
        into[stream] = max(into[stream], time)


def host_waits():
    merge(HOST, CLOCKS[State.stream])


def touch(storage, writes):
    clock = CLOCKS[State.stream]
    if not hasattr(storage, "uses"):
        storage.uses, storage.written = {}, None
        weakref.finalize(storage, _free, State.stream, storage.uses)
        for uses in FREED.pop(State.stream, ()):
            if any(clock[stream] < time for stream, time in uses.items()):
                RACES.setdefault("reuse of freed memory: " + here())
    earlier = storage.uses.items() if writes else [storage.written] if storage.written else []
    if any(clock[stream] < time for stream, time in earlier):
        RACES.setdefault(("write: " if writes else "read: ") + here())
    storage.uses[State.stream] = clock[State.stream]
    if writes:
        storage.written = State.stream, clock[State.stream]


def _free(stream, uses):
    FREED[stream].append(uses)


def list_tensors(values):
    """Of an operation's arguments or results. Torch's own way takes most of a pretend run's time."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += list_tensors(value)
    return tensors


@functools.cache
def _written_by(op):
    specs = enumerate(op._schema.arguments)
    return [(place, spec.name) for place, spec in specs if spec.alias_info is not None and spec.alias_info.is_write]


class Sides(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace != "aten":
            return op(*args, **kwargs)
        if "device" in kwargs and kwargs["device"] is not None and torch.device(kwargs["device"]).type == "cuda":
            kwargs = {**kwargs, "device": torch.device("cpu")}
        inputs = list_tensors((*args, *kwargs.values()))
        sides = list(map(side, inputs))
        written = list_tensors([args[at] if at < len(args) else kwargs.get(name) for at, name in _written_by(op)])
        if State.fault and not op.is_view and (CARD in sides or State.making == "cuda"):
            raise RuntimeError(State.fault)
        if CARD in sides and op not in _COPIES:
            checked = inputs
            if op in _INDEXED and side(args[0]):
                checked = [args[0], *args[2:3]]
            if any(side(t) is None and t.ndim and t.numel() for t in checked) or any(side(t) is None for t in written):
                raise RuntimeError(f"Expected all tensors to be on the same device ({op})")
            if kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if op is aten.copy_.default and args[0].dtype is torch.uint8 and torch.equal(*args[:2]):
            # A dry run puts back all the bytes that it found. Those that are the same disturb no reader.
            written = []
        result = op(*args, **kwargs)
        new = CARD if CARD in sides else None if None in sides else EITHER
        new = new if State.making is None else CARD if State.making == "cuda" else None
        given = {storage_of(t)._cdata for t in inputs} if op is not aten.lift_fresh.default or new != CARD else ()
        made = [t for t in list_tensors([result]) if storage_of(t)._cdata not in given]
        made = [] if op.overloadpacket is aten.set_ else made
        for tensor in made + [t for t in written if side(t) == EITHER and new == CARD]:
            storage_of(tensor).side = new
        if (CARD in sides or new == CARD) and not op.is_view and op.overloadpacket is not aten.set_:
            clock = CLOCKS[State.stream]
            merge(clock, HOST)
            clock[State.stream] += 1
            for tensors, writes in ((inputs, False), (written + made, True)):
                for tensor in tensors:
                    if side(tensor) == CARD and tensor.numel():
                        touch(storage_of(tensor), writes)
            if op in (aten._local_scalar_dense.default, aten.equal.default, aten.nonzero.default) or (
                op is aten.copy_.default and side(args[0]) is None
            ):
                host_waits()
        return result


@contextmanager
def making(kind):
    before, State.making = State.making, kind
    try:
        yield
    finally:
        State.making = before


def _factory(function, inherits):
    @functools.wraps(function)
    def made(*args, **kwargs):
        if has_torch_function((_ANY,)):
            return handle_torch_function(made, (_ANY,), *args, **kwargs)
        device = kwargs.get("device")
        if device is None and (inherits or isinstance(args[0] if args else None, Tensor)):
            return function(*args, **kwargs)
        kind = "cpu" if device is None else torch.device(device).type
        if kind == "meta":
            return function(*args, **kwargs)
        if function.__name__ == "as_tensor" and isinstance(args[0], Tensor):
            return function(*args, **{**kwargs, "device": None}).to(device)
        with making(kind):
            result = function(*args, **({**kwargs, "device": "cpu"} if device is not None else kwargs))
        if kind == "cuda" and side(result) != CARD:
            result = result.to("cuda")
        return result

    return made


def _method(name, function):
    """Torch's function modes see it under its name, as they do the real one."""

    def method(self, *args, **kwargs):
        if has_torch_function((self,)):
            return handle_torch_function(method, (self,), self, *args, **kwargs)
        return function(self, *args, **kwargs)

    method.__name__ = name
    return method


def _to(self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or self.dtype, "memory_format": layout or torch.preserve_format}
    if device is not None and device.type == "meta":
        return torch._C.TensorBase.to(self, device)
    if device is None or (device.type == "cuda") == (side(self) == CARD):
        return torch._C.TensorBase.to(self, copy=copy, **options)
    with making(device.type):
        result = torch._C.TensorBase.to(self, copy=True, **options)
    if not non_blocking:
        host_waits()
    return result


def _numpy(self, **kwargs):
    if side(self) == CARD and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    return torch._C.TensorBase.numpy(self, **kwargs)


def _tolist(self):
    return torch._C.TensorBase.tolist(self.cpu())


class Stream(cpu_graphs.Stream):
    count = 0

    def __init__(self, device):
        super().__init__(device)
        Stream.count += 1
        self.number = Stream.count

    @contextmanager
    def entered(self):
        main, State.stream = State.stream, self.number
        merge(CLOCKS[self.number], CLOCKS[main])
        try:
            yield
        finally:
            State.stream = main

    @contextmanager
    def forbidding_reads(self):
        yield

    def rejoin(self):
        merge(CLOCKS[State.stream], CLOCKS[self.number])


@contextmanager
def pretend_gpu(stream=Stream):
    """Within the block torch has one CUDA device, whose lanes are made of `stream`. It fails if they raced."""
    with pytest.MonkeyPatch.context() as patch:
        _patch_torch(patch)
        patch.setattr(cuda, "stream_class", lambda device: stream if device.startswith("cuda") else None)
        cpu_graphs.use_streams(patch, None)
        FREED.clear()
        RACES.clear()
        with Sides():
            yield
    assert not RACES, list(RACES)


def _patch_torch(patch):
    shaped = ("empty", "zeros", "ones", "full", "rand", "randn")
    for name in (*shaped, "randint", "randperm", "arange", "eye", "linspace", "tensor", "as_tensor"):
        patch.setattr(torch, name, _factory(getattr(torch, name), False))
    for name in shaped:
        patch.setattr(torch, f"{name}_like", _factory(getattr(torch, f"{name}_like"), True))
    real = torch._C.TensorBase.device.__get__
    attributes = {
        "device": property(lambda self: torch.device("cuda", 0) if side(self) == CARD else real(self)),
        "is_cuda": property(lambda self: side(self) == CARD),
        "is_cpu": property(lambda self: side(self) != CARD),
        "to": _method("to", _to),
        "cpu": _method("cpu", lambda self: _to(self, "cpu")),
        "cuda": _method("cuda", lambda self, *_: _to(self, "cuda")),
        "numpy": _numpy,
        "tolist": _tolist,
    }
    for name, value in attributes.items():
        patch.setattr(Tensor, name, value, raising=False)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "empty_cache": None}
    answers |= dict.fromkeys(["init", "set_device", "synchronize", "is_current_stream_capturing", "default_stream"], 0)
    answers |= {"is_bf16_supported": True, "get_device_capability": (9, 0), "get_rng_state": None, "set_rng_state": 0}
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    patch.setattr(torch.cuda, "device", lambda _: nullcontext())
    patch.setattr(torch.cuda, "mem_get_info", lambda *_: (State.free, 2**34))
    patch.setattr(torch.cuda, "memory_reserved", lambda *_: State.reserved)
    patch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda *_: {"num_ooms": State.refused})
    for name in ("refused", "reserved", "free", "fault"):
        patch.setattr(State, name, getattr(State, name))
    patch.setattr(torch.cuda, "current_stream", lambda *_: State.stream)
    for name in ("_cuda_graph_capture_health_check", "_accelerator_graph_capture_health_check"):
        patch.setattr(torch.optim.Optimizer, name, lambda self: None, raising=False)
