"""The server: the stages of a round, each of which a subclass may override."""

import functools
import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

import torch
from omegaconf import DictConfig, OmegaConf
from torch import Tensor, nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.received import ReceivedModel
from easyfl_ext.client.upload import payload_bytes
from easyfl_ext.config.resolve import CORE_KEYS, as_tree
from easyfl_ext.config.settings import as_settings
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.easyfl.server import (
    EasyFLServer,
    Figures,
    clients_to_test,
    is_asked_to_stop,
    report_test,
    save_state_dict,
)
from easyfl_ext.errors import TrainingError, suggest
from easyfl_ext.inspection import overrides
from easyfl_ext.messages import Instruction, Reply
from easyfl_ext.needs import Need
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.server import evaluation
from easyfl_ext.server.aggregation import Aggregate, Group, Rule, mean_of_holders
from easyfl_ext.server.cohort import Cohort, RoundHooks
from easyfl_ext.server.context import RunContext
from easyfl_ext.server.handles import ClientHandle, cid_of
from easyfl_ext.tasks.details import add_details
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.training.batches import batch_mover
from easyfl_ext.training.evaluation import evaluate
from easyfl_ext.types import CPU, Device, Tree
from easyfl_ext.version import predates
from easyfl_ext.weights.named import Layout, Weights, frozen_tensors, load_weights, moved, named_tensors

logger = logging.getLogger(__name__)
Value = TypeVar("Value")
Table = Mapping[str, Mapping[str, float]]
#: The key of the uploaded models in `get_client_uploads()`.
MODEL = "model"
#: The key of the clients' numbers of samples there.
DATA_SIZE = "data_size"
#: Where a server notes what its `__init__` has used, until it has a run to hold that against.
EARLY_NEEDS = "_early_needs"
#: In an instruction's summary, the group whose model it carries.
_GROUP = "group_for_download"


class _GuardedAttribute(Generic[Value]):
    """An attribute that a server may read only if the run can give `need`. The framework reads it from `vars`."""

    def __init__(self, need: Need) -> None:
        self._need = need

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, server: "BaseServer", owner: type) -> Value:
        if server is None:
            return cast(Value, self)
        if self._name not in vars(server):
            raise AttributeError(self._name)
        _require(server, self._need, self._name)
        return vars(server)[self._name]

    def __set__(self, server: "BaseServer", value: Value) -> None:
        vars(server)[self._name] = value


