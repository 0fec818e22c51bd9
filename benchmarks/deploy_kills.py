"""Kills the parties of deployed runs with SIGKILL, starts each again, and compares the run with an unbroken one.

python -m benchmarks.deploy_kills [COUNT]

The victim is the server as often as a site. A kill follows a random round by a random time, and counts only if it
finds its victim alive.
"""

import hashlib
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import easyfl_ext
from benchmarks.deploy_parties import CASES, OWN_CLIENT, SERVER, Parties, config
from easyfl_ext.storage.run_folder import RunFolder

ROUNDS, KILLS_IN_A_RUN = 12, 5


def outcome(parties: Parties) -> str:
    """The weights, each site's own model, every round's figures and the summary."""
    result = easyfl_ext.open_run(parties.run_dir)
    personal = [easyfl_ext.open_run(parties.kits[site].runs / "run").client_model(site) for site in parties.sites]
    tensors = [own.numpy().tobytes() for model in (result.model, *personal) for own in model.state_dict().values()]
    history = [row | {"round_seconds": None} for row in result.history]
    summary = {**result.summary, "seconds": None}
    return json.dumps([hashlib.sha256(b"".join(tensors)).hexdigest(), history, summary], sort_keys=True)


def kill_at_random(parties: Parties, count: int, round_seconds: float, chance: random.Random) -> list[tuple[str, int]]:
    """Returns who was killed, and after how many rounds."""
    victims = []
    for rounds in sorted(chance.randint(0, ROUNDS) for _ in range(count)):
        while parties.rounds_done() < rounds and parties.processes[SERVER].is_alive():
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 2 * round_seconds))
        victim = chance.choice([SERVER, chance.choice(parties.sites)])
        if parties.processes[victim].is_alive():
            parties.kill(victim)
            victims.append(("server" if victim == SERVER else "site", parties.rounds_done()))
            parties.start(victim)
    return victims


def main(count: int) -> int:
    chance, cases = random.Random(), list(CASES)
    killed: Counter[str] = Counter()
    unbroken: dict[str, tuple[float, str]] = {}
    runs = failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        while (left := count - killed.total()) > 0:
            case = cases[runs % len(cases)]
            conf = config(case, {"server.rounds": ROUNDS, "checkpoint.every": 1 + runs % 3})
            if case not in unbroken:
                with Parties(Path(scratch, case), conf, [OWN_CLIENT]) as parties:
                    parties.start()
                    parties.wait()
                seconds = [row["round_seconds"] for row in RunFolder(parties.run_dir).read_history()]
                unbroken[case] = sum(seconds) / len(seconds), outcome(parties)
            round_seconds, expected = unbroken[case]
            with Parties(Path(scratch, f"killed-{runs}"), conf, [OWN_CLIENT]) as parties:
                parties.start()
                victims = kill_at_random(parties, min(left, KILLS_IN_A_RUN), round_seconds, chance)
                parties.wait(SERVER)
            is_same = outcome(parties) == expected
            moments = ", ".join(f"{who} after {rounds}" for who, rounds in victims)
            print(f"{case}: {'the same' if is_same else 'DIFFERENT'}. Killed: {moments or 'none'}", flush=True)
            killed.update(who for who, _ in victims)
            runs, failures = runs + 1, failures + (not is_same)
    print(f"{runs - failures} of {runs} runs ended as an unbroken one does. Kills: {dict(killed)}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 30))
