"""The speed workloads here and at an earlier commit: python -m benchmarks.speed.against COMMIT

The two run at the same time on one core, so that a slow spell of the machine falls on both alike. What is compared is
the CPU time of the rounds, in one process. That shows a change of a few percent, which wall time here does not.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from easyfl_ext.tracking.console import table

REPOSITORY = Path(__file__).parents[2]
ROUNDS = {"many": 16, "few": 2, "norms": 10}
#: It runs in either tree, so it uses only what both have.
PROGRAM = """
import sys, tempfile, time
import easyfl_ext
from benchmarks.speed.ours import configure
from benchmarks.speed.workloads import WORKLOADS

marks = []

class Timed(easyfl_ext.BaseServer):
    def pre_train(self):
        if self._current_round == 1:
            print(flush=True)
            input()
        marks.append(time.process_time())

    def pre_test(self):
        marks.append(time.process_time())

conf = configure(WORKLOADS[sys.argv[1]], int(sys.argv[2]), "fedavg")
easyfl_ext.register_server(Timed)
with tempfile.TemporaryDirectory() as folder:
    conf["tracking"] = {"log_dir": folder, "log_level": "ERROR"}
    easyfl_ext.run({**conf, "execution": {"backend": "inline", "threads": 1}, "checkpoint": {"every": 4}})
print((marks[-1] - marks[1]) / (len(marks) - 2))
"""


def unpack(commit: str, folder: str) -> None:
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


def seconds_a_round(trees: list[Path], workload: str) -> list[float]:
    command, pipe = [sys.executable, "-c", PROGRAM, workload, str(ROUNDS[workload])], subprocess.PIPE
    runs = [
        subprocess.Popen(command, cwd=tree, env={**os.environ, "PYTHONPATH": str(tree)}, stdin=pipe, stdout=pipe)
        for tree in trees
    ]
    # Both wait after their first round, and then go on together.
    for run in runs:
        assert run.stdout and run.stdout.readline()
        os.sched_setaffinity(run.pid, {min(os.sched_getaffinity(0))})
    for run in runs:
        assert run.stdin
        os.write(run.stdin.fileno(), b"\n")
    return [float(run.communicate()[0]) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--workloads", nargs="+", choices=list(ROUNDS), default=list(ROUNDS))
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as earlier:
        unpack(options.commit, earlier)
        for workload in options.workloads:
            pairs = [seconds_a_round([Path(earlier), REPOSITORY], workload) for _ in range(3)]
            ratios = sorted(now / then for then, now in pairs)
            rows.append([workload, *map(statistics.median, zip(*pairs, strict=True)), ratios[1], ratios[0], ratios[2]])
    print(table(["workload", "CPU s then", "CPU s now", "now / then", "least", "most"], rows))


if __name__ == "__main__":
    main()
