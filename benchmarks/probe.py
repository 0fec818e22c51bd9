"""A linear probe on timm/resnet18.a1_in1k, on a part of Fashion-MNIST that five clients share.

    python -m benchmarks.probe accuracy   # beside scikit-learn's logistic regression on timm's own features
    python -m benchmarks.probe speed      # a round on kept features, and one with the encoder

A number after that is the images' size: 96 by default, where the model's own is 224.
"""

import itertools
import logging
import statistics
import sys
import tempfile
from typing import Any

import timm
import torch
from sklearn.linear_model import LogisticRegressionCV

import easyfl_ext
from easyfl_ext.datasets.readers.vision_files import read_images

NAME = "timm/resnet18.a1_in1k"
FEDERATION = {"data.num_of_clients": 5, "server.clients_per_round": 5, "client.batch_size": 32}
QUIET = {"execution.threads": 1, "execution.backend": "inline", "tracking.sinks": [], "server.test_every": 1000}
RATES, DECAYS, ROUNDS = (0.01, 0.03, 0.1), (1e-4, 1e-3, 1e-2), 60


def first_images(train: int, test: int) -> list[dict[str, torch.Tensor]]:
    splits = zip(read_images("fashion_mnist", ""), (train, test), strict=True)
    return [{"x": x[:count], "y": y[:count]} for (x, y), count in splits]


def run(splits: list[dict[str, torch.Tensor]], settings: dict[str, Any]) -> easyfl_ext.RunResult:
    easyfl_ext.register_dataset(splits[0], splits[1] if splits[1:] else None)
    with tempfile.TemporaryDirectory() as folder:
        return easyfl_ext.run({**FEDERATION, **QUIET, "server.rounds": ROUNDS, "tracking.log_dir": folder, **settings})


def probe(size: int, **more: object) -> dict[str, Any]:
    return {"model": "timm", "model_args": {"name": NAME, "freeze": True, "image_size": size, **more}}


@torch.no_grad()
def features_of(split: dict[str, torch.Tensor], size: int) -> dict[str, torch.Tensor]:
    network = timm.create_model(f"hf-hub:{NAME}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config({"img_size": size}, model=network))
    batches = (transform(images.expand(-1, 3, -1, -1) / 255) for images in split["x"].split(32))
    return split | {"x": torch.cat(list(map(network, batches)))}


def accuracy(size: int) -> None:
    """Both sides choose their settings on the training images alone."""
    images = first_images(2000, 2000)
    train, test = (features_of(split, size) for split in images)
    regression = LogisticRegressionCV(Cs=[0.01, 0.03, 0.1, 0.3, 1, 3], cv=3, max_iter=1000, scoring="accuracy")
    regression.fit(train["x"].numpy(), train["y"].numpy())
    theirs = 100 * (regression.predict(test["x"].numpy()) == test["y"].numpy()).mean()
    print(f"scikit-learn, with C={regression.C_[0]:g}: {theirs:.2f}%")

    def validation_loss(settings: dict[str, float]) -> float:
        linear = {"model": "mlp", "model_args.hidden": [], "data.validation_split": 0.25}
        return run([train], linear | settings).metrics["val/loss"]

    keys = ("client.optimizer.lr", "client.optimizer.weight_decay")
    best = min((dict(zip(keys, own, strict=True)) for own in itertools.product(RATES, DECAYS)), key=validation_loss)
    print(f"The probe, with {best}: {run(images, probe(size) | best).metrics['test/accuracy']:.2f}%")


def speed(size: int) -> None:
    medians = []
    for is_kept in (True, False):
        result = run(first_images(640, 10), probe(size, cache_features=is_kept) | {"server.rounds": 3})
        medians.append(statistics.median(row["round_seconds"] for row in result.history))
    print(f"A round takes {medians[0]:.3f} s on kept features, and {medians[1]:.2f} s with the encoder.")
    print(f"That is {medians[1] / medians[0]:.0f} times as fast.")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    {"accuracy": accuracy, "speed": speed}[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 96)
