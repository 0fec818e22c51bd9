"""`init_from`: fills a model, by name, from another run or from a safetensors file.

Decoders are matched by task. Where a model is made of several, each with its `decoders`, as after MAS's split, the
rest of a part comes from the stored part with which it has the most tasks in common.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import nn

from easyfl_ext.errors import ConfigError, StorageError, first_line
from easyfl_ext.frozen import FrozenWeights
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tasks.decoders import decoder_paths
from easyfl_ext.weights import Weights, all_finite, distinct, load_weights, named_tensors

logger = logging.getLogger(__name__)
#: The key in summary.json under which a run notes the tasks of its numbered decoders.
DECODERS = "decoder_paths"
_MOST_NAMED = 12
#: What torch.compile and DataParallel add to a name.
_WRAPPERS = re.compile(r"^module\.|\b_orig_mod\.")
_PART = re.compile(r"(.*?)\bdecoders\.")


def numbered_decoders(model: nn.Module) -> dict[str, str]:
    """`decoder_paths`, if the tensors' names alone do not tell the tasks."""
    paths = decoder_paths(model)
    return {} if all(path.endswith(f"decoders.{task}.") for task, path in paths.items()) else paths


def load_starting_weights(model: nn.Module, source: Path, only_by_part: bool = False) -> None:
    """Load what matches, and log what does not. With `only_by_part`, a source of one part changes nothing."""
    weights, recorded = _read(source, model)
    stored = {_bare(name): tensor for name, tensor in weights.items()}
    if only_by_part and len(_parts(stored)) < 2:
        return
    tensors = named_tensors(model)
    origins = _origins(model, stored, {task: _bare(path) for task, path in recorded.items()})
    fitting = {name: stored[origin] for name, origin in origins.items() if stored[origin].shape == tensors[name].shape}
    # One name of a tied tensor is enough.
    loaded, parameters = {id(tensors[name]) for name in fitting}, set(map(id, model.parameters()))
    left = [name for name in distinct(tensors) if id(tensors[name]) not in loaded]
    misfits = [
        f"{name} is {tuple(tensors[name].shape)} here and {tuple(stored[origins[name]].shape)} there"
        for name in left
        if name in origins
    ]
    if loaded.isdisjoint(parameters):
        found = _some(misfits) or f"it has {_some(list(stored), 3)}, and the model has {_some(list(tensors), 3)}"
        raise ConfigError(
            f"init_from: no parameter in {source} has the name and the shape of one of the model's ({found}). "
            "Use the model that it was made with, or unset init_from."
        )
    if not all_finite(value for name, value in fitting.items() if id(tensors[name]) in parameters):
        raise ConfigError(f"init_from: the weights in {source} hold NaN or infinity. Start from other ones.")
    load_weights(model, fitting)
    matched = _modules([name for name in tensors if id(tensors[name]) in loaded], tensors)
    logger.info("init_from: loaded %d of %d tensors from %s: %s.", len(loaded), len(distinct(tensors)), source, matched)
    if absent := [name for name in left if name not in origins]:
        logger.warning("init_from has nothing for these, which start as built: %s.", _modules(absent, tensors))
    if misfits:
        logger.warning("init_from has other shapes for these, which start as built: %s.", _some(misfits))
    used = set(origins.values())
    if unused := [name for name in stored if name not in used]:
        logger.info("init_from: the model has no place for %s.", _modules(unused, stored))


def _read(source: Path, model: nn.Module) -> tuple[Weights, Mapping[str, str]]:
    """The tensors, and what a run has recorded of its decoders."""
    beside = RunFolder(source.parent)
    try:
        if source.is_dir() or (source == beside.model and beside.config.is_file()):
            folder = RunFolder.existing(source if source.is_dir() else source.parent)
            summary = folder.read_summary()
            tested = {tag.partition("/")[0] for tag in summary.get("metrics", ())}
            if "personal" in tested and "test" not in tested:
                logger.warning("init_from: the parts that the clients of %s kept are untrained in its model.", source)
            # What a run from a pretrained model has only named, it can give only to a model that has it too.
            frozen = FrozenWeights(model if "pretrained" in summary else None)
            return FrozenStore(folder).read_model(frozen, needs_all=False)[0], summary.get(DECODERS, {})
    except (ConfigError, StorageError) as error:
        raise ConfigError(f"init_from: {error}") from None
    if not source.exists():
        raise ConfigError(f"init_from: {source} does not exist. Give a run's folder, or a safetensors file.")
    try:
        return safetensors.torch.load_file(source), {}
    except (safetensors.SafetensorError, OSError) as error:
        raise ConfigError(
            f"init_from: {source} cannot be read as a safetensors file ({first_line(error)}). "
            "Convert a state_dict that torch.save wrote with safetensors.torch.save_file."
        ) from None


def _origins(model: nn.Module, stored: Collection[str], recorded: Mapping[str, str]) -> dict[str, str]:
    """For the model's names that have one, the stored name."""
    ours, parts = {task: _bare(path) for task, path in decoder_paths(model).items()}, _parts(stored)
    theirs = recorded or _stored_decoders(ours, parts, stored)
    # From what a name starts with here to what it does there. The longest that fits counts.
    renames: dict[str, str | None] = {path: theirs.get(task) for task, path in ours.items()}
    for part in (_parts(ours.values()) or [""]) if parts else ():
        wanted = [theirs[task] for task, path in ours.items() if task in theirs and _parts([path]) == [part]]
        renames[part] = best = max(parts, key=lambda other: sum(_parts([path]) == [other] for path in wanted))
        if len(parts) > 1:
            whose = part.rstrip(".") or "the model"
            logger.info(
                "init_from has %d models, of which %s gives the shared layers of %s.", len(parts), best[:-1], whose
            )
    origins = {}
    for name in named_tensors(model):
        bare = _bare(name)
        start = max((start for start in renames if bare.startswith(start)), key=len, default="")
        if (other := renames.get(start, "")) is not None:
            choices = (other + bare.removeprefix(start), *(() if start in ours.values() else (bare,)))
            if origin := next((choice for choice in choices if choice in stored), None):
                origins[name] = origin
    return origins


def _stored_decoders(ours: Mapping[str, str], parts: list[str], stored: Collection[str]) -> dict[str, str]:
    def holds(path: str) -> bool:
        return any(name.startswith(path) for name in stored)

    named = {task: path for task in ours for part in parts if holds(path := f"{part}decoders.{task}.")}
    numbered = [f"{parts[0]}decoders.{place}." for place in range(len(ours) + 1)] if len(parts) == 1 else []
    if named or not (ours and numbered and all(map(holds, numbered[:-1]))) or holds(numbered[-1]):
        return named
    logger.warning("init_from only numbers its decoders. They are taken to be, in order: %s.", ", ".join(ours))
    return dict(zip(ours, numbered, strict=False))


def _bare(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _parts(names: Iterable[str]) -> list[str]:
    """What precedes `decoders` in these names."""
    return sorted({found[1] for name in names if (found := _PART.match(name))})


def _modules(names: Collection[str], among: Collection[str]) -> str:
    """`names` in few words: a module stands for its tensors where it has no others."""

    def prefixes(name: str) -> list[str]:
        return [name[: dot.start()] for dot in re.finditer(r"\.|$", name)]

    mixed = {prefix for name in set(among).difference(names) for prefix in prefixes(name)}
    shortest = (next((prefix for prefix in prefixes(name) if prefix not in mixed), name) for name in names)
    return _some(list(dict.fromkeys(shortest)))


def _some(items: list[str], most: int = _MOST_NAMED) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
