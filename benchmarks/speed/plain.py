"""The baseline: a plain PyTorch loop on all cores, with one reused model, and the data on the device."""

import copy
import random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.speed.workloads import Stopwatch, Workload, arguments

ALPHA, MU, TAU = 0.1, 0.1, 0.5


def train_feddyn(workload: Workload, model: Any, client: int, start: list[Tensor], kept: dict[int, Any]) -> None:
    drift = kept.setdefault(client, [torch.zeros_like(weight) for weight in start])
    offsets = [torch.add(own, weight, alpha=-ALPHA) for own, weight in zip(drift, start, strict=True)]

    @torch.no_grad()
    def regularise() -> None:
        for parameter, offset in zip(model.parameters(), offsets, strict=True):
            parameter.grad.add_(parameter, alpha=ALPHA).add_(offset)

    workload.train(model, client, before_step=regularise)
    for own, parameter, weight in zip(drift, model.parameters(), start, strict=True):
        own.add_(parameter.detach() - weight, alpha=ALPHA)


def train_moon(workload: Workload, model: Any, client: int, shared: Any, kept: dict[int, Any]) -> None:
    def loss_of(x: Tensor, y: Tensor) -> Tensor:
        features = model.encoder(x)
        with torch.no_grad():
            anchors = shared(x), kept[client](x)
        likeness = torch.stack([functional.cosine_similarity(features, anchor) for anchor in anchors], dim=1) / TAU
        return functional.cross_entropy(model.head(features), y) + MU * functional.cross_entropy(likeness, y * 0)

    workload.train(model, client, loss_of if client in kept else None)
    model.zero_grad()
    kept[client] = copy.deepcopy(model.encoder)


def main() -> None:
    workload, rounds, algorithm = arguments()
    model, stopwatch, sampler = workload.model(), Stopwatch(), random.Random(0)
    own = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
    weights = [tensor.clone() for tensor in own]
    correction, kept = [torch.zeros_like(weight) for weight in weights], dict[int, Any]()
    workload.client_data(0)
    stopwatch.mark()
    for _ in range(rounds):
        means = [torch.zeros_like(weight) for weight in weights]
        shared = copy.deepcopy(model.encoder) if algorithm == "moon" else None
        cohort = sampler.sample(range(workload.clients), workload.cohort)
        samples = sum(workload.sizes[client] for client in cohort)
        for client in cohort:
            torch._foreach_copy_(own, weights)
            if algorithm == "feddyn":
                train_feddyn(workload, model, client, weights, kept)
            elif algorithm == "moon":
                train_moon(workload, model, client, shared, kept)
            else:
                workload.train(model, client)
            torch._foreach_add_(means, own, alpha=workload.sizes[client] / samples)
        if algorithm == "feddyn":
            for term, mean, weight in zip(correction, means, weights, strict=True):
                mean.add_(term.add_(mean - weight, alpha=workload.cohort / workload.clients))
        weights = means
        torch._foreach_copy_(own, weights)
        stopwatch.mark()
    stopwatch.report(model)


if __name__ == "__main__":
    main()
