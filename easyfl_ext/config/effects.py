"""Which keys have an effect only under others, and which of them a config sets in vain."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from easyfl_ext import registry
from easyfl_ext.config.checking import defaults_of, schema_of
from easyfl_ext.config.schema import OPTIONAL_SECTIONS, Config, TaskonomyConfig
from easyfl_ext.config.settings import as_settings, flatten
from easyfl_ext.config.sources import read_source
from easyfl_ext.config.unknown_keys import declared_keys, is_declared
from easyfl_ext.inspection import is_built_in
from easyfl_ext.types import Tree

_FILE = ("root", "decimal", "encoding", "columns", "missing_values", "real_values")
_TABLE = (*_FILE, "client_column", "targets", "features")
_SPLITS = ("group_column", "local_ids", "time_column", "date_format", "folds", "fold")
_TEXT_COLUMNS = ("text_column", "messages_column", "prompt_column", "answer_column")
_IMAGES = ("root", "image_size", "augment")
#: The keys of `data` that each built-in data set reads, beside those that all do.
READERS: dict[str, tuple[str, ...]] = {
    "synthetic": ("image_size", "samples_per_client"),
    "rooms": ("image_size", "samples_per_client", "augment"),
    "multi_fashion": ("root", "samples_per_client"),
    **dict.fromkeys(("mnist", "fashion_mnist", "cifar10", "cifar100"), _IMAGES),
    "image_folder": (*_IMAGES, "image_bits"),
    "taskonomy": (*_IMAGES, "samples_per_client", *(f"taskonomy.{key}" for key in schema_of(TaskonomyConfig))),
    **dict.fromkeys(("leaf", "femnist", "shakespeare"), ("root",)),
    "table": (*_TABLE, *_SPLITS, "positive", "categories", "event_column"),
    "molecules": (*_FILE, "client_column", "targets", "smiles_column"),
    "tox21": (*_TABLE, "smiles_column"),
    "text": (*_TABLE, *_TEXT_COLUMNS, "tokenizer", "max_length", "min_texts", "special_tokens", "skip_blank_texts"),
    "ratings": (*_FILE, "user_column", "item_column", "rating_column"),
}
#: A deployed server reads these without naming any data.
_AT_A_SERVER = ("encoding", "real_values", "folds", "fold")
_FIXED = "data that is registered as it is"
_RULES_WITHOUT_COUNT = ("FedAvg", "equal", "median", "centered_clipping")


class Run:
    """A complete config, with what the registrations add to it."""

    def __init__(self, tree: Tree) -> None:
        self.conf, self.values = as_settings(tree), flatten(tree)
        self.optimizer = self.conf.client.optimizer
        algorithm = registry.find_algorithm(self.conf.algorithm)
        options = {algorithm.name: algorithm.options, "client": algorithm.client_options}
        declared = defaults_of({section: schema_of(own) for section, own in options.items() if own})
        self.algorithm_defaults = flatten(declared) | flatten(read_source(algorithm.defaults))
        self.classes = [
            cls
            for entries in (registry.clients, registry.servers)
            for cls in registry.classes_in_use(entries, algorithm, tree[entries.kind])
        ]
        self.unused_hooks = {hook for cls in self.classes for hook in getattr(cls, "unused_hooks", ())}

    @cached_property
    def data(self) -> str | None:
        """The built-in data set or `_FIXED`. None for a user's function, which gets the config and may read any key."""
        name, datasets = self.conf.data.dataset, registry.datasets
        if registry.means_unnamed(datasets, name):
            entry, name = datasets.unnamed, ""
        else:
            name = name or self.algorithm_defaults.get("data.dataset") or fallback_data(self.conf.client.task_str)
            entry = datasets.named.get(name)
        if any(entry is fixed for fixed in registry.fixed_data):
            return _FIXED
        return name if name in READERS and is_built_in(entry) else None

    def splits_by(self, *split_types: str) -> bool:
        split_type = self.conf.data.split_type
        if self.data == "synthetic" and split_type in (None, "niid"):
            split_type = "dir"
        return self.data is None or split_type in split_types

    def reads(self, key: str) -> bool:
        has_no_data = not (self.conf.data.dataset or registry.datasets.unnamed)
        if self.data == _FIXED and key == "real_values":  # It says that -100 is no gap.
            return True
        return self.data is None or key in READERS.get(self.data, ()) or (has_no_data and key in _AT_A_SERVER)

    @property
    def has_trace(self) -> bool:
        return self.conf.clock.speeds.lower() not in ("equal", "lognormal")

    @property
    def codec_takes_ratio(self) -> bool:
        codec = registry.codecs.named.get(self.conf.compression.upload)
        return isinstance(codec, type) and "ratio" in inspect.signature(codec).parameters


