"""The guide's job, in FLARE's simulator and on a provisioned system."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

pytest.importorskip("nvflare")

import easyfl_ext
from easyfl_ext.cli import main
from easyfl_ext.config.resolve import read_layers
from tests.deploy.flare_system import ADMIN, SERVER
from tests.docs.test_docs import assert_printed
from tests.support import REPOSITORY, assert_identical

GUIDE = (REPOSITORY / "docs/guides/flare.md").read_text(encoding="utf-8")
SITES = ("east", "north", "south")
#: FLARE listens on every interface, and leaves processes behind.
ALONE = ["unshare", "--net", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
ALONE += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]
THREADS = {"execution": {"threads": 1}}
OWN_MODEL = """
import easyfl_ext, torch

@easyfl_ext.register_model(name="line")
def line(spec):
    return torch.nn.Linear(spec.input_shape[0], spec.num_classes)
"""


def command(start):
    return shlex.split(re.search(rf"^(?:easyfl-ext|nvflare) ({start}.*)", GUIDE, re.MULTILINE)[1])


def file_of_guide(name):
    return re.search(rf"^# {name}\n(.*?)^```", GUIDE, re.MULTILINE | re.DOTALL)[1]


def write_job(*overrides):
    Path("study.yaml").write_text(file_of_guide("study.yaml"))
    return main([*command("deploy flare-job"), *overrides])


def write_party(name, local, *changes):
    """The guide's file, with a folder of this party's own for /srv."""
    home = Path(name).absolute()
    conf = yaml.safe_load(file_of_guide("server.yaml" if name == "server" else "north.yaml").replace("/srv", str(home)))
    (local / "easyfl_ext").mkdir(parents=True, exist_ok=True)
    (local / f"easyfl_ext/{name}.yaml").write_text(yaml.safe_dump(read_layers(conf, THREADS, *changes)))


def write_patients():
    """Of categories alone, as pooled means may differ from those of one table in their last digits."""
    Path("together").mkdir()
    for seed, site in enumerate(SITES):
        wards = np.random.default_rng(seed).choice(["a", "b", "c"], 50 + 10 * seed)
        rows = [f"{ward},{'ill' if ward == 'a' or row % 7 == 0 else 'well'}" for row, ward in enumerate(wards)]
        Path(site).mkdir()
        for file in (f"{site}/patients.csv", f"together/{site}.csv"):
            Path(file).write_text("\n".join(["ward,outcome", *rows]))


def run_alone(*words, meanwhile=lambda: None):
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), "PATH": path}
    with (
        open("console", "w") as out,
        subprocess.Popen([*ALONE, *words], env=environment, stdout=out, stderr=out) as job,
    ):
        try:
            end = time.monotonic() + 500
            while job.poll() is None and time.monotonic() < end:
                meanwhile()
                time.sleep(0.3)
        finally:
            job.kill()
    assert job.returncode == 0, Path("console").read_text()[-6000:]


def assert_as_simulated(*overrides):
    data = {"dataset": "table", "root": "together", "targets": ["outcome"]}
    as_deployed = {"execution.batched": False, "execution.backend": "inline", "site.min_count": 5}
    conf = read_layers("study.yaml", list(overrides), THREADS, as_deployed, {"data": data})
    simulated = easyfl_ext.run(read_layers(conf, {"server.secure_aggregation": True}))
    assert "The sites mask what they send" in Path("server/studies/outcome/run.log").read_text()
    for party in ("server", *SITES):
        assert_identical(easyfl_ext.load_model(f"{party}/studies/outcome"), simulated)


@pytest.mark.slow
def test_in_flares_simulator_with_a_model_of_the_users_and_a_site_that_reviews(capsys):
    def review():
        if not approved and Path("north/studies/sent.jsonl").exists():
            assert main(["deploy", "review", "north/studies"]) == 0
            approved.extend(re.search(r"easyfl-ext (.* --approve)", capsys.readouterr().out)[1].split())
            assert not Path("north/studies/outcome").exists() and main(approved) == 0

    approved, local = [], Path("workspace/local")
    (local / "custom").mkdir(parents=True)
    (local / "custom/own_model.py").write_text(OWN_MODEL)
    write_patients()
    assert write_job("server.rounds=2") == 0
    Path("federation.yaml").write_text(f"host: localhost\nsites: {list(SITES)}")
    assert main(["deploy", "init", "federation.yaml"]) == 0
    own = {"model": "line", "flare": {"imports": ["own_model"]}}
    write_party("server", local, own)
    for site in SITES:
        approval = {"site.approval": "manual" if site == "north" else "auto"}
        write_party(site, local, own, approval, {"flare": {"kit": str(Path("kits", site).absolute())}})
    (local / "resources.json").write_text(re.search(r"```json\n(.*?)```", GUIDE, re.DOTALL)[1])
    run_alone("nvflare", *command("simulator"), meanwhile=review)
    assert approved
    exec(OWN_MODEL, {})
    assert_as_simulated("server.rounds=2", "model=line")


@pytest.mark.slow
def test_on_a_provisioned_system_whose_server_is_killed(capsys):
    write_patients()
    assert write_job() == 0
    at_server, at_site = re.findall(r'"(.*)"', capsys.readouterr().out)
    parties = [{"name": SERVER, "type": "server", "fed_learn_port": 8002}]
    parties += [{"name": ADMIN, "type": "admin", "role": "lead"}, *({"name": site, "type": "client"} for site in SITES)]
    builders = ["workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder"]
    project = {"api_version": 3, "name": "hospitals", "participants": [party | {"org": "care"} for party in parties]}
    project["builders"] = [
        {"path": f"nvflare.lighter.impl.{name}"} for name in (*builders, "signature.SignatureBuilder")
    ]
    Path("project.yml").write_text(yaml.safe_dump(project))
    run_alone("nvflare", "provision", "-p", "project.yml", "-w", "provisioned")
    system = Path("provisioned/hospitals/prod_00").absolute()
    for name in ("server", *SITES):
        write_party(name, local := system / (SERVER if name == "server" else name) / "local")
        usual = (local / "resources.json.default").read_text()
        resources = json.loads(usual.replace("/tmp/nvflare", str(Path("stores").absolute())))
        resources["class_allow_list"].append(at_server if name == "server" else at_site)
        (local / "resources.json").write_text(json.dumps(resources))

    run_alone(sys.executable, "-m", "tests.deploy.flare_system", system, "server/studies/outcome", *SITES)
    job = json.loads(Path("job.json").read_text())
    assert job["status"] == "FINISHED:COMPLETED" and not job.get("byoc")
    assert re.search(r"Resuming from round [1-9]\.", Path("server/studies/outcome/run.log").read_text())
    assert_as_simulated()
    assert "training samples" in Path("north/studies/site.log").read_text()
    logs = [file.read_text() for file in (system / "north").rglob("log.txt")]
    assert len(logs) > 1 and not any("training samples" in log for log in logs)


def test_the_job_is_what_the_guide_shows_and_holds_no_code(capsys):
    assert write_job() == 0 and write_job("server.rounds=20") == 0
    assert_printed(re.search(r"```text\n(.*?)```", GUIDE, re.DOTALL)[1], capsys.readouterr().out)
    assert {file.suffix for file in Path("job").rglob("*") if file.is_file()} == {".json", ".yaml"}
    Path("job/site/custom").mkdir()
    Path("job/site/custom/left.py").touch()
    assert write_job() == 2 and "left.py would travel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("task_id=../other", "names the job"),
        ("tracking.log_dir=/srv", "cannot set tracking.log_dir"),
        ("model_args.width=${oc.env:HOME}", "cannot call a resolver"),
        ("--sites north,north", "each of FLARE's clients once"),
        ("--sites north,server", "each of FLARE's clients once"),
        ("server.min_sites=4 server.secure_aggregation=false", "there are 3 sites"),
    ],
)
def test_a_bad_study_makes_no_job(words, complaint, capsys):
    assert write_job(*words.split()) == 2
    assert complaint in capsys.readouterr().err and not Path("job").exists()
