"""What a deployment costs beside a simulation: seconds a round, the start of ten sites, and a 300 MB model.

python -m benchmarks.deploy_speed [small] [ten] [large]

Each run of `easyfl-ext deploy local` has one of `easyfl-ext run` beside it. A figure is the median over the runs.
"""

import itertools
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.processes import watch
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tracking.console import table

COMMON = "device=cpu test_mode=test_in_client execution.threads=1 execution.batched=false data.dataset=synthetic"
SMALL = "model=mlp data.image_size=8 data.samples_per_client=40 server.rounds=20"
LARGE = "model=mlp model_args.hidden=[8650,8650] data.image_size=4 data.samples_per_client=10 server.rounds=5"
#: The number of sites, how many runs are timed, and the settings.
CASES = {"small": (3, 3, SMALL), "ten": (10, 3, SMALL), "large": (3, 1, LARGE)}


class Timing(NamedTuple):
    """`start` is the time from the command to the end of its first round. `round` is the median of the others."""

    start: float
    round: float
    memory_mb: float
    model_mb: float


def measure(command: list[str], settings: list[str]) -> tuple[Timing, list[float]]:
    """Also returns each round's training loss."""
    with tempfile.TemporaryDirectory() as scratch:
        place = ["task_id=timed", f"tracking.log_dir={scratch}"]
        watched = watch([sys.executable, "-m", "easyfl_ext", *command, *settings, *place], every=2)
        folder = RunFolder(Path(scratch, "timed"))
        ends = [event.wall_time for event in EventAccumulator(str(folder.path)).Reload().Scalars("train/loss")]
        round_seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
        timing = Timing(ends[0] - watched.started, round_seconds, watched.total_mb, folder.model.stat().st_size / 1e6)
        return timing, [row["train/loss"] for row in folder.read_history()]


def main(cases: list[str]) -> None:
    for case in cases:
        sites, repeats, own = CASES[case]
        settings = f"{COMMON} {own} data.num_of_clients={sites} server.clients_per_round={sites}".split()
        timings: dict[str, list[Timing]] = {"simulated": [], "deployed": []}
        for _ in range(repeats):
            simulated, expected = measure(["run", "execution.backend=inline"], settings)
            deployed, losses = measure(["deploy", "local"], settings)
            if losses != expected:
                raise RuntimeError(f"The losses are {losses} at the sites, and {expected} in the simulation.")
            timings["simulated"].append(simulated)
            timings["deployed"].append(deployed)
        rows = [[name, *map(statistics.median, zip(*runs, strict=True))] for name, runs in timings.items()]
        header = [f"{case}, {sites} sites", "to round 1's end, s", "a round, s", "peak memory, MB", "model, MB"]
        print(table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))
