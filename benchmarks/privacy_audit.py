"""An audit of client-level privacy by canary clients: python -m benchmarks.privacy_audit

Each canary's one sample moves its own weight of a linear model, by far more than the clipping allows. A coin decides
whether it holds that sample or nothing. An attacker who sees the final model guesses each coin from that weight. The
weights and their noise are independent, so every canary is a trial of its own, and the guesses' errors bound epsilon
from below (Kairouz et al., 2015, arXiv 1311.0776). The run is also audited with parts of it broken on purpose.
"""

import argparse
import math
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import beta
from torch import nn

import easyfl_ext
from easyfl_ext.privacy import gaussian, streams
from easyfl_ext.privacy.transforms import PrivateClipping
from easyfl_ext.tracking.console import table

EPSILON, DELTA, CLIP_NORM, ROUNDS, RATE, CONFIDENCE = 1.0, 1e-5, 0.01, 4, 0.5, 0.95


def _weakened(share: float) -> AbstractContextManager[object]:
    return patch.object(gaussian, "noise_like", lambda like, std, stream: streams.noise_like(like, share * std, stream))


CASES: dict[str, Callable[[], AbstractContextManager[object]]] = {
    "as it is": nullcontext,
    "a fifth of the noise": lambda: _weakened(0.2),
    "no noise": lambda: _weakened(0.0),
    "no clipping": lambda: patch.object(
        PrivateClipping, "limit", property(lambda _: math.inf, lambda *_: None), create=True
    ),
}


def train(is_in: NDArray[np.bool_], settings: dict[str, object]) -> tuple[NDArray[np.float32], float]:
    """Each canary's weight in the final model, and the epsilon that the run reports."""
    count = len(is_in)
    samples = torch.eye(count)
    data = {
        str(place): {"x": samples[place : place + held], "y": torch.ones(held, dtype=torch.long)}
        for place, held in enumerate(is_in.astype(int).tolist())
    }
    model = nn.Linear(count, 2, bias=False)
    nn.init.zeros_(model.weight)
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(easyfl_ext.FederatedTensorDataset(data), None)
    result = easyfl_ext.run(
        {
            "privacy": {"epsilon": EPSILON, "delta": DELTA, "clip_norm": CLIP_NORM},
            "server": {"rounds": ROUNDS, "clients_per_round": round(RATE * count)},
            "client.optimizer": {"lr": 1.0, "momentum": 0.0},
            "execution": {"backend": "inline", "threads": 1},
            "tracking.log_level": "ERROR",
            **settings,
        }
    )
    weight = result.model.state_dict()["weight"]
    return (weight[1] - weight[0]).numpy(), result.summary["privacy"]["epsilon"]


def bound_at(threshold: float, scores: NDArray[np.float32], is_in: NDArray[np.bool_]) -> float:
    """From hit rate <= e^epsilon * false alarms + delta, with a Clopper-Pearson limit on each of the two."""
    hits, alarms = (int((scores[side] > threshold).sum()) for side in (is_in, ~is_in))
    doubt = (1 - CONFIDENCE) / 2
    least = beta.ppf(doubt, hits, is_in.sum() - hits + 1) if hits else 0.0
    most = beta.ppf(1 - doubt, alarms + 1, (~is_in).sum() - alarms) if alarms < (~is_in).sum() else 1.0
    return math.log(max((least - DELTA) / most, 1.0))


def lower_bound(scores: NDArray[np.float32], is_in: NDArray[np.bool_]) -> float:
    """A quarter of the canaries choose the threshold, and only the others are counted."""
    cut = len(scores) // 4
    thresholds = np.quantile(scores[:cut], np.linspace(0, 1, 101))
    best = max(thresholds, key=lambda threshold: bound_at(threshold, scores[:cut], is_in[:cut]))
    return bound_at(best, scores[cut:], is_in[cut:])


def audit(canaries: int, settings: dict[str, object]) -> dict[str, tuple[float, float]]:
    """By case, the lower bound and the reported epsilon."""
    is_in, found = np.random.default_rng(0).random(canaries) < 0.5, {}
    for name, broken in CASES.items():
        with broken():
            scores, reported = train(is_in, settings)
        found[name] = lower_bound(scores, is_in), reported
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description="Audit client-level privacy with canary clients.")
    parser.add_argument("--canaries", type=int, default=4000)
    with tempfile.TemporaryDirectory() as folder:
        found = audit(parser.parse_args().canaries, {"tracking.log_dir": folder})
    rows = [
        [name, reported, bound, "caught" if bound > reported else "passes"] for name, (bound, reported) in found.items()
    ]
    print(table(["mechanism", "reported epsilon", f"lower bound at {CONFIDENCE:.0%}", "verdict"], rows))
    if [row[-1] for row in rows] != ["passes"] + ["caught"] * (len(rows) - 1):
        raise SystemExit("The audit did not tell the sound mechanism from the broken ones.")


if __name__ == "__main__":
    main()
