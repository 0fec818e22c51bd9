"""Kills runs with SIGKILL at random moments, resumes them, and compares each with an unbroken run.

python -m benchmarks.kills [COUNT]

Every run and every resume is a process of its own. They are forked, so that none waits for torch's import.
"""

import functools
import hashlib
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import easyfl_ext
from benchmarks.bits import ALGORITHMS
from easyfl_ext import registry
from easyfl_ext.config.resolve import read_layers
from easyfl_ext.coordinator.result import stored_model
from easyfl_ext.storage.run_folder import RunFolder

ROUNDS = 6
COMMON = {
    "device": "cpu",
    "server": {"rounds": ROUNDS, "clients_per_round": 3},
    "execution": {"backend": "inline", "threads": 1},
    "checkpoint.every": 2,
    "tracking.log_level": "ERROR",
}
CLASSIFIER = {
    "model": "mlp",
    "model_args": {"hidden": [16], "norm": "batch"},
    "data": {"num_of_clients": 5, "samples_per_client": 40, "image_size": 8},
    "client.batch_size": 8,
}
SPECIAL: dict[str, dict[str, Any]] = {
    "mas": {
        "data": {"num_of_clients": 4, "samples_per_client": 8, "image_size": 8},
        "client.task_str": "dnk",
        "model_args.width": 4,
        "mas.merge_rounds": 3,
    },
    "sgdmf": {"sgdmf": {"noise_seed": 1}},
    **{name: {**CLASSIFIER, "model": "lora_mlp", "data.dataset": "synthetic"} for name in ("ffalora", "fedexlora")},
    "stateful": {**CLASSIFIER, "compression.upload": "topk", "server.dropout_rate": 0.2},
}


class StatefulClient(easyfl_ext.BaseClient):
    """A user's client that keeps an optimiser, a scheduler and its last model, and draws from the global stream."""

    optimizer: Any = None

    def load_optimizer(self, conf: Any) -> Any:
        if self.optimizer is None:
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        return self.optimizer

    def post_train(self) -> None:
        self.scheduler.step()
        self.model.get_parameter("head.bias").data += 0.01 * random.random()
        self.last_model = self.model

    def personalize(self) -> None:
        self.model = getattr(self, "last_model", self.model)


class LoraLinear(nn.Module):
    """A layer with the attributes of PEFT's, whose import would take longer than a run."""

    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base_layer, self.scaling, self.fan_in_fan_out = base.requires_grad_(False), {"own": 2.0}, False
        self.lora_A = nn.ModuleDict({"own": nn.Linear(base.in_features, 1, bias=False)})
        self.lora_B = nn.ModuleDict({"own": nn.Linear(1, base.out_features, bias=False)})

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base_layer(x) + self.scaling["own"] * self.lora_B["own"](self.lora_A["own"](x))


def lora_mlp(spec: easyfl_ext.DataSpec, **arguments: object) -> nn.Module:
    model = registry.models["mlp"](spec, **arguments)
    model.encoder[1] = LoraLinear(model.encoder[1])
    return model


def cases() -> list[str]:
    """Every built-in algorithm that trains, and a user's client."""
    easyfl_ext.register_client(StatefulClient, name="stateful")
    return [*ALGORITHMS, "stateful"]


def config(case: str, folder: Path, *settings: dict[str, Any]) -> dict[str, Any]:
    easyfl_ext.register_model(lora_mlp, name="lora_mlp")
    place = {"algorithm": case, "task_id": folder.name, "tracking.log_dir": str(folder.parent)}
    return read_layers(COMMON, SPECIAL.get(case, CLASSIFIER), place, *settings)


def fingerprint(folder: Path) -> dict[str, Any]:
    """All that must be the same, bit for bit: weights, personal models, figures, and the rounds in TensorBoard."""
    result = easyfl_ext.open_run(folder)
    models = [stored_model(RunFolder.existing(folder))]
    for cid in result.clients:
        with suppress(easyfl_ext.ConfigError):  # Its own parts have never trained.
            models.append(result.client_model(cid))
    tensors = [tensor.numpy().tobytes() for model in models for tensor in model.state_dict().values()]
    # Without purging, TensorBoard's reader would hide a doubled round.
    events = EventAccumulator(str(folder), {"scalars": 0, "images": 0}, purge_orphaned_data=False).Reload()
    return {
        "weights": hashlib.sha256(b"".join(tensors)).hexdigest(),
        "history": [{**row, "round_seconds": None} for row in result.history],
        "summary": {**result.summary, "seconds": None},
        "steps": {tag: [event.step for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]},
        "pictures": {tag: [event.step for event in events.Images(tag)] for tag in events.Tags()["images"]},
    }


def in_child(work: Callable[[], Any], kill_after: float | None = None) -> int | None:
    """Do `work` in a process of its own, and return its exit status."""
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(kill_after)
    child.kill()
    child.join()
    return child.exitcode


def carry_on(case: str, folder: Path, *overrides: str) -> None:
    """Resume, or start again where the kill came before the run had a folder."""
    if (folder / "config.yaml").exists():
        easyfl_ext.resume(folder, list(overrides))
    else:
        easyfl_ext.run(config(case, folder))


def kill_and_resume(case: str, folder: Path, seconds: float, chance: random.Random, on_workers: bool) -> str:
    """Returns where the kill fell. A run that ends before its kill is tried again."""
    while in_child(lambda: easyfl_ext.run(config(case, folder)), chance.uniform(0, seconds)) == 0:
        shutil.rmtree(folder)
    checkpoints = list(folder.glob("checkpoints/*.ckpt"))
    moment = "after a checkpoint" if checkpoints else "before the first checkpoint"
    if list(folder.glob("**/*.partial")):
        moment = "while a file was being replaced"
    elif not (folder / "config.yaml").exists():
        moment = "before the run had a folder"
    overrides = ["execution.backend=process", "execution.workers=1"] if on_workers else []
    in_child(lambda: carry_on(case, folder, *overrides))
    return moment


def main(count: int) -> int:
    torch.set_num_threads(1)
    chance, names = random.Random(), cases()
    moments: Counter[str] = Counter()
    unbroken: dict[str, tuple[float, dict[str, Any]]] = {}
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(count):
            case, folder = names[number % len(names)], Path(scratch, f"killed-{number}")
            if case not in unbroken:
                whole = Path(scratch, case)
                easyfl_ext.run(config(case, whole))
                started = time.monotonic()
                in_child(functools.partial(easyfl_ext.run, config(case, Path(scratch, f"timed-{case}"))))
                unbroken[case] = time.monotonic() - started, fingerprint(whole)
            seconds, expected = unbroken[case]
            moments[kill_and_resume(case, folder, seconds, chance, on_workers=number % 20 == 19)] += 1
            if json.dumps(fingerprint(folder), sort_keys=True) != json.dumps(expected, sort_keys=True):
                failures += 1
                print(f"Kill {number} of {case} ended differently.")
    print(f"{count - failures} of {count} killed runs ended as an unbroken one does. Kills: {dict(moments)}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 100))
