"""Builds a run's data, tasks and model from its config, and checks them against each other."""

import inspect
import logging
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig
from torch import nn
from torch.nn.parameter import is_lazy

from easyfl_ext import registry
from easyfl_ext.client.base import BaseClient
from easyfl_ext.config.resolve import as_tree
from easyfl_ext.config.settings import escaped
from easyfl_ext.conflicts import noting, refuse
from easyfl_ext.datasets import skew, unseen
from easyfl_ext.datasets.arrange import arrange
from easyfl_ext.datasets.bundle import DataBundle, DataSpec
from easyfl_ext.datasets.hub import Pretrained, names_pretrained
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.datasets.partition_file import Partition
from easyfl_ext.datasets.user_data import as_bundle, find_target
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in, lacks_consent, overrides
from easyfl_ext.models import Backbone
from easyfl_ext.models.factory import build_model, default_model_name
from easyfl_ext.needs import Need, needs_of
from easyfl_ext.planning import fingerprint, gaps, preflight, targets
from easyfl_ext.planning.answers import locate_answers
from easyfl_ext.planning.choices import choose_classes, choose_named, is_built_in_data, unnamed_kinds
from easyfl_ext.planning.class_weights import set_class_weights
from easyfl_ext.planning.inputs import find_call
from easyfl_ext.planning.own_losses import settle_losses
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.planning.rounds import choose_rounds
from easyfl_ext.planning.site_part import SitePart
from easyfl_ext.seeding import seeded
from easyfl_ext.server.base import BaseServer, personalizes
from easyfl_ext.tasks import Objective, decoder_keys
from easyfl_ext.tasks.nested import Batch, Key, held_tensors
from easyfl_ext.tasks.scope import TurnScope
from easyfl_ext.training.batches import move_batch
from easyfl_ext.training.task_weighting import check_weighting
from easyfl_ext.training.trials import try_training
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, floating_type, frozen_tensors, load_weights, named_tensors

logger = logging.getLogger(__name__)


def load_data(
    conf: DictConfig, needs_client_test: bool = False, share: SitePart | None = None
) -> tuple[DataBundle, Partition | None]:
    """The config's data, divided among its clients."""
    return _divide(_build_data(conf, share)[0], conf, needs_client_test, None, False)


def build_plan(conf: DictConfig, partition_file: Path | None = None, share: SitePart | None = None) -> RunPlan:
    """Build and check everything. `conf` is completed with the names and values that were chosen."""
    client_class, server_class = choose_classes(conf)
    if conf.model and registry.models.unnamed is None:
        registry.models[conf.model]  # A misspelt name should not wait for the data to load.
    names = targets.listed_tasks(conf)
    adapts = bool(overrides(client_class, BaseClient, "local_keys", "personalize"))
    is_personal = adapts or personalizes(client_class, server_class)
    needs_client_test = is_personal or conf.test_mode == "test_in_client" or conf.client.local_test
    data, follows_seed = _build_data(conf, share)
    is_generated = follows_seed and not conf.data.root and is_built_in_data(conf)
    source = fingerprint.of_source(data, follows_seed, is_generated)
    if Need.EXACT_SUMS in needs_of(client_class, "client", conf) and not getattr(data.train, "has_own_clients", True):
        # Sites that nobody asked for would be strata and columns of the result.
        conf.data.num_of_clients = conf.data.num_of_clients or (None if conf.data.split_type else 1)
    data, partition = _divide(data, conf, needs_client_test, partition_file, adapts)
    data, dealt = gaps.with_dealt_tasks(data, names, conf, partition.seed if partition else conf.seed)
    resolve_client_share(conf, len(data.train.users))
    if conf.server.rounds is None:
        choose_rounds(conf, list(map(data.train.size, data.train.users)) if conf.data.dataset == "table" else [])
    _check_cohorts(len(data.train.users), conf, evaluates_clients=is_personal or conf.test_mode == "test_in_client")
    _check_stop_metric(len(data.train.users), conf)
    with seeded(conf.seed, "setup"):
        data = server_class.arrange_data(data, conf)
        batch, target_key = targets.first_batch(data.train), find_target(data.train)
        objective = targets.build_objective(data, batch[1], names, conf)
        model, spec = _build_model(conf, data, batch, objective, target_key, share)
        if objective.is_multi_task and not names and (decoders := decoder_keys(model)):
            objective = targets.build_objective(
                data, batch[1], [name for name in objective.tasks if name in decoders], conf
            )
        if objective.is_multi_task and not conf.client.task_str:
            conf.client.tasks = list(objective.tasks)
        plan = RunPlan(conf, client_class, server_class, data, partition, objective, spec, model, batch, source)
        gaps.allow_gaps(objective, data, dealt, conf)
        targets.complete_objective(objective, data, spec, batch[1], conf)
        _check(plan, target_key)
    # An algorithm's `check_setup` may have frozen more.
    plan.frozen.take(frozen_tensors(model))
    return plan


