"""Tells apart runs whose configs name the same code or data, although that differed."""

from collections.abc import Iterable

from easyfl_ext.coordinator.origin import source_of
from easyfl_ext.planning import fingerprint
from easyfl_ext.planning.own_code import code_versions
from easyfl_ext.tools.reports.stored_runs import StoredRun

#: The version of a run whose release did not record one.
UNRECORDED = "unrecorded"
#: For each kind of code, the keys that name it. Runs that differ in those are not meant to share it.
_NAMED_BY = {
    **dict.fromkeys(("client", "server"), ()),
    "model": ("model",),
    "data": ("data.dataset",),
    "task": ("client.tasks", "client.task_str", "data.dataset", "data.targets"),
    "rule": ("server.aggregation_strategy",),
    "attack": ("attack.type",),
    "codec": ("compression.upload",),
}
Versions = dict[StoredRun, int | str]


def code_columns(runs: Iterable[StoredRun]) -> dict[str, Versions]:
    """A column for each kind of code that has several versions, which are numbered from the oldest."""
    oldest_first, columns = sorted(runs, key=lambda run: run.written_at), {}
    for kind, keys in _NAMED_BY.items():
        namesakes: dict[str, list[StoredRun]] = {}
        for run in oldest_first:
            name = [run.used.get(key) or None for key in keys] or run.own_classes.get(kind)
            namesakes.setdefault(repr(name), []).append(run)
        if column := {run: version for same in namesakes.values() for run, version in _of_code(same, kind).items()}:
            columns[f"{kind} code"] = column
    return columns


def _of_code(runs: list[StoredRun], kind: str) -> Versions:
    """A run that was resumed with edited code has each of its versions, as in `1+2`."""
    digests = {run: list(dict.fromkeys(code.get(kind, "") for code in code_versions(run.manifest))) for run in runs}
    known = list(dict.fromkeys(digest for own in digests.values() for digest in own))
    older = [run for run in runs if not digests[run]]
    if len(known) < 2 and not (older and any(known)):
        return {run: UNRECORDED for run in older if kind in run.own_classes}
    numbers = {run: [known.index(digest) + 1 for digest in own] for run, own in digests.items()}
    return {run: own[0] if len(own) == 1 else "+".join(map(str, own)) or UNRECORDED for run, own in numbers.items()}


def data_versions(runs: list[StoredRun]) -> Versions:
    """A number for the data of each of these runs, which ask for the same, if they have had different data."""
    sources: list[fingerprint.Fingerprint] = []
    versions: Versions = {}
    is_generated = False
    for run in runs:
        data = run.manifest.get("data", {})
        if (source := source_of(run.manifest)) is not None:
            known = (place for place, other in enumerate(sources) if fingerprint.is_same_source(other, source))
            if (place := next(known, len(sources))) == len(sources):
                sources.append(source)
            versions[run] = place + 1
        elif data.get("contents") or (run.is_withheld and "code" in run.manifest and not data):
            # A private run keeps its fingerprint for its owner.
            versions[run] = UNRECORDED
        else:
            # A run of the first release does not say which it is.
            is_generated |= data.get("follows_seed", False)
    return versions if len(sources) + is_generated > 1 or UNRECORDED in versions.values() else {}
