"""Which keys the user varied, and the runs that differ in their seed alone."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from easyfl_ext import registry
from easyfl_ext.config.comparison import (
    OWN_KEY_LISTS,
    Flat,
    as_typed,
    default_settings,
    essential,
    sections_of_others,
    short_names,
)
from easyfl_ext.config.schema import OPTIONAL_SECTIONS
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.planning.own_code import code_versions
from easyfl_ext.tools.reports.names import Names
from easyfl_ext.tools.reports.stored_runs import Fold, StoredRun, Unstarted, repeat_of
from easyfl_ext.tools.reports.versions import Versions, code_columns, data_versions

#: Keys that change rounding alone. A run chooses them by the machine.
_BY_MACHINE = ("device", "execution.threads", "execution.kernel")
#: Keys beside the `data` section that change what the test figures are figures of.
_PROBLEM_KEYS = ("client.tasks", "client.task_str", "client.task_weights", "client.rotate_loss", "test_method")
#: Keys that set what a method is up against. Their easiest value is no achievement of tuning.
_CONDITION_KEYS = (
    *("attack.", "attack code", "privacy.unit", "privacy.delta", "server.dropout_rate", "test_mode"),
    *("clock.speeds", "clock.spread", "clock.step_seconds", "clock.bandwidth", "clock.away_share", "clock.period"),
)
#: Off its default, such a key makes another method than the one that the algorithm's name stands for.
_METHOD_KEYS = ("mas.measure",)
_CLASS_KINDS = ("client", "server", "model")
#: The column that tells apart data which the config does not.
DATA = "data version"
#: The ways in which a seed falls short. The first two make a mean `nan`, and the last has no result yet.
TROUBLES = FAILED, DIVERGED, UNFINISHED = "failed", "diverged", "unfinished"


class Choice(NamedTuple):
    """How a setting won among those `tried`: by `criterion`, on `seeds`. `metric` chose each seed's round."""

    metric: str
    criterion: str
    tried: int
    #: How many of those had a seed that failed.
    failed: int
    seeds: list[int]
    rounds: dict[int, int]


@dataclass(eq=False)
class RunGroup:
    """The finished runs of one setting. `values` are those of the varied keys that apply to it, `settings` all.

    In a tuned study, `chosen` has the kinds of model for which it won, and `setting` spells out its tuned keys.
    """

    values: Flat
    settings: Flat
    label: str = ""
    runs: list[StoredRun] = field(default_factory=list)
    chosen: dict[str, Choice] = field(default_factory=dict)
    setting: str = ""
    #: The keys in which the settings that it won against differ.
    searched: list[str] = field(default_factory=list)
    #: The seeds that have no result, each as `FAILED` or `UNFINISHED`.
    lacking: dict[int, str] = field(default_factory=dict)

    @property
    def failed(self) -> list[int]:
        return self.troubles[FAILED]

    @property
    def troubles(self) -> dict[str, list[int]]:
        seeds = self.lacking | {run.seed: DIVERGED for run in self.runs if run.has_diverged}
        return {trouble: sorted(seed for seed in seeds if seeds[seed] == trouble) for trouble in TROUBLES}

    @property
    def is_troubled(self) -> bool:
        return any(self.troubles.values())

    @property
    def is_withheld(self) -> bool:
        return any(run.is_withheld for run in self.runs)

    @property
    def problem(self) -> Flat:
        """The varied keys that decide the data and the targets, and so the baselines."""
        return {key: value for key, value in self.values.items() if _decides_problem(key)}


@dataclass
class Study:
    """`keys` maps each varied key to its short name. `left_out` has runs' names, each with the reason."""

    keys: dict[str, str]
    groups: list[RunGroup]
    left_out: list[tuple[str, str]]
    #: The keys that were tuned over, once the groups are reduced to the winners.
    tuned: list[str] | None = None
    #: The columns of versions that the user has asked to average over.
    pooled: Sequence[str] = ()
    display: Names = field(default_factory=Names)

    @property
    def repeats(self) -> str:
        """What a setting's mean is taken over."""
        kinds = {"folds" if run.folds else "seeds" for group in self.groups for run in group.runs}
        return " or ".join(sorted(kinds)) or "seeds"

    def key_named(self, name: str) -> str:
        """A varied key, by its whole name or its column's."""
        for key, short in self.keys.items():
            if name in (key, short):
                return key
        raise ConfigError(f"The runs do not differ in '{name}'. {suggest(name, self.keys)}")

    def conditions(self, values: Flat) -> Flat:
        return {key: value for key, value in values.items() if is_condition(key) and key not in (self.tuned or ())}

    def same_conditions(self, one: Flat, other: Flat, ignored: Collection[str] = ()) -> bool:
        """`test_mode` is left out, as `Row.tested_on` says what it comes to."""
        keys = self.conditions(one | other).keys() - {"test_mode", *ignored}
        return all(one.get(key) == other.get(key) for key in keys)

    def label(self, values: Flat) -> str:
        return " ".join(
            as_typed(value) if key == "algorithm" else f"{self.keys[key]}={as_typed(value)}"
            for key, value in values.items()
        )


