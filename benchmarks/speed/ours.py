"""easyfl_ext at its default settings, with the model and the data registered as a user would."""

import sys
import tempfile
from typing import Any

import easyfl_ext
from benchmarks.speed.workloads import DEVICE, Stopwatch, Workload, arguments
from easyfl_ext.config.resolve import read_layers


def configure(workload: Workload, rounds: int, algorithm: str) -> dict[str, Any]:
    """Register the workload's data and model, and return its config."""
    by_client = {
        str(client): {name: part.cpu() for name, part in zip("xy", workload.client_data(client), strict=True)}
        for client in range(workload.clients)
    }
    easyfl_ext.register_dataset(easyfl_ext.FederatedTensorDataset(by_client), None)
    easyfl_ext.register_model(workload.model())
    return {
        "algorithm": algorithm,
        "device": DEVICE,
        "server": {"rounds": rounds, "clients_per_round": workload.cohort, "test_every": rounds},
        "client": {"batch_size": workload.batch_size, "optimizer": {"lr": workload.lr, "momentum": workload.momentum}},
    }


def main() -> None:
    workload, rounds, algorithm = arguments()
    stopwatch = Stopwatch()
    conf = configure(workload, rounds, algorithm)
    built_in = easyfl_ext.registry.algorithms[algorithm].server or easyfl_ext.BaseServer

    # From one round's start to the next, so that logs and checkpoints count too.
    class TimedServer(built_in):  # type: ignore[valid-type, misc]
        on_device = True

        def pre_train(self) -> None:
            stopwatch.mark()

        def pre_test(self) -> None:
            stopwatch.mark()

    easyfl_ext.register_server(TimedServer)
    with tempfile.TemporaryDirectory() as folder:
        stopwatch.report(easyfl_ext.run(read_layers(conf, {"tracking.log_dir": folder}, sys.argv[4:])).model)


if __name__ == "__main__":
    main()
