"""Digests of every algorithm's weights and history on a tiny problem, plain and with each feature.

python -m benchmarks.bits --out before.json        # before a change that should move no bit
python -m benchmarks.bits --against before.json    # after it; exits with 1 if a case differs

`--only REGEX` takes the cases whose name, as in `fedprox/median`, matches. A record holds for one machine.
"""

import argparse
import functools
import hashlib
import json
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

import easyfl_ext
from easyfl_ext import DataSpec, FederatedTensorDataset, registry
from easyfl_ext.algorithms.sgdmf.dataset import divide_ratings, generate_ratings

Settings = dict[str, Any]

#: These fit a table and train nothing, so the problems here are not for them.
STATISTICS = ("describe", "glm", "cox")
ALGORITHMS = [name for name in registry.algorithms if name not in STATISTICS]
SIZES = {"a": 8, "b": 12, "c": 6, "d": 10, "e": 8}
COMMON: Settings = {
    "device": "cpu",
    "server.rounds": 2,
    "server.clients_per_round": 4,
    "client.batch_size": 6,
    "execution.backend": "inline",
    "execution.threads": 1,
    "tracking.log_level": "ERROR",
    "tracking.sinks": [],
}
PROBLEMS: dict[str, Settings] = {
    "vectors": {"data.dataset": "tiny_vectors", "model": "mlp", "model_args.hidden": [8]},
    "images": {"data.dataset": "tiny_images", "model": "tiny_conv"},
    "tasks": {"data.dataset": "tiny_tasks", "model": "multitask", "model_args.width": 4},
    "task_images": {"data.dataset": "tiny_task_images", "model": "tiny_conv"},
    "lora": {"data.dataset": "tiny_vectors", "model": "tiny_lora"},
    "ratings": {"data.dataset": "tiny_ratings", "data.num_of_clients": len(SIZES)},
}
USUAL_PROBLEM = {"mas": "tasks", "sgdmf": "ratings", "ffalora": "lora", "fedexlora": "lora"}
#: What makes an algorithm cheap, or repeatable.
OPTIONS: dict[str, Settings] = {
    "fedbabu": {"fedbabu.personal_epoch": 1},
    "feddf": {"feddf.steps": 2, "feddf.check_every": 1},
    "pfedme": {"pfedme.personal_steps": 2},
    "mas": {"mas.merge_rounds": 1},
    "sgdmf": {"sgdmf.noise_seed": 1, "sgdmf.require_guarantee": False, "privacy.log_raw_figures": True},
}
CLIPPED: Settings = {"privacy.clip_norm": 0.1, "privacy.epsilon": None, "privacy.noise_seed": 1}
NOISY: Settings = CLIPPED | {"privacy.epsilon": 8.0}
FEATURES: dict[str, Settings] = {
    "plain": {},
    "client_privacy": NOISY,
    "sample_privacy": NOISY | {"privacy.unit": "sample", "privacy.log_raw_figures": True},
    "no_noise": CLIPPED | {"privacy.log_raw_figures": True},
    "lone_attack": {"attack.type": "noise", "attack.share": 0.4},
    "colluding_attack": {"attack.type": "ipm", "attack.share": 0.4},
    "poisoning_attack": {"attack.type": "label_flip", "attack.share": 0.4},
    "clock": {"clock.speeds": "lognormal"},
    "deadline": {"clock.deadline": 0.3, "clock.over_selection": 1.25},
    "codec": {"compression.upload": "topk", "compression.ratio": 0.3},
    "clip_norm": {"server.clip_norm": 0.01},
    "median": {"server.aggregation_strategy": "median"},
    "dropout": {"server.dropout_rate": 0.3},
    "client_mixin": {"client.mixins": ["fedprox"]},
    "server_mixin": {"server.mixins": ["fedavgm"]},
    "batched": {"execution.batched": True},
    "unbatched": {"execution.batched": False},
    "test_in_client": {"test_mode": "test_in_client", "client.local_test": True},
}
#: Features that meet the algorithms as one above does, and so run under a few of them.
FURTHER_FEATURES: dict[str, Settings] = {
    "adaptive_clipping": NOISY | {"privacy.clip_quantile": 0.5, "privacy.count_noise": 5.0},
    "private_attacked": NOISY | FEATURES["colluding_attack"],
    "private_codec": NOISY | FEATURES["codec"],
    "private_clock": NOISY | FEATURES["clock"],
    "sample_private_median": FEATURES["sample_privacy"] | FEATURES["median"],
    "defended": FEATURES["colluding_attack"] | FEATURES["codec"] | FEATURES["clip_norm"] | FEATURES["median"],
    "late_attack": FEATURES["deadline"] | FEATURES["colluding_attack"],
    "absences": {"clock.away_share": 0.3, "clock.period": 1.0},
    "nnm": {"server.mixing": "nnm", "server.hostile_share": 0.25},
    "adam": {"client.optimizer.type": "Adam", "client.optimizer.lr_type": "cosine", "client.clip_grad": 0.5},
    **{name: {"attack.type": name, "attack.share": 0.4} for name in ("alie", "sign_flip")},
    **{name: {"compression.upload": name} for name in ("fp16", "int8")},
    **{
        name: {"server.aggregation_strategy": name}
        for name in ("equal", "trimmed_mean", "krum", "multi_krum", "geometric_median", "centered_clipping")
    },
}


