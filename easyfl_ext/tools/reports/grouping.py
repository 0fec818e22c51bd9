"""Which keys the user varied, and the runs that differ in their seed alone."""

import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from easyfl_ext.config.comparison import Flat, as_typed, default_settings, essential, sections_of_others, short_names
from easyfl_ext.coordinator import fingerprint
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.tools.reports.stored import StoredRun

logger = logging.getLogger(__name__)
#: Keys that change rounding alone. A run chooses them by the machine.
_BY_MACHINE = ("device", "execution.threads")
#: Keys beside the `data` section that change what the test figures are figures of.
_PROBLEM_KEYS = ("client.tasks", "client.task_str", "client.task_weights", "client.rotate_loss", "test_method")
#: Keys that set what a method is up against. Their easiest value is no achievement of tuning.
_CONDITION_KEYS = (
    *("attack.", "privacy.unit", "privacy.delta", "server.dropout_rate", "test_mode"),
    *("clock.speeds", "clock.spread", "clock.step_seconds", "clock.bandwidth", "clock.away_share", "clock.period"),
)
_CLASS_KINDS = ("client", "server", "model")
#: The column that tells apart data which the config does not.
DATA = "data version"


class Choice(NamedTuple):
    """How a setting won among those `tried`: by `criterion`, on `seeds`. `metric` chose each seed's round."""

    metric: str
    criterion: str
    tried: int
    seeds: list[int]
    rounds: dict[int, int]


@dataclass(eq=False)
class Group:
    """Runs of one setting. `values` are those of the varied keys that apply to it, and `settings` all of them.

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

    @property
    def problem(self) -> Flat:
        """The varied keys that decide the data and the targets, and so the baselines."""
        return {key: value for key, value in self.values.items() if _decides_problem(key)}


@dataclass
class Study:
    """`keys` maps each varied key to its short name. `left_out` has runs' names, each with the reason."""

    keys: dict[str, str]
    groups: list[Group]
    left_out: list[tuple[str, str]]
    #: The keys that were tuned over, once the groups are reduced to the winners.
    tuned: list[str] | None = None

    def key_named(self, name: str) -> str:
        """A varied key, by its whole name or its column's."""
        for key, short in self.keys.items():
            if name in (key, short):
                return key
        raise ConfigError(f"The runs do not differ in '{name}'. {suggest(name, self.keys)}")

    def conditions(self, values: Flat) -> Flat:
        return {key: value for key, value in values.items() if is_condition(key) and key not in (self.tuned or ())}

    def label(self, values: Flat) -> str:
        return " ".join(
            as_typed(value) if key == "algorithm" else f"{self.keys[key]}={as_typed(value)}"
            for key, value in values.items()
        )


def is_condition(key: str) -> bool:
    return _decides_problem(key) or key.startswith(_CONDITION_KEYS) or key.endswith("epsilon")


def group_runs(runs: list[StoredRun], left_out: list[tuple[str, str]]) -> Study:
    names = {run.algorithm for run in runs}
    stored_keys = {key for run in runs for key in run.used}
    defaults = {name: default_settings(name) for name in names}
    settings = {run: _settings(run, defaults, stored_keys) for run in runs}
    keys = ["algorithm", *_varied_keys(settings, defaults)]
    # An unnamed registration takes the place of the default data set, though the config asks for none.
    if _differ_under_equal_keys(settings, keys, lambda run: run.used.get("data.dataset")):
        keys.append("data.dataset")
    kinds = [kind for kind in _CLASS_KINDS if _tells_runs_apart(kind, settings, keys)]
    versions = _data_versions(settings, keys)
    columns = [*keys, *(f"{kind} class" for kind in kinds), *([DATA] if versions else [])]
    study = Study(short_names(columns), [], list(left_out))
    groups: dict[str, Group] = {}
    # Where a seed was run twice, the later run counts.
    for run in sorted(runs, key=lambda run: (not run.is_finished, -run.folder.summary.stat().st_mtime_ns)):
        values = {key: settings[run][key] for key in keys if key in settings[run]}
        values |= {f"{kind} class": run.own_classes[kind] for kind in kinds if kind in run.own_classes}
        values |= {DATA: versions[run]} if run in versions else {}
        group = groups.setdefault(repr(values), Group(values, settings[run], study.label(values)))
        twin = next((other for other in group.runs if other.seed == run.seed), None)
        if twin is None:
            group.runs.append(run)
        elif run.is_finished:
            study.left_out.append((run.name, f"it repeats the setting and the seed of {twin.name}"))
    for group in groups.values():
        group.runs.sort(key=lambda run: run.seed)
        if len(group.runs) > 1 and any(fingerprint.hides_its_source(run.fingerprint) for run in group.runs):
            logger.warning(
                "The runs of '%s' are averaged, but their data follows the seed, so nothing shows that it has one "
                "source. Give its DataBundle a digest to have that checked.",
                group.label,
            )
    study.groups = sorted(groups.values(), key=lambda group: [_order(group.values.get(key)) for key in study.keys])
    return study


