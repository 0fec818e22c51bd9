"""Three generated problems whose batches are no pair of tensors: sentences, dicts for a transformer, and graphs."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import easyfl_ext
from tests.support import seeded_model

SIZES = {"a": 5, "b": 9, "c": 7}


@dataclass
class Problem:
    model: nn.Module
    sample: Callable
    collate_fn: Callable
    target: object
    #: From a model and a batch to (logits, labels), as a plain loop would have it.
    plain: Callable

    def __post_init__(self):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            self.train = {cid: [self.sample() for _ in range(size)] for cid, size in SIZES.items()}
            self.test = [self.sample() for _ in range(11)]

    def register(self, collate_fn=None):
        easyfl_ext.register_model(self.model)
        easyfl_ext.register_dataset(self.train, self.test, collate_fn=collate_fn or self.collate_fn, target=self.target)
        return self


def sentence():
    return torch.randint(1, 10, (int(torch.randint(2, 8, ())),))


class Lstm(nn.Module):
    """Takes time first, so that no input has a row for each sample."""

    def __init__(self):
        super().__init__()
        self.embedding, self.encoder, self.head = nn.Embedding(10, 4), nn.LSTM(4, 6), nn.Linear(6, 3)

    def forward(self, tokens, lengths):
        states, (last, _) = self.encoder(pack_padded_sequence(self.embedding(tokens), lengths, enforce_sorted=False))
        return self.head(last[0]), states


def lstm():
    return Problem(
        seeded_model(Lstm),
        lambda: (tokens := sentence(), int(tokens[0]) % 3),
        lambda samples: (
            pad_sequence([x for x, _ in samples]),
            torch.tensor([len(x) for x, _ in samples]),
            torch.tensor([y for _, y in samples]),
        ),
        -1,
        lambda model, batch: (model(batch[0], batch[1])[0], batch[2]),
    )


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(10, 8), nn.Linear(8, 5)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)

    def forward(self, input_ids, attention_mask=None):
        states = self.encoder(src=self.embedding(input_ids), src_key_padding_mask=attention_mask == 0)
        return SimpleNamespace(states=states, logits=self.head(states))


def pad_dicts(samples):
    fills = {"attention_mask": 0, "input_ids": 0, "labels": -100}
    return {key: pad_sequence([one[key] for one in samples], True, fill) for key, fill in fills.items()}


def transformer():
    return Problem(
        seeded_model(Tagger),
        lambda: {"input_ids": (ids := sentence()), "attention_mask": torch.ones_like(ids), "labels": ids % 5},
        pad_dicts,
        "labels",
        lambda model, batch: (
            model(batch["input_ids"], batch["attention_mask"]).logits.flatten(0, 1),
            batch["labels"].flatten(),
        ),
    )


def graphs(by_node=False):
    geometric = pytest.importorskip("torch_geometric")

    class GraphNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.head = geometric.nn.GCNConv(4, 6), nn.Linear(6, 3)

        def forward(self, graphs):
            graphs.x = self.encoder(graphs.x, graphs.edge_index).tanh()
            return self.head(graphs.x if by_node else geometric.nn.global_mean_pool(graphs.x, graphs.batch))

    def graph():
        x = torch.randn(int(torch.randint(3, 8, ())), 4)
        y = (x if by_node else x.mean(0, keepdim=True))[:, :3].argmax(1)
        return geometric.data.Data(x=x, edge_index=torch.randint(len(x), (2, 9)), y=y)

    collate_fn = geometric.data.Batch.from_data_list
    return Problem(seeded_model(GraphNet), graph, collate_fn, "y", lambda model, batch: (model(batch), batch.y))


def nodes():
    return graphs(by_node=True)
