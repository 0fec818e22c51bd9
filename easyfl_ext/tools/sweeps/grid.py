"""From a grid's description to its points, each a few keys to lay over the config."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from easyfl_ext.config.checking import Key
from easyfl_ext.config.comparison import INCIDENTAL_KEYS, Flat
from easyfl_ext.config.resolve import full_schema, read_layers
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import merge
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.types import Tree

MOST_RUNS = 10_000
#: key -> values; several of those, whose points are joined; or `key=a,b` strings, as on the command line.
Grid = Mapping[str, object] | Sequence[Mapping[str, object]] | Sequence[str]
Axes = dict[str, list[Tree]]


class Point(NamedTuple):
    overrides: Tree
    #: The overrides that are not the same at every point.
    varied: Flat


def points_of(grid: Grid) -> list[Point]:
    """Every combination of values. The seed changes slowest, so an unfinished sweep already compares all settings."""
    parts = [part for axes in _parts_of(grid) for part in _by_algorithm(axes)]
    count = sum(math.prod(map(len, axes.values())) for axes in parts)
    if count > MOST_RUNS:
        raise ConfigError(f"The grid has {count:,} points, and a sweep takes up to {MOST_RUNS:,}. Divide it.")
    trees = [
        merge(*choice)
        for axes in parts
        for choice in itertools.product(*(axes[key] for key in sorted(axes, key=lambda key: key != "seed")))
    ]
    flats = [flatten(tree) for tree in trees]
    keys = dict.fromkeys(key for flat in flats for key in flat)
    varied = [key for key in keys if any(flat.get(key) != flats[0].get(key) for flat in flats)]
    for key in varied:
        if key.startswith(INCIDENTAL_KEYS):
            raise ConfigError(f"{key} does not change a run's result, so a sweep cannot vary it. Give it one value.")
    return [
        Point(tree, {key: flat[key] for key in varied if key in flat}) for tree, flat in zip(trees, flats, strict=True)
    ]


def split_values(text: str) -> list[str]:
    """`text` cut at each comma that is outside brackets and quotes."""
    values, start, depth, quote = [], 0, 0, ""
    for place, letter in enumerate(text):
        if quote:
            quote = "" if letter == quote else quote
        elif letter in "'\"" and text[start:place].rstrip()[-1:] in ("", *"[{,:'"):
            quote = letter  # Elsewhere it is an apostrophe.
        elif letter in "[]{}":
            depth += 1 if letter in "[{" else -1
        elif letter == "," and depth <= 0:
            values.append(text[start:place].strip())
            start = place + 1
    return [*values, text[start:].strip()]


def _parts_of(grid: Grid) -> list[Axes]:
    if isinstance(grid, Mapping):
        return [_read_mapping(grid)]
    if isinstance(grid, list | tuple):
        if all(isinstance(part, str) for part in grid):
            return [dict(map(_read_word, grid))]
        if all(isinstance(part, Mapping) for part in grid):
            return list(map(_read_mapping, grid))
    raise ConfigError(f"A grid is a dict such as {{'seed': [0, 1]}}, or a list of such dicts, not {grid!r}.")


def _by_algorithm(axes: Axes) -> list[Axes]:
    """An axis named `algorithm:key` is that algorithm's own, and for it takes the place of the axis `key`."""
    own: dict[str, Axes] = {}
    names = [tree["algorithm"] for tree in axes.get("algorithm", ())]
    for name, values in axes.items():
        owner, key = _owner_and_key(name)
        if owner and owner not in names:
            raise ConfigError(f"'{name}' is for an algorithm that is not in the grid. {suggest(owner, names)}")
        own.setdefault(owner, {})[key] = values
    shared = own.pop("", {})
    if not own:
        return [shared]
    seeds = [{"seed": [seed]} for seed in shared.get("seed", ())] or [{}]
    return [
        {**shared, **seed, "algorithm": [{"algorithm": name}], **own.get(name, {})} for seed in seeds for name in names
    ]


def _owner_and_key(name: str) -> tuple[str, str]:
    owner, colon, key = name.partition(":")
    return (owner, key) if colon and "." not in owner else ("", name)


def _read_mapping(grid: Mapping[str, object]) -> Axes:
    axes, list_keys = {}, _list_keys()
    for name, given in flatten(grid).items():
        key = _owner_and_key(name)[1]
        is_single = isinstance(given, str | os.PathLike) or not isinstance(given, Iterable)
        values = [given] if is_single else list(given)
        if not values:
            raise ConfigError(f"The grid gives {key} no value.")
        if key in list_keys and not any(isinstance(value, list | tuple) for value in values):
            values = [given if is_single else values]
        axes[name] = [read_layers({key: value}) for value in values]
    return axes


def _read_word(word: str) -> tuple[str, list[Tree]]:
    name, equals, text = word.partition("=")
    name, values = name.strip(), split_values(text)
    key = _owner_and_key(name)[1]
    if len(values) == 1 or text == "," or ("[" not in text and key in _list_keys()):
        return name, [read_layers([key + equals + text])]
    if "" in values:
        raise ConfigError(f"{name} has an empty value. Remove the extra comma, and put no space after a comma.")
    return name, [read_layers([f"{key}={value}"]) for value in values]


def _list_keys() -> set[str]:
    schema = flatten(full_schema())
    return {key for key, entry in schema.items() if isinstance(entry, Key) and isinstance(entry.default, list)}
