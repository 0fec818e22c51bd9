"""Resolves `execution.*`, and builds the runtime that turns run on and the back end that runs them."""

import inspect
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from omegaconf import DictConfig

from easyfl_ext.client import stacking
from easyfl_ext.client.environment import is_self_contained
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.config.resolve import as_tree, privacy_unit
from easyfl_ext.config.settings import as_settings
from easyfl_ext.config.unknown_keys import declared_keys, is_declared
from easyfl_ext.datasets.contents import SPLITS
from easyfl_ext.inspection import lacks_consent
from easyfl_ext.planning.building import uses_channels_last
from easyfl_ext.planning.encoded import compute_features, with_features
from easyfl_ext.planning.gaps import has_chained_decoders
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.server.base import BaseServer
from easyfl_ext.storage.state_store import StateStore
from easyfl_ext.torch_internals import CAN_TRACE
from easyfl_ext.training.fast import cuda
from easyfl_ext.training.fast.products import gains_from_onednn
from easyfl_ext.training.fast.state_watcher import StateWatcher
from easyfl_ext.training.numerics import allowed_cores, local_device, resolve_device
from easyfl_ext.training.optimizers import check_optimizer
from easyfl_ext.training.step import losses_code
from easyfl_ext.transforms.codecs import Coding, make_codec
from easyfl_ext.transport.auto import AutoBackend
from easyfl_ext.transport.backend import Backend, InlineBackend
from easyfl_ext.transport.process import ProcessBackend
from easyfl_ext.transport.ray_cluster import RayBackend, check_ray, cluster_device, joins_cluster
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.version import predates
from easyfl_ext.weights.named import ModelCopier, own_classes

logger = logging.getLogger(__name__)
LANES = 8


def resolve_run_device(conf: DictConfig) -> str:
    """The device that turns run on: a cluster's where they run there, whatever this machine has."""
    if conf.execution.backend != "ray" or not joins_cluster(conf.execution.address):
        return resolve_device(conf.device)
    if conf.device == "auto":
        return cluster_device(conf.execution.address)
    return resolve_device(conf.device, must_be_here=False)


