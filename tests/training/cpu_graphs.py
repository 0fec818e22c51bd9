"""A counterpart of `training/fast/cuda.py` for the CPU, so that lanes, replay and its fallbacks run anywhere.

A graph is the list of a step's operations. A replay runs them again on the same memory, with no Python of the
model's. As on a GPU, numbers are frozen into it, and it keeps alive none of the tensors that it found.
"""

import re
from collections import Counter
from contextlib import contextmanager

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from easyfl_ext.training.fast import cuda
from easyfl_ext.training.fast.tracing import Trace

#: What a dry run last found at each address. A graph knows only addresses, so a new tensor there serves it too.
TRACED = {}


class Place:
    """Where a tensor lies: in the result of an earlier operation, or in memory from before the capture."""

    def __init__(self, tensor, made):
        storage = tensor.untyped_storage()
        self.made = made.get(storage._cdata)
        self.layout = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if self.made is None:
            self.address = torch._C._data_address(tensor)
            # Shared frozen weights and constants are values that the graph can rely on.
            self.shared = tensor.detach() if torch._C._is_cow_tensor(tensor) else None
            self.found = StorageWeakRef(storage)

    def tensor(self, memory):
        if self.made is not None:
            storage = memory[self.made]
        elif self.shared is not None:
            return self.shared
        else:
            storage = torch.UntypedStorage._new_with_weak_ptr(self.found.cdata)
            if storage is None and self.address in TRACED:
                storage = torch.UntypedStorage._new_with_weak_ptr(TRACED[self.address].cdata)
            assert storage is not None, "a graph used memory that has been freed"
        dtype, *layout = self.layout
        return torch.empty(0, dtype=dtype).set_(storage, *layout)


def filled(value, memory):
    if type(value) in (list, tuple):
        return type(value)([filled(part, memory) for part in value])
    return value.tensor(memory) if isinstance(value, Place) else value


class Graph(TorchDispatchMode):
    def __init__(self, workspace):
        super().__init__()
        self.steps, self.made, self.results, self.workspace = [], {}, [], workspace

    def __del__(self):
        self.workspace.clear()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.namespace == "profiler":
            return operation(*args, **kwargs)
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operation is torch.ops.aten.lift_fresh.default:
            recorded = torch.clone, (args[0].clone(),), {}
            given = set()
        else:
            recorded = operation, *tree_map(self.place_of, (args, kwargs))
            given = {leaf.untyped_storage()._cdata for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)}
        result = operation(*args, **kwargs)
        new = []
        for number, leaf in enumerate(tree_leaves(result)):
            if torch.is_tensor(leaf) and leaf.untyped_storage()._cdata not in given:
                self.made[leaf.untyped_storage()._cdata] = len(self.steps), number
                new.append(number)
        if new or not operation.is_view:
            self.steps.append((*recorded, new))
        return result

    def place_of(self, value):
        return Place(value, self.made) if torch.is_tensor(value) else value

    @torch.no_grad()
    def replay(self):
        assert self.workspace, "another graph of this stream has ended, and taken cuBLAS's workspace with it"
        memory, random = {}, {"start": torch.get_rng_state()}
        for number, step in enumerate(self.steps):
            if step == "rewind":
                random["before"] = torch.get_rng_state()
                torch.set_rng_state(random["start"])
            elif step == "resume":
                torch.set_rng_state(random["before"])
            else:
                operation, args, kwargs, new = step
                result = operation(*filled(args, memory), **{key: filled(own, memory) for key, own in kwargs.items()})
                leaves = [result] if torch.is_tensor(result) else tree_leaves(result)
                memory.update({(number, place): leaves[place].untyped_storage() for place in new})
        for tensor, place in self.results:
            tensor.copy_(place.tensor(memory))


class Stream:
    has_own_generator = False

    def __init__(self, device):
        self.capturing, self.workspace = None, []

    @contextmanager
    def entered(self):
        yield

    forbidding_reads = entered

    def rejoin(self):
        pass

    def capture(self, function, rewinds):
        self.workspace = self.workspace or ["allocated"]
        self.capturing = graph = Graph(self.workspace)
        try:
            with graph:
                result = function()
        finally:
            self.capturing = None
        graph.results = [(leaf, graph.place_of(leaf)) for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        assert graph.steps.count("rewind") == rewinds
        return graph, result

    @contextmanager
    def rewound(self):
        self.capturing.steps.append("rewind")
        yield
        self.capturing.steps.append("resume")


def use_streams(monkeypatch, stream=Stream):
    """Have runs on the CPU use lanes and graphs. A real GPU keeps its own."""
    real, note_found = cuda.stream_class, Trace._note_found

    def noting(trace, tensor):
        TRACED[torch._C._data_address(tensor)] = StorageWeakRef(tensor.untyped_storage())
        note_found(trace, tensor)

    monkeypatch.setattr(Trace, "_note_found", noting)
    monkeypatch.setattr(cuda, "stream_class", lambda device: real(device) or stream)


def paths(result):
    """How many steps took each path, from the run's log."""
    line = re.findall(r"Steps by path: (.*)\.", (result.run_dir / "run.log").read_text())[-1]
    parts = (part.split(" ", 1) for part in line.split(", "))
    return Counter({path: int(count.replace(",", "")) for count, path in parts})