def _settings(run: StoredRun, defaults: dict[str, Flat], stored_keys: set[str]) -> Flat:
    has_own_class = "client" in run.own_classes or "server" in run.own_classes
    # The algorithms of the other runs count too, since they need not be registered here.
    others = sections_of_others(run.used, defaults) - {"client", "server", "data", "model"}
    # A run that is older than a key was made as its default says.
    lacking = stored_keys - run.used.keys()
    newer = {key: value for key, value in defaults[run.algorithm].items() if key in lacking}
    settings = essential(run.used, () if has_own_class else others) | essential(newer, others)
    return {key: value for key, value in settings.items() if key not in ("seed", *_BY_MACHINE)}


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
        if any(a[0] != b[0] and a[1] != b[1] and not (a[2] and b[2]) for a, b in itertools.combinations(cases, 2)):
            varied.append(key)
    return varied


def _tells_runs_apart(kind: str, settings: dict[StoredRun, Flat], keys: list[str]) -> bool:
    """Whether a class is not the algorithm's own, or runs with equal keys used different ones, as unnamed can."""
    if any(kind in run.summary.get("displaced_by", {}) or _has_unlisted_mixins(run, kind, keys) for run in settings):
        return True
    return _differ_under_equal_keys(settings, keys, lambda run: run.own_classes.get(kind))


def _has_unlisted_mixins(run: StoredRun, kind: str, keys: list[str]) -> bool:
    return bool(run.used.get(f"{kind}.mixins")) and f"{kind}.mixins" not in keys


def _differ_under_equal_keys(
    settings: dict[StoredRun, Flat], keys: list[str], trait: Callable[[StoredRun], object]
) -> bool:
    traits: dict[str, set[object]] = {}
    for run, flat in settings.items():
        traits.setdefault(repr([flat.get(key) for key in keys]), set()).add(trait(run))
    return any(len(found) > 1 for found in traits.values())


def _decides_problem(key: str) -> bool:
    return key == DATA or key.startswith(("data.", *_PROBLEM_KEYS))


def _data_versions(settings: dict[StoredRun, Flat], keys: list[str]) -> dict[StoredRun, int]:
    """A number for each run's data, where runs that ask for the same data have had different data."""
    problems: dict[str, list[StoredRun]] = {}
    for run, flat in settings.items():
        asked = [flat.get(key) for key in flat if _decides_problem(key) and (key in keys or key == "data.dataset")]
        problems.setdefault(repr(asked), []).append(run)
    versions: dict[StoredRun, int] = {}
    for runs in problems.values():
        sources: list[fingerprint.Fingerprint] = []
        numbers = {}
        for run in runs:
            if fingerprint.names_its_source(data := run.fingerprint):
                known = (place for place, other in enumerate(sources) if fingerprint.is_same_source(other, data))
                numbers[run] = next(known, len(sources)) + 1
                if numbers[run] > len(sources):
                    sources.append(data)
        # Data that follows the seed is not that of a run whose data does not. An older run does not say which it is.
        if len(sources) + any(run.fingerprint.get("follows_seed", False) for run in runs if run not in numbers) > 1:
            versions |= numbers
    return versions


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (math.inf, as_typed(value))