def announce(plan: RunPlan) -> None:
    conf, train = plan.conf, plan.data.train
    for line in _parts(plan):
        logger.info("%s", line)
    if conf.server.clients_per_round > len(train.users):
        logger.warning(
            "server.clients_per_round is %d, but there are only %d clients. All are taken.",
            *(conf.server.clients_per_round, len(train.users)),
        )
    if plan.data.test is None and plan.data.client_test is None and conf.data.train_test_split != 1:
        logger.warning("There is no test data, so nothing is evaluated. data.train_test_split would hold some out.")


def outline_of(plan: RunPlan) -> str:
    """What a checked run would do, in words."""
    conf, traits = plan.conf, plan.combination.traits
    needs = sorted(f"{who} {need.value}" for need, who in traits.items() if isinstance(need, Need))
    path = "stacked" if conf.execution.batched else "one by one"
    lines = [
        *_parts(plan),
        f"Rounds: {conf.server.rounds:,}, of {plan.cohort:,} clients each, by {conf.server.aggregation_strategy}",
        f"Execution: on {conf.device}, with clients {path} (execution.backend={conf.execution.backend})",
        *(feature.outline() for feature in plan.features),
        *[f"Needs: {'; '.join(needs)}"] * bool(needs),
    ]
    return "\n".join(lines)


def _parts(plan: RunPlan) -> list[str]:
    conf, train, model, unnamed = plan.conf, plan.data.train, plan.model, unnamed_kinds(plan.conf)
    name = f"{type(model).__name__} (registered)" if "model" in unnamed else conf.model
    sizes = f"{len(train.users):,} clients, {train.size(None):,} training samples"
    return [
        f"Algorithm {conf.algorithm}: client {plan.client_class.__name__}, server {plan.server_class.__name__}",
        f"Model {name}: {sum(parameter.numel() for parameter in model.parameters()):,} parameters",
        f"Data {'(registered)' if 'data set' in unnamed else conf.data.dataset}: {sizes}",
    ]


def _build_data(conf: DictConfig, share: SitePart | None) -> tuple[DataBundle, bool]:
    """The data as its builder gives it, and whether another seed may give other data."""
    fallback = "rooms" if conf.client.task_str else "synthetic"
    builder, conf.data.dataset = choose_named(registry.datasets, "data.dataset", conf, fallback)
    for key in ("root", "partition_file"):
        if conf.data[key]:
            conf.data[key] = escaped(str(Path(conf.data[key]).expanduser().absolute()))
    if share:
        builder = share.builder(conf) or builder
    with seeded(conf.seed, "data"):
        data, follows_seed = fingerprint.watching_seed(lambda watched: as_bundle(builder(watched)), conf)
    return share.of(data, conf) if share else data, follows_seed


def _divide(
    data: DataBundle, conf: DictConfig, needs_client_test: bool, partition_file: Path | None, adapts: bool
) -> tuple[DataBundle, Partition | None]:
    with seeded(conf.seed, "partition"):
        has_unseen, is_skewed = unseen.is_asked_for(conf), skew.is_skewed(data, conf)
        divided, partition = arrange(data, conf, needs_client_test or has_unseen or is_skewed, partition_file)
        if has_unseen:
            divided = unseen.set_aside(divided, partition, conf, adapts)
        divided = unseen.finish_division(divided)
        if data.after_division and not is_built_in(getattr(data.after_division, "func", data.after_division)):
            divided = replace(divided, is_fitted=True)
        if is_skewed:
            divided = skew.skewed(replace(divided, client_transform=data.client_transform), conf, partition)
    return divided, partition


