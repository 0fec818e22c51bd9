"""The rounds, bytes and simulated seconds that a run takes to reach a target."""

from typing import NamedTuple

from easyfl_ext.tools.reports.scores import Estimate, Row, better_sign
from easyfl_ext.tools.reports.stored_runs import StoredRun

REACHED = "reached target"


class Target(NamedTuple):
    metric: str
    value: float


def to_target(cost: str) -> str:
    return f"{cost} to target"


def cost_to_reach(run: StoredRun, scope: str, target: Target, sign: int) -> dict[str, float] | None:
    """What was spent up to the first evaluation that is at least as good as the target, if there is one."""
    tag = run.tag_of(scope, target.metric)
    good = (row for row in run.history if row.get(tag) is not None and sign * row[tag] >= sign * target.value)
    return next((run.spent_until(row["round"]) for row in good), None)


def add_costs(rows: list[Row], target: Target) -> None:
    """A seed that misses the target has no cost, and so leaves its row without a mean."""
    for row in rows:
        if row.group is None or not row.group.runs or target.metric not in row.scores:
            continue
        sign = better_sign([row.group], target.metric)
        costs = {run.seed: cost_to_reach(run, row.scope, target, sign) for run in row.group.runs}
        row.scores[REACHED] = Estimate.of(
            [*(float(cost is not None) for cost in costs.values()), *[0.0] * len(row.group.failed)]
        )
        for name in row.group.runs[0].spent_until(row.group.runs[0].summary["rounds"]):
            row.add(to_target(name), {seed: cost.get(name) if cost else None for seed, cost in costs.items()})
