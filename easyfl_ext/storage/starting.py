"""`init_from`: fills a model, by name, from another run or from a safetensors file.

Decoders are matched by task. Where a model is made of several, each with its `decoders`, as after MAS's split, the
rest of a part comes from the stored part with which it has the most tasks in common.
"""

import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import safetensors
import safetensors.torch
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.errors import ConfigError, StorageError, first_line, suggest
from easyfl_ext.storage.frozen_store import FrozenStore
from easyfl_ext.storage.run_folder import KEPT, RunFolder
from easyfl_ext.tasks.decoders import decoder_paths
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights import Weights, all_finite, distinct, load_weights, named_tensors
from easyfl_ext.weights.frozen import FrozenWeights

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


def load_starting_weights(model: nn.Module, source: Path, conf: DictConfig, only_by_part: bool = False) -> None:
    """Load what matches. Heads and `init_except` may start as built, and no other parameter.

    With `only_by_part`, a source of one part changes nothing.
    """
    weights, summary = _read(source, model, conf)
    stored = {_bare(name): tensor for name, tensor in weights.items()}
    if only_by_part and len(_parts(stored)) < 2:
        return
    tensors = named_tensors(model)
    excepted = _under(conf.init_except, tensors, must_match=not only_by_part)
    ours = {task: _bare(path) for task, path in decoder_paths(model).items()}
    theirs = {task: _bare(path) for task, path in summary.get(DECODERS, {}).items()}
    if not (theirs or _under(ours.values(), tensors) <= excepted):
        theirs = _stored_decoders(ours, stored, conf.init_tasks)
    origins = {name: origin for name, origin in _origins(tensors, stored, ours, theirs).items() if name not in excepted}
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
    free = excepted | _heads(model)
    if hasattr(model, "pretrained") and "pretrained" not in summary:
        free |= {name for name in left if not tensors[name].requires_grad}
    if not predates(3) and (
        unfilled := [name for name in left if id(tensors[name]) in parameters and name not in free]
    ):
        causes = [
            *misfits[:3],
            *["the source's clients kept parts, which are untrained there"] * bool(summary.get(KEPT)),
        ]
        raise ConfigError(
            f"init_from: {source} has no weights for {_modules(unfilled, tensors)}"
            f"{f' ({_some(causes)})' if causes else ''}. Use the model and model_args that it was made with, or list "
            "in init_except what is to start as built."
        )
    load_weights(model, fitting)
    matched = _modules([name for name in tensors if id(tensors[name]) in loaded], tensors)
    logger.info("init_from: loaded %d of %d tensors from %s: %s.", len(loaded), len(distinct(tensors)), source, matched)
    if absent := [name for name in left if name not in origins]:
        logger.info("init_from has nothing for these, which start as built: %s.", _modules(absent, tensors))
    if misfits:
        logger.info("init_from has other shapes for these, which start as built: %s.", _some(misfits))
    used = set(origins.values())
    if unused := [name for name in stored if name not in used]:
        logger.info("init_from: the model has no place for %s.", _modules(unused, stored))


def _read(source: Path, model: nn.Module, conf: DictConfig) -> tuple[Weights, Tree]:
    """The tensors that can be taken, and the summary if they are a run's."""
    beside = RunFolder(source.parent)
    try:
        if source.is_dir() or (source == beside.model and beside.config.is_file()):
            folder = RunFolder.existing(source if source.is_dir() else source.parent)
            summary = folder.read_summary()
            # What a run from a pretrained model has only named, it can give only to a model that has it too.
            frozen = FrozenWeights(model if "pretrained" in summary else None)
            weights = FrozenStore(folder).read_model(frozen, needs_all=False)[0]
            if predates(3):
                return weights, summary
            _check_lora_scale(folder.read_config()["model_args"], conf.model_args)
            return _trained(weights, folder, summary, model, conf), summary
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


