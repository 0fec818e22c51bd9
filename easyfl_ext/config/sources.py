"""Turns a dict, a `DictConfig`, a YAML file or `key=value` overrides into plain nested dicts."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from easyfl_ext.errors import ConfigError

Tree = dict[str, Any]
Source = Mapping[str, Any] | DictConfig | str | os.PathLike[str] | Sequence[str] | None


def read_source(source: Source, is_text_key: Callable[[str], bool] = lambda key: False) -> Tree:
    """The keys that `source` sets. The value of a text key in an override stays as typed, so `007` is not 7."""
    if source is None:
        return {}
    if isinstance(source, str | os.PathLike):
        return nest(_read_yaml(Path(source).expanduser()))
    if isinstance(source, Mapping):
        return nest(_plain(source))
    if isinstance(source, Sequence):
        return merge(*(nest(_read_override(str(text), is_text_key)) for text in source))
    raise ConfigError(f"A config is a dict, a DictConfig or the path of a YAML file, not {source!r}.")


def merge(*trees: Mapping[str, Any]) -> Tree:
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


def _plain(value: Any) -> Any:
    if isinstance(value, DictConfig | ListConfig):
        return _plain(OmegaConf.to_container(value))
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device):
        return str(value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray | torch.Tensor) else value


def nest(tree: Mapping[Any, Any]) -> Tree:
    """Expand dotted keys at the top level, so that {"server.rounds": 3} works."""
    branches = []
    for key, value in tree.items():
        for part in reversed(str(key).split(".")):
            value = {part: value}
        branches.append(value)
    return merge(*branches)


def _read_yaml(path: Path) -> Tree:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"The config file {path} cannot be read: {error.strerror}.") from None
    try:
        # Given bytes, YAML itself tells UTF-8 from UTF-16.
        reader = yaml.reader.Reader(raw)
        text = raw.decode(reader.encoding or "utf-8").lstrip("\ufeff")
    except (UnicodeDecodeError, yaml.YAMLError):
        text = raw.decode("cp1252", errors="replace")
    try:
        if not isinstance(yaml.compose(text, yaml.SafeLoader), yaml.MappingNode | None):
            raise ConfigError(f"{path} must hold 'key: value' lines, with a space after each colon.")
        return _plain(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        marks = sorted({mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark})
        where = " to ".join(f"line {line}" for line in marks)
        raise ConfigError(f"{path} is not valid YAML at {where}: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise ConfigError(f"{path} is not a valid config: {str(error).splitlines()[0]}") from None


def _read_override(text: str, is_text_key: Callable[[str], bool]) -> Tree:
    key, equals, value = text.partition("=")
    key = key.strip()
    if not equals or not key:
        raise ConfigError(f"'{text}' is not an override. Write key=value, as in server.rounds=20.")
    if is_text_key(key) and value != "null" and value[:1] not in ("'", '"'):
        return {key: value}
    try:
        return {key: _plain(OmegaConf.from_dotlist([f"value={value}"]))["value"]}
    except (yaml.YAMLError, OmegaConfBaseException):
        raise ConfigError(f"The value in '{text}' cannot be read. Close its brackets and quotes.") from None