class TinyConv(nn.Module):
    def __init__(self, spec: DataSpec, norm: bool = False) -> None:
        super().__init__()
        middle = [nn.BatchNorm2d(8)] * norm
        self.encoder = nn.Sequential(nn.Conv2d(3, 8, 3), *middle, nn.ReLU(), nn.Conv2d(8, 8, 3), nn.MaxPool2d(4))
        self.encoder.append(nn.Flatten())
        heads = {task: nn.Linear(8, shape[0]) for task, shape in spec.outputs.items()}
        if "" in heads:
            self.head = heads[""]
        else:
            self.decoders = nn.ModuleDict(heads)

    def forward(self, x: torch.Tensor) -> torch.Tensor | dict[str, torch.Tensor]:
        features = self.encoder(x)
        if hasattr(self, "head"):
            return self.head(features)
        return {task: decoder(features) for task, decoder in self.decoders.items()}


def tiny_lora() -> nn.Module:
    import peft

    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    return peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0", "2"]), model)


def split(shape: tuple[int, ...], has_tasks: bool, seed: int) -> FederatedTensorDataset:
    generator, clients = torch.Generator().manual_seed(seed), {}
    for cid, size in SIZES.items():
        x = torch.randn(size, *shape, generator=generator)
        flat = x.flatten(1)
        tasks = {"p": flat[:, :2].tanh(), "q": flat[:, 2:4] / 2, "r": flat[:, :2] / 2}
        clients[cid] = {"x": x, "y": tasks if has_tasks else flat[:, :3].argmax(1)}
    return FederatedTensorDataset(clients)


def register_problems() -> None:
    easyfl_ext.register_model(TinyConv, name="tiny_conv")
    easyfl_ext.register_model(tiny_lora, name="tiny_lora")
    for name in ("vectors", "images", "tasks", "task_images"):
        shape = (3, 8, 8) if "images" in name else (4,)
        train, test = (split(shape, "task" in name, seed) for seed in (0, 1))
        easyfl_ext.register_dataset(train, test, name=f"tiny_{name}")
    easyfl_ext.register_dataset(functools.partial(divide_ratings, generate_ratings(20, 20, 200)), name="tiny_ratings")


def settings_of(algorithm: str, problem: str = "") -> Settings:
    """A run of that algorithm, by default on its usual problem. It needs `register_problems`."""
    problem = problem or USUAL_PROBLEM.get(algorithm, "vectors")
    settings = {"algorithm": algorithm, **COMMON, **PROBLEMS[problem], **OPTIONS.get(algorithm, {})}
    if algorithm == "fedbn" and problem not in ("lora", "ratings"):
        settings["model_args.norm"] = True if "images" in problem else "batch"
    return settings


