"""Federated data sets. Importing the built-in ones registers them."""

from easyfl_ext.datasets.builtin import multi_fashion, rooms, synthetic, vision  # noqa: F401
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.datasets.readers import image_folder, leaf, table, taskonomy  # noqa: F401
from easyfl_ext.datasets.user_data import FederatedTensorDataset, FederatedTorchDataset

__all__ = ["DataBundle", "DataSpec", "FederatedDataset", "FederatedTensorDataset", "FederatedTorchDataset"]
