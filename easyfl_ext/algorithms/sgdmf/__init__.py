"""SGDMF (Li et al., VLDB 2022): federated matrix factorisation under differential privacy."""

from easyfl_ext.algorithms.sgdmf.client import SGDMFClient
from easyfl_ext.algorithms.sgdmf.dataset import DEFAULT_CLIENTS, DEFAULT_TRAIN_SHARE
from easyfl_ext.algorithms.sgdmf.model import MatrixFactorization
from easyfl_ext.algorithms.sgdmf.options import SGDMFOptions
from easyfl_ext.algorithms.sgdmf.recommender import Recommender
from easyfl_ext.algorithms.sgdmf.server import SGDMFServer
from easyfl_ext.registry import register_algorithm

__all__ = ["MatrixFactorization", "Recommender", "SGDMFClient", "SGDMFServer"]

register_algorithm(
    "sgdmf",
    client=SGDMFClient,
    server=SGDMFServer,
    options=SGDMFOptions,
    defaults={
        "model": "mf",
        "device": "cpu",
        "data": {"dataset": "ratings", "num_of_clients": DEFAULT_CLIENTS, "train_test_split": DEFAULT_TRAIN_SHARE},
        # The noise is set for a client that is in every round, so by default each one is.
        "server": {"rounds": 20, "clients_per_round": "${data.num_of_clients}"},
        "client": {
            "local_steps": 5,
            "batch_size": 64,
            "test_batch_size": 65536,
            "optimizer": {"lr": 3.0, "momentum": 0.0},
        },
    },
)