def cases() -> Iterator[tuple[str, Settings]]:
    for algorithm in ALGORITHMS:
        features = FEATURES | (FURTHER_FEATURES if algorithm in ("fedavg", "fedbuff", "scaffold", "mas") else {})
        for name, feature in features.items():
            yield f"{algorithm}/{name}", settings_of(algorithm) | feature
        if algorithm not in USUAL_PROBLEM or algorithm == "mas":
            images = settings_of(algorithm, "task_images" if algorithm == "mas" else "images")
            yield f"{algorithm}/conv", images | FEATURES["unbatched"]
            yield f"{algorithm}/conv_batched", images | FEATURES["batched"]
    for weighting in ("fixed", "gradnorm", "uncertainty", "pcgrad"):
        for algorithm in ("fedavg", "mas"):
            yield f"{algorithm}/{weighting}", settings_of(algorithm, "tasks") | {"client.task_weighting": weighting}
    yield "fedavg/backdoor", settings_of("fedavg", "images") | {"attack.type": "backdoor", "attack.share": 0.4}


def digest(value: object) -> str:
    def plain(tensor: torch.Tensor) -> list[object]:
        return [str(tensor.dtype), tensor.tolist()]

    return hashlib.sha256(json.dumps(value, sort_keys=True, default=plain).encode()).hexdigest()[:16]


def bits_of(result: easyfl_ext.RunResult) -> dict[str, str]:
    """Digests of the stored weights, of each client's personal model, and of the history without wall times."""
    personal = {}
    for cid in result.clients:
        try:
            personal[cid] = result.client_model(cid).state_dict()
        except easyfl_ext.ConfigError:  # It never trained its personal parts.
            continue
    history = [{tag: value for tag, value in row.items() if tag != "round_seconds"} for row in result.history]
    weights = load_file(result.run_dir / "model.safetensors")
    return {"weights": digest(weights), "personal": digest(personal), "history": digest(history)}


def outcome(settings: Settings) -> dict[str, str]:
    """The run's bits, or why it was `refused` before training, or why it `failed` later."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            return bits_of(easyfl_ext.run(settings | {"tracking.log_dir": folder, "task_id": "run"}))
        except Exception as error:
            is_refusal = isinstance(error, easyfl_ext.EasyFLError) and not Path(folder, "run").exists()
            return {"refused" if is_refusal else "failed": f"{type(error).__name__}: {error}"}


def difference(before: dict[str, str], now: dict[str, str]) -> str:
    """Nothing where both have the same bits, or both were stopped alike in whatever words."""
    for stop in ("refused", "failed"):
        if stop in now:
            return "" if stop in before else f"newly {stop}{' (it failed)' * ('failed' in before)}: {now[stop]}"
    if "weights" not in before:
        return "newly accepted, after " + "".join(before.values())
    changed = [part for part in now if now[part] != before[part]]
    return f"bits changed: {', '.join(changed)}" if changed else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, help="the record to write")
    parser.add_argument("--against", type=Path, help="an earlier record")
    parser.add_argument("--only", default="", metavar="REGEX")
    arguments = parser.parse_args()
    before = json.loads(arguments.against.read_text()) if arguments.against else {}
    warnings.simplefilter("ignore")
    register_problems()

    record, differing = {}, 0
    for name, settings in cases():
        if re.search(arguments.only, name):
            record[name] = outcome(settings)
            if name in before and (text := difference(before[name], record[name])):
                differing += 1
                print(f"{name}: {text}", flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps(record, indent=1))
    counts = {kind: sum(kind in one for one in record.values()) for kind in ("weights", "refused", "failed")}
    print("{weights} ran, {refused} were refused, {failed} failed,".format(**counts), "in", easyfl_ext.__path__[0])
    if arguments.against:
        print(f"{differing} of {len(record.keys() & before.keys())} cases differ.")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