def is_condition(key: str) -> bool:
    return _decides_problem(key) or key.startswith(_CONDITION_KEYS) or key.endswith("epsilon")


def group_runs(
    runs: list[StoredRun], left_out: list[tuple[str, str]], unstarted: list[Unstarted], pool: Sequence[str] = ()
) -> Study:
    names = {run.algorithm for run in runs}
    stored_keys = {key for run in runs for key in run.used}
    defaults = {name: default_settings(name) for name in names}
    settings = {run: _settings(run, defaults, stored_keys) for run in runs}
    keys = ["algorithm", *_varied_keys(settings, defaults)]
    # An unnamed registration takes the place of the default data set, though the config asks for none.
    if _differ_under_equal_keys(settings, keys, lambda run: run.used.get("data.dataset")):
        keys.append("data.dataset")
    kinds = [kind for kind in _CLASS_KINDS if _tells_runs_apart(kind, settings, keys)]
    versions = {name: found for name, found in (code_columns(runs) | {DATA: _data(settings, keys)}).items() if found}
    for name in pool:
        if name not in versions:
            raise ConfigError(f"There is no column of versions named '{name}' to pool. {suggest(name, versions)}")
    versions = {name: found for name, found in versions.items() if name not in pool}
    columns = [*keys, *(f"{kind} class" for kind in kinds), *versions]
    study = Study(short_names(columns), [], list(left_out), pooled=pool)
    groups: dict[str, RunGroup] = {}
    # Where a seed was run twice, the later run counts.
    for run in sorted(runs, key=lambda run: (not run.is_finished, -run.written_at)):
        values = {key: settings[run][key] for key in keys if key in settings[run]}
        values |= {f"{kind} class": run.own_classes[kind] for kind in kinds if kind in run.own_classes}
        values |= {name: found[run] for name, found in versions.items() if run in found}
        group = groups.setdefault(repr(values), RunGroup(values, settings[run], study.label(values)))
        twin = next((other for other in group.runs if other.seed == run.seed), None)
        if twin is None and run.is_finished:
            group.runs.append(run)
        elif twin is None:
            group.lacking.setdefault(run.seed, FAILED if run.summary["status"] == "failed" else UNFINISHED)
        elif run.is_finished:
            study.left_out.append((run.name, f"it repeats the setting and the seed of {twin.name}"))
    for group in groups.values():
        group.runs.sort(key=lambda run: run.seed)
        done = {run.seed for run in group.runs}
        seeds = {
            repeat_of(note.settings["seed"], run.folds, note.settings.get("data.fold", 0))
            for note in unstarted
            for run in group.runs
            if _is_seed_of(note, run)
        }
        due = {
            repeat_of(one.seed, one.folds, fold) for one in done if isinstance(one, Fold) for fold in range(one.folds)
        }
        group.lacking = dict.fromkeys(due - done, UNFINISHED) | group.lacking | dict.fromkeys(seeds - done, FAILED)
    study.groups = sorted(groups.values(), key=lambda group: [_order(group.values.get(key)) for key in study.keys])
    return study


def _repeat_keys(run: StoredRun) -> tuple[str, ...]:
    """Under folds, the share that an algorithm trains on by default has no effect."""
    return ("seed", "data.fold", "data.train_test_split") if run.folds else ("seed",)


def _is_seed_of(note: Unstarted, run: StoredRun) -> bool:
    has_its_code = note.code.items() <= (code_versions(run.manifest) or [{}])[-1].items()
    return has_its_code and all(
        key in _repeat_keys(run) or run.asked.get(key, value) == value for key, value in note.settings.items()
    )