def resolve_execution(plan: RunPlan) -> None:
    """Replace `auto` for the keys that affect rounding, from the run and the cores alone, never from timings."""
    conf, execution = plan.conf, plan.conf.execution
    if execution.threads is None:
        # A cluster's nodes need not be like this machine, and one thread a worker fits any.
        execution.threads = 1 if execution.address else max(1, allowed_cores() // plan.cohort)
    if execution.kernel == "auto" and not predates(3):
        is_on_this_cpu = conf.device == "cpu" and not execution.address
        execution.kernel = "onednn" if is_on_this_cpu and gains_from_onednn(plan.model) else "torch"
    check_optimizer(plan.model, as_settings(as_tree(conf.client.optimizer)))
    if plan.sites is not None:
        return
    obstacle = _batching_obstacle(plan)
    if obstacle and execution.batched is True:
        logger.warning("execution.batched is on, but clients take the ordinary path: %s.", obstacle)
    elif obstacle:
        logger.info("Clients train one by one, on the ordinary path: %s.", obstacle)
    else:
        logger.info("Clients train together, on the batched path: they use plain SGD on a model that can be stacked.")
    execution.batched = obstacle is None
    _announce_replay(conf)
    if execution.backend == "ray":
        check_ray(execution.address)


def problems(conf: DictConfig) -> Iterator[str]:
    """Why a simulation cannot run where the config puts it."""
    execution = conf.execution
    if execution.address and execution.backend != "ray":
        yield "execution.address names a Ray cluster. Set execution.backend=ray too."
    can_interrupt = hasattr(signal, "setitimer") and (
        execution.backend in ("process", "ray") or threading.current_thread() is threading.main_thread()
    )
    if conf.server.turn_timeout is not None and not can_interrupt:
        yield "server.turn_timeout needs Linux or macOS, and the main thread or execution.backend=process."


def build_runtime(plan: RunPlan, states: StateStore) -> ClientRuntime:
    conf, train, restore = plan.conf, plan.data.train, plan.server_class.restore_architecture
    for feature in plan.features:
        train = feature.training_data(train)
    transforms = [transform for feature in plan.features for transform in feature.before_sending()]
    if (codec := make_codec(conf.compression.upload, conf.compression.ratio)) is not None:
        transforms.append(Coding(codec, conf.compression.error_feedback))
    is_weighting_listed = is_declared("client.task_weighting", declared_keys([plan.client_class]))
    return ClientRuntime(
        client_class=plan.client_class,
        data=with_features(replace(plan.data, train=train), plan),
        objective=plan.objective,
        seed=conf.seed,
        device=local_device(conf.device),
        states=states,
        build_model=lambda summary: restore(ModelCopier(plan.model).copy(), summary),
        transforms=tuple(transforms),
        frozen=plan.frozen,
        weighs_equally=conf.server.aggregation_strategy == "equal",
        hides_tasks=bool(
            privacy_unit(conf) or predates(3) or has_chained_decoders(plan.model, plan.batch, plan.objective)
        ),
        is_masked=conf.server.secure_aggregation is True,
        skips_errors=conf.server.on_client_error == "skip",
        turn_timeout=conf.server.turn_timeout,
        channels_last_classes=own_classes(plan.model) if uses_channels_last(plan) else None,
        uses_onednn=conf.execution.kernel == "onednn" and conf.device == "cpu",
        mixed_precision=conf.execution.mixed_precision,
        may_unpickle=plan.has_own_classes,
        keeps_train_record=not is_self_contained(plan.server_class),
        streams=cuda.stream_class(conf.device),
        lanes=conf.execution.lanes or LANES,
        graphs=_replay_obstacle(conf) is None,
        sums_stacks=conf.device == "cpu" and cuda.stream_class(conf.device) is None and not predates(3),
        requires_weighting=not (is_weighting_listed or predates(3)),
    )


def build_simulation(plan: RunPlan, states: StateStore, warn: Callable[[str], None]) -> Simulation:
    parts = build_runtime(plan, states), plan.batch if plan.conf.execution.batched else None, warn
    offers = (feature.simulation(*parts) for feature in plan.features)
    return next(filter(None, offers), None) or Simulation(*parts)


def server_device(server_class: type, device: str) -> str:
    """Where the global model stays. A class's hooks find it on the CPU, unless it sets `on_device`."""
    if device == "cpu":
        return "cpu"
    hooks = [name for name, value in vars(BaseServer).items() if inspect.isfunction(value)]
    if own := lacks_consent(server_class, "on_device", hooks):
        logger.info(
            "The global model stays on the CPU between rounds: %s has its own %s, and does not set on_device = True.",
            *(server_class.__name__, own[0]),
        )
        return "cpu"
    return device


def build_backend(plan: RunPlan, runtime: ClientRuntime) -> Backend:
    execution = plan.conf.execution
    compute_features(runtime.data)
    if execution.backend == "inline":
        return InlineBackend(runtime)
    if execution.backend == "ray":
        classes = [*plan.client_class.__mro__, *set(map(type, plan.model.modules()))]
        classes += [cls for feature in plan.features for cls in feature.worker_classes()]
        return RayBackend(runtime, execution.address, execution.workers, plan.cohort, classes, plan.conf.device)
    if runtime.device == "cpu":
        most = max(1, allowed_cores() // execution.threads)
    else:
        most = torch.cuda.device_count() if runtime.device == "cuda" else 1
    workers = execution.workers or min(most, plan.cohort)
    if execution.backend == "process":
        return ProcessBackend(runtime, workers)
    if not _holds_no_open_file(plan):
        return AutoBackend(runtime, workers)
    watch = StateWatcher([*ModelCopier(plan.model).code, *losses_code(plan.objective)], follows_code=True)
    return AutoBackend(runtime, workers, may_fork=lambda: not (watch.blind_spot or watch.has_changed()))


def _holds_no_open_file(plan: RunPlan) -> bool:
    """Whether turns run self-contained clients on data that no `Dataset` of the user's reads."""
    splits = [data for name in SPLITS if (data := getattr(plan.data, name))]
    return is_self_contained(plan.client_class) and all(
        is_self_contained(type(data)) and not data.samples(next(iter(data.users), None)).draws_random for data in splits
    )


def _replay_obstacle(conf: DictConfig) -> str | None:
    if conf.execution.graphs is False:
        return "execution.graphs is off"
    if cuda.stream_class(conf.device) is None:
        return "graphs need a CUDA device"
    if not CAN_TRACE:
        return "this version of torch hides a step's operations"
    return None if conf.server.turn_timeout is None else "server.turn_timeout could interrupt a capture"


def _announce_replay(conf: DictConfig) -> None:
    obstacle, lanes = _replay_obstacle(conf), conf.execution.lanes or LANES
    if obstacle is None:
        logger.info("Steps are replayed as graphs (execution.graphs), on up to %d lanes (execution.lanes).", lanes)
    elif conf.execution.graphs is True:
        logger.warning("execution.graphs is on, but steps are not replayed: %s.", obstacle)
    elif cuda.stream_class(conf.device):
        logger.info("Steps are not replayed: %s. Up to %d lanes are used (execution.lanes).", obstacle, lanes)


def _batching_obstacle(plan: RunPlan) -> str | None:
    conf = plan.conf
    if conf.execution.batched is False:
        return "execution.batched is off"
    if conf.server.turn_timeout is not None:
        return "server.turn_timeout times each turn by itself"
    if conf.execution.mixed_precision:
        return "execution.mixed_precision is on"
    if plan.data.train.samples().is_ragged:
        return "batches that are padded or collated one by one may differ in shape"
    is_auto = conf.execution.batched == "auto"
    return (
        stacking.client_obstacle(plan.client_class)
        or stacking.config_obstacle(conf.client)
        or (stacking.lack_of_gain(plan.model, conf.client.batch_size, plan.cohort) if is_auto else None)
        or stacking.model_obstacle(plan.model, plan.objective, plan.batch, local_device(conf.device))
    )