class BaseServer(EasyFLServer):
    """A server that averages its clients' models, as in FedAvg.

    Whatever a subclass sets on `self` goes into checkpoints, unless the class names it in `transient`.
    """

    #: What it needs of a run, beside what its bases do: some `Need`s, or a class method from the config to them.
    needs: ClassVar[Any] = ()
    #: Attributes that checkpoints leave out.
    transient: ClassVar[Collection[str]] = ()
    #: Dotted config keys, or whole sections, of this class's own, so that none is taken for a slip.
    config_keys: ClassVar[Collection[str]] = ()
    #: The keys that its `client_config` changes from round to round, which a site's approval then leaves open.
    varied_keys: ClassVar[Collection[str]] = ()
    #: Set it on a mixin whose hooks call `super()`, so that they may stand in front of another class's.
    calls_super: ClassVar[bool] = False
    #: Set it on a class that reads no client's `train_loss` or `train_time`, so that these need not be saved.
    self_contained: ClassVar[bool] = False
    #: Set it to read every uploaded model in a hook. Overriding `aggregation` or `aggregate` implies it.
    keep_uploads: ClassVar[bool] = False
    #: Set it on a class whose hooks work with `_model`, `mean` and `extras` on a GPU. Else they find them on the CPU.
    on_device: ClassVar[bool] = False
    #: Set it on a class that reads figures without noise, such as `round_metrics`, only to log them.
    only_logs: ClassVar[bool] = False
    #: Set it on a class that trains on `val_data`, so that a server which holds no data refuses it.
    needs_own_data: ClassVar[bool] = False
    _run_context: RunContext
    _round_hooks: Sequence[RoundHooks] = ()
    #: The held-out sets.
    test_data = _GuardedAttribute[FederatedDataset | None](Need.HELD_OUT_DATA)
    val_data = _GuardedAttribute[FederatedDataset | None](Need.HELD_OUT_DATA)
    #: This round's figures so far, by tag.
    round_metrics = _GuardedAttribute[dict[str, float]](Need.RAW_FIGURES)
    #: Handles of this round's clients.
    selected_clients = _GuardedAttribute[Sequence[ClientHandle]](Need.COHORT)

    def __init__(
        self,
        conf: DictConfig,
        test_data: FederatedDataset | None = None,
        val_data: FederatedDataset | None = None,
        is_remote: bool = False,
        local_port: int | None = None,
    ) -> None:
        #: The run's whole config.
        self.conf = conf
        self.test_data = test_data
        self.val_data = val_data
        #: What every client finds in `received`.
        self.broadcast: Tree = {}
        #: What ends up in summary.json.
        self.summary: Tree = {}
        self.round_metrics = {}
        self.selected_clients = []
        #: Handles of all clients.
        self._clients: Sequence[ClientHandle] = []
        #: The global model.
        self._model = cast(nn.Module, None)
        #: What clients download in this round.
        self._compressed_model: nn.Module | None = None
        #: From 0, and -1 before the first round.
        self._current_round = -1
        #: Whether `stop` has been called.
        self._is_stop = False
        self._cohort: Cohort | None = None
        self._client_figures: dict[str, dict[str, dict[str, float]]] = {}
        #: The latest evaluation, if it was by clients.
        self._by_clients = evaluation.ClientFigures()
        #: The `intervals` and `curves` of the latest test, for the summary.
        self._test_details: Tree = {}
        self._heat_maps: dict[str, Table] = {}
        self._wants_model_saved = False

    @property
    def _federation(self) -> RunContext:
        """The way to the clients: its `client_class`, its `transport`, and the run's `objective`."""
        _require(self, Need.TRANSPORT, "_federation")
        return self._run_context

    # What an algorithm declares.

    @classmethod
    def arrange_data(cls, data: DataBundle, conf: DictConfig) -> DataBundle:
        """The data that the run trains on, given the partitioned data."""
        return data

    @classmethod
    def check_setup(cls, model: nn.Module, conf: DictConfig) -> None:
        """Raise a `ConfigError` if this server cannot work with the model or the config. It may fill in `conf`."""

    @classmethod
    def check_batch(cls, model: nn.Module, x: Any, conf: DictConfig) -> None:
        """As `check_setup`, for a check that must run the model. It gets a copy of it, and a few inputs."""

    @classmethod
    def check_resume(cls, before: DictConfig, after: DictConfig) -> None:
        """Raise a `ConfigError` if a run with the config `before` must not go on with `after`."""

    @classmethod
    def restore_architecture(cls, model: nn.Module, summary: Mapping[str, Any]) -> nn.Module:
        """Repeat on the initial `model` any change of architecture that a run with this `summary` has made."""
        return cls.model_for_group(model, summary[_GROUP]) if _GROUP in summary else model

    @classmethod
    def model_for_group(cls, model: nn.Module, group: str) -> nn.Module:
        """What the clients of a `group_for_download` get in place of `model`, which must stay as it is."""
        return model

    def group_for_download(self, cid: str) -> str:
        """The name of the group whose model this client trains in this round. Without one, it gets the global model."""
        return ""

    def weights_for_client(self, cid: str) -> Weights:
        """The tensors that this client gets in place of the global model's, to train and as its personal model.

        With this hook, each client's update reaches `combine_groups` as a group of its own, under the client's id.
        """
        return {}

    @classmethod
    def describe(cls, summary: Mapping[str, Any]) -> str:
        """Text on a run's result, which the command line prints after the figures."""
        return ""

    @classmethod
    def standalone_parts(cls, model: nn.Module, summary: Mapping[str, Any]) -> dict[str, nn.Module]:
        """The parts of a finished run's `model` that work alone. `export` gives each a folder of that name."""
        return {}

    def figures_acted_on(self) -> Sequence[str]:
        """The tags that this round reads from `client_sums`. A private run gives it these alone, with noise."""
        return ()

    # The stages, in order.

    def pre_run(self) -> None:
        """Runs once before round 0, with `_model` and `_clients` in place. A resumed run does not repeat it."""

    def on_resume(self) -> None:
        """Runs in place of `pre_run` once a checkpoint has been restored. Rebuild `transient` attributes here."""

    def pre_train(self) -> None:
        """Runs at the start of a round."""

    def selection(self, clients: Sequence[ClientHandle], clients_per_round: int) -> Sequence[ClientHandle] | None:
        """Choose this round's clients: return them, or set `selected_clients`."""
        count = min(clients_per_round, len(clients))
        self.selected_clients = [clients[place] for place in self._draw(len(clients), count, "selection")]
        return self.selected_clients

    def compression(self) -> None:
        """Set `_compressed_model`, which is what clients download."""
        self._compressed_model = self._model

    def distribution_to_train(self) -> None:
        """Give each selected client its turn, and gather the uploads."""
        cls, features = type(self), self._round_hooks
        cids = list(dict.fromkeys(map(cid_of, vars(self)["selected_clients"])))
        keeps_models = self.keep_uploads or bool(overrides(cls, BaseServer, "aggregation", "aggregate"))
        decompress = self.decompression if overrides(cls, BaseServer, "decompression") else None
        if keeps_models:
            _require(self, Need.SINGLE_UPLOADS, "keep_uploads")
        wants_weights = keeps_models or bool(decompress) or any(feature.wants_uploads for feature in features)
        download = self._download("train", self._compressed_model, cids, wants_weights=wants_weights)
        cohort = Cohort(self._run_context, download, self.conf, features, decompress, keeps_models)
        cohort.train(cids, self._downloads_by_client(download))
        if cohort.aggregate.groups:
            self._run_context.require(Need.GROUPS, "A client's join_group")
        self._cohort = cohort
        for tag, value in self._tracked_by_clients(cohort.tracked.means()).items():
            self.track(tag, value)
        _count_bytes(self, cohort.bytes_up, cohort.bytes_down)

    def decompression(self, model: nn.Module) -> nn.Module:
        """Undo a client's `compression` on one upload."""
        return model

    def aggregation(self) -> None:
        """Combine the uploads into the new global model. It does not run in a round that has none."""
        cohort = self._uploads()
        if cohort.models:
            combined = named_tensors(self.aggregate(list(cohort.models.values()), list(cohort.weights.values())))
            mean = {name: combined[name].detach() for name in self._layout(self._model).sent}
        elif cohort.aggregate.groups:
            mean = self.combine_groups(cohort.aggregate.by_group(self._memory_of_rule(cohort.aggregate)), cohort.start)
        else:
            mean = moved(cohort.start, self._combined(cohort.aggregate))
        try:
            with torch.no_grad():
                self.apply_update(mean, cohort.aggregate.extras)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise TrainingError(
                "apply_update ran without gradients. To train a model there, do so `with torch.enable_grad():`."
            ) from error

    def aggregate(self, models: Sequence[nn.Module], weights: Sequence[float]) -> nn.Module:
        """A new model that combines `models` by `server.aggregation_strategy`. They may be parts, such as encoders."""
        download, rule = self._download(), Rule.of(self.conf)
        if len(models) and _is_part(models[0], download, self._cohort):
            if rule.transforms or rule.takes_whole_updates:
                raise TrainingError(
                    "aggregate got parts of models, but settings such as clip_norm and krum act on whole updates. "
                    "Aggregate the whole models, and take the part from the result."
                )
            layout = Layout.of(models[0], with_buffers=self.conf.server.aggregation_content == "all")
            download = ReceivedModel(replace(download.instruction, layout=layout), models[0])
        aggregate = Aggregate(download.layout, rule, self._run_context.server_device)
        for model, weight in zip(models, weights, strict=True):
            # An upload at its own weight counts as it does when streamed, where buffers and decoders may weigh apart.
            reply = self._cohort.replies.get(id(model)) if self._cohort else None
            if reply is None or reply.weight != weight:
                share = 1.0 if rule.strategy == "equal" else float(weight)
                reply = Reply("", weight=share, buffer_weight=share)
            aggregate.add(replace(reply, update=download.layout.update(model, download.weights)))
        combined = download.copier.copy(self._run_context.server_device)
        load_weights(combined, moved(download.weights, self._combined(aggregate)))
        return combined

    def combine_groups(self, groups: Mapping[str, Group], start: Weights) -> Weights:
        """The `mean` for `apply_update`, in a round whose uploads belong to groups. `start` is what was sent out.

        By default each entry is the mean over those who hold it: a smaller tensor is the global one's leading part.
        """
        return moved(start, mean_of_holders(groups.values(), start))

    def apply_update(self, mean: Weights, extras: Tree) -> None:
        """Make the new global model from the uploads' `mean`, by name, and the sum of the clients' `extras`.

        Server mathematics goes here: change the entries of `mean`, then call `super().apply_update`. No gradients
        are recorded, so parameters may change in place. To train a model here, do so under `torch.enable_grad()`.
        """
        load_weights(self._model, mean)

    def post_train(self) -> None:
        """Runs after the aggregation."""

    def pre_test(self) -> None:
        """Runs before `test`."""

    def test(self) -> None:
        """Evaluate the global model as `test/...` and `val/...`, and personal ones as `personal/...`."""
        federation, cls = self._run_context, type(self)
        # These figures only go to the log, so they pass the guards. A subclass's own method is held to them.
        by_clients = self.test_in_client if overrides(cls, BaseServer, "test_in_client") else self._test_by_clients
        has_local_parts = bool(self._layout(self._model).local)
        # With parts that only clients train, the global model is not a whole model, and its figures would mislead.
        if not has_local_parts:
            started = time.perf_counter()
            if self.conf.test_mode == "test_in_client":
                report_test(self, by_clients(), time.perf_counter() - started)
            elif overrides(cls, BaseServer, "test_in_server"):
                report_test(self, self.test_in_server(federation.device), time.perf_counter() - started)
            elif "test" in federation.own_splits:
                report_test(self, Figures(self._test_global("test")), time.perf_counter() - started)
            if "val" in federation.own_splits:
                self._track_figures("val", self._test_global("val"))
        if has_local_parts or personalizes(federation.client_class, cls):
            self._track_figures("personal", by_clients(personal=True))
            if len(federation.transport.clients("val")):
                self._track_figures("val/personal", by_clients(personal=True, split="val"))

    def test_in_server(self, device: Device = CPU) -> dict[str, float]:
        """The global model's figures on the whole test set, as `loss`, `accuracy` and so on."""
        _require(self, Need.HELD_OUT_DATA, "test_in_server")
        return Figures(self._test_global("test"))

    def test_in_client(self, personal: bool = False, split: str = "client_test") -> dict[str, float]:
        """The figures of the global model, or of each client's own, on the clients' test data, with their spread."""
        _require(self, Need.RAW_FIGURES, "test_in_client")
        return self._test_by_clients(personal, split)

    def _test_by_clients(self, personal: bool = False, split: str = "client_test") -> dict[str, float]:
        transport, self._by_clients = self._run_context.transport, evaluation.ClientFigures()
        if not len(users := clients_to_test(self, split)):
            return {}
        if split == "client_test" and overrides(type(self), BaseServer, "get_test_clients"):
            users = list(dict.fromkeys(map(cid_of, self.get_test_clients())))
        if self._compressed_model is None and self._current_round >= 0:
            self.compression()
        asked = [cid for cid in users if transport.size(cid, split)]
        download = self._download("test", self._compressed_model, asked * personal, split=split, personal=personal)
        replies = transport.test(download, asked, self._tests_left())
        figures = evaluation.combine(replies, self._run_context.objective, self.conf.test_method)
        everyone = transport.clients(split)
        # Stops at the first one too many, as there may be millions.
        holders = itertools.islice((cid for cid in everyone if transport.size(cid, split)), len(asked) + 1)
        figures.is_subset = figures.clients < sum(1 for _ in holders) and not predates(3)
        self._by_clients = figures
        if split == "client_test":
            self._client_figures["personal" if personal else "global"] = figures.by_client
        for tag, value in self._tracked_by_clients(figures.tracked).items():
            vars(self)["round_metrics"].setdefault(tag, value)
        return Figures(figures.overall)

    def post_test(self) -> None:
        """Runs after `test`."""

    def save_model(self) -> None:
        """Have the model written to the run folder every `server.save_model_every` rounds."""
        every = self.conf.server.save_model_every
        self._wants_model_saved = bool(every) and (self._current_round + 1) % every == 0
        save_state_dict(self)

    def should_stop(self) -> bool:
        """Whether the round that has just ended is the last."""
        return is_asked_to_stop(self) or self._current_round + 1 >= self.conf.server.rounds

    # Parts.

    def client_config(self) -> Tree:
        """This round's `conf` for clients: the `client` section, the round's facts and the algorithms' sections."""
        conf = self.conf
        sections = {str(name): conf[name] for name in conf if name not in CORE_KEYS}
        sections = {name: as_tree(value) if OmegaConf.is_config(value) else value for name, value in sections.items()}
        facts = {"round_id": max(self._current_round, 0), "rounds": conf.server.rounds, "seed": conf.seed}
        return {**sections, **as_tree(conf.client), **facts, "task_id": conf.task_id}

    def get_client_uploads(self) -> dict[str, Tree]:
        """This round's accepted uploads: {MODEL: {cid: model}, DATA_SIZE: {cid: samples}}."""
        _require(self, Need.COHORT, "get_client_uploads")
        cohort = self._uploads()
        is_streamed = cohort.sizes and not cohort.models
        return _Uploads({DATA_SIZE: cohort.sizes} | ({} if is_streamed else {MODEL: cohort.models}))

    def client_sums(self) -> dict[str, tuple[float, float]]:
        """What this round's clients tracked, by tag: the weighted sum and the total weight behind each mean."""
        is_listed = overrides(type(self), BaseServer, "figures_acted_on")
        _require(self, Need.NOISY_FIGURES if is_listed else Need.RAW_FIGURES, "client_sums outside figures_acted_on")
        return self._uploads().tracked.sums()

    def client_tasks(self, cid: str) -> Sequence[str]:
        """The tasks that a client has training labels for. In a private run it gives all."""
        return self._run_context.tasks_of(cid)

    def ask_clients(self, question: str, clients: Iterable[ClientHandle], whole: bool = False) -> dict[str, Tree]:
        """Each client's `answer_question`, by id. Clients that fail, or have too few samples to train, give none.

        They get the model that they would train, or with `whole` the global one. Both ways count in the round's bytes.
        """
        _require(self, Need.QUESTIONS, "ask_clients")
        transport = self._run_context.transport
        chosen = list(dict.fromkeys(map(cid_of, clients)))
        common = self._download(cids=() if whole else chosen, split="train", question=question)
        download_of = self._downloads_by_client(common)
        asked: dict[ReceivedModel, list[str]] = {}
        for cid in chosen:
            if transport.size(cid, "train") > common.has_batch_norm:
                asked.setdefault(common if whole else download_of(cid), []).append(cid)
        answers, costs = {}, {}
        for download, cids in asked.items():
            down = download.model_bytes + payload_bytes(self.broadcast)
            for reply in transport.test(download, cids, self.conf.server.rounds - self._current_round):
                costs[reply.cid] = down, reply.bytes, transport.size(reply.cid, "train") / self.conf.client.batch_size
                _count_bytes(self, reply.bytes, down)
                if reply.status == "done":
                    answers[reply.cid] = reply.extras
                else:
                    logger.warning("Skipped: %s", reply.error)
        # What is asked for a test delays no training.
        for feature in self._round_hooks if self._cohort is None else ():
            feature.after_question(costs)
        return answers

    def model_answer(self, model: nn.Module, batch: Batch) -> Any:
        """What the global model, or one like it, answers for a batch of the server's own data. No label is used."""
        objective = self._run_context.objective
        inputs = batch_mover(model, self._run_context.server_device)(batch)[0]
        return objective.answer(objective.call(model, inputs))

    def model_figures(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
        """Such a model's `loss`, `accuracy` and so on, on batches of the server's own data."""
        objective = self._run_context.objective
        return objective.figures(evaluate(model, batches, objective, self._run_context.server_device))

    def has_local_parts(self) -> bool:
        """Whether clients keep parts of the model to themselves, so that the global one is not a whole model."""
        return bool(self._layout(self._model).local)

    def global_parameters(self) -> Weights:
        """The global model's trainable parameters that are averaged: those on which server mathematics acts."""
        tensors = named_tensors(self._model)
        return {name: tensors[name].detach() for name in self._layout(self._model).parameters}

    def sent_names(self) -> tuple[str, ...]:
        """The names of the global model's tensors that travel: those parameters, and the buffers."""
        return self._layout(self._model).sent

    def set_model(self, model: nn.Module, load_dict: bool = False) -> None:
        """Replace the global model, even by another architecture; with `load_dict`, take only its values."""
        if load_dict:
            tensors, layout = named_tensors(model), Layout.of(self._model)
            load_weights(self._model, {name: tensors[name] for name in layout.sent})
        else:
            self._model = model

    def shift_frozen(self, name: str, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to the global model's frozen weight `name`, a matrix.

        The factors are sent, counted and stored in place of the weight, until together they are larger than it is.
        """
        _require(self, Need.SAME_VERSION, "shift_frozen")
        tensors, federation = frozen_tensors(self._model), self._run_context
        if name not in tensors:
            raise TrainingError(f"shift_frozen: the model has no frozen weight '{name}'. {suggest(name, tensors)}")
        size = federation.frozen.shift(tensors[name], left, right)
        federation.shifts.shifts.append((name, size, tensors[name].nbytes))

    def track(self, name: str, value: object) -> None:
        """Log a number, or the mean of several, under `name` for this round. `round` stays the run's own count."""
        if name != "round":
            vars(self)["round_metrics"][name] = float(torch.as_tensor(value, dtype=torch.float64).detach().mean())

    def track_heat_map(self, name: str, table: Table) -> None:
        """Log a table, row -> column -> number, as a picture."""
        self._heat_maps[name] = table

    def secret(self) -> bytes:
        """A random key from the operating system. It survives a resume, and is erased when the run has finished."""
        return self._run_context.secret()

    def stop(self) -> None:
        """Make this round the last."""
        self._is_stop = True

    def _uploads(self) -> Cohort:
        if self._cohort is None:
            raise TrainingError("There are no uploads yet: they arrive in distribution_to_train.")
        return self._cohort

    def _layout(self, model: nn.Module, client_conf: Tree | None = None) -> Layout:
        cls = self._run_context.client_class
        has_local = overrides(cls, BaseClient, "local_keys")
        local = cls.local_keys(model, as_settings(client_conf or self.client_config())) if has_local else ()
        return Layout.of(model, local, with_buffers=self.conf.server.aggregation_content == "all")

    def _download(
        self,
        action: Literal["train", "test"] = "test",
        model: nn.Module | None = None,
        cids: Sequence[str] = (),
        **details: Any,
    ) -> ReceivedModel:
        """An instruction on `model`, or else on the global one, with the `weights_for_client` of `cids`."""
        model, conf, round_id = self._model if model is None else model, self.client_config(), self._current_round
        layout = self._layout(model, conf)
        instruction = Instruction(action, max(round_id, 0), {}, layout, conf, self.broadcast, self.summary, **details)
        download = ReceivedModel(instruction, model, frozen=self._run_context.frozen)
        if overrides(type(self), BaseServer, "weights_for_client"):
            download.by_client = {cid: _checked(self.weights_for_client(cid), cid, download) for cid in cids}
        return download

    def _downloads_by_client(self, common: ReceivedModel) -> Callable[[str], ReceivedModel]:
        """What each client gets in place of `common`: one object for all the clients of a group."""

        @functools.cache
        def of_group(group: str) -> ReceivedModel:
            if common.by_client:
                raise TrainingError("A server has either weights_for_client or group_for_download. Remove one of them.")
            model, instruction = self.model_for_group(common.model, group), common.instruction
            layout, summary = self._layout(model, instruction.conf), {**instruction.summary, _GROUP: group}
            instruction = replace(instruction, layout=layout, summary=summary, group=group)
            return ReceivedModel(instruction, model, frozen=self._run_context.frozen)

        return lambda cid: of_group(group) if (group := self.group_for_download(cid)) else common

    def _combined(self, aggregate: Aggregate) -> Weights:
        if self._cohort is not None:
            self._cohort.is_combined = True
        return aggregate.result(self._memory_of_rule(aggregate))

    def _memory_of_rule(self, aggregate: Aggregate) -> Tree:
        # As an attribute, what a rule remembers goes into checkpoints.
        return vars(self).setdefault("_rule_memory", {}) if aggregate.rule.holds_updates else {}

    def _draw(self, population: int, count: int, purpose: str) -> list[int]:
        if not self.conf.server.random_selection or count == population:
            return list(range(count))
        generator = numpy_generator(self.conf.seed, self._current_round, purpose)
        return generator.choice(population, count, replace=False).tolist()

    def _tracked_by_clients(self, figures: dict[str, float]) -> dict[str, float]:
        for feature in self._round_hooks:
            figures = {feature.tag_for_clients(tag): value for tag, value in figures.items()}
        return figures

    def _test_global(self, split: str) -> dict[str, float]:
        federation, self._by_clients = self._run_context, evaluation.ClientFigures()
        if split not in federation.own_splits:
            return {}
        metrics = federation.evaluate(self._download(split=split), self.conf.server.batch_size, self._tests_left())
        self._by_clients.pooled = metrics
        return evaluation.whole_figures(metrics, federation.objective)

    def _tests_left(self) -> float:
        return max(1.0, (self.conf.server.rounds - self._current_round) / self.conf.server.test_every)

    def _track_figures(self, prefix: str, figures: Mapping[str, Any] | None) -> None:
        """Log an evaluation's figures as `<prefix>/<name>`."""
        if figures is not None and not isinstance(figures, Mapping):
            raise TrainingError(
                f"A server's test_in_server or test_in_client must return a dict, not a {type(figures).__name__}: "
                "{'loss': ..., 'accuracy': ...}, with the accuracy in percent."
            )
        under = f"{prefix}/subset" if self._by_clients.is_subset else prefix
        if self._by_clients.untrained:
            self.track(f"{under}/untrained_clients", self._by_clients.untrained)
        if figures and self._by_clients.pooled and not prefix.startswith("val"):
            add_details(self._test_details, self._by_clients.pooled, self._run_context.objective, figures, under)
        self._by_clients.pooled = None
        for name, value in (figures or {}).items():
            # An EasyFL server's test_in_server answers with test_loss and test_accuracy.
            self.track(f"{under}/{name.removeprefix('test_').removeprefix(f'{prefix}/')}", value)


def personalizes(client_class: type[BaseClient], server_class: type[BaseServer]) -> bool:
    """Whether a hook on either side gives each client a personal model."""
    hooks = (
        overrides(client_class, BaseClient, "personalize"),
        overrides(server_class, BaseServer, "weights_for_client"),
    )
    return any(hooks)


def _checked(weights: object, cid: str, download: ReceivedModel) -> Weights:
    """What a server's `weights_for_client` has returned."""
    if not isinstance(weights, Mapping):
        raise TrainingError(f"weights_for_client must return a dict of tensors by name, not {type(weights).__name__}.")
    for name, value in weights.items():
        if name not in download.weights:
            raise TrainingError(f"weights_for_client: the model has no '{name}'. {suggest(name, download.weights)}")
        if not isinstance(value, Tensor) or value.shape != download.weights[name].shape:
            raise TrainingError(
                f"weights_for_client: '{name}' for client '{cid}' must be a tensor of the global one's shape, "
                f"{tuple(download.weights[name].shape)}. For another architecture, use model_for_group."
            )
    # A whole state_dict is welcome. Its frozen and local tensors, and the second names of tied ones, do not travel.
    return {name: weights[name].detach() for name in download.layout.sent if name in weights}


def _require(server: BaseServer, need: Need, name: str) -> None:
    who = f"{type(server).__name__}'s use of {name}"
    if context := vars(server).get("_run_context"):
        context.require(need, who)
    else:
        vars(server).setdefault(EARLY_NEEDS, {})[need] = who


def _count_bytes(server: BaseServer, up: int, down: int) -> None:
    metrics = vars(server)["round_metrics"]
    for tag, size in (("bytes/up", up), ("bytes/down", down)):
        metrics[tag] = metrics.get(tag, 0) + size


def _is_part(model: nn.Module, download: ReceivedModel, cohort: Cohort | None) -> bool:
    """Whether a module is neither an upload nor shaped like the global model."""
    if cohort and id(model) in cohort.replies:
        return False
    shapes = {name: tensor.shape for name, tensor in named_tensors(model).items()}
    return any(shapes.get(name) != download.weights[name].shape for name in download.layout.sent)


class _Uploads(dict[str, Tree]):
    def __missing__(self, key: str) -> Tree:
        if key == MODEL:
            raise TrainingError(
                "The uploads were summed as they arrived. Set keep_uploads = True on your server class."
            )
        raise KeyError(
            f"{key}: uploads hold MODEL and DATA_SIZE. Clients' figures are in client_sums() and round_metrics"
        )


#: The attributes that each run or round sets anew, and that checkpoints therefore leave out.
MANAGED_ATTRIBUTES = frozenset(
    {*vars(BaseServer(DictConfig({}))), "_run_context", "_round_hooks"} - {"broadcast", "summary"}
)