@dataclass(frozen=True)
class Effect:
    """`keys` have an effect only where `holds`, which `needs` says in words. `switches` are the keys that decide it."""

    keys: tuple[str, ...]
    switches: tuple[str, ...]
    needs: str
    holds: Callable[[Run], object]
    #: Values that pass anyway, as they ask for nothing.
    harmless: tuple[object, ...] = ()
    #: Whether the default is a value that people write, so that it is a slip too unless a switch stands beside it.
    has_usual_default: bool = False


def _reader_effect(key: str) -> Effect:
    names = " or ".join(name for name, keys in READERS.items() if key in keys)
    harmless = (False,) if key == "augment" else ()
    return Effect((f"data.{key}",), ("data.dataset",), f"data.dataset={names}", lambda run: run.reads(key), harmless)


@cache
def _sink_effect(name: str) -> Effect:
    key, needs = f"tracking.sink_args.{name}", f"{name} in tracking.sinks"
    return Effect((key,), ("tracking.sinks",), needs, lambda run: name in run.conf.tracking.sinks)


_CLASSES = ("algorithm", "client.name", "client.mixins")
_STRATEGY = "server.aggregation_strategy"
_SCHEDULE = ("client.optimizer.lr_type",)
EFFECTS = (
    Effect(
        ("data.hazard_intervals",),
        ("data.event_column",),
        "data.event_column",
        lambda run: bool(run.conf.data.event_column) or run.data is None,
    ),
    Effect(
        ("data.skew_strength",), ("data.feature_skew",), "data.feature_skew", lambda run: run.conf.data.feature_skew
    ),
    Effect(
        ("data.alpha",),
        ("data.split_type",),
        "data.split_type=dir or quantity",
        lambda run: run.splits_by("dir", "quantity"),
        has_usual_default=True,
    ),
    Effect(
        ("data.class_per_client",),
        ("data.split_type",),
        "data.split_type=class",
        lambda run: run.splits_by("class"),
        harmless=(1,),  # EasyFL's default, which its sample configs spell out.
        has_usual_default=True,
    ),
    Effect(
        ("data.alpha", "data.class_per_client", "data.min_size"),
        ("data.partition_file",),
        "a run without data.partition_file",
        lambda run: not run.conf.data.partition_file or run.data is None,
    ),
    Effect(("data.fold",), ("data.folds",), "data.folds", lambda run: run.conf.data.folds or run.data is None),
    Effect(
        ("data.train_test_split",),
        ("data.folds",),
        "a run without data.folds",
        lambda run: not run.conf.data.folds or run.data is None,
        harmless=(1,),
    ),
    Effect(
        ("data.local_ids",),
        ("data.group_column",),
        "data.group_column",
        lambda run: run.conf.data.group_column or run.data is None,
    ),
    Effect(
        ("data.date_format",),
        ("data.time_column",),
        "data.time_column",
        lambda run: run.conf.data.time_column or run.data is None,
    ),
    Effect(
        ("data.folds", "data.fold"),
        ("data.partition_file",),
        "a run without data.partition_file",
        lambda run: not run.conf.data.partition_file or run.data is None,
    ),
    Effect(
        ("data.unseen_turns",),
        ("data.unseen_clients",),
        "data.unseen_clients",
        lambda run: run.conf.data.unseen_clients,
    ),
    *map(_reader_effect, dict.fromkeys(key for keys in READERS.values() for key in keys)),
    Effect(
        ("init_except", "init_tasks"), ("init_from",), "init_from", lambda run: run.conf.init_from not in ("", None)
    ),
    Effect(
        ("server.trim_ratio",),
        (_STRATEGY,),
        f"{_STRATEGY}=trimmed_mean",
        lambda run: run.values[_STRATEGY] not in (*_RULES_WITHOUT_COUNT, "krum", "multi_krum", "geometric_median"),
        has_usual_default=True,
    ),
    Effect(
        ("server.hostile_share",),
        (_STRATEGY, "server.mixing"),
        f"server.mixing=nnm, or {_STRATEGY}=krum, multi_krum or geometric_median",
        lambda run: (
            run.conf.server.mixing == "nnm" or run.values[_STRATEGY] not in (*_RULES_WITHOUT_COUNT, "trimmed_mean")
        ),
        has_usual_default=True,
    ),
    Effect(
        ("client.local_epoch",),
        ("client.local_steps",),
        "client.local_steps=null, as steps take the place of epochs",
        lambda run: run.conf.client.local_steps is None,
    ),
    Effect(
        ("client.optimizer.momentum",),
        ("client.optimizer.type", "client.optimizer.args.momentum"),
        "client.optimizer.type=SGD, without a momentum in client.optimizer.args",
        lambda run: run.optimizer.type == "SGD" and "momentum" not in run.optimizer.args,
        harmless=(0,),
    ),
    Effect(
        ("client.optimizer.weight_decay",),
        ("client.optimizer.args.weight_decay",),
        "no other weight_decay in client.optimizer.args",
        lambda run: "weight_decay" not in run.optimizer.args,
    ),
    Effect(
        ("client.optimizer.momentum", "client.optimizer.nesterov"),
        _CLASSES,
        "a client that trains with load_optimizer, and this one takes plain steps of its own",
        lambda run: "load_optimizer" not in run.unused_hooks,
        harmless=(0,),
    ),
    Effect(
        ("client.optimizer", "client.local_epoch", "client.local_steps", "client.drop_last", "client.clip_grad"),
        _CLASSES,
        "a client that trains by steps, and this one only adds up statistics",
        lambda run: not {"run_epochs", "scheduled_rate"} <= run.unused_hooks,
    ),
    Effect(
        ("client.optimizer.lr_gamma",),
        _SCHEDULE,
        "client.optimizer.lr_type=step or exponential",
        lambda run: run.optimizer.lr_type in ("step", "exponential"),
    ),
    Effect(
        ("client.optimizer.lr_step_size",),
        _SCHEDULE,
        "client.optimizer.lr_type=step",
        lambda run: run.optimizer.lr_type == "step",
    ),
    Effect(
        ("client.minimum_learning_rate",),
        (*_SCHEDULE, "algorithm"),
        "client.optimizer.lr_type=poly or custom",
        lambda run: run.optimizer.lr_type in ("poly", "custom"),
        harmless=(0,),
    ),
    Effect(
        ("client.class_weights", "data.hazard_intervals"),
        _CLASSES,
        "a client that trains on the tasks' losses, and this one has a loss of its own",
        lambda run: "compute_loss" not in run.unused_hooks,
    ),
    Effect(
        ("client.task_weighting_lr",),
        ("client.task_weighting",),
        "client.task_weighting=gradnorm or uncertainty",
        lambda run: run.conf.client.task_weighting not in ("fixed", "pcgrad"),
    ),
    Effect(
        ("gossip.degree",),
        ("gossip.graph",),
        "gossip.graph=random",
        lambda run: run.conf.algorithm != "gossip" or run.conf.gossip.graph == "random",
    ),
    Effect(
        ("mas.min_gain",),
        ("mas.measure", "mas.splits"),
        "mas.measure=updates with mas.splits=auto",
        lambda run: run.conf.algorithm != "mas" or (run.conf.mas.measure == "updates" and run.conf.mas.splits is None),
    ),
    Effect(
        ("client.lookahead_step",),
        ("mas.measure",),
        "mas.measure=lookahead or cosine",
        lambda run: run.values.get("mas.measure") != "updates",
    ),
    Effect(
        ("client.rotate_loss",),
        ("data.dataset", "client.task_str"),
        "Taskonomy's tasks, as under data.dataset=taskonomy or rooms",
        lambda run: run.data in (None, _FIXED, "taskonomy", "rooms") or run.conf.client.task_str,
    ),
    Effect(
        ("execution.workers",),
        ("execution.backend",),
        "another execution.backend than inline",
        lambda run: run.conf.execution.backend != "inline",
        harmless=(1,),
    ),
    Effect(
        ("compression.ratio",),
        ("compression.upload",),
        "compression.upload=topk, or another codec with a ratio",
        lambda run: run.codec_takes_ratio,
        has_usual_default=True,
    ),
    Effect(
        ("compression.error_feedback",),
        ("compression.upload",),
        "a codec in compression.upload",
        lambda run: run.conf.compression.upload != "none",
        harmless=(False,),
        has_usual_default=True,
    ),
    Effect(
        ("stop.metric", "stop.mode"),
        ("stop.target", "stop.patience"),
        "stop.target or stop.patience",
        lambda run: run.conf.stop.target is not None or run.conf.stop.patience is not None,
    ),
    Effect(
        ("attack.share", "attack.args"),
        ("attack.type",),
        "an attack.type",
        lambda run: run.conf.attack.type != "none",
        harmless=(0,),
        has_usual_default=True,
    ),
    Effect(
        ("clock.spread",),
        ("clock.speeds",),
        "clock.speeds=lognormal",
        lambda run: run.conf.clock.speeds.lower() == "lognormal",
    ),
    Effect(
        ("clock.period",),
        ("clock.speeds", "clock.away_share"),
        "clock.away_share, or a trace file in clock.speeds",
        lambda run: run.conf.clock.away_share or run.has_trace,
    ),
    Effect(
        ("clock.decimal", "clock.encoding"),
        ("clock.speeds",),
        "a trace file in clock.speeds",
        lambda run: run.has_trace,
    ),
    Effect(("privacy.delta",), ("privacy.epsilon",), "a privacy.epsilon", lambda run: run.conf.privacy.epsilon),
    Effect(
        ("privacy.clip_rate", "privacy.count_noise"),
        ("privacy.clip_quantile",),
        "privacy.clip_quantile",
        lambda run: run.conf.privacy.clip_quantile,
    ),
    Effect(
        ("privacy.figure_clip_norm", "privacy.figure_share"),
        ("privacy.unit",),
        "privacy.unit=client",
        lambda run: run.conf.privacy.unit == "client",
    ),
    Effect(
        ("privacy.sample_rate", "privacy.turns", "privacy.loss_per_sample"),
        ("privacy.unit",),
        "privacy.unit=sample",
        lambda run: run.conf.privacy.unit == "sample",
    ),
)
SWITCHES = frozenset(switch for effect in EFFECTS for switch in effect.switches) | {"tracking.sinks"}
_SECTIONS = schema_of(Config) | {name: schema_of(options) for name, options in OPTIONAL_SECTIONS.items()}
_DEFAULTS = flatten(defaults_of(_SECTIONS))