def _trained(weights: Weights, folder: RunFolder, summary: Tree, model: nn.Module, conf: DictConfig) -> Weights:
    """Without the parts that the run's clients kept, of which its own model has only the first values."""
    personal = f"To start from one client's model, give the file from: easyfl-ext export {folder.path} OUT --client ID"
    tested = {tag.partition("/")[0] for tag in summary.get("metrics", ())}
    if KEPT not in summary and "personal" in tested and "test" not in tested and not conf.init_except:
        raise ConfigError(
            f"the clients of {folder.path} kept parts of the model, which are untrained there, and an earlier release "
            f"did not record which. List them in init_except. {personal}"
        )
    kept, tensors = set(map(_bare, summary.get(KEPT, ()))), named_tensors(model)
    # The record has a tied tensor under one name alone.
    tied = {id(tensor) for name, tensor in tensors.items() if _bare(name) in kept}
    kept |= {_bare(name) for name, tensor in tensors.items() if id(tensor) in tied}
    trained = {name: tensor for name, tensor in weights.items() if _bare(name) not in kept}
    if not trained:
        raise ConfigError(f"the clients of {folder.path} kept the whole model, so its own never trained. {personal}")
    return trained


def _check_lora_scale(theirs: Mapping[str, object], ours: Mapping[str, object]) -> None:
    """The same factors are another model under another scale."""
    sides = [side.get("lora") for side in (theirs, ours)]
    options = [side if isinstance(side, Mapping) else {} for side in sides if side or side == {}]
    scales = [
        (own.get("lora_alpha", own.get("alpha", 8)), own.get("use_rslora", False), dict(own.get("alpha_pattern") or {}))
        for own in options
    ]
    if scales[1:] and scales[0] != scales[1]:
        raise ConfigError(
            f"the source's adapter has model_args.lora={sides[0]}. Keep its lora_alpha, use_rslora and alpha_pattern, "
            "or export it with --merge and give that folder in model_args.name."
        )


def _under(modules: Iterable[str], names: Collection[str], must_match: bool = False) -> set[str]:
    """Those of `names` that lie in one of the modules, of the model or of any of its parts."""
    parts, found = {"", *_parts(map(_bare, names))}, set[str]()
    for module in modules:
        starts = tuple(f"{part}{_bare(module).rstrip('.')}." for part in parts)
        own = {name for name in names if f"{_bare(name)}.".startswith(starts)}
        if must_match and not own:
            known = {_bare(name).split(".")[0] for name in names}
            raise ConfigError(f"init_except names '{module}', which the model lacks. {suggest(module, known)}")
        found |= own
    return found


def _heads(model: nn.Module) -> set[str]:
    """The tensors that new classes or tasks need anew: a named head's, or else those of the model's small last part."""
    tensors = named_tensors(model)
    if named := _under(["head", "decoders", *getattr(model, "head_names", ())], tensors):
        return named
    sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    paths = [_bare(name).split(".") for name in sizes]
    shared = next((depth for depth, steps in enumerate(zip(*paths, strict=False)) if len(set(steps)) > 1), 0)
    last = _under([".".join(paths[-1][: shared + 1])], tensors)
    return last if 2 * sum(sizes.get(name, 0) for name in last) < sum(sizes.values()) else set()


def _origins(
    names: Iterable[str], stored: Collection[str], ours: Mapping[str, str], theirs: Mapping[str, str]
) -> dict[str, str]:
    """For the model's names that have one, the stored name. `ours` and `theirs` have the decoders' paths by task."""
    parts = _parts(stored)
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
    for name in names:
        bare = _bare(name)
        start = max((start for start in renames if bare.startswith(start)), key=len, default="")
        if (other := renames.get(start, "")) is not None:
            choices = (other + bare.removeprefix(start), *(() if start in ours.values() else (bare,)))
            if origin := next((choice for choice in choices if choice in stored), None):
                origins[name] = origin
    return origins


def _stored_decoders(ours: Mapping[str, str], stored: Collection[str], tasks: Sequence[str]) -> dict[str, str]:
    """By task, the paths in a source that has no record of them. `tasks` is what the user says of numbered ones."""

    def holds(path: str) -> bool:
        return any(name.startswith(path) for name in stored)

    parts = _parts(stored)
    named = {task: path for task in ours for part in parts if holds(path := f"{part}decoders.{task}.")}
    places = (f"{part}decoders.{place}." for part in parts for place in range(len(stored)))
    numbered = [] if named else list(filter(holds, places))
    if not numbered:
        return named
    if predates(3):
        return dict(zip(ours, numbered, strict=True)) if len(parts) == 1 and len(ours) == len(numbered) else {}
    if len(set(tasks)) != len(tasks) or len(tasks) != len(numbered):
        raise ConfigError(
            f"init_from only numbers its {len(numbered)} decoders. Give their tasks, in that order, in init_tasks (the "
            f"model has {', '.join(ours)}), or set init_except=[decoders]."
        )
    return dict(zip(tasks, numbered, strict=True))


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
