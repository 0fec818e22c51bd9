"""Federated data sets. Importing the built-in ones registers them."""

from easyfl_ext.datasets.builtin import multi_fashion, rooms, synthetic, vision  # noqa: F401
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset, consecutive_rows
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.datasets.partition import client_id
from easyfl_ext.datasets.readers import image_folder, leaf, molecules, table, taskonomy, text  # noqa: F401
from easyfl_ext.datasets.readers.table.source import file_form
from easyfl_ext.datasets.samples import TensorSamples
from easyfl_ext.datasets.skew import transformed_by_client
from easyfl_ext.datasets.user_data import FederatedTensorDataset, FederatedTorchDataset
from easyfl_ext.easyfl.datasets import FederatedImageDataset, data_simulation
from easyfl_ext.tasks.nested import Batch, Inputs, Target

__all__ = [
    "ID_BYTES",
    "Batch",
    "DataBundle",
    "DataSpec",
    "FederatedDataset",
    "FederatedImageDataset",
    "FederatedTensorDataset",
    "FederatedTorchDataset",
    "IndexedDataset",
    "Inputs",
    "Target",
    "TensorSamples",
    "check_fits",
    "client_id",
    "consecutive_rows",
    "data_simulation",
    "file_form",
    "transformed_by_client",
]
