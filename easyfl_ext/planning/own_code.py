"""What a run records of the user's own code, by which a sweep and a report tell it from an edited version."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from omegaconf import DictConfig
from torch import nn

from easyfl_ext import registry
from easyfl_ext.inspection import is_built_in
from easyfl_ext.planning.choices import class_in_use, means_unnamed
from easyfl_ext.planning.code_digest import digest_of
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tasks import Objective
from easyfl_ext.types import Tree

#: A digest for each of `KINDS` in which a run has code of the user's.
Code = dict[str, str]
Entries = dict[str, list[object]]
KINDS = ("client", "server", "model", "data", "task", "rule", "attack", "codec")
_SHIPPED_TASKS = list(registry.tasks.named.values())
#: From a digest that a run's own work has led to, as by appending to a global list, to the one that it began with.
_began_as: dict[str, str] = {}
_at_start: ContextVar[tuple[Entries, Code] | None] = ContextVar("code", default=None)


class _Plan(Protocol):
    conf: DictConfig
    objective: Objective


def code_of(conf: DictConfig) -> Code:
    """As far as the config shows it. The data may name further tasks."""
    return _digests(_own_entries(conf))


def code_record(plan: _Plan) -> Code:
    used, (named, at_start) = _own_entries(plan.conf, plan.objective.tasks), _at_start.get() or ({}, {})
    known = {kind: digest for kind, digest in at_start.items() if len(named.get(kind, ())) == len(used.get(kind, ()))}
    return _digests({kind: entries for kind, entries in used.items() if kind not in known}) | known


@contextmanager
def watching_code(conf: DictConfig, code: Code | None = None) -> Iterator[None]:
    """What the user's code changes in its own variables meanwhile is no edit. `code` is another process's record."""
    entries, outer = _own_entries(conf), _at_start.get()
    if code is None and outer and _identities(outer[0]) == _identities(entries):
        # A sweep is watching this very code already.
        yield
        return
    at_start = _digests(entries) if code is None else code
    token = _at_start.set((entries, at_start))
    try:
        yield
    finally:
        _at_start.reset(token)
        _began_as.update({_digest(kind, entries[kind]): at_start[kind] for kind in entries.keys() & at_start.keys()})


def note_resume(folder: RunFolder, plan: _Plan, rounds: int) -> None:
    """Record it where a run goes on after `rounds` with other code than it had."""
    manifest, code = folder.read_json(folder.manifest), code_record(plan)
    if "code" in manifest and code != code_versions(manifest)[-1]:
        edits = [*manifest.get("code_edits", ()), {"round": rounds, "code": code}]
        folder.add_to_manifest({"code_edits": edits})


def code_versions(manifest: Tree) -> list[Code]:
    """The code that has trained a stored run, in turn. Empty for a run of a release that recorded none."""
    versions = [{"round": 0, "code": manifest["code"]}, *manifest.get("code_edits", ())] if "code" in manifest else []
    # A resume repeats the rounds after its checkpoint, so a version that began there has left no trace.
    return [
        version["code"]
        for place, version in enumerate(versions)
        if all(later["round"] > version["round"] for later in versions[place + 1 :])
    ]


def _identities(entries: Entries) -> dict[str, list[int]]:
    return {kind: [id(part) for entry in found for part in _parts(entry)] for kind, found in entries.items()}


def _parts(entry: object) -> Iterable[object]:
    """A class with mixins is composed anew at each use, and is named `First+Second`."""
    return entry.__bases__ if isinstance(entry, type) and "+" in entry.__name__ else [entry]


def _digests(entries: Entries) -> Code:
    digests = {kind: _digest(kind, own) for kind, own in entries.items()}
    return {kind: _began_as.get(digest, digest) for kind, digest in digests.items() if digest}


def _digest(kind: str, entries: list[object]) -> str:
    # The data's values have a fingerprint of their own.
    return digest_of(entries, with_values=kind != "data")


def _own_entries(conf: DictConfig, more_tasks: Iterable[str] = ()) -> Entries:
    data = conf.data
    names = {*conf.client.tasks, *data.targets, *data.target_types.values(), *more_tasks}
    found = [registry.tasks.named[name] for name in sorted(names) if name in registry.tasks]
    rule = registry.aggregations.named.get(conf.server.aggregation_strategy)
    entries: Entries = {
        "task": [task for task in found if task not in _SHIPPED_TASKS],
        "rule": [rule] if rule and not is_built_in(rule.combine) else [],
    }
    for kind, entry in {
        "client": class_in_use(registry.clients, conf),
        "server": class_in_use(registry.servers, conf),
        "attack": registry.attacks.named.get(conf.attack.get("type")) if "attack" in conf and conf.attack else None,
        "codec": registry.codecs.named.get(conf.compression.upload),
    }.items():
        entries[kind] = [] if entry is None or is_built_in(entry) else [entry]
    for kind, known, name in (("model", registry.models, conf.model), ("data", registry.datasets, data.dataset)):
        entry = known.unnamed if means_unnamed(known, name) else known.named.get(name)
        is_shipped = kind == "model" and is_built_in(entry) and not isinstance(entry, nn.Module)
        entries[kind] = [] if entry is None or is_shipped else [entry]
    return {kind: own for kind, own in entries.items() if own}
