"""A program that keeps objects of the package, under any release. A stored run holds the digest of its code."""

import copy

import torch

import easyfl_ext
from easyfl_ext.datasets import tables

#: Format 1 had neither.
HAS_TOOLS = hasattr(easyfl_ext, "Attack")
if HAS_TOOLS:
    from easyfl_ext import training
    from easyfl_ext.tracking import metric
else:
    training = metric = None

CONFIG = {
    "device": "cpu",
    "model": "mlp",
    "model_args": {"hidden": [3]},
    "data": {"num_of_clients": 2, "image_size": 4, "samples_per_client": 8},
    "server": {"rounds": 1, "clients_per_round": 2},
    "execution": {"backend": "inline", "threads": 1},
}


def scaling_layer():
    """Its class is stored with its code, which has modules of the package among its globals."""

    class Scale(torch.nn.Module):
        def forward(self, x):
            return x * len(tables.Ratings.__name__) / (len(metric.TEST_LOSS) if metric else len("test_loss"))

    return Scale()


class KeepingClient(easyfl_ext.BaseClient):
    def post_train(self):
        if not hasattr(self, "first"):
            self.first, self.scale = copy.deepcopy(self.model), scaling_layer()
            self.step = lambda: len(tables.read_table.__name__) / 100
            self.figures = training.Metrics() if HAS_TOOLS else None
        turns = 1
        if self.figures is not None:
            self.figures.add("turns", 1.0, 1)
            turns = self.figures.sums()["turns"][0]
        self.model.head.bias.data += self.scale(self.first.head.bias.data) * self.step() * turns


class GrowingServer(easyfl_ext.BaseServer):
    def post_train(self):
        if self._current_round == 0:
            self._model.encoder.append(scaling_layer())


def register():
    easyfl_ext.register_client(KeepingClient)
    easyfl_ext.register_server(GrowingServer)
