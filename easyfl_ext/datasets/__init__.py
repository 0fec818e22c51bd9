"""Federated data sets. Importing the built-in ones registers them."""

from easyfl_ext.datasets import (  # noqa: F401
    image_folder,
    leaf,
    multi_fashion,
    ratings,
    rooms,
    synthetic,
    table_dataset,
    taskonomy,
    vision,
)
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.user_data import FederatedTensorDataset, FederatedTorchDataset

__all__ = ["DataBundle", "DataSpec", "FederatedDataset", "FederatedTensorDataset", "FederatedTorchDataset"]
