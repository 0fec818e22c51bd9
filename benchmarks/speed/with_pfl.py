"""pfl, as one process or under torchrun."""

import functools
import os
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch.nn import functional

from benchmarks.speed.workloads import Stopwatch, arguments


def main() -> None:
    workload, rounds, _ = arguments()
    np.random.seed(0)
    net: Any = workload.model()
    net.loss = lambda x, y, **_: functional.cross_entropy(net(x), y)
    net.metrics = lambda *_, **__: {}
    stopwatch = Stopwatch()

    class Timer(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            stopwatch.mark()
            return False, Metrics()

    def client_dataset(client: int) -> Dataset:
        x, y = workload.client_data(client)
        order = torch.randperm(len(x), device=x.device)
        return Dataset((x[order], y[order]), user_id=str(client))

    data = FederatedDataset(client_dataset, get_user_sampler("minimize_reuse", list(range(workload.clients))))
    local = functools.partial(torch.optim.SGD, momentum=workload.momentum)
    workload.client_data(0)
    stopwatch.mark()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=rounds,
            evaluation_frequency=rounds + 1,
            train_cohort_size=workload.cohort,
            val_cohort_size=0,
        ),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(net, local, torch.optim.SGD(net.parameters(), 1.0)),
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=workload.lr, local_batch_size=workload.batch_size),
        callbacks=[Timer()],
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK", "0") == "0":
        stopwatch.report(net)


if __name__ == "__main__":
    main()
