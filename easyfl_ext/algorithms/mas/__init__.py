"""MAS, merge and split (Zhuang et al., ICCV 2023, arXiv 2307.11285): federated training of several tasks."""

from easyfl_ext.algorithms.mas.client import MASClient, MASClientOptions
from easyfl_ext.algorithms.mas.grouping import group_tasks
from easyfl_ext.algorithms.mas.groups import GroupedModel
from easyfl_ext.algorithms.mas.server import MASOptions, MASServer
from easyfl_ext.algorithms.mas.trainer import Trainer
from easyfl_ext.registry import register_algorithm
from easyfl_ext.tasks import get_losses
from easyfl_ext.training.rates import LR_CUSTOM, LR_POLY

__all__ = ["LR_CUSTOM", "LR_POLY", "GroupedModel", "MASClient", "MASServer", "Trainer", "get_losses", "group_tasks"]

register_algorithm(
    "mas",
    client=MASClient,
    server=MASServer,
    options=MASOptions,
    client_options=MASClientOptions,
    defaults={
        "data": {"dataset": "rooms"},
        "server": {"rounds": 30, "clients_per_round": 4},
        "client": {
            "batch_size": 16,
            "lookahead": "y",
            "optimizer": {"type": "SGD", "lr": 0.1, "lr_type": "poly", "momentum": 0.9, "weight_decay": 1e-4},
        },
    },
)
