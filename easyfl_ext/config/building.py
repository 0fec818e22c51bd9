"""Makes a `DictConfig` of a complete config. OmegaConf is slow to build one and quick to unpickle one."""

import pickle
from functools import lru_cache

from omegaconf import DictConfig, OmegaConf

from easyfl_ext.config.checking import defaults_of, schema_of
from easyfl_ext.config.schema import Config
from easyfl_ext.types import Tree

_DEFAULTS = defaults_of(schema_of(Config))


def as_config(tree: Tree) -> DictConfig:
    """What `OmegaConf.create` gives, made by changing a copy of a config that has the core's keys at their defaults."""
    template = {key: _DEFAULTS.get(key, value) for key, value in tree.items()}
    if not (kept := _kept_for(repr(template))):
        kept.append(pickle.dumps(OmegaConf.create(template)))
    conf: DictConfig = pickle.loads(kept[0])
    _set_changes(conf, template, tree)
    return conf


@lru_cache(maxsize=64)
def _kept_for(template: str) -> list[bytes]:
    """The place for a template's pickle."""
    return []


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
