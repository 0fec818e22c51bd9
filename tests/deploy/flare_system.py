"""Starts a provisioned FLARE system, submits a job, kills the server in mid-run, and submits the job again.

It runs in namespaces of its own, in which FLARE sees loopback alone, and whose processes all end with it.
"""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

import psutil
from nvflare.fuel.flare_api.api_spec import NoConnection
from nvflare.fuel.flare_api.flare_api import new_secure_session

SERVER, ADMIN = "localhost", "admin@example.org"


def start(workspace):
    with open(f"{workspace.name}.out", "ab") as out:
        return subprocess.Popen(["bash", workspace / "startup/sub_start.sh", "--once"], stdout=out, stderr=out)


def wait_for(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "FLARE does not get on."
        time.sleep(0.3)
    return found


def submit(system, sites):
    def connect():
        try:
            return new_secure_session(ADMIN, str(system / ADMIN))
        except NoConnection:
            return None

    session = wait_for(connect)
    wait_for(lambda: len(session.get_system_info().client_info) == len(sites))
    return session, session.submit_job(str(Path("job").absolute()))


def has_ended(session, job):
    return session.get_job_meta(job)["status"].startswith("FINISHED")


def main(system, run_dir, *sites):
    system, metrics = Path(system), Path(run_dir, "metrics.jsonl")
    server = start(system / SERVER)
    clients = [start(system / site) for site in sites]
    session, job = submit(system, sites)
    wait_for(lambda: has_ended(session, job) or (metrics.exists() and metrics.read_text().count("\n") >= 2))
    assert not has_ended(session, job), session.get_job_meta(job)
    for process in (*psutil.Process(server.pid).children(recursive=True), server):
        os.kill(process.pid, signal.SIGKILL)
    server.wait()
    session.close()

    start(system / SERVER)
    session, job = submit(system, sites)
    wait_for(lambda: has_ended(session, job))
    assert all(client.poll() is None for client in clients)
    Path("job.json").write_text(json.dumps(session.get_job_meta(job)))
    session.close()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        # An open session's threads would keep the process alive.
        os._exit(1)
