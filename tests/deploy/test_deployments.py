"""Whole deployments, with a process for each party and TLS between them."""

import os
import pickle
import shutil
import sys
from pathlib import Path

import psutil
import pytest
import yaml

pytest.importorskip("cryptography")

import easyfl_ext
from benchmarks.deploy_parties import CASES, OWN_CLIENT, Parties, config, start_command
from easyfl_ext import load_config
from easyfl_ext.cli import main
from easyfl_ext.config.migration import migrated
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.deploy.handshake import settings_of
from easyfl_ext.deploy.kits import Plan, make_kits, read_settings
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.network.server_end import ServerEnd
from easyfl_ext.deploy.protocol import ALLOWANCE, ServerRequest, SiteAnswer, Terms, pack, unpack
from easyfl_ext.deploy.server import serve
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.version import begun_in
from tests.deploy.in_process import UNMASKED, InProcess
from tests.support import REPOSITORY, assert_identical, assert_same_run, has_ended, wait_until

#: More rounds than a run gets through before its kill.
ENDLESS = 100_000
CONSENT = {"site.shares_updates": True}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY))


def wait_for_rounds(parties, more):
    wanted = parties.rounds_done() + more
    wait_until(lambda: parties.rounds_done() >= wanted, 300)


def assert_as_simulated(run_dir, kits, conf):
    is_masked = yaml.safe_load((run_dir / "config.yaml").read_text())["server"]["secure_aggregation"]
    expected = easyfl_ext.run(
        read_layers(conf, {"execution.backend": "inline", "server.secure_aggregation": is_masked})
    )
    assert is_masked == (len(expected.clients) >= 3)
    assert_same_run(easyfl_ext.open_run(run_dir), expected, personal=False)
    for cid in expected.clients:
        own = easyfl_ext.open_run(kits / cid / "runs" / run_dir.name)
        assert_identical(own.client_model(cid), expected.client_model(cid))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_three_sites_give_the_simulations_bits(case, tmp_path):
    with Parties(tmp_path / "kits", config(case), [OWN_CLIENT]) as parties:
        parties.start()
        parties.wait()
    assert_as_simulated(parties.run_dir, tmp_path / "kits", config(case))


@pytest.mark.slow
def test_killed_parties_go_on_and_a_moved_kit_resumes(tmp_path):
    with Parties(tmp_path / "kits", config("feddyn", {"server.rounds": ENDLESS, "checkpoint.every": 2})) as parties:
        parties.start()
        for victim in (parties.sites[0], "server"):
            wait_for_rounds(parties, 3)
            parties.kill(victim)
            parties.start(victim)
        wait_for_rounds(parties, 1)
        parties.kill("server")
        rounds = parties.rounds_done() + 2
        run_dir = Path(shutil.move(parties.kits["server"].path, tmp_path / "moved"), "runs/run")
        assert main(["resume", str(run_dir), f"server.rounds={rounds}"]) == 0
        parties.wait(*parties.sites)
        # A finished run gets more rounds.
        parties.start(*parties.sites)
        assert main(["resume", str(run_dir), f"server.rounds={rounds + 1}"]) == 0
        parties.wait(*parties.sites)
    assert_as_simulated(run_dir, tmp_path / "kits", config("feddyn", {"server.rounds": rounds + 1}))


@pytest.mark.slow
def test_a_killed_local_run_leaves_no_process_and_resumes(tmp_path):
    two = {"data.num_of_clients": 2, "server.clients_per_round": 2, **CONSENT}
    Path("local.yaml").write_text(yaml.safe_dump(config("own", two)))
    flags, run_dir = ["--import", str(OWN_CLIENT)], tmp_path / "runs/tried"
    words = ["deploy", "local", *flags, "local.yaml", "task_id=tried", f"server.rounds={ENDLESS}", "checkpoint.every=1"]
    server = start_command(words, tmp_path / "console.log")
    try:
        wait_until(lambda: list(run_dir.glob("checkpoints/*.ckpt")) or not server.is_alive(), 300)
        sites = psutil.Process(server.pid).children(recursive=True)
        assert all(own.laddr.ip.endswith("127.0.0.1") for own in psutil.Process(server.pid).net_connections())
        assert not any(own.status == psutil.CONN_LISTEN for site in sites for own in site.net_connections())
    finally:
        server.kill()
        server.join()
    assert len(sites) == 2
    wait_until(lambda: all(map(has_ended, sites)))

    rounds = len((run_dir / "metrics.jsonl").read_text().splitlines()) + 2
    assert main(["resume", *flags, str(run_dir), f"server.rounds={rounds}"]) == 0
    assert not [child for child in psutil.Process().children() if "deploy" in child.cmdline()]
    assert_as_simulated(run_dir, run_dir / "kits", config("own", two, {"server.rounds": rounds}))