def resolve_client_share(conf: DictConfig, clients: int) -> None:
    share = conf.server.client_share
    # A stored run has its count, and under an earlier release the share may have been for its own class.
    if share is None or predates(3):
        return
    conf.server.clients_per_round = count = max(1, round(share * clients))
    logger.info("server.client_share is %g, so server.clients_per_round is %d of %d clients.", share, count, clients)


def _check_cohorts(clients: int, conf: DictConfig, evaluates_clients: bool) -> None:
    """Generated clients cost nothing until a round lists them."""
    cohort = min(conf.server.clients_per_round, clients)
    check_fits(cohort * ID_BYTES, f"A round of {cohort:,} clients", "Lower server.clients_per_round.")
    if evaluates_clients and conf.server.test_all:
        check_fits(clients * ID_BYTES, f"Evaluating all {clients:,} clients", "Set server.test_all=false.")


def _check_stop_metric(clients: int, conf: DictConfig) -> None:
    """Where only some clients are tested, their figures have other tags, so the plain one would never come."""
    if conf.server.test_all or conf.server.clients_per_round >= clients or predates(3):
        return
    tag = conf.stop.metric
    scope, _, metric = tag.removeprefix("val/").partition("/")
    is_by_clients = scope == "personal" or (tag.startswith("test/") and conf.test_mode != "test_in_server")
    if is_by_clients and "subset/" not in metric:
        subset = tag.removesuffix(metric) + f"subset/{metric}"
        raise ConfigError(f"With server.test_all=false only some clients are tested. Set stop.metric={subset}.")


def _build_model(
    conf: DictConfig,
    data: DataBundle,
    batch: Batch,
    objective: Objective,
    target_key: Key | None,
    share: SitePart | None,
) -> tuple[nn.Module, DataSpec]:
    spec = targets.describe_data(data, batch, objective, reads_all=False)
    source, conf.model = choose_named(registry.models, "model", conf, data.default_model or default_model_name(spec))
    takes_spec = not isinstance(source, nn.Module) and "spec" in inspect.signature(source).parameters
    if share and share.outputs:
        spec = replace(spec, outputs=share.outputs)
    elif takes_spec and not all(shape[0] for shape in spec.outputs.values()):
        spec = targets.describe_data(data, batch, objective, reads_all=True)
    return initial_model(source, spec, conf, batch, target_key), spec


def initial_model(source: object, spec: DataSpec, conf: DictConfig, batch: Batch, target_key: Key | None) -> nn.Module:
    with seeded(conf.seed, "model"):
        model = build_model(source, spec, as_tree(conf.model_args)).cpu()
        if names_pretrained(conf) and not predates(3):
            Pretrained(**vars(model)["pretrained"]).pin(conf.model_args)
        if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
            # A first call gives lazy layers their sizes.
            built = {name: own.detach().clone() for name, own in named_tensors(model).items() if not is_lazy(own)}
            preflight.try_model(model, find_call(model, batch, target_key, conf, is_quiet=True), batch, "training")
            if not predates(3):
                # The call may have left a mark of a client's samples, as `Embedding(max_norm=)` does.
                load_weights(model, built)
    return model.train()


