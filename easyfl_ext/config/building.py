"""Makes a `DictConfig` of a complete config. OmegaConf is slow to build one and quick to unpickle one."""

import pickle
from functools import cache

from omegaconf import DictConfig, OmegaConf

from easyfl_ext.config.checking import defaults_of, schema_of
from easyfl_ext.config.schema import Config
from easyfl_ext.types import Tree

_DEFAULTS = defaults_of(schema_of(Config))


def as_config(tree: Tree) -> DictConfig:
    """What `OmegaConf.create` gives, made by changing a copy of the defaults."""
    if not _extends(tree, _DEFAULTS):
        return OmegaConf.create(tree)
    conf: DictConfig = pickle.loads(_pickled_defaults())
    _set_changes(conf, _DEFAULTS, tree)
    return conf


@cache
def _pickled_defaults() -> bytes:
    return pickle.dumps(OmegaConf.create(_DEFAULTS))


def _extends(section: object, defaults: object) -> bool:
    """Whether a section begins with the keys of its defaults. The order counts, as config.yaml shows it."""
    return isinstance(section, dict) and isinstance(defaults, dict) and list(section)[: len(defaults)] == list(defaults)


def _set_changes(conf: DictConfig, defaults: Tree, tree: Tree) -> None:
    for key, value in tree.items():
        # By their texts, since 1, 1.0 and True are equal.
        if key in defaults and repr(value) == repr(defaults[key]):
            continue
        if _extends(value, defaults.get(key)):
            _set_changes(conf[key], defaults[key], value)
        else:
            conf[key] = value
