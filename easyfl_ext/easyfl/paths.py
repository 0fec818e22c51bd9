"""EasyFL's modules that this package lacks, at the paths that `easyfl` -> `easyfl_ext` gives."""

import importlib
import sys

from easyfl_ext.easyfl import datasets, strategies

#: EasyFL's path -> the module in this package that answers for it. A package comes before its modules.
PATHS = {
    "datasets.data": "datasets",
    "datasets.dataset": "datasets",
    "datasets.simulation": "datasets",
    "datasets.utils": "datasets",
    "datasets.utils.util": "datasets",
    "distributed.slurm": "slurm",
    "models.model": "models",
    "models.resnet": "models",
    "pb": "remote",
    "pb.common_pb2": "remote",
    "pb.server_service_pb2": "remote",
    "protocol": "remote",
    "protocol.codec": "remote",
    "server.strategies": "strategies",
    "tracking.evaluation": "metric",
    "tracking.metric": "metric",
}
#: What EasyFL has in modules that this package has too.
NAMES: dict[str, dict[str, object]] = {
    "datasets": {"TEST_IN_SERVER": datasets.TEST_IN_SERVER, "TEST_IN_CLIENT": datasets.TEST_IN_CLIENT},
    "server.base": {
        **{"ACCURACY": "accuracy", "LOSS": "loss", "CLIENT_METRICS": "client_metrics"},
        **{"FEDERATED_AVERAGE": "FedAvg", "EQUAL_AVERAGE": "equal"},
        **{"AGGREGATION_CONTENT_ALL": "all", "AGGREGATION_CONTENT_PARAMS": "parameters"},
    },
    "server": {
        name: getattr(strategies, name)
        for name in (
            "federated_averaging",
            "federated_averaging_only_params",
            "weighted_sum",
            "weighted_sum_only_params",
        )
    },
}


def add_easyfl_paths() -> None:
    # The docs reach these two as attributes. `datasets` cannot import them, as one of them imports an algorithm.
    for path in ("datasets.ratings", "datasets.tables"):
        importlib.import_module(f"easyfl_ext.{path}")
    for path, own in PATHS.items():
        module = sys.modules[f"easyfl_ext.{path}"] = importlib.import_module(f"easyfl_ext.easyfl.{own}")
        parent, _, name = f"easyfl_ext.{path}".rpartition(".")
        setattr(importlib.import_module(parent), name, module)
    for path, names in NAMES.items():
        vars(importlib.import_module(f"easyfl_ext.{path}")).update(names)
