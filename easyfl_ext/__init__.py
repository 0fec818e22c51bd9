"""Federated learning in the style of EasyFL: register what is your own, then `run` a config."""

from easyfl_ext.cli import parser as _parser

# Python imports the package before it runs the command. Help and usage errors should not wait for torch.
if _parser.is_the_command():
    _parser.parse()

from easyfl_ext import algorithms, distributed, models  # noqa: F401 (registers the built-in ones)
from easyfl_ext.client import BaseClient, Penalty
from easyfl_ext.config import load_config, option
from easyfl_ext.coordinator import RunResult, check, init, load_model, open_run, reset, resume, run
from easyfl_ext.datasets import DataBundle, DataSpec, FederatedDataset, FederatedTensorDataset, FederatedTorchDataset
from easyfl_ext.easyfl.paths import add_easyfl_paths
from easyfl_ext.easyfl.program import init_dataset, init_model
from easyfl_ext.easyfl.remote import start_client, start_remote_client, start_remote_server, start_server  # noqa: F401
from easyfl_ext.errors import ClientError, ConfigError, DataError, EasyFLError, StateError, StorageError, TrainingError
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm, register_client, register_dataset, register_model, register_server
from easyfl_ext.server import BaseServer, register_aggregation
from easyfl_ext.tasks import register_task
from easyfl_ext.tools import evaluate, export, predict
from easyfl_ext.tools.reports import report
from easyfl_ext.tools.sweeps import sweep
from easyfl_ext.tracking import Tracker, register_tracker
from easyfl_ext.transforms import Attack, register_attack, register_codec
from easyfl_ext.types import CPU
from easyfl_ext.version import __version__

add_easyfl_paths()

__all__ = [
    "CPU",
    "Attack",
    "BaseClient",
    "BaseServer",
    "ClientError",
    "ConfigError",
    "DataBundle",
    "DataError",
    "DataSpec",
    "EasyFLError",
    "FederatedDataset",
    "FederatedTensorDataset",
    "FederatedTorchDataset",
    "Need",
    "Penalty",
    "RunResult",
    "StateError",
    "StorageError",
    "Tracker",
    "TrainingError",
    "__version__",
    "check",
    "evaluate",
    "export",
    "init",
    "init_dataset",
    "init_model",
    "load_config",
    "load_model",
    "open_run",
    "option",
    "predict",
    "register_aggregation",
    "register_algorithm",
    "register_attack",
    "register_client",
    "register_codec",
    "register_dataset",
    "register_model",
    "register_server",
    "register_task",
    "register_tracker",
    "report",
    "reset",
    "resume",
    "run",
    "sweep",
]
