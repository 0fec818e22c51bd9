"""The tables of a report."""

import itertools
import math
from collections.abc import Iterator, Sequence

from easyfl_ext.config.comparison import Flat, as_typed
from easyfl_ext.tools.reports.document import Cell, Number, ReportTable
from easyfl_ext.tools.reports.grouping import DATA, RunGroup, Study
from easyfl_ext.tools.reports.pairing import CONFIDENCE, DELTA_M
from easyfl_ext.tools.reports.results import Results
from easyfl_ext.tools.reports.scores import (
    LOST,
    ROUND,
    TEST_SET,
    TRIED,
    UNTRAINED,
    Estimate,
    Row,
    baseline_rows,
    shared_direction,
)
from easyfl_ext.tools.reports.stored_runs import CLOCK
from easyfl_ext.tools.reports.targets import REACHED, to_target
from easyfl_ext.tools.reports.versions import UNRECORDED
from easyfl_ext.tracking.console import number

EPSILON, WITHHELD = "epsilon spent", "withheld"
UNSEEN_SAMPLES = "At unseen clients, methods that adapt there were tested on a part of the rows, and others on all."
_NAMED_METHODS = 8
_DEFENCE_KEYS = (
    "server.aggregation_",
    "server.mixing",
    "server.clip_norm",
    "server.hostile_share",
    "server.trim_ratio",
)
_NAMING_KEYS = ("server.aggregation_strategy", "attack.type")
#: Each cost to a target as the tables show it: its title and its unit.
_COST_COLUMNS = {"rounds": ("rounds", 1.0), "bytes": ("MB up and down", 1e6), "seconds": ("simulated seconds", 1.0)}


def build_tables(results: Results) -> list[ReportTable]:
    study = results.study
    tables = [
        *(_results(results, moment) for moment in results.rows),
        *_costs_to_target(results),
        _differences(results),
        *_attacks_against_defences(results),
        ReportTable("Runs left out", ["run", "reason"], [list(entry) for entry in study.left_out]),
        _versions(study),
        _costs(study),
        _task_groups(study),
        _other_differences(study),
        _shared_settings(study),
    ]
    return [table for table in tables if table.rows or table.findings]


def best_chosen_by(group: RunGroup) -> str:
    """The validation figure that picked the best round."""
    bests = [run.summary["best"] for run in group.runs if run.summary.get("best")]
    return ", ".join(sorted({f"{best['metric']} ({best['split']})" for best in bests}))


def troubles_of(group: RunGroup | None) -> str:
    """Such as `failed: 2; diverged: 0, 1`, with the seeds."""
    troubles = group.troubles if group else {}
    return "; ".join(f"{name}: {', '.join(map(str, seeds))}" for name, seeds in troubles.items() if seeds)


def privacy_notice(group: RunGroup | None) -> str:
    return " ".join(filter(None, dict.fromkeys(run.gate.notice() for run in group.runs))) if group else ""


def cost_scores(group: RunGroup) -> dict[str, Estimate]:
    """Of its finished runs."""
    costs = {"rounds": Estimate.of(run.summary["rounds"] for run in group.runs)}
    if not group.is_withheld:
        costs["training seconds"] = Estimate.of(run.totals["round_seconds"] for run in group.runs)
        costs["MB up"] = Estimate.of(run.totals["bytes/up"] / 1e6 for run in group.runs)
        costs["MB down"] = Estimate.of(run.totals["bytes/down"] / 1e6 for run in group.runs)
    if any(CLOCK in run.tags for run in group.runs):
        costs["simulated seconds"] = Estimate.of(run.other_figures("global", "last").get(CLOCK) for run in group.runs)
    if any(run.summary.get("privacy") for run in group.runs):
        # An infinite epsilon is stored as null.
        epsilon = Estimate.of((run.summary.get("privacy") or {}).get("epsilon") for run in group.runs)
        costs[EPSILON] = epsilon if math.isfinite(epsilon.mean) else Estimate(math.inf, None)
    return costs