def test_what_cannot_be_deployed_leaves_nothing_behind(capsys):
    assert main(["deploy", "local", "algorithm=centralized"]) == 2
    assert "needs the simulator" in capsys.readouterr().err and not Path("runs").exists()
    Path("runs/mine/kits").mkdir(parents=True)
    assert main(["deploy", "local", "task_id=mine"]) == 2
    assert "never overwritten" in capsys.readouterr().err and Path("runs/mine/kits").exists()


def test_a_local_site_that_cannot_start_ends_the_run_with_its_words(capsys, monkeypatch):
    Path("python").write_text("#!/bin/sh\necho Error: no such data; exit 2")
    Path("python").chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(Path("python").absolute()))
    assert main(["deploy", "local", "data.num_of_clients=1", "data.image_size=4"]) == 2
    assert "exited with status 2.\n  Error: no such data" in capsys.readouterr().err and not os.listdir("runs")


HOSTILE = """
from easyfl_ext import messages
from easyfl_ext.deploy.protocol import SiteAnswer, pack, unpack
from easyfl_ext.deploy.site import Site

honest = Site.handle

def handle(self, request):
    answer, message = unpack(SiteAnswer, payload := honest(self, request))
    if not message or not (reply := messages.decode(message)).update:
        return payload
    {change}
    return pack(answer, messages.encode(reply))

Site.handle = handle
"""
CHANGES = ["return payload + bytes(2**21)", "reply.update['head.bias'] = reply.update['head.bias'][:1]"]


class Code:
    def __reduce__(self):
        return open, (os.path.abspath("ran"), "w")


@pytest.mark.slow
def test_strangers_code_paths_and_bad_replies_are_refused_and_the_run_goes_on(tmp_path):
    four = {"data.num_of_clients": 4, "server.clients_per_round": 4, "server.reply_limit_mb": 1}
    conf = config("fedavg", four, CONSENT, UNMASKED)
    with Parties(tmp_path / "kits", conf) as parties:
        large, misshapen, honest, copied = parties.sites
        for name, change in zip((large, misshapen), CHANGES, strict=True):
            (file := tmp_path / f"{name}.py").write_text(HOSTILE.format(change=change))
            parties.imports[name].append(file)
        parties.start(large, misshapen, honest)

        # A server with the right certificate and the wrong intentions.
        def greeting(settings):
            return pack(ServerRequest("greet", Terms("1", "run", settings)))

        turn = pack(ServerRequest("turn", Terms("1", "other", settings_of(load_config(conf)))), pickle.dumps(Code()))
        with ServerEnd(parties.kits["server"]) as link:
            for request, reason in [
                (pickle.dumps(Code()), "does not begin with a header"),
                (turn, "message"),
                (greeting({"data": {"root": str(tmp_path)}}), "it sets data.root"),
                (greeting({"model": "hf", "model_args": {"name": "other/code"}}), "it sets model"),
            ]:
                answer = unpack(SiteAnswer, link.ask({honest: request}, 120, ALLOWANCE)[honest])[0]
                assert answer.status == "refused" and reason in answer.reason
        assert not Path("ran").exists()

        # A site of another federation, which has the name of one of ours and trusts our server.
        ours, plan = parties.kits[copied], read_settings(Plan, parties.kits["server"].settings)
        parties.kits[copied] = theirs = make_kits(plan, tmp_path / "theirs")[copied]
        shutil.copy(ours.root, theirs.root)
        shutil.copy(ours.path / "config.yaml", theirs.path)
        parties.start("server", copied)
        wait_until(lambda: "did not let this site in" in parties.console(copied))
        parties.kill(copied)
        assert not (theirs.runs / "sent.jsonl").exists()
        parties.kits[copied] = ours
        parties.start(copied)
        parties.wait()

    log = (parties.run_dir / "run.log").read_text()
    assert f"Refused the answer of site {large}: it has" in log
    assert f"site '{misshapen}' is refused: its tensors are not the model's" in log

    def lose_theirs(call, handle):
        return None if call.trains(large) or call.trains(misshapen) else handle(call.payload)

    without_them = serve(conf, InProcess(local_sites(conf), lose_theirs), Path("without"))
    assert_identical(easyfl_ext.open_run(parties.run_dir), without_them)


def test_the_sites_of_an_earlier_local_run_leave_its_own_sections_to_its_classes():
    easyfl_ext.register_client(type("Own", (easyfl_ext.BaseClient,), {"__module__": __name__}))
    stored = {"own_sections": ["clock"], "clock": {"mine": 3}, "data": {"num_of_clients": 1, "samples_per_client": 8}}
    with begun_in(2):
        (own,) = local_sites(migrated(stored, has_own_classes=True)).values()
    site = SitePolicy(own)
    with begun_in(2):
        conf = site.with_settings({"algorithm": "fedavg", "own_sections": ["clock"]})
    assert conf.clock == {"mine": 3} and "clock" in conf.passed_on
