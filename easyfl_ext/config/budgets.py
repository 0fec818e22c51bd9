"""The privacy budget of an algorithm that adds noise of its own: the `epsilon` in its section of a config."""

from collections.abc import Mapping
from typing import Any

from easyfl_ext import registry
from easyfl_ext.config.checking import defaults_of, schema_of
from easyfl_ext.config.settings import as_settings
from easyfl_ext.errors import ConfigError
from easyfl_ext.needs import Need, needs_of
from easyfl_ext.registry import Algorithm
from easyfl_ext.types import Tree
from easyfl_ext.version import predates


def noisy_algorithms(config: Mapping[Any, Any]) -> list[Algorithm]:
    """Those that declare `Need.OWN_NOISE`, and whose section of a complete config has an `epsilon`."""
    algorithms = registry.algorithms.named
    return [
        algorithms[name]
        for name in config
        if name in algorithms and isinstance(config[name], Mapping) and "epsilon" in config[name]
        if any(
            (cls := getattr(algorithms[name], kind)) and Need.OWN_NOISE in needs_of(cls, kind, as_settings(config))
            for kind in ("client", "server")
        )
    ]


def drop_idle_budgets(tree: Tree, given: Tree, classes: list[type], passed_on: list[str]) -> None:
    """Take the budgets of algorithms that do not run out of a complete config, which shows only what it keeps."""
    noisy = [algorithm for algorithm in noisy_algorithms(tree) if algorithm.name not in passed_on]
    idle = [algorithm for algorithm in noisy if not _runs(algorithm, tree, classes)]
    has_noise = idle != noisy or (given.get("privacy") or {}).get("epsilon") is not None
    for algorithm in idle:
        if not has_noise and not predates(3) and _is_asked_for(algorithm, given):
            raise ConfigError(
                f"{algorithm.name}.epsilon adds noise only under algorithm={algorithm.name}, so this run would have "
                "none. Use privacy.epsilon and privacy.clip_norm, or leave it out."
            )
        del tree[algorithm.name]["epsilon"]


def _runs(algorithm: Algorithm, tree: Tree, classes: list[type]) -> bool:
    half = algorithm.client or algorithm.server
    return algorithm.name == tree["algorithm"] or any(half and issubclass(cls, half) for cls in classes)


def _is_asked_for(algorithm: Algorithm, given: Tree) -> bool:
    """An earlier run's config.yaml may have the section with all its defaults, which nobody wrote."""
    section = given.get(algorithm.name) or {}
    defaults = defaults_of(schema_of(algorithm.options)) if algorithm.options else {}
    return section.get("epsilon") is not None and section != defaults
