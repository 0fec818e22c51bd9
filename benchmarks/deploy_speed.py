"""What a deployment and its masks cost: seconds a round, the start of ten sites, and a 300 MB model.

python -m benchmarks.deploy_speed [small] [ten] [large] [--ways WAY ...] [--against FOLDER] [--repeats N]

The ways take turns: `deploy local` with masks and without, and an inline `run` that rounds as masks do. `--against`
adds `deploy local` from another checkout. A figure is the median over the runs.
"""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.processes import watch
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tracking.console import table

REPOSITORY = Path(__file__).parents[1]
COMMON = "device=cpu test_mode=test_in_client execution.threads=1 execution.batched=false data.dataset=synthetic"
SMALL = "model=mlp data.image_size=8 data.samples_per_client=40 server.rounds=20"
LARGE = "model=mlp model_args.hidden=[8650,8650] data.image_size=4 data.samples_per_client=10 server.rounds=5"
#: The number of sites, how many runs are timed, and the settings.
CASES = {"small": (3, 3, SMALL), "ten": (10, 3, SMALL), "large": (3, 1, LARGE)}
WAYS = {
    "simulated": "run execution.backend=inline server.secure_aggregation=true",
    "masked": "deploy local",
    "plain": "deploy local server.secure_aggregation=false site.shares_updates=true",
}


class Timing(NamedTuple):
    """`start` is the time from the command to the end of its first round. `round` is the median of the others."""

    start: float
    round: float
    memory_mb: float
    model_mb: float


def measure(words: str, tree: Path) -> tuple[Timing, list[float]]:
    """Also returns each round's training loss."""
    with tempfile.TemporaryDirectory() as scratch:
        place = ["task_id=timed", f"tracking.log_dir={scratch}"]
        # Python takes the package from the current folder, and so do the sites' processes.
        os.chdir(tree)
        watched = watch([sys.executable, "-m", "easyfl_ext", *words.split(), *place], every=1)
        folder = RunFolder(Path(scratch, "timed"))
        ends = [event.wall_time for event in EventAccumulator(str(folder.path)).Reload().Scalars("train/loss")]
        round_seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends))
        timing = Timing(ends[0] - watched.started, round_seconds, watched.total_mb, folder.model.stat().st_size / 1e6)
        return timing, [row["train/loss"] for row in folder.read_history()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--ways", nargs="*", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--against", type=Path)
    parser.add_argument("--repeats", type=int)
    options = parser.parse_args()
    ways = {way: (WAYS[way], REPOSITORY) for way in options.ways}
    ways |= {"other checkout": ("deploy local", options.against.absolute())} if options.against else {}
    for case in options.cases:
        sites, repeats, own = CASES[case]
        settings = f"{COMMON} {own} data.num_of_clients={sites} server.clients_per_round={sites}"
        timings, losses = {way: list[Timing]() for way in ways}, {}
        for _ in range(options.repeats or repeats):
            for way, (command, tree) in ways.items():
                timing, losses[way] = measure(f"{command} {settings}", tree)
                timings[way].append(timing)
        if {"simulated", "masked"} <= losses.keys() and losses["simulated"] != losses["masked"]:
            raise RuntimeError(f"The sites' losses are not the simulation's: {losses}")
        rows = [[way, *map(statistics.median, zip(*runs, strict=True))] for way, runs in timings.items()]
        header = [f"{case}, {sites} sites", "to round 1's end, s", "a round, s", "peak memory, MB", "model, MB"]
        print(table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
