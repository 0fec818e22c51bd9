"""The config's keys, types, defaults and limits. docs/reference/config.md says what they mean."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import optim

from easyfl_ext import registry
from easyfl_ext.types import Tree

OPTIMIZERS = tuple(name for name, cls in vars(optim).items() if optim.Optimizer in getattr(cls, "__mro__", ())[1:])

USUAL_ROUNDS = 10


def option(
    default: object,
    *,
    choices: Iterable[object] | None = None,
    aliases: Mapping[Any, Any] | None = None,
    at_least: float | None = None,
    at_most: float | None = None,
    above: float | None = None,
    below: float | None = None,
    holds_names: bool = False,
) -> Any:
    """A field of an options dataclass, with the limits that are checked before a run starts.

    Args:
        default: The key's default.
        choices: The values that it may take.
        aliases: Other spellings, each with the value that it stands for.
        at_least: The lowest value allowed.
        at_most: The highest value allowed.
        above: A bound that values must exceed.
        below: A bound that values must stay under.
        holds_names: Whether its values are names, to be kept as they were typed.
    """
    limits = {"at least": at_least, "at most": at_most, "above": above, "below": below}
    metadata = {
        "choices": choices,
        "holds_names": holds_names,
        "aliases": aliases or {},
        "limits": {words: bound for words, bound in limits.items() if bound is not None},
    }
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class _Named:
    """Choices that registrations add to."""

    fixed: tuple[str, ...]
    registered: Iterable[str]

    def __iter__(self) -> Iterator[str]:
        return iter((*self.fixed, *self.registered))


@dataclass
class TaskonomyConfig:
    buildings: Any = option("", holds_names=True)
    test_images: list[int] | None = None
    val_images: list[int] | None = None
    train_on_all: bool = False
    inputs: str = option("centred", choices=("centred", "unit"), aliases={"centered": "centred"})
    resize: str = option("area", choices=("area", "bilinear"))
    half_sized_output: bool = False
    unmasked: bool = False


@dataclass
class DataConfig:
    dataset: str = ""
    root: str = ""
    num_of_clients: int | None = option(None, at_least=1)
    split_type: str | None = option(None, choices=("iid", "dir", "class", "quantity", "niid", "scaffold"))
    alpha: float = option(0.5, above=0)
    class_per_client: int = option(2, at_least=1)
    min_size: int = option(10, at_least=0)
    data_amount: float = option(1.0, above=0, at_most=1)
    samples_per_client: int | None = option(None, at_least=1)
    train_test_split: float | None = option(None, above=0, at_most=1)
    validation_split: float = option(0.0, at_least=0, below=1)
    partition_file: str = ""
    unseen_clients: Any = option(None, holds_names=True)
    unseen_turns: int = option(5, at_least=1)
    tasks_per_client: int | None = option(None, at_least=1)
    feature_skew: str | None = option(None, choices=("rotation", "noise", "colour"))
    skew_strength: float = option(1.0, above=0, at_most=2)
    image_size: int | None = option(None, at_least=4)
    image_bits: int | None = option(None, at_least=1, at_most=32)
    augment: bool | None = None
    user_column: str = ""
    item_column: str = ""
    rating_column: str = ""
    client_column: str = ""
    group_column: str = ""
    local_ids: bool = False
    time_column: str = ""
    date_format: str = ""
    folds: int | None = option(None, at_least=2)
    fold: int = option(0, at_least=0)
    smiles_column: str = "smiles"
    targets: list[str] = field(default_factory=list)
    event_column: str = ""
    hazard_intervals: int = option(4, at_least=1, at_most=1000)
    features: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    target_types: dict[str, str] = field(default_factory=dict)
    real_values: list[str] = field(default_factory=list)
    ignored_label: int | None = None
    decimal: str = option("", choices=("", ".", ","))
    encoding: str = ""
    # Lists of texts, checked where a table is read.
    columns: Any = option([], holds_names=True)
    missing_values: Any = option([], holds_names=True)
    positive: Any = option({}, holds_names=True)
    # Checked where text is read.
    text_column: Any = option("text", holds_names=True)
    messages_column: Any = option("", holds_names=True)
    prompt_column: Any = option("", holds_names=True)
    answer_column: Any = option("", holds_names=True)
    tokenizer: Any = option("", holds_names=True)
    max_length: Any = 128
    min_texts: Any = 1
    special_tokens: bool = False
    skip_blank_texts: bool = False
    taskonomy: TaskonomyConfig = field(default_factory=TaskonomyConfig)


@dataclass
class ServerConfig:
    name: str = ""
    mixins: list[str] = field(default_factory=list)
    rounds: int | None = option(USUAL_ROUNDS, at_least=1)
    clients_per_round: int = option(10, at_least=1)
    client_share: float | None = option(None, above=0, at_most=1)
    random_selection: bool = True
    test_every: int = option(1, at_least=1)
    test_all: bool = True
    save_model_every: int = option(0, at_least=0)
    save_model_path: str = ""
    batch_size: int = option(128, at_least=1)
    aggregation_strategy: str = option("FedAvg", choices=_Named(("FedAvg", "equal"), registry.aggregations))
    aggregation_args: Tree = field(default_factory=dict)
    mixing: str = option("none", choices=("none", "nnm"), aliases={None: "none"})
    hostile_share: float = option(0.2, at_least=0, below=0.5)
    aggregation_content: str = option("all", choices=("all", "parameters"))
    trim_ratio: float = option(0.2, at_least=0, below=0.5)
    clip_norm: float | None = option(None, above=0)
    dropout_rate: float = option(0.0, at_least=0, below=1)
    on_client_error: str = option("raise", choices=("raise", "skip"))
    turn_timeout: float | None = option(None, above=0)
    min_sites: int | None = option(None, at_least=1)
    reply_limit_mb: float | None = option(None, above=0)
    secure_aggregation: Any = option("auto", choices=("auto", True, False), aliases={"on": True, "off": False})


@dataclass
class OptimizerConfig:
    type: str = option("SGD", choices=OPTIMIZERS)
    lr: float = option(0.01, at_least=0)
    lr_type: str = option("constant", choices=("constant", "poly", "cosine", "step", "exponential", "custom"))
    lr_gamma: float | None = option(None, above=0, at_most=1)
    lr_step_size: int = option(10, at_least=1)
    momentum: float = option(0.9, at_least=0, below=1)
    nesterov: bool = False
    weight_decay: float = option(0.0, at_least=0)
    args: Tree = field(default_factory=dict)


@dataclass
class ClientConfig:
    name: str = ""
    mixins: list[str] = field(default_factory=list)
    batch_size: int = option(32, at_least=1)
    test_batch_size: int = option(128, at_least=1)
    local_epoch: int = option(1, at_least=1)
    local_steps: int | None = option(None, at_least=0)
    virtual_batch_multiplier: int = option(1, at_least=1)
    drop_last: bool = False
    clip_grad: float | None = option(None, at_least=0, aliases={False: None})
    local_test: bool = False
    num_workers: int = option(0, at_least=0)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    minimum_learning_rate: float = option(3e-5, at_least=0)
    tasks: list[str] = field(default_factory=list)
    task_str: str = ""
    task_weights: Any = None
    # Checked when the run is assembled, as the tasks have a say.
    task_weighting: Any = "fixed"
    task_weighting_lr: float = option(0.025, at_least=0)
    class_weights: Any = None
    output_item: Any = None
    model_inputs: str = option("auto", choices=("auto", "whole", "keywords", "positions"))
    model_loss: bool | None = None
    rotate_loss: bool = False


@dataclass
class ExecutionConfig:
    backend: str = option("auto", choices=("auto", "inline", "process", "ray"))
    workers: int | None = option(None, at_least=1, aliases={"auto": None, 0: None})
    threads: int | None = option(None, at_least=1, aliases={"auto": None, 0: None})
    batched: Any = option("auto", choices=("auto", True, False), aliases={"on": True, "off": False})
    kernel: str = option("auto", choices=("auto", "torch", "onednn"))
    graphs: Any = option("auto", choices=("auto", True, False), aliases={"on": True, "off": False})
    lanes: int | None = option(None, at_least=1, at_most=32, aliases={"auto": None, 0: None})
    address: str = option("", aliases={None: ""})
    mixed_precision: bool = False
    state_memory_mb: float = option(512.0, at_least=0)


@dataclass
class CompressionConfig:
    upload: str = option("none", aliases={None: "none"})
    ratio: float = option(0.03, above=0, at_most=1)
    error_feedback: bool = True


@dataclass
class CheckpointConfig:
    every: int | None = option(None, at_least=0, aliases={"auto": None})
    keep: int = option(2, at_least=2)


@dataclass
class StopConfig:
    metric: str = ""
    mode: str = option("auto", choices=("auto", "min", "max"))
    target: float | None = None
    patience: int | None = option(None, at_least=1)
    seconds: float | None = option(None, above=0)


@dataclass
class TrackingConfig:
    log_dir: str = "runs"
    log_level: str = option("INFO", choices=("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"))
    sinks: list[str] = option(["tensorboard"])
    sink_args: Tree = field(default_factory=dict)


@dataclass
class ClockConfig:
    speeds: str = "lognormal"
    spread: float = option(1.0, at_least=0, at_most=10)
    step_seconds: float = option(0.1, above=0)
    bandwidth: float | None = option(10.0, above=0)
    away_share: float = option(0.0, at_least=0, below=1)
    period: float = option(86400.0, above=0)
    over_selection: float = option(1.0, at_least=1)
    deadline: float | None = option(None, above=0)
    decimal: str = option("", choices=("", ".", ","))
    encoding: str = ""


@dataclass
class AttackConfig:
    type: str = option("none", choices=_Named(("none",), registry.attacks), aliases={None: "none"})
    share: float = option(0.2, at_least=0, at_most=1)
    args: Tree = field(default_factory=dict)


@dataclass
class PrivacyConfig:
    epsilon: float | None = option(None, above=0)
    delta: float = option(1e-5, above=0, below=1)
    clip_norm: float | None = option(None, above=0)
    unit: str = option("client", choices=("client", "sample"))
    clip_quantile: float | None = option(None, above=0, below=1)
    clip_rate: float = option(0.2, above=0, at_most=1)
    count_noise: float | None = option(None, above=0)
    figure_clip_norm: float = option(1.0, above=0)
    figure_share: float = option(0.1, above=0, below=1)
    sample_rate: float | None = option(None, above=0, at_most=1)
    turns: int | None = option(None, at_least=1)
    vectorized: bool = True
    public_statistics: bool = False
    log_raw_figures: bool = False
    loss_per_sample: bool = False
    noise_seed: int | None = None


@dataclass
class SiteConfig:
    min_count: int = option(5, at_least=1)
    shares_updates: bool = False


#: Sections that a config has only where it sets them.
OPTIONAL_SECTIONS: dict[str, type] = {
    "attack": AttackConfig,
    "clock": ClockConfig,
    "privacy": PrivacyConfig,
    "site": SiteConfig,
}


@dataclass
class Config:
    task_id: str = ""
    algorithm: str = "fedavg"
    model: str = ""
    model_args: Tree = field(default_factory=dict)
    init_from: Any = option("", holds_names=True)
    init_except: list[str] = field(default_factory=list)
    init_tasks: list[str] = field(default_factory=list)
    seed: int = 0
    device: str = "auto"
    test_mode: str = option("test_in_server", choices=("test_in_server", "test_in_client"))
    test_method: str = option("weighted", choices=("weighted", "average"))
    metrics: Any = option([])
    data: DataConfig = field(default_factory=DataConfig)
    server: ServerConfig = field(default_factory=ServerConfig)
    client: ClientConfig = field(default_factory=ClientConfig)
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    compression: CompressionConfig = field(default_factory=CompressionConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    stop: StopConfig = field(default_factory=StopConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
