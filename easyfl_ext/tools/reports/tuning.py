"""Reduces a study to each method's best setting and round, by validation figures alone."""

import fnmatch
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from easyfl_ext.config.comparison import Flat
from easyfl_ext.coordinator.scoreboard import DECIDING_METRICS
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.tools.reports.grouping import Choice, RunGroup, Study, is_condition
from easyfl_ext.tools.reports.scores import WITHHELD_HINT, better_sign
from easyfl_ext.tools.reports.stored_runs import COSTS, SCOPES, StoredRun, plain_name
from easyfl_ext.tools.reports.targets import Target, cost_to_reach

#: Keys that make a method another, so that each of their values is tuned on its own. Rates are widths.
_METHOD_KEYS = ("algorithm", "model", "*.mixins", "client.name", "server.name", "* class", "* code", "*.rates")
_NO_VALIDATION = "Run the sweep with data.validation_split=0.1, or register validation data."


def tuned_keys(study: Study, per: Sequence[str], over: Sequence[str]) -> list[str]:
    """The varied keys that are tuned: all but those that name a method or set its conditions, unless overruled."""
    apart, tuned = ({study.key_named(name) for name in names} for names in (per, over))
    return [
        key
        for key in study.keys
        if key not in apart
        and (key in tuned or not (is_condition(key) or any(fnmatch.fnmatchcase(key, name) for name in _METHOD_KEYS)))
    ]


def tune(study: Study, keys: list[str], by: str, target: Target | None) -> Study:
    """`by` is a validation metric, one of `COSTS` to the target, or empty for accuracy, else RMSE, else loss."""
    if by in COSTS and target is None:
        raise ConfigError(f"Tuning by {by} picks the setting that reaches a target first. Give one, as in --target 80.")
    contests: dict[str, list[RunGroup]] = {}
    for group in study.groups:
        contests.setdefault(repr(_without(group.values, keys)), []).append(group)
    tuned = replace(study, groups=[], left_out=list(study.left_out), tuned=keys)
    rivals_of: dict[RunGroup, list[RunGroup]] = {}
    for contest in contests.values():
        rivals = [group for group in contest if group.runs or group.failed]
        finished = [group for group in rivals if not group.failed]
        winners: dict[RunGroup, RunGroup] = {}
        for scope in SCOPES:
            if found := _choose(finished, scope, by, target, rivals):
                winners.setdefault(found[0], replace(found[0], chosen={})).chosen[scope] = found[1]
            else:
                untuned = [run for group in finished for run in group.runs if run.figures(scope, "last")]
                tuned.left_out += [(run.name, f"its {scope} models have no validation figure") for run in untuned]
        # A method without a winner must not vanish: its settings stay, as rows without figures.
        shown = winners.values() or [replace(group) for group in contest if group.is_troubled or group.is_withheld]
        rivals_of |= dict.fromkeys(shown, rivals)
    if not any(group.chosen for group in rivals_of):
        _refuse(study, by)
    tuned.groups = list(rivals_of)
    for group, rivals in rivals_of.items():
        group.searched = [
            key for key in keys if any(rival.values.get(key) != group.values.get(key) for rival in rivals)
        ]
        group.setting = study.label(_telling_values(group, tuned))
        group.label = f"{study.label(_without(group.values, keys))} {group.setting}".strip()
    return tuned


def _without(values: Flat, keys: list[str]) -> Flat:
    return {key: value for key, value in values.items() if key not in keys}


def _choose(
    groups: list[RunGroup], scope: str, by: str, target: Target | None, tried: list[RunGroup]
) -> tuple[RunGroup, Choice] | None:
    names = [plain_name(target.metric if target and by in COSTS else by)] if by else DECIDING_METRICS
    metrics = (f"val/{name.removeprefix('val/')}" for name in names)
    metric = next((name for name in metrics if any(_series(group.runs[0], scope, name) for group in groups)), None)
    if metric is None:
        return None
    sign = better_sign(groups, metric)
    # Of equally good rounds, the first.
    peaks = {
        run: max(_series(run, scope, metric).items(), key=lambda point: sign * point[1], default=None)
        for group in groups
        for run in group.runs
    }
    best = {run: peak for run, peak in peaks.items() if peak}
    groups = [group for group in groups if all(run in best for run in group.runs)]
    if not groups:
        return None
    # A setting must not win by having met an easier seed than the others.
    shared = set.intersection(*({run.seed for run in group.runs} for group in groups))
    if not shared:
        raise ConfigError(
            f"The settings that '{groups[0].label}' is tuned against have no seed in common, so the easiest seed would "
            f"win. Run them all with one seed, such as seed={groups[0].runs[0].used['seed']}."
        )

    def shortfall(group: RunGroup) -> tuple[float, ...]:
        runs = [run for run in group.runs if run.seed in shared]
        figure = -sign * statistics.fmean(best[run][1] for run in runs)
        if target is None or by not in COSTS:
            return (figure,)
        costs = [cost_to_reach(run, scope, Target(metric, target.value), sign) for run in runs]
        if any(cost and by not in cost for cost in costs):
            what = "bytes" if by == "bytes" else "simulated time"
            fix = WITHHELD_HINT if group.is_withheld else "Give them a clock."
            raise ConfigError(f"The runs of '{group.label}' have no {what} to tune by. {fix}")
        reached = [cost[by] for cost in costs if cost]
        return 1 - len(reached) / len(runs), statistics.fmean(reached or [0]), figure

    winner = min(groups, key=shortfall)
    rounds = {run.seed: best[run][0] for run in winner.runs}
    criterion = f"the {by} to {metric} {target.value:g}" if target and by in COSTS else metric
    return winner, Choice(
        metric, criterion, len(tried), sum(bool(group.failed) for group in tried), sorted(shared), rounds
    )


def _series(run: StoredRun, scope: str, metric: str) -> dict[int, float]:
    tag = run.tag_of(scope, metric)
    return {row["round"]: row[tag] for row in run.history if row.get(tag) is not None and math.isfinite(row[tag])}


def _telling_values(group: RunGroup, study: Study) -> Flat:
    """The tuned keys that were varied for this method, or that it has otherwise than most."""
    return {
        key: value
        for key, value in group.values.items()
        if key in (study.tuned or ())
        and (
            key in group.searched
            or 2 * sum(other.values.get(key) == value for other in study.groups) <= len(study.groups)
        )
    }


def _refuse(study: Study, by: str) -> None:
    runs = [run for group in study.groups for run in group.runs]
    known = {plain_name(tag).removeprefix("val/") for run in runs for tag in run.tags if tag.startswith("val/")}
    if not known:
        hint = f" {WITHHELD_HINT}" if any(group.is_withheld for group in study.groups) else ""
        raise ConfigError(f"Tuning chooses on validation figures, and no run has any. {_NO_VALIDATION}{hint}")
    if by and by not in COSTS and plain_name(by).removeprefix("val/") not in known:
        raise ConfigError(f"No run has the validation figure '{by}' to tune by. {suggest(by, [*known, *COSTS])}")
    raise ConfigError("No setting has finished with a validation figure on all its seeds, so none can be chosen.")
