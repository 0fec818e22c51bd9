"""Plans, checks and carries out a sweep, and tells how it goes."""

import sys
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from easyfl_ext.config.resolve import read_layers
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator.resuming import mend_finished
from easyfl_ext.errors import ConfigError, import_extra
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.storage.secrets import without_credentials
from easyfl_ext.tools.sweeps.attempt import BUSY, Attempt, attempt, collected_warnings
from easyfl_ext.tools.sweeps.checks import check_runs
from easyfl_ext.tools.sweeps.grid import Grid, points_of
from easyfl_ext.tools.sweeps.outcomes import note_outcome, shown_summary
from easyfl_ext.tools.sweeps.plan import PlannedRun, describe_point, plan_runs
from easyfl_ext.tools.sweeps.workers import attempt_in_workers
from easyfl_ext.tracking.console import HEADLINE_TAGS
from easyfl_ext.tracking.trackers import make_trackers
from easyfl_ext.training.numerics import allowed_cores, resolve_device
from easyfl_ext.types import Tree

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class SweepRun:
    """`values` are the run's place in the grid. `status` is finished, resumed, skipped or failed."""

    run_dir: Path
    values: Tree
    status: str
    error: str = ""


@dataclass(frozen=True)
class SweepResult:
    """`folder` holds the runs, and is what `report` takes."""

    folder: Path
    runs: list[SweepRun]

    @property
    def failed(self) -> list[SweepRun]:
        return [run for run in self.runs if run.status == "failed"]

    def to_frame(self) -> "DataFrame":
        """A pandas DataFrame with a row for each run: its place in the grid, its status and its last evaluation."""
        pandas, rows = import_extra("pandas", "tables"), []
        keys = dict.fromkeys(key for run in self.runs for key in run.values)
        for run in self.runs:
            summary = {} if run.status == "failed" else shown_summary(RunFolder(run.run_dir))
            facts = {"status": run.status, "error": run.error, "run_dir": str(run.run_dir)}
            rows.append(keys | run.values | facts | {"rounds": summary.get("rounds")} | summary.get("metrics", {}))
        return pandas.DataFrame(rows)


def sweep(
    conf: Source, grid: Grid, jobs: int | None = None, *, trust: bool = False, shard: tuple[int, int] = (0, 1)
) -> SweepResult:
    """Run `conf` at each point of `grid`, such as `{"algorithm": ["fedavg", "moon"], "seed": range(3)}`.

    A mistake in any config raises before the first run starts. Finished runs are skipped and broken ones resumed.
    A run that fails does not stop the others: see the result's `failed`.

    Args:
        conf: what all runs share, in any form that `run` takes.
        grid: values by key, or a list of such dicts. A key such as `"moon:client.optimizer.lr"` is for one algorithm.
        jobs: how many runs go on at once; by default one for each core. A single job runs in this process.
        trust: passed on to `resume`.
        shard: `(I, N)` takes every N-th run from the I-th on, counted from 0, as a task of a job array does.
    """
    if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
        raise ConfigError(f"jobs must be a whole number of at least 1, not {jobs!r}.")
    if not (isinstance(shard, tuple | list) and list(map(type, shard)) == [int, int] and 0 <= shard[0] < shard[1]):
        raise ConfigError(f"A shard is two whole numbers I and N, with I from 0 to N - 1, not {shard!r}.")
    whole = plan_runs(read_layers(conf), points_of(grid))
    planned, folder = whole[shard[0] :: shard[1]], whole[0].folder.path.parent
    console = _Console(whole[0].tree["tracking"]["log_level"])
    make_trackers(whole[0].tree["tracking"])
    console.inform(f"Checking {len(planned)} {'run' if len(planned) == 1 else 'runs'}.")
    with collected_warnings() as warnings:
        check_runs(planned)
        for run in planned:
            if run.is_finished:
                mend_finished(run.folder)
    console.warn([*(warning for run in planned for warning in run.warnings), *warnings])

    pending = [run for run in planned if not run.is_finished]
    broken = sum(run.is_started for run in pending)
    jobs = min(jobs or _default_jobs(whole), len(pending))
    console.inform(
        f"{len(pending) - broken} to start, {broken} to resume and {len(planned) - len(pending)} finished"
        + (f"; {jobs} at a time." if pending else ".")
    )
    ended = {run.digest: SweepRun(run.folder.path, run.varied, "skipped") for run in planned}
    try:
        with closing(_outcomes(pending, jobs, trust, console)) as outcomes:
            for done, (run, outcome) in enumerate(outcomes, 1):
                run.find_folder()
                ended[run.digest] = SweepRun(run.folder.path, run.varied, outcome.status, outcome.error)
                note_outcome(run, outcome.error, outcome.was_killed)
                console.warn(outcome.warnings)
                line = f"[{done}/{len(pending)}] {describe_point(run.varied) or run.folder.path.name} {outcome.status}"
                if outcome.error:
                    console.say(f"{line}: {outcome.error}")
                else:
                    console.inform(line + _headline(run))
    except KeyboardInterrupt:
        console.say("The sweep was stopped. Start it again to go on from the runs' last checkpoints.")
        raise
    return SweepResult(folder, list(ended.values()))


def _outcomes(
    pending: list[PlannedRun], jobs: int, trust: bool, console: "_Console"
) -> Generator[tuple[PlannedRun, Attempt], None, None]:
    """Runs that another sweep holds come last. They are waited for, and taken over if it leaves them unfinished."""
    for waits in (False, True):
        work, busy = partial(attempt, trust=trust, waits=waits), []
        outcomes = attempt_in_workers(pending, jobs, work) if jobs > 1 else ((run, work(run)) for run in pending)
        with closing(outcomes):
            for run, outcome in outcomes:
                if outcome.status == BUSY:
                    busy.append(run)
                else:
                    yield run, outcome
        if not (pending := busy):
            return
        console.inform(f"Waiting for another sweep, which has {len(busy)} of these runs under way.")


def _default_jobs(planned: list[PlannedRun]) -> int:
    """Runs on a GPU go one by one, as only the user knows how many fit there."""
    if any(resolve_device(run.tree["device"], must_be_here=False) != "cpu" for run in planned):
        return 1
    return max(1, allowed_cores() // max(run.tree["execution"]["threads"] for run in planned))


def _headline(run: PlannedRun) -> str:
    summary = shown_summary(run.folder)
    figures = [f": {tag} {value:.4g}" for tag in HEADLINE_TAGS if (value := summary["metrics"].get(tag)) is not None]
    return (f" in {summary['seconds']:.1f} s" if "seconds" in summary else "") + "".join(figures[:1])


class _Console:
    """The sweep's own lines. They bypass logging, which the runs in this process fill."""

    def __init__(self, level: str) -> None:
        self._level = level
        self._warned: set[str] = set()

    def say(self, line: str) -> None:
        # A closed pipe is no reason to lose a sweep.
        with suppress(OSError, ValueError):
            print(without_credentials(line), file=sys.stderr, flush=True)

    def inform(self, line: str) -> None:
        if self._level in ("DEBUG", "INFO"):
            self.say(line)

    def warn(self, warnings: Sequence[str]) -> None:
        for warning in warnings:
            if warning not in self._warned and self._level not in ("ERROR", "CRITICAL"):
                self._warned.add(warning)
                self.say(f"Warning: {warning}")