def _results(results: Results, moment: str) -> ReportTable:
    study, metrics = results.study, results.metrics
    methods = [row for row in results.rows[moment] if row.scores.keys() & metrics or _lacks_figures(row.group)]
    rows = [*methods, *(baseline_rows(study) if methods else [])]
    arrows = [
        metric + {"min": " ↓", "max": " ↑", None: ""}[shared_direction(study.groups, metric)] for metric in metrics
    ]
    title = "at each method's best setting and round" if moment == "tuned" else f"at the {moment} round"
    counts = [name for name in (TRIED, LOST, ROUND, UNTRAINED) if any(name in row.scores for row in methods)]
    table = ReportTable(f"Test figures {title}", [*key_titles(study), "models", *counts, study.repeats, *arrows], [])
    columns = [number_column([row.scores.get(metric) for row in rows]) for metric in metrics]
    for place, row in enumerate(rows):
        numbers = [
            cell._replace(flagged=bool(row.unbeaten(metric)), is_best=_is_best(study, row, methods, metric))
            if isinstance(cell := column[place], Number)
            else cell
            for metric, column in zip(metrics, columns, strict=True)
        ]
        if row.group and row.group.is_withheld:
            numbers = [cell or WITHHELD for cell in numbers]
        counted = [_count(name, row.scores[name].mean) if name in row.scores else "" for name in counts]
        cells = [*key_cells(study, row.values, row.group), row.scope, *counted, Number(str(row.seeds)), *numbers]
        table.rows.append(cells)
    table.breaks, table.findings = _breaks(study, rows), _verdicts(methods, metrics)
    if moment != "best":
        table.notes.append(f"Mean ± standard deviation over {study.repeats}.")
    else:
        table.notes.append(_how_best_was_chosen(study))
    if {row.tested_on for row in methods} - {TEST_SET}:
        kinds = dict.fromkeys((row.scope, row.tested_on) for row in methods)
        table.notes.append(f"Tested: {'; '.join(f'{scope} models on {samples}' for scope, samples in kinds)}.")
    if mixes_unseen_samples(study, methods, metrics):
        table.notes.append(UNSEEN_SAMPLES)
    if table.findings:
        table.notes.append("† No better than a baseline, by the means over the same seeds.")
    if any(math.isnan(row.scores[metric].mean) for row in rows for metric in metrics if metric in row.scores):
        table.notes.append("nan: a seed has no finite value.")
    if moment == "tuned":
        _explain_tuning(table, study)
    table.notes += _by_label("", {row.label: [privacy_notice(row.group)] for row in methods})
    return _with_troubles(table, [troubles_of(row.group) for row in rows])


def mixes_unseen_samples(study: Study, rows: list[Row], metrics: Sequence[str]) -> bool:
    return any(
        study.same_conditions(one.values, other.values) and not one.has_samples_of(other, metric)
        for metric in metrics
        if metric.startswith("unseen/")
        for one, other in itertools.combinations([row for row in rows if metric in row.scores], 2)
    )


def _is_best(study: Study, row: Row, rows: list[Row], metric: str) -> bool:
    """Among two or more that were tested on the same samples, under the same conditions."""
    way = shared_direction(study.groups, metric)
    means = {
        other: other.scores[metric].mean
        for other in rows
        if metric in other.scores and math.isfinite(other.scores[metric].mean)
        if row.has_samples_of(other, metric) and study.same_conditions(row.values, other.values)
    }
    is_contest = way is not None and row in means and len(set(means.values())) > 1
    return is_contest and means[row] == (max if way == "max" else min)(means.values())


def _count(name: str, mean: float) -> Number:
    return Number(f"{mean:g}" if name == UNTRAINED else f"{mean:.0f}")


def _lacks_figures(group: RunGroup | None) -> bool:
    return group is not None and (group.is_troubled or group.is_withheld)


def _with_troubles(table: ReportTable, troubles: list[str]) -> ReportTable:
    """Adds a column that names each row's seeds that fell short, if any did."""
    if any(troubles):
        table.header.append("seeds that fell short")
        for cells, trouble in zip(table.rows, troubles, strict=True):
            cells.append(trouble)
    return table


def _by_label(subject: str, sentences: dict[str, list[str]]) -> list[str]:
    """Each sentence once, with the labels that it is about unless it is about all."""
    labels: dict[str, list[str]] = {}
    for label, own in sentences.items():
        for sentence in filter(None, dict.fromkeys(own)):
            labels.setdefault(sentence, []).append(label)
    is_common = len(labels) == 1 and (subject or all(map(any, sentences.values())))
    lead = f"{subject} of" if subject else "For"
    return [
        (f"{subject}: " if subject else "") + sentence if is_common else f"{lead} {_listed(named)}: {sentence}"
        for sentence, named in labels.items()
    ]


def _breaks(study: Study, rows: list[Row]) -> list[int]:
    parts = [(row.group and row.tested_on, study.tuned is not None and study.conditions(row.values)) for row in rows]
    return [place for place in range(1, len(rows)) if parts[place] != parts[place - 1]]


