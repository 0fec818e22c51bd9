"""Flower's simulation, with a one-thread Ray worker for each core."""

import functools
import os
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation

from benchmarks.speed.workloads import WORKLOADS, Stopwatch, arguments


@functools.cache
def reused_model(name: str) -> torch.nn.Module:
    torch.set_num_threads(1)
    return WORKLOADS[name].model()


def train(message: Message, context: Context) -> Message:
    name, client = str(message.content["config"]["workload"]), int(context.node_config["partition-id"])
    model = reused_model(name)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    WORKLOADS[name].train(model, client)
    size = MetricRecord({"num-examples": len(WORKLOADS[name].client_data(client)[0])})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": size}), reply_to=message)


def main() -> None:
    # Workers then import this module by name, and so keep its caches between messages.
    from benchmarks.speed import with_flower

    workload, rounds, _ = arguments()
    name = next(name for name, known in WORKLOADS.items() if known is workload)
    client_app, server_app = ClientApp(), ServerApp()
    client_app.train()(with_flower.train)

    @server_app.main()
    def serve(grid: Any, context: Context) -> None:
        model, stopwatch = workload.model(), Stopwatch()
        strategy = FedAvg(
            workload.cohort / workload.clients, fraction_evaluate=0.0, min_available_nodes=workload.clients
        )
        result = strategy.start(
            grid,
            ArrayRecord(model.state_dict()),
            num_rounds=rounds,
            train_config=ConfigRecord({"workload": name}),
            evaluate_fn=lambda *_: stopwatch.mark(),
        )
        model.load_state_dict(result.arrays.to_torch_state_dict())
        stopwatch.report(model)

    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {"num_cpus": len(os.sched_getaffinity(0)), "include_dashboard": False},
    }
    run_simulation(server_app, client_app, workload.clients, backend_config=backend)


if __name__ == "__main__":
    main()
