"""The clinical guide's commands on the four real files, simulated and as four site processes on loopback."""

import csv
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from easyfl_ext.cli import main
from tests.docs.test_docs import assert_printed, blocks, examples_with_output
from tests.support import REPOSITORY, shared_data

pytestmark = pytest.mark.slow
GUIDE = REPOSITORY / "docs/guides/clinical-study.md"
SITES = ("cleveland", "hungarian", "switzerland", "va")
#: The report's tables that the study is for. The others name keys, times and bytes.
TITLES = ("Table 1", "Logistic regression", "Test figures", "Intervals over patients")


@pytest.fixture(autouse=True)
def files():
    Path("heart").mkdir()
    for site in SITES:
        shutil.copy(shared_data("heart") / f"processed.{site}.data", f"heart/{site}.data")
    for block in blocks(GUIDE, "yaml"):
        Path(block.split()[1]).write_text(block)


def commands(start, site="cleveland"):
    lines = re.findall(rf"^easyfl-ext ({start}.*)", GUIDE.read_text(), re.MULTILINE)
    return [shlex.split(line.replace("cleveland", site)) for line in lines]


def printed_by(lines, capsys):
    capsys.readouterr()
    assert [main(words) for words in lines] == [0] * len(lines)
    return capsys.readouterr().out


def tables_in(report):
    """Their cells, without the baselines, which a server cannot compute, and the note on where the test ran."""
    tables = (re.sub(r"(?m)^(-+|.* baseline .*)$| Tested: .*", "", table) for table in report.split("\n\n"))
    return [table.split() for table in tables if table.startswith(TITLES)]


def simulate(capsys):
    """Each step prints what the guide shows."""
    for code, shown in examples_with_output(GUIDE, "bash"):
        lines = [shlex.split(line)[1:] for line in code.splitlines()]
        # Two rounds may well give another verdict than the guide's.
        brief = {"sweep": ["server.rounds=2"], "report": ["--no-figures"]}
        printed = printed_by([words + brief.get(words[0], []) for words in lines], capsys)
        assert_printed(re.sub(r"(?m)^fedavg .*\n", "", shown), printed)


def test_four_site_processes_give_the_simulations_tables(capsys):
    pytest.importorskip("grpc")

    def start(words):
        party = [sys.executable, "-m", "easyfl_ext", *words]
        process = running.enter_context(subprocess.Popen(party, env={**os.environ, "PYTHONPATH": str(REPOSITORY)}))
        running.callback(process.kill)
        return process

    def approve(site):
        for _ in range(1800):
            if found := re.search(r"easyfl-ext (.* --approve)", printed_by(commands("deploy review", site), capsys)):
                return printed_by([found[1].split()], capsys)
            time.sleep(0.1)
        raise AssertionError(f"{site} is never asked.")

    simulate(capsys)
    simulated = tables_in(printed_by([[*commands("report runs")[0], "--no-figures"]], capsys))

    for site in SITES:
        shutil.move(f"heart/{site}.data", ".")
    with socket.create_server(("127.0.0.1", 0)) as free:
        federation = Path("federation.yaml").read_text().replace("8002", str(free.getsockname()[1]))
    Path("federation.yaml").write_text(federation.replace("fl.example.org", "127.0.0.1"))
    printed_by(commands("deploy init"), capsys)
    with ExitStack() as running:
        for site in SITES:
            start(*commands("deploy site", site))
        for words in commands("deploy server"):
            server = start(words)
            for site in SITES:
                approve(site)
            assert server.wait(300) == 0

    assert len(simulated) == 5
    assert tables_in(printed_by([[*commands("report kits")[0], "--no-figures"]], capsys)) == simulated

    Path("new.csv").write_text(blocks(GUIDE, "text")[-1])
    printed_by(commands("predict"), capsys)
    with open("new_predictions.csv") as file:
        low, high = (float(row["probability_num_positive"]) for row in csv.DictReader(file))
    assert low < 0.1 < 0.9 < high