def fallback_data(task_str: str) -> str:
    """The data set of a run that neither names nor registers one."""
    return "rooms" if task_str else "synthetic"


def problems(tree: Tree) -> Iterator[str]:
    """A sentence for each key of a complete config that is off its default and has no effect."""
    run = Run(tree)
    return (_sentence(run, key, effect) for key, effect in _idle(run) if _is_set(run, key, effect))


def slips(tree: Tree, written: Collection[str]) -> list[str]:
    """The same for keys that were `written` without their switch, at a value that `problems` takes for unset."""
    alone = [
        (key, effect)
        for effect in EFFECTS
        for key in effect.keys
        if effect.has_usual_default and key in written and not any(switch in written for switch in effect.switches)
    ]
    if not alone:
        return []
    run = Run(tree)
    return [_sentence(run, *idle) for idle in _idle(run) if idle in alone and not _is_set(run, *idle)]


def switched(earlier: Collection[str], later: Mapping[str, object]) -> set[tuple[str, Effect]]:
    """The keys of earlier sources whose switch a later source sets, without setting them."""
    # An empty name leaves the choice to data that may be registered later.
    switches = {key for key, value in later.items() if key in SWITCHES and (value or key != "data.dataset")}
    return {
        (key, effect)
        for effect in _all_effects()
        if not switches.isdisjoint(effect.switches)
        for key in effect.keys
        if _within(earlier, key) and not _within(later, key)
    }