def check_classes(plan: RunPlan) -> None:
    """The checks that need no data."""
    conf, client_class, server_class = plan.conf, plan.client_class, plan.server_class
    if not any(parameter.requires_grad for parameter in plan.model.parameters()):
        raise ConfigError("The model has no trainable parameter. Leave at least one with requires_grad=True.")
    problems: list[str] = []
    with noting(problems):
        preflight.check_tensors(plan.model, conf)
    with noting(problems):
        server_class.check_setup(plan.model, conf)
    client_conf = plan.client_conf
    with noting(problems), TurnScope((), plan.objective).entered():
        client_class.check_setup(plan.model, client_conf)
    # An earlier release left to a user's class what it could not make of this key, and that run has begun.
    with noting([] if predates(3) and plan.has_own_classes else problems):
        check_weighting(client_conf, plan.objective)
    refuse(problems)
    unknown = set(client_class.local_keys(plan.model, client_conf)) - plan.model.state_dict().keys()
    if unknown:
        raise ConfigError(f"local_keys must give names from the model's state_dict, and {sorted(unknown)} are not.")


def _check(plan: RunPlan, target_key: Key | None) -> None:
    conf, server_class = plan.conf, plan.server_class
    check_classes(plan)
    if isinstance(plan.model, Backbone) and conf.data.get("feature_skew") != "noise":
        plan.model.check_images(held_tensors(plan.batch[0])[0])
    _adapt_objective(plan, target_key)
    set_class_weights(plan)
    splits = _splits_to_check(plan)
    if "train" in splits:
        model, spec, batch, objective = plan.model, plan.spec, plan.batch, plan.objective
        # A user's own optimiser may keep float32 copies of the weights.
        takes_loss = splits["train"] and not _unknown_hooks(plan.client_class, "load_optimizer")
        try_training(model, spec, batch, objective, plan.client_conf, takes_loss=takes_loss)
    preflight.check_fit(plan.model, plan.data, plan.objective, splits)
    if (splits.get("test") or splits.get("client_test")) and not predates(3):
        settle_losses(plan.model, plan.data, plan.objective)
    if overrides(server_class, BaseServer, "check_batch"):
        x = move_batch(plan.batch, "cpu", floating_type(plan.model))[0]
        with TurnScope((), plan.objective).entered():
            server_class.check_batch(ModelCopier(plan.model).copy(), x, conf)


def _adapt_objective(plan: RunPlan, target_key: Key | None) -> None:
    """Find how the model is called, and how its output is read."""
    trial, batch, objective = ModelCopier(plan.model).copy(), plan.batch, plan.objective
    objective.call = find_call(trial, batch, target_key, plan.conf)
    inferred = targets.inferred_tasks(objective, plan.data, plan.conf)
    locate_answers(trial, targets.probes(plan.data.train, batch), objective, plan.conf, inferred)
    gaps.find_decoders(plan.model, batch, objective)


def _splits_to_check(plan: RunPlan) -> dict[str, bool]:
    """The splits that built-in code will run, each with whether it takes the tasks' losses on them.

    A user's own loop may call the model, or take the loss, in some other way, and have other data for it.
    """
    client_class, server_class = plan.client_class, plan.server_class
    own_loop = _unknown_hooks(client_class, "train", "compute_loss", "load_loader")
    own_model = _unknown_hooks(client_class, "decompression", "pre_train")
    own_loss = _unknown_hooks(client_class, "load_loss_fn", "pretrain_setup")
    in_client = plan.conf.test_mode == "test_in_client"
    own_test = _unknown_hooks(server_class, "test", plan.conf.test_mode) or (
        in_client and _unknown_hooks(client_class, "test", "decompression")
    )
    runs_default_test = not own_test and plan.data.test is not None
    splits = {}
    if not own_loop and (not own_model or runs_default_test):
        splits["train"] = not own_loss
    if runs_default_test:
        splits["client_test" if in_client else "test"] = not (in_client and own_loss)
    if (runs_default_test or splits) and not _unknown_hooks(server_class, "test"):
        splits["val"] = True
    return splits


def _unknown_hooks(cls: type, *methods: str) -> list[str]:
    return lacks_consent(cls, "standard_steps", methods)


def uses_channels_last(plan: RunPlan) -> bool:
    """Channels-last batches are quicker, but only code that has been tried on them may see them."""
    if _unknown_hooks(plan.client_class, "train", "compute_loss", "load_loss_fn", "pretrain_setup", "test"):
        return False
    with seeded(plan.conf.seed, "setup"):
        return preflight.takes_channels_last(plan.model, plan.batch, plan.objective)
