"""Plain rounds, with unequal clients and a cohort that changes every round. `simulate` runs the same ones."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.plain_support import batches, mean, state, with_state
from tests.support import (
    SIZES,
    client_data,
)

COHORTS = ["ab", "bcd", "ac", "abd"]
BATCH, EPOCHS, RATE, DECAY = 5, 2, 0.1, 0.01
DATA = client_data()

both_paths = pytest.mark.parametrize("batched", [False, True], ids=["ordinary", "batched"])
both_momenta = pytest.mark.parametrize("momentum", [0.0, 0.6])


def local_sgd(model, start, cid, momentum=0.0, term=None, epochs=EPOCHS, rate=RATE, only="", clip=math.inf):
    """The weights after SGD from `start` on cross-entropy + term(model, x), over the parameters under `only`."""
    model = with_state(model, start).train()
    moving = [parameter for name, parameter in model.named_parameters() if name.startswith(only)]
    optimizer = torch.optim.SGD(moving, rate, momentum, weight_decay=DECAY)
    for _ in range(epochs):
        for x, y in batches(DATA[cid], BATCH):
            model.zero_grad()
            (functional.cross_entropy(model(x), y) + (term(model, x) if term else 0)).backward()
            nn.utils.clip_grad_norm_(moving, clip)
            optimizer.step()
    return state(model)


def by_size(states, cohort):
    return mean(states, [SIZES[cid] for cid in cohort])


def fedavg_round(model, w, cohort, **training):
    return by_size([local_sgd(model, w, cid, **training) for cid in cohort], cohort)


def poly(round_id):
    return RATE * (1 - round_id / len(COHORTS)) ** 0.9