def turned_off(tree: Tree, candidates: Collection[tuple[str, Effect]]) -> set[str]:
    """Those of the `switched` keys that are set in a complete config, and have no effect there."""
    run = Run(tree)
    return {idle[0] for idle in _idle(run) if idle in candidates and _is_set(run, *idle)}


def _all_effects() -> list[Effect]:
    return [*EFFECTS, *map(_sink_effect, registry.trackers)]


def _idle(run: Run) -> Iterator[tuple[str, Effect]]:
    declared = declared_keys(run.classes)
    for effect in _all_effects():
        if effect.keys[0].partition(".")[0] in run.conf and not effect.holds(run):
            yield from ((key, effect) for key in effect.keys if not is_declared(key, declared))


def _is_set(run: Run, key: str, effect: Effect) -> bool:
    """A complete config, as load_config gives it and a run stores it, has every key. So only a change counts."""
    return any(
        run.values[leaf] not in (_DEFAULTS.get(leaf), run.algorithm_defaults.get(leaf), *effect.harmless)
        for leaf in _within(run.values, key)
    )


def _within(keys: Collection[str], key: str) -> list[str]:
    return [key] if key in keys else [leaf for leaf in keys if leaf.startswith(f"{key}.")]


def _sentence(run: Run, key: str, effect: Effect) -> str:
    may_read = not all(map(registry.belongs_to_algorithm, run.classes))
    own = " If your class reads it, list it in config_keys." if may_read else ""
    return f"{key} has no effect: it needs {effect.needs}. Change that, or leave the key out.{own}"
