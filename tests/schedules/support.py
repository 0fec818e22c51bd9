"""Four clients whose times can be worked out by hand."""

import copy
from pathlib import Path

import torch
from torch.nn import functional

import easyfl_ext
from tests.plain_support import InOrder, batches
from tests.support import SIZES, client_data, seeded_model

STEP = {"a": 1.0, "b": 0.7, "c": 1.3, "d": 3.1}
BATCHES = {"a": 2, "b": 3, "c": 5, "d": 3}
#: The model's 43 numbers take a second each way.
LINK = 43 * 4 * 8 / 1e6
#: 4, 4.1, 8.5 and 11.3 seconds.
TURN = {cid: 2 + STEP[cid] * BATCHES[cid] for cid in STEP}
TRACE = "client,step_seconds\n" + "".join(f"{cid},{seconds}\n" for cid, seconds in STEP.items())


def traced(text=TRACE, **clock):
    Path("trace.csv").write_text(text, encoding="utf-8")
    return {"clock": {"speeds": "trace.csv", "bandwidth": LINK, **clock}, "client.optimizer.momentum": 0}


def register_in_order(model=None, sizes=SIZES):
    model, data = model or seeded_model(), client_data(sizes)
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(InOrder(data), InOrder(client_data(dict.fromkeys(sizes, 5), seed=1)))
    return model, data


def trained(model, weights, data, mu=0.0):
    """One epoch of plain SGD from `weights`."""
    model = copy.deepcopy(model)
    model.load_state_dict(weights)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in batches(data, 4):
        optimizer.zero_grad()
        distance = sum((value - weights[name]).square().sum() for name, value in model.named_parameters())
        (functional.cross_entropy(model(x), y) + mu / 2 * distance).backward()
        optimizer.step()
    return model.state_dict()


def column(result, tag):
    return [row[tag] for row in result.history]
