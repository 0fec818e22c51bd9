"""Kills the parties of deployed runs with SIGKILL, starts each again, and compares the run with an unbroken one.

python -m benchmarks.deploy_kills [COUNT]

Masks are on. The victim is the server as often as a site. Each run has two kills in its start, where the keys for masks
are drawn, exchanged and checked. The others follow a random round by a random time. A kill counts only if it finds its
victim alive.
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
from easyfl_ext.types import Tree

ROUNDS, KILLS_IN_A_RUN = 8, 5
#: Once all sites have answered `greet`, they draw and sign their keys. After `describe`, they check each other's.
START = ("greet", "describe")


def outcome(parties: Parties) -> str:
    """The weights, each site's own model, every round's figures and the summary."""
    result = easyfl_ext.open_run(parties.run_dir)
    personal = [easyfl_ext.open_run(parties.kits[site].runs / "run").client_model(site) for site in parties.sites]
    tensors = [own.numpy().tobytes() for model in (result.model, *personal) for own in model.state_dict().values()]
    history = [row | {"round_seconds": None} for row in result.history]
    summary = {**result.summary, "seconds": None}
    return json.dumps([hashlib.sha256(b"".join(tensors)).hexdigest(), history, summary], sort_keys=True)


def answers(parties: Parties, site: str) -> list[Tree]:
    """The whole lines of a site's log of what it has sent."""
    log = parties.kits[site].runs / "sent.jsonl"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def kill_at_random(parties: Parties, count: int, round_seconds: float, chance: random.Random) -> list[tuple[str, str]]:
    """Returns who was killed, and when."""
    victims = []
    rounds = sorted(chance.randint(0, ROUNDS - 1) for _ in range(KILLS_IN_A_RUN - len(START)))

    def has_come(moment: str | int, site: str) -> bool:
        if isinstance(moment, int):
            return parties.rounds_done() >= moment and any(line["step"] == "turn" for line in answers(parties, site))
        return any(line["step"] == moment for line in answers(parties, site))

    moments: list[str | int] = [*START, *rounds]
    for moment in moments[:count]:
        while not all(has_come(moment, site) for site in parties.sites) and parties.processes[SERVER].is_alive():
            time.sleep(0.002)
        time.sleep(chance.uniform(0, 2 * round_seconds if isinstance(moment, int) else 0.01))
        victim = chance.choice([SERVER, chance.choice(parties.sites)])
        if parties.processes[victim].is_alive():
            parties.kill(victim)
            step = answers(parties, parties.sites[0] if victim == SERVER else victim)[-1]["step"]
            victims.append((victim, f"{parties.rounds_done()} rounds" if step in ("turn", "finish") else step))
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
            if not all(any("masked_bytes" in line for line in answers(parties, site)) for site in parties.sites):
                raise RuntimeError(f"The run of {case} had no masks.")
            moments = ", ".join(f"{who} after {moment}" for who, moment in victims)
            print(f"{case}: {'the same' if is_same else 'DIFFERENT'}. Killed: {moments or 'none'}", flush=True)
            killed.update(SERVER if who == SERVER else "site" for who, _ in victims)
            runs, failures = runs + 1, failures + (not is_same)
    print(f"{runs - failures} of {runs} runs ended as an unbroken one does. Kills: {dict(killed)}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 30))