def _settings(run: StoredRun, defaults: dict[str, Flat], stored_keys: set[str]) -> Flat:
    has_own_class = "client" in run.own_classes or "server" in run.own_classes
    # The algorithms of the other runs count too, since they need not be registered here.
    others = sections_of_others(run.used, defaults) - {"client", "server", "data", "model"}
    # A run that is older than a key was made as its default says.
    lacking = stored_keys - run.used.keys()
    newer = {key: value for key, value in defaults[run.algorithm].items() if key in lacking}
    settings = essential(run.used, () if has_own_class else others) | essential(newer, others)
    # Under an earlier release, such a section was passed on and not applied.
    listed = {key for name in OWN_KEY_LISTS for key in run.used.get(name) or ()}
    if own := sorted(listed & OPTIONAL_SECTIONS.keys() & {key.partition(".")[0] for key in run.used}):
        settings["sections not applied"] = own
    return {key: value for key, value in settings.items() if key not in (*_repeat_keys(run), *_BY_MACHINE)}


def _varied_keys(settings: dict[StoredRun, Flat], defaults: dict[str, Flat]) -> list[str]:
    """Keys for which two runs asked for different values and got them, other than by their algorithms' defaults."""
    varied = []
    for key in dict.fromkeys(key for flat in settings.values() for key in flat if key != "algorithm"):
        cases, is_in_a_section = set(), key.partition(".")[0] in defaults
        # Figures on other data or devices do not compare, even where an algorithm's defaults chose them.
        always_shows = is_condition(key) and len({repr(run.used[key]) for run in settings if key in run.used}) > 1
        for run, flat in settings.items():
            default = defaults[run.algorithm].get(key)
            # A run lacks an open-ended key, such as one in model_args, that was left unset. Any other is not its own.
            if key in flat or (key not in defaults[run.algorithm] and not is_in_a_section):
                asked = run.asked.get(key, flat.get(key))
                cases.add((repr(asked), repr(flat.get(key)), asked == default and not always_shows))
        differs = any(
            a[0] != b[0] and a[1] != b[1] and not (a[2] and b[2]) for a, b in itertools.combinations(cases, 2)
        )
        if differs or (key in _METHOD_KEYS and not all(is_default for *_, is_default in cases)):
            varied.append(key)
    return varied


def _tells_runs_apart(kind: str, settings: dict[StoredRun, Flat], keys: list[str]) -> bool:
    """Whether classes differ where their names do not, or a client or a server ran that no column names."""
    naming = ["model"] if kind == "model" else ["algorithm", f"{kind}.mixins"]
    if _differ_under_equal_keys(settings, naming, lambda run: run.own_classes.get(kind)):
        return True
    return kind != "model" and any(kind in run.own_classes and not _is_named(run, kind, keys) for run in settings)


def _is_named(run: StoredRun, kind: str, keys: list[str]) -> bool:
    """By the column of mixins, or by that of the algorithm, which need not be registered here."""
    if mixins := run.used.get(f"{kind}.mixins"):
        return f"{kind}.mixins" in keys and run.own_classes[kind] == "+".join(mixins)
    if run.algorithm not in registry.algorithms:
        return not run.used.get(f"{kind}.name")
    return run.own_classes[kind] == getattr(getattr(registry.algorithms[run.algorithm], kind), "__name__", None)


def _differ_under_equal_keys(
    settings: dict[StoredRun, Flat], keys: list[str], trait: Callable[[StoredRun], object]
) -> bool:
    traits: dict[str, set[object]] = {}
    for run, flat in settings.items():
        traits.setdefault(repr([flat.get(key) for key in keys]), set()).add(trait(run))
    return any(len(found) > 1 for found in traits.values())


def _decides_problem(key: str) -> bool:
    return key in (DATA, "data code", "task code") or key.startswith(("data.", *_PROBLEM_KEYS))


def _data(settings: dict[StoredRun, Flat], keys: list[str]) -> Versions:
    problems: dict[str, list[StoredRun]] = {}
    for run, flat in settings.items():
        asked = {key: flat[key] for key in sorted(flat) if _decides_problem(key) and key in (*keys, "data.dataset")}
        problems.setdefault(repr(asked), []).append(run)
    return {run: version for runs in problems.values() for run, version in data_versions(runs).items()}


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, as_typed(value))
