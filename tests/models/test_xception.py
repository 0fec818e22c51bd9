"""`xception`, against figures recorded from the original MAS code (see tests/reference/README.md)."""

import math

import numpy as np
import pytest
import torch

from easyfl_ext.datasets import DataSpec
from easyfl_ext.errors import ConfigError
from easyfl_ext.models.xception import xception
from easyfl_ext.tasks.taskonomy import CHANNELS, task_names
from tests.support import reference


def build(letters, size=256, target_size=256, **arguments):
    outputs = {task: (CHANNELS[task], target_size, target_size) for task in task_names(letters)}
    return xception(DataSpec((3, size, size), outputs), **arguments)


def size_of(module):
    return sum(parameter.numel() for parameter in module.parameters())


def formula(seed, shape):
    """Numbers between -1 and 1 from a stream that numpy has frozen."""
    return torch.from_numpy(np.random.RandomState(seed).uniform(-1, 1, shape)).float()


def fill_by_formula(model):
    for place, (name, tensor) in enumerate(model.state_dict().items()):
        if tensor.ndim == 4:
            tensor.copy_(formula(place, tensor.shape) * math.sqrt(3.6 / tensor[0].numel()))
        elif tensor.ndim == 1:
            tensor.copy_(formula(place, tensor.shape) / 4 + name.endswith(("weight", "running_var")))
    return model


def probed(output):
    return output.flatten()[torch.linspace(0, output.numel() - 1, 24).long()]


def test_it_has_the_papers_size():
    model = build("sdnkt")
    assert (size_of(model), size_of(model.encoder)) == (4_669_144, 4_089_192)


@torch.no_grad()
def test_it_gives_the_originals_outputs():
    outputs = fill_by_formula(build("sn")).eval()(formula(0, (1, 3, 256, 256)) / 2 + 0.5)
    for task, expected in reference("xception").items():
        assert probed(outputs[task]).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("target_size", "arguments"), [(16, {}), (32, {"half_sized_output": True})])
def test_a_half_sized_output_lacks_the_last_doubling(target_size, arguments):
    model = build("n", 32, target_size, **arguments)
    assert size_of(model.decoders) == 115_904 - (32 * 32 * 4 + 32) - 2 * 32
    assert model(torch.zeros(2, 3, 32, 32))["normal"].shape == (2, 3, target_size, target_size)


def test_other_sizes_are_refused():
    with pytest.raises(ConfigError, match="multiples of 16, not 36 x 36"):
        build("d", 36, 36)