def _explain_tuning(table: ReportTable, study: Study) -> None:
    choices = [choice for group in study.groups for choice in group.chosen.values()]
    criteria, metrics = ({getattr(choice, part) for choice in choices} for part in ("criterion", "metric"))
    seeds = {", ".join(map(str, choice.seeds)) for choice in choices}
    searched = [key for key in study.keys if any(key in group.searched for group in study.groups)]
    table.notes += [
        f"Tuned over {_listed(searched) if searched else 'the round alone'}.",
        f"A setting was chosen by {_listed(sorted(criteria), 'or')}, as a mean over the seeds that all the method's "
        f"settings share ({_listed([f'[{listed}]' for listed in sorted(seeds)], 'or')}).",
        f"Each seed's round was chosen by {_listed(sorted(metrics), 'or')}, and the mean is shown, counted from 0.",
    ]
    if any(run.summary.get("privacy") for group in study.groups for run in group.runs):
        table.notes.append("An epsilon is that of one run, and does not cover the choice among runs.")
    if len(tried := {choice.tried for choice in choices}) > 1:
        table.findings.append(f"The methods were given unequal numbers of settings: {min(tried)} to {max(tried)}.")


def _costs_to_target(results: Results) -> Iterator[ReportTable]:
    study, target = results.study, results.target
    rows = [row for row in next(iter(results.rows.values())) if REACHED in row.scores]
    if target is None:
        return
    names = [name for name in _COST_COLUMNS if any(to_target(name) in row.scores for row in rows)]
    columns = [
        number_column([_least_cost(row, name) for row in rows], digits=3, hides_zero_spread=True) for name in names
    ]
    header = [*key_titles(study), "models", "seeds that reach it", *(_COST_COLUMNS[name][0] for name in names)]
    table = ReportTable(f"Cost to reach {target.metric} {target.value:g}", header, [], breaks=_breaks(study, rows))
    for place, row in enumerate(rows):
        reached, cells = round(row.scores[REACHED].mean * row.seeds), [column[place] for column in columns]
        if reached < row.seeds:
            cells = [Number(f"> {cell.mean}") if isinstance(cell, Number) else cell for cell in cells]
        if row.group and row.group.is_withheld:
            cells = [cell or WITHHELD for cell in cells]
        count = Number(f"{reached} of {row.seeds}")
        table.rows.append([*key_cells(study, row.values, row.group), row.scope, count, *cells])
    table.notes.append("Up to the first evaluation that is at least as good, so server.test_every sets the precision.")
    if any(row.scores[REACHED].mean < 1 for row in rows):
        table.notes.append("> marks a lower bound: a seed that never got there counts with all that it spent.")
    yield _with_troubles(table, [troubles_of(row.group) for row in rows])


def _least_cost(row: Row, name: str) -> Estimate | None:
    if row.group is None or to_target(name) not in row.scores:
        return None
    costs = row.by_seed[to_target(name)]
    whole = {run.seed: run.spent_until(run.summary["rounds"]).get(name, math.nan) for run in row.group.runs}
    return Estimate.of(
        (whole.get(seed, 0) if cost is None else cost) / _COST_COLUMNS[name][1] for seed, cost in costs.items()
    )


def _differences(results: Results) -> ReportTable:
    study, interval = results.study, f"{CONFIDENCE:.0%} interval"
    header = [*key_titles(study), "models", "against", "metric", study.repeats, "difference", interval]
    table = ReportTable("Paired differences", header, [], findings=results.unpaired)
    for row, baseline, metric, seeds, score, low, high in results.differences:
        name = baseline.label + ("" if baseline.scope == row.scope else f" ({baseline.scope})")
        span = Number(f"{low:+.3g} to {high:+.3g}") if math.isfinite(low) else ""
        numbers = Number(str(seeds)), Number(f"{score.mean:+.3g}" if math.isfinite(score.mean) else "nan"), span
        table.rows.append([*key_cells(study, row.values, row.group), row.scope, name, metric, *numbers])
    moment = "last round" if study.tuned is None else "chosen round"
    table.notes.append(
        f"A row less its baseline at the {moment}, seed by seed, with Student's t interval for the mean. One that "
        "spans 0 shows no difference. It needs two seeds, and is not widened for the number of comparisons."
        + " Folds share training rows, so over them it is widened by Nadeau and Bengio's rule."
        * ("folds" in study.repeats)
    )
    if any(found.metric == DELTA_M for found in results.differences):
        table.notes.append(f"{DELTA_M} is the mean over tasks of the relative gain, in percent. Above 0 is better.")
    sides = [(troubles_of(found.row.group), troubles_of(found.baseline.group)) for found in results.differences]
    return _with_troubles(
        table, ["; ".join(filter(None, [own, other and f"baseline {other}"])) for own, other in sides]
    )


