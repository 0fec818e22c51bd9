"""A transport with none of a simulation's shortcuts: every message goes through bytes, to a runtime for each client."""

import pickle
from dataclasses import replace

import torch

from easyfl_ext import messages
from easyfl_ext.algorithms.sgdmf.dataset import RatingsDataset
from easyfl_ext.coordinator import session
from easyfl_ext.datasets import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.server.context import RunContext
from easyfl_ext.storage.state_store import StateStore
from easyfl_ext.transport.base import Transport

SPLITS = ("train", "client_test", "val")


def own_part(data, cid):
    """A data set that holds copies of one client's samples, and nothing of any other's."""
    if data is None or not data.has_client(cid):
        return None
    rows = torch.arange(data.size(cid))
    pool = TensorSamples(*data.samples(cid).fetch(rows))
    if not isinstance(data, RatingsDataset):
        return IndexedDataset(pool, {cid: rows}, data.augment)
    # The lists of ids, and who owns which, are public.
    bounds = [0 if place <= data.clients[cid] else len(pool) for place in range(len(data.bounds))]
    return replace(data, bounds=bounds, pairs=pool.x, values=pool.y)


class OverBytes(Transport):
    def __init__(self, shared):
        self.runtimes, self.sent = {}, []
        for cid in shared.data.train.users:
            data = DataBundle(**{split: own_part(getattr(shared.data, split), cid) for split in SPLITS})
            states, frozen = StateStore(shared.state_folder, 2**30), pickle.loads(pickle.dumps(shared.frozen))
            self.runtimes[cid] = replace(shared, data=data, states=states, frozen=frozen)

    def clients(self, split):
        return [cid for cid, runtime in self.runtimes.items() if getattr(runtime.data, split) is not None]

    def size(self, cid, split):
        return getattr(self.runtimes[cid].data, split).size(cid)

    def exchange(self, instruction, cids):
        down = messages.encode(instruction)
        for cid in cids:
            up = messages.encode(self.runtimes[cid].answer(messages.decode(down), cid))
            self.sent += [down, up]
            yield messages.decode(up)

    def commit(self, cid):
        self.runtimes[cid].commit(cid)


def use_bytes(monkeypatch):
    """Have the coming runs go over bytes. Returns the list that their transports are put in."""
    made = []

    def federation(transport, **rest):
        made.append(OverBytes(transport.runtime))
        return RunContext(made[-1], **rest)

    monkeypatch.setattr(session, "RunContext", federation)
    return made
