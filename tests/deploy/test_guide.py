"""The guide's three hospitals, each on a machine of its own: a network namespace that sees its own folder alone."""

import csv
import os
import random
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

pytest.importorskip("grpc")

import easyfl_ext
from easyfl_ext.cli import main
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.deploy.handshake import settings_of
from easyfl_ext.deploy.site_config import SitePolicy
from tests.support import REPOSITORY, assert_close

GUIDE = (REPOSITORY / "docs/guides/deploy.md").read_text(encoding="utf-8")
SITES = ("north", "south", "east")
SERVER_ADDRESS = "10.7.0.1"
#: The server's namespace holds one cable to each site's, and forwards nothing. When the shell ends, so does all else.
NETWORK = ["unshare", "--net", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec"]
CABLE = """
ip link add eth0 type veth peer name {name} netns 1
ip address add 10.7.0.{number} peer {server} dev eth0
ip link set eth0 up
nsenter --net --target 1 sh -ec 'ip address add {server} peer 10.7.0.{number} dev {name}; ip link set {name} up'
"""


def command(start):
    """The guide's command that starts so, without the program's name."""
    return shlex.split(re.search(rf"^easyfl-ext ({start}.*)", GUIDE, re.MULTILINE)[1])


def file_of_guide(name):
    return re.search(rf"^# {name}\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)[1]


def on_machine(machines, name, script):
    """The machine's own folder is mounted over that of all machines."""
    cable = "" if name == "server" else CABLE.format(name=name, number=2 + SITES.index(name), server=SERVER_ADDRESS)
    inside = f"{cable}\nmount --bind {shlex.quote(str(machines / name))} {shlex.quote(str(machines))}\n"
    inside += f"cd {shlex.quote(str(machines))}\n{script}"
    return shlex.join(["unshare", "--mount", *["--net"] * bool(cable), "sh", "-ec", inside])


def patients(name, count):
    chance = random.Random(name)
    for _ in range(count):
        age = chance.randint(20, 90)
        yield f"{age},{chance.choice(name[:2])},{chance.gauss(70, 9):.1f},{'ill' if age > 60 else 'well'}"


@pytest.mark.slow
def test_three_hospitals_in_namespaces_of_their_own(tmp_path, monkeypatch):
    machines = tmp_path / "machines"
    for name in ("server", *SITES):
        (machines / name / "kits").mkdir(parents=True)
    trial = [*NETWORK, on_machine(machines, "north", "true")]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")

    Path("federation.yaml").write_text(file_of_guide("federation.yaml").replace("fl.example.org", SERVER_ADDRESS))
    assert main(command("deploy init")) == 0
    (machines / "server/study.yaml").write_text(file_of_guide("study.yaml"))
    header = re.search(r"```text\n(.*)", GUIDE)[1]
    for name in SITES:
        (machines / name / "patients.csv").write_text("\n".join([header, *patients(name, 200)]))
        (machines / name / "site.yaml").write_text(file_of_guide("site.yaml"))
    script = ""
    for name in ("server", *SITES):
        shutil.move(f"kits/{name}", machines / name / "kits")
        words = command("deploy server" if name == "server" else "deploy site")
        party = shlex.join([sys.executable, "-m", "easyfl_ext", *(word.replace("north", name) for word in words)])
        looking = (
            f"find {shlex.quote(str(tmp_path))} -name '*.csv' -o -name own.key > seen; readlink /proc/self/ns/net > net"
        )
        script += f"{on_machine(machines, name, f'{looking}; exec {party}')} & {name}=$!\n"
    script += "".join(f"wait ${name}\n" for name in ("server", *SITES))
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    finished = subprocess.run([*NETWORK, script], env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr[-4000:]

    assert len({(machines / name / "net").read_text() for name in ("server", *SITES)}) == 4
    for name in ("server", *SITES):
        seen = {Path(line).relative_to(machines) for line in (machines / name / "seen").read_text().splitlines()}
        assert seen == {Path("kits", name, "certificates/own.key"), *[Path("patients.csv")] * (name != "server")}

    monkeypatch.chdir(machines / "server")
    assert main([*command("report"), "--no-figures"]) == 0
    result = easyfl_ext.open_run(machines / "server/kits/server/runs/run")
    assert result.metrics["test/accuracy"] > 85

    monkeypatch.chdir(machines / "north")
    Path("new.csv").write_text("age,ward,weight\n25,n,70\n85,e,70")
    assert main(command("predict")) == 0
    with open("new_predictions.csv") as file:
        assert [row["predicted_outcome"] for row in csv.DictReader(file)] == ["well", "ill"]

    # The pooled statistics differ from those of one table in their last digits.
    (together := tmp_path / "together").mkdir()
    for name in SITES:
        shutil.copy(machines / name / "patients.csv", together / f"{name}.csv")
    pooled = {"data.root": together, "execution.batched": False, "execution.backend": "inline"}
    assert_close(result, easyfl_ext.run(read_layers(machines / "server/study.yaml", "site.yaml", pooled)))


@pytest.mark.slow
def test_sites_that_serve_take_the_guides_studies_one_after_another_as_they_are_approved(capsys):
    def start(words):
        party = [sys.executable, "-m", "easyfl_ext", *words]
        process = running.enter_context(subprocess.Popen(party, env={**os.environ, "PYTHONPATH": str(REPOSITORY)}))
        running.callback(process.kill)
        return process

    def printed(words, pattern):
        for _ in range(1200):
            capsys.readouterr()
            assert main(words) == 0
            if found := re.search(pattern, capsys.readouterr().out):
                return found
            time.sleep(0.1)
        raise AssertionError(f"{words} never shows {pattern}.")

    def at(name, words):
        return [word.replace("north", name) for word in words]

    with socket.create_server(("127.0.0.1", 0)) as free:
        federation = file_of_guide("federation.yaml").replace("8002", str(free.getsockname()[1]))
    Path("federation.yaml").write_text(federation.replace("fl.example.org", "127.0.0.1"))
    for file in ("study.yaml", "private.yaml"):
        Path(file).write_text(file_of_guide(file))
    assert main(command("deploy init")) == 0
    with ExitStack() as running:
        for name in SITES:
            Path(f"{name}.csv").write_text("\n".join(["age,ward,weight,outcome", *patients(name, 200)]))
            Path(f"{name}.yaml").write_text(file_of_guide("site.yaml").replace("patients", name))
        sites = [start([*at(name, command("deploy site .*--serve"))[:3], f"{name}.yaml", "--serve"]) for name in SITES]
        for study in ("study", "private"):
            server = start(command(f"deploy server .*{study}.yaml"))
            printed(command("deploy status"), "approval by north, south, east")
            for name in SITES:
                approve = printed(at(name, command("deploy review")), r"easyfl-ext (.* --approve)")[1]
                assert main(approve.split()) == 0
            assert server.wait(300) == 0
        assert [site.poll() for site in sites] == [None] * 3
    assert easyfl_ext.open_run("kits/server/runs/run").metrics["test/accuracy"] > 85
    assert easyfl_ext.open_run("kits/server/runs/private").summary["privacy"]["epsilon"] <= 4


def test_the_guides_private_study_fits_the_budget_of_its_careful_site():
    Path("careful.yaml").write_text(file_of_guide("careful.yaml"))
    Path("private.yaml").write_text(file_of_guide("private.yaml"))
    conf = SitePolicy("careful.yaml").with_settings(settings_of(easyfl_ext.load_config("private.yaml")))
    assert (conf.privacy.epsilon, conf.privacy.public_statistics, conf.site.min_count) == (4, True, 10)