def _attacks_against_defences(results: Results) -> Iterator[ReportTable]:
    """Where both vary: a row a defence and a column an attack, for each setting of the other keys."""
    study, metrics = results.study, results.metrics
    if study.tuned is not None:
        return
    defence = [key for key in study.keys if key.startswith(_DEFENCE_KEYS)]
    attack = [key for key in study.keys if key.startswith("attack.")]
    if not (defence and attack and metrics):
        return

    def named(values: Flat, keys: list[str]) -> str:
        main = [as_typed(values[key]) for key in keys if key in _NAMING_KEYS and key in values]
        rest = {key: values[key] for key in keys if key not in _NAMING_KEYS and values.get(key) not in (None, "none")}
        return " ".join([*main, study.label(rest)]).strip() or "none"

    grids: dict[str, dict[tuple[str, str], Estimate]] = {}
    troubles: dict[str, list[str]] = {}
    for metric in dict.fromkeys([metrics[0], "attack_success"]):
        for row in results.rows["last"]:
            if metric in row.scores:
                others = study.label({key: value for key, value in row.values.items() if key not in defence + attack})
                grid = grids.setdefault(title := f"{row.scope} {metric}, {others}", {})
                grid[pair := (named(row.values, defence), named(row.values, attack))] = row.scores[metric]
                if trouble := troubles_of(row.group):
                    troubles.setdefault(title, []).append(f"Seeds of {pair[0]} against {pair[1]}: {trouble}.")
    for title, grid in grids.items():
        rules, attacks = (list(dict.fromkeys(pair[side] for pair in grid)) for side in (0, 1))
        attacks.sort(key=lambda name: name != "none")
        cells = iter(number_column([grid.get((rule, name)) for rule in rules for name in attacks], digits=3))
        rows: list[list[Cell]] = [[rule, *(next(cells) for _ in attacks)] for rule in rules]
        yield ReportTable(f"Attacks against defences: {title}", ["defence", *attacks], rows, troubles.get(title, []))


def _how_best_was_chosen(study: Study) -> str:
    choosers: dict[str, dict[str, None]] = {}
    for group in study.groups:
        for best in filter(None, (run.summary.get("best") for run in group.runs)):
            choosers.setdefault(best["metric"], {})[group.label] = None
    sentences = []
    for metric, labels in choosers.items():
        subject = f"For {_listed(list(labels))}, the" if len(choosers) > 1 else "The"
        sentences.append(f"{subject} round was chosen by {metric}, on validation data.")
    return " ".join(sentences)


def _verdicts(rows: Sequence[Row], metrics: list[str]) -> list[str]:
    """A sentence for each baseline and set of methods that fail to beat it."""
    losers: dict[tuple[str, str], list[Row]] = {}
    for metric in metrics:
        for row in rows:
            for baseline in row.unbeaten(metric):
                losers.setdefault((baseline, metric), []).append(row)
    lost_on: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for (baseline, metric), beaten in losers.items():
        is_everyone = len(beaten) > 1 and len(beaten) == sum(metric in row.scores for row in rows)
        names = () if is_everyone else tuple(f"{row.label} ({row.scope})" for row in beaten)
        lost_on.setdefault((baseline, names), []).append(metric)
    return [
        f'{_listed(names)} {"do" if len(names) > 1 else "does"} not beat the baseline "{baseline}" '
        f"on {_listed(lost, 'or')}."
        if names
        else f'No method beats the baseline "{baseline}" on {_listed(lost, "or")}.'
        for (baseline, names), lost in sorted(lost_on.items(), key=lambda item: bool(item[0][1]))
    ]


def _listed(names: Sequence[str], word: str = "and") -> str:
    if len(names) > _NAMED_METHODS:
        names = [*names[: _NAMED_METHODS - 1], f"{len(names) - _NAMED_METHODS + 1} more"]
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else names[0]


def _versions(study: Study) -> ReportTable:
    keys = [key for key in study.keys if key == DATA or key.endswith(" code")]
    groups = [group for group in study.groups if group.runs and group.values.keys() & keys]
    rows: list[list[Cell]] = [[group.label, _listed([run.name for run in group.runs])] for group in groups]
    notes = [
        "Where configs name the same data or code, and that differed, each version has rows of its own. "
        f"If you know that it makes no difference, add --pool '{next(iter(keys), DATA)}'."
    ]
    found = [str(group.values.get(key)) for group in groups for key in keys]
    if any("+" in version for version in found):
        notes.append("A run such as 1+2 was resumed with edited code.")
    if UNRECORDED in found:
        notes.append(f"Nothing shows whether the {UNRECORDED} ones differ among themselves.")
    return ReportTable("Runs on different data or code", ["setting", "runs"], rows, notes)


