"""An algorithm and a model that reach easyfl_ext through an entry point."""

from dataclasses import dataclass

import torch
from torch import nn

import easyfl_ext


@dataclass
class ShrinkOptions:
    factor: float = 0.5


class ShrinkClient(easyfl_ext.BaseClient):
    @torch.no_grad()
    def train(self, conf, device):
        for parameter in self.model.parameters():
            parameter.mul_(conf.shrink.factor)


def ones(spec):
    layer = nn.Linear(torch.Size(spec.input_shape).numel(), spec.num_classes)
    nn.init.ones_(layer.weight)
    return nn.Sequential(nn.Flatten(), layer)


def register():
    easyfl_ext.register_algorithm("shrink", client=ShrinkClient, options=ShrinkOptions, defaults={"model": "ones"})
    easyfl_ext.register_model(ones, name="ones")
