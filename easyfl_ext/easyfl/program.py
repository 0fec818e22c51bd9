"""EasyFL's `init_dataset` and `init_model`, which build one part of the run that `init` described."""

import inspect

from torch import nn

from easyfl_ext import registry
from easyfl_ext.config.resolve import as_tree, resolve
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.easyfl import initial
from easyfl_ext.models.factory import build_model
from easyfl_ext.planning.building import build_plan, load_data
from easyfl_ext.planning.choices import means_unnamed
from easyfl_ext.seeding import seeded
from easyfl_ext.training.numerics import repeatable


def init_dataset() -> DataBundle:
    """The data of the config given to `init`, divided among its clients. A run loads it for itself."""
    conf = resolve(*initial.layers)[0]
    with repeatable(1, "cpu"):
        return load_data(conf, conf.test_mode == "test_in_client")[0]


def init_model() -> nn.Module:
    """The model that `run()` will start from. Changes to it, such as loaded weights, count."""
    conf = resolve(*initial.layers)[0]
    source = registry.models.unnamed if means_unnamed(registry.models, conf.model) else None
    with repeatable(1, "cpu"), seeded(conf.seed, "model"):
        # A model that does not size itself from the data may be asked for before any data is registered.
        if source is not None and (isinstance(source, nn.Module) or "spec" not in inspect.signature(source).parameters):
            return initial.give_out(build_model(source, DataSpec((), {}), as_tree(conf)["model_args"]))
        return initial.give_out(build_plan(conf).model)