def _costs(study: Study) -> ReportTable:
    groups = [group for group in study.groups if group.runs]
    costs = [cost_scores(group) for group in groups]
    names = list(dict.fromkeys(name for scores in costs for name in scores))
    columns = [
        number_column([scores.get(name) for scores in costs], digits=3, hides_zero_spread=True) for name in names
    ]
    rows = [
        [
            *key_cells(study, group.values, group),
            *(column[place] or (WITHHELD if group.is_withheld else "") for column in columns),
        ]
        for place, group in enumerate(groups)
    ]
    note = "Training seconds are wall time without evaluation, so they depend on what else the machine was doing."
    terms = _by_label("Epsilon", {group.label: [run.guarantee for run in group.runs] for group in groups})
    notes = [note] * ("training seconds" in names) + [f"{sentence}." for sentence in terms]
    table = ReportTable("Cost of a run", [*key_titles(study), *names], rows, notes)
    return _with_troubles(table, [troubles_of(group) for group in groups])


def _task_groups(study: Study) -> ReportTable:
    rows: list[list[Cell]] = []
    for group in study.groups:
        seeds: dict[str, list[str]] = {}
        for run in group.runs:
            if found := run.summary.get("groups"):
                parts = sorted(", ".join(sorted(map(str, tasks))) for tasks in found)
                seeds.setdefault(" ".join(f"{{{part}}}" for part in parts), []).append(str(run.seed))
        rows += [[group.label, groups, ", ".join(listed)] for groups, listed in seeds.items()]
    return ReportTable("Task groups", ["setting", "groups", "at seeds"], rows)


def _other_differences(study: Study) -> ReportTable:
    rows: list[list[Cell]] = []
    for key, labels in _values_by_key(study).items():
        if len(labels) > 1 and key not in study.keys:
            rows += [[key, value, _listed(named)] for value, named in labels.items()]
    note = "These follow from an algorithm's defaults, or a run chose them."
    return ReportTable("Other settings that differ", ["key", "value", "in"], rows, [note], is_detail=True)


def _shared_settings(study: Study) -> ReportTable:
    shared = {key: next(iter(labels)) for key, labels in _values_by_key(study).items() if len(labels) == 1}
    rows: list[list[Cell]] = [[key, value] for key, value in shared.items() if value not in ("", "null", "[]")]
    return ReportTable("Shared settings", ["key", "value"], rows, is_detail=True)


def _values_by_key(study: Study) -> dict[str, dict[str, list[str]]]:
    values: dict[str, dict[str, list[str]]] = {}
    for group in study.groups:
        for key, value in group.settings.items():
            values.setdefault(key, {}).setdefault(as_typed(value), []).append(group.label)
    return values


def key_titles(study: Study) -> list[str]:
    """The tuned keys share one column, since each method has its own."""
    titles = [title for key, title in study.keys.items() if key not in (study.tuned or ())]
    return [*titles, "setting"] if study.tuned else titles


def key_cells(study: Study, values: Flat, group: RunGroup | None) -> list[Cell]:
    keys = [key for key in study.keys if key not in (study.tuned or ())]
    cells: list[Cell] = [as_typed(values[key]) if key in values else "" for key in keys]
    return [*cells, group.setting if group else ""] if study.tuned else cells


def number_column(scores: Sequence[Estimate | None], digits: int = 4, hides_zero_spread: bool = False) -> list[Cell]:
    """The same decimals throughout, enough to give the smallest mean `digits` digits."""
    sizes = [abs(score.mean) for score in scores if score and 1e-4 <= abs(score.mean) < 1e6]
    decimals = min(5, max(0, digits - 1 - math.floor(math.log10(min(sizes, default=1)))))
    if all(score.mean.is_integer() and not score.std for score in scores if score):
        decimals = 0

    def spell(value: float, is_mean: bool) -> str:
        is_plain = abs(value) < 1e6 and not (is_mean and 0 < abs(value) < 1e-4)
        return f"{value:.{decimals}f}" if is_plain else number(value)

    def cell(score: Estimate) -> Number:
        has_spread = score.std is not None and (score.std > 0 or not hides_zero_spread)
        return Number(spell(score.mean, True), spell(score.std or 0.0, False) if has_spread else "")

    return ["" if score is None else cell(score) for score in scores]
