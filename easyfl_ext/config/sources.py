"""Turns a dict, a `DictConfig`, a YAML file or `key=value` overrides into plain nested dicts."""

import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from easyfl_ext.config.decoding import guess_encoding
from easyfl_ext.config.settings import escaped
from easyfl_ext.errors import ConfigError
from easyfl_ext.types import Tree

Source = Mapping[str, object] | DictConfig | str | os.PathLike[str] | Sequence[str] | None
DEEPEST = 32
_TEXT_TYPES = (str, str | None, list[str], list[str] | None, dict[str, str])
_YAML_FAILURES = (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError)


class _AsTyped(yaml.SafeLoader):
    """Reads `1.10`, `010` and `no` as the texts that they are."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """A blank epsilon is read as an empty text, and not as null."""
        for key, value in node.value:
            if value.value == "" and str(key.value).endswith("epsilon"):
                value.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


for _tag in ("int", "float", "bool", "timestamp"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)
_AsTyped.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)  # Paths, which OmegaConf reads.


def read_source(source: Source, keys: Tree | None = None) -> Tree:
    """The keys that `source` sets. Of the schema's dotted `keys`, those that hold text keep what was typed."""
    if source is None:
        return {}
    if isinstance(source, str | os.PathLike):
        return nest(_read_file(Path(source).expanduser(), keys or {}))
    if isinstance(source, Mapping):
        return nest(_plain(source))
    if isinstance(source, Sequence):
        return merge(*(nest(_read_override(str(text), keys or {})) for text in source))
    raise ConfigError(f"A config is a dict, a DictConfig or the path of a YAML file, not {source!r}.")


def merge(*trees: Mapping[str, object]) -> Tree:
    """Later trees over earlier ones. A section left empty changes nothing."""
    merged: Tree = {}
    for tree in trees:
        for key, value in tree.items():
            below = merged.get(key)
            if isinstance(value, Mapping):
                merged[key] = merge(below if isinstance(below, dict) else {}, value)
            elif value is not None or not isinstance(below, dict):
                merged[key] = value
    return merged


def _check_depth(levels: int) -> None:
    if levels > DEEPEST:
        raise ConfigError(f"The config's sections and lists nest over {DEEPEST} deep, which is the limit.")


def _plain(value: Any, depth: int = 0) -> Any:
    _check_depth(depth)
    if isinstance(value, DictConfig | ListConfig):
        return _plain(OmegaConf.to_container(value), depth)
    if isinstance(value, Mapping):
        return {key: _plain(item, depth + 1 + str(key).count(".")) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return escaped(os.fspath(value)) if os.path.exists(value) else os.fspath(value)
    if isinstance(value, torch.device):
        return str(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def nest(tree: Mapping[Any, Any]) -> Tree:
    """Expand dotted keys at the top level, so that {"server.rounds": 3} works."""
    branches = []
    for key, value in tree.items():
        _check_depth(str(key).count("."))
        for part in reversed(str(key).split(".")):
            value = {part: value}
        branches.append(value)
    return merge(*branches)


def _read_file(path: Path, keys: Tree) -> Tree:
    try:
        raw = path.read_bytes()
        return _parse(text := raw.decode(guess_encoding(raw, path, "save the file as UTF-8")), keys)
    except OSError as error:
        raise ConfigError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        marks, lines = sorted({m.line for m in (error.context_mark, error.problem_mark) if m}), [*text.splitlines(), ""]
        where = " to ".join(f"line {mark + 1} ({lines[mark][:60]!r})" for mark in marks)
        raise ConfigError(f"{path} is not valid YAML at {where}: {error.problem}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is not a valid config: it nests over {DEEPEST} deep, which is the limit.") from None
    except _YAML_FAILURES as error:
        raise ConfigError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None


def _read_override(text: str, keys: Tree) -> Tree:
    key, equals, value = text.partition("=")
    if not equals or not (key := key.strip()):
        raise ConfigError(f"'{text}' is not an override. Write key=value, as in server.rounds=20.")
    if key in keys and keys[key].type is str and value != "null" and value[:1] not in ("'", '"'):
        return {key: value}
    try:
        return _parse(f"{key!r}:\n " + value.replace("\n", "\n "), keys)
    except ConfigError:
        raise
    except _YAML_FAILURES:
        raise ConfigError(f"The value in '{text}' cannot be read. Close its brackets and quotes.") from None


def _parse(text: str, keys: Tree) -> Tree:
    if not isinstance(typed := yaml.load(text, _AsTyped), dict | None):
        raise ValueError("it must hold 'key: value' lines, with a space after each colon.")
    # OmegaConf 2.4 counts nodes, lest aliases blow a small file up. Without aliases they are fewer than the letters.
    has_limit = "max_yaml_expanded_nodes" in inspect.signature(OmegaConf.create).parameters
    limit: Tree = {"max_yaml_expanded_nodes": 10_000 + len(text)} if has_limit else {}
    return _keep_texts(_plain(OmegaConf.create(text, **limit)), typed, keys, "")


def _keep_texts(value: Any, typed: Any, keys: Tree, path: str) -> Any:
    if path.partition(".")[2] == "epsilon" and (path in keys or not keys) and typed == "":
        # To YAML a blank is null, but it is likelier to be an unset variable of the shell.
        raise ConfigError(f"{path} is left blank. Give the budget, or write null for a run without noise.")
    # Such a key may also hold its names by column.
    key = keys.get(path) or keys.get(".".join(path.split(".")[:2]))
    if key and key.field.metadata.get("holds_names") and isinstance(value, dict | list | int | float):
        if isinstance(value, dict):
            columns = zip(typed, value.values(), strict=True)
            return {name: _keep_texts(own, typed[name], keys, path) for name, own in columns}
        return value if (list(map(str, value)) if isinstance(value, list) else str(value)) == typed else typed
    if path in keys:
        # A key with choices may give `no` a meaning of its own.
        is_text = keys[path].type in _TEXT_TYPES and not any(keys[path].field.metadata.values())
        return typed if is_text and typed is not None else value
    if not isinstance(value, dict) or not isinstance(typed, dict):
        return value
    return {name: _keep_texts(value[name], typed.get(name), keys, f"{path}.{name}".lstrip(".")) for name in value}
