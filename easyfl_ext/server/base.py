"""The server: the stages of a round, each of which a subclass may override."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from omegaconf import OmegaConf
from torch import nn

from easyfl_ext.client.base import BaseClient
from easyfl_ext.client.context import Dispatch
from easyfl_ext.client.upload import Upload
from easyfl_ext.config.resolve import CORE_KEYS, as_tree
from easyfl_ext.config.settings import as_settings
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.distributed import CPU
from easyfl_ext.errors import TrainingError
from easyfl_ext.models.weights import Layout, ModelStamp, Weights, load_weights, moved, named_tensors
from easyfl_ext.registry import overrides
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.server import evaluation
from easyfl_ext.server.aggregation import Aggregate, Rule
from easyfl_ext.server.federation import Federation
from easyfl_ext.server.gathering import Gathered, Gathering
from easyfl_ext.server.handles import cid_of

MODEL, DATA_SIZE = "model", "data_size"


class BaseServer:
    """A server that averages its clients' models, as in FedAvg.

    Whatever a subclass sets on `self` goes into checkpoints, unless the class names it in `transient`.
    """

    #: Attributes that checkpoints leave out.
    transient: ClassVar[Collection[str]] = ()
    #: Set it to read every uploaded model in a hook. Overriding `aggregation` or `aggregate` implies it.
    keep_uploads: ClassVar[bool] = False
    #: Set it on a class whose hooks work with `_model`, `mean` and `extras` on a GPU. Else they find them on the CPU.
    on_device: ClassVar[bool] = False
    _federation: Federation

    def __init__(
        self, conf: Any, test_data: Any = None, val_data: Any = None, is_remote: bool = False, local_port: Any = None
    ) -> None:
        self.conf = conf
        self.test_data = test_data
        self.val_data = val_data
        #: What every client finds in `received`.
        self.broadcast: dict[str, Any] = {}
        #: What ends up in summary.json.
        self.summary: dict[str, Any] = {}
        #: This round's figures so far, by tag.
        self.round_metrics: dict[str, float] = {}
        self.selected_clients: Sequence[Any] = []
        self._clients: Sequence[Any] = []
        self._model: Any = None
        self._compressed_model: Any = None
        self._current_round = -1
        self._is_stop = False
        self._gathered: Gathered | None = None
        self._client_figures: dict[str, dict[str, dict[str, float]]] = {}
        self._heat_maps: dict[str, Mapping[str, Mapping[str, float]]] = {}
        self._wants_model_saved = False

    # What an algorithm declares.

    @classmethod
    def arrange_data(cls, data: DataBundle, conf: Any) -> DataBundle:
        """The data that the run trains on, given the partitioned data."""
        return data

    @classmethod
    def check_setup(cls, model: nn.Module, conf: Any) -> None:
        """Raise a `ConfigError` if this server cannot work with the model or the config. It may fill in `conf`."""

    @classmethod
    def check_batch(cls, model: nn.Module, x: Any, conf: Any) -> None:
        """As `check_setup`, for a check that must run the model. It gets a copy of it, and a few inputs."""

    @classmethod
    def check_resume(cls, before: Any, after: Any) -> None:
        """Raise a `ConfigError` if a run with the config `before` must not go on with `after`."""

    @classmethod
    def restore_architecture(cls, model: nn.Module, summary: Mapping[str, Any]) -> nn.Module:
        """Repeat on the initial `model` any change of architecture that a run with this `summary` has made."""
        return model

    @classmethod
    def describe(cls, summary: Mapping[str, Any]) -> str:
        """Text on a run's result, which the command line prints after the figures."""
        return ""

    # The stages, in order.

    def pre_run(self) -> None:
        """Runs once before round 0, with `_model` and `_clients` in place. A resumed run does not repeat it."""

    def pre_train(self) -> None:
        """Runs at the start of a round."""

    def selection(self, clients: Sequence[Any], clients_per_round: int) -> Sequence[Any] | None:
        """Choose this round's clients: return them, or set `selected_clients`."""
        count = min(clients_per_round, len(clients))
        self.selected_clients = [clients[place] for place in self._draw(len(clients), count, "selection")]
        return self.selected_clients

    def compression(self) -> None:
        """Set `_compressed_model`, which is what clients download."""
        self._compressed_model = self._model

    def distribution_to_train(self) -> None:
        """Give each selected client its turn, and gather the uploads."""
        cls, cids = type(self), map(cid_of, self.selected_clients)
        keeps_models = self.keep_uploads or bool(overrides(cls, BaseServer, "aggregation", "aggregate"))
        decompress = self.decompression if overrides(cls, BaseServer, "decompression") else None
        gathering = Gathering(
            self._federation, self._dispatch(self._compressed_model), self.conf.server, decompress, keeps_models
        )
        self._gathered = gathered = gathering.run(list(dict.fromkeys(cids)))
        for tag, value in gathered.metrics.means().items():
            self.track(tag, value)
        self.round_metrics.update({"bytes/up": gathered.bytes_up, "bytes/down": gathered.bytes_down})

    def decompression(self, model: nn.Module) -> nn.Module:
        """Undo a client's `compression` on one upload."""
        return model

    def aggregation(self) -> None:
        """Combine the uploads into the new global model. It does not run in a round that has none."""
        gathered = self._uploads()
        if gathered.models:
            combined = named_tensors(self.aggregate(list(gathered.models.values()), list(gathered.weights.values())))
            mean = {name: combined[name].detach() for name in self._layout(self._model).sent}
        else:
            mean = moved(gathered.start, gathered.aggregate.result())
        try:
            with torch.no_grad():
                self.apply_update(mean, gathered.aggregate.extras)
        except RuntimeError as error:
            if "does not require grad" not in str(error):
                raise
            raise TrainingError(
                "apply_update runs under torch.no_grad(). To train a model there, do so `with torch.enable_grad():`."
            ) from error

    def aggregate(self, models: Sequence[nn.Module], weights: Sequence[float]) -> nn.Module:
        """A new model that combines `models` by `server.aggregation_strategy`."""
        dispatch, rule = self._dispatch(), Rule.of(self.conf.server)
        aggregate = Aggregate(dispatch.layout, rule, self._federation.server_device)
        for model, weight in zip(models, weights, strict=True):
            # An upload at its own weight counts as it does when streamed, where buffers and decoders may weigh apart.
            upload = self._gathered.uploads.get(id(model)) if self._gathered else None
            if upload is None or upload.weight != weight:
                share = 1.0 if rule.strategy == "equal" else float(weight)
                upload = Upload({}, weight=share, buffer_weight=share)
            aggregate.add(replace(upload, update=dispatch.layout.update(model, dispatch.weights)))
        combined = ModelStamp(self._model).copy(self._federation.server_device)
        load_weights(combined, moved(dispatch.weights, aggregate.result()))
        return combined

    def apply_update(self, mean: Weights, extras: dict[str, Any]) -> None:
        """Make the new global model from the uploads' `mean`, by name, and the sum of the clients' `extras`.

        Server mathematics goes here: change the entries of `mean`, then call `super().apply_update`.
        """
        load_weights(self._model, mean)

    def post_train(self) -> None:
        """Runs after the aggregation."""

    def pre_test(self) -> None:
        """Runs before `test`."""

    def test(self) -> None:
        """Evaluate the global model as `test/...` and `val/...`, and personal ones as `personal/...`."""
        data, client_class = self._federation.site.data, self._federation.site.client_class
        has_local_parts = bool(self._layout(self._model).local)
        # With parts that only clients train, the global model is not a whole model, and its figures would mislead.
        if not has_local_parts:
            if self.conf.test_mode == "test_in_client":
                self._track_figures("test", self.test_in_client())
            elif data.test is not None or overrides(type(self), BaseServer, "test_in_server"):
                self._track_figures("test", self.test_in_server(self._federation.site.device))
            if data.val is not None:
                self._track_figures("val", self._test_global("val"))
        if has_local_parts or overrides(client_class, BaseClient, "personalize"):
            self._track_figures("personal", self.test_in_client(personal=True))
            if data.val is not None and len(data.val.users):
                self._track_figures("val/personal", self.test_in_client(personal=True, split="val"))

    def test_in_server(self, device: Any = CPU) -> dict[str, float]:
        """The global model's figures on the whole test set, as `loss`, `accuracy` and so on."""
        return self._test_global("test")

    def test_in_client(self, personal: bool = False, split: str = "client_test") -> dict[str, float]:
        """The figures of the global model, or of each client's own, on the clients' test data, with their spread."""
        federation, data = self._federation, getattr(self._federation.site.data, split)
        if data is None:
            return {}
        users, count = data.users, min(self.conf.server.clients_per_round, len(data.users))
        chosen = (
            users if self.conf.server.test_all else [users[place] for place in self._draw(len(users), count, "test")]
        )
        cids = [cid for cid in chosen if data.size(cid)]
        if self._compressed_model is None and self._current_round >= 0:
            self.compression()
        results = federation.test_clients(
            self._dispatch(self._compressed_model), cids, split, personal, self._tests_left()
        )
        figures = evaluation.combine(results, federation.site.objective, self.conf.test_method)
        if split == "client_test":
            self._client_figures["personal" if personal else "global"] = figures.by_client
        self.round_metrics.update(
            {tag: value for tag, value in figures.tracked.items() if tag not in self.round_metrics}
        )
        return figures.overall

    def post_test(self) -> None:
        """Runs after `test`."""

    def save_model(self) -> None:
        """Have the model written to the run folder every `server.save_model_every` rounds."""
        every = self.conf.server.save_model_every
        self._wants_model_saved = bool(every) and (self._current_round + 1) % every == 0

    def should_stop(self) -> bool:
        """Whether the round that has just ended is the last."""
        return self._is_stop or self._current_round + 1 >= self.conf.server.rounds

    # Parts.

    def client_config(self) -> dict[str, Any]:
        """This round's `conf` for clients: the `client` section, the round's facts and the algorithms' sections."""
        conf = self.conf
        sections = {name: conf[name] for name in conf if name not in CORE_KEYS}
        sections = {name: as_tree(value) if OmegaConf.is_config(value) else value for name, value in sections.items()}
        facts = {"round_id": max(self._current_round, 0), "rounds": conf.server.rounds, "seed": conf.seed}
        return {**sections, **as_tree(conf.client), **facts, "task_id": conf.task_id}

    def get_client_uploads(self) -> dict[str, dict[str, Any]]:
        """This round's accepted uploads: {MODEL: {cid: model}, DATA_SIZE: {cid: samples}}."""
        gathered = self._uploads()
        is_streamed = gathered.sizes and not gathered.models
        return _Uploads({DATA_SIZE: gathered.sizes} | ({} if is_streamed else {MODEL: gathered.models}))

    def client_sums(self) -> dict[str, tuple[float, float]]:
        """What this round's clients tracked, by tag: the weighted sum and the total weight behind each mean."""
        return self._uploads().metrics.sums()

    def global_parameters(self) -> Weights:
        """The global model's trainable parameters that are averaged: those on which server mathematics acts."""
        tensors = named_tensors(self._model)
        return {name: tensors[name].detach() for name in self._layout(self._model).parameters}

    def set_model(self, model: nn.Module, load_dict: bool = False) -> None:
        """Replace the global model, even by another architecture; with `load_dict`, take only its values."""
        if load_dict:
            tensors, layout = named_tensors(model), Layout.of(self._model)
            load_weights(self._model, {name: tensors[name] for name in layout.sent})
        else:
            self._model = model

    def track(self, name: str, value: Any) -> None:
        """Log a number, or the mean of several, under `name` for this round. `round` stays the run's own count."""
        if name != "round":
            self.round_metrics[name] = float(torch.as_tensor(value, dtype=torch.float64).detach().mean())

    def track_heat_map(self, name: str, table: Mapping[str, Mapping[str, float]]) -> None:
        """Log a table, row -> column -> number, as a picture."""
        self._heat_maps[name] = table

    def secret(self) -> bytes:
        """A random key from the operating system. It survives a resume, and is erased when the run has finished."""
        return self._federation.secret()

    def stop(self) -> None:
        """Make this round the last."""
        self._is_stop = True

    def _uploads(self) -> Gathered:
        if self._gathered is None:
            raise TrainingError("There are no uploads yet: they arrive in distribution_to_train.")
        return self._gathered

    def _layout(self, model: nn.Module, client_conf: dict[str, Any] | None = None) -> Layout:
        local = self._federation.site.client_class.local_keys(model, as_settings(client_conf or self.client_config()))
        return Layout.of(model, local, with_buffers=self.conf.server.aggregation_content == "all")

    def _dispatch(self, model: nn.Module | None = None) -> Dispatch:
        model, conf = self._model if model is None else model, self.client_config()
        return Dispatch(max(self._current_round, 0), model, self._layout(model, conf), conf, self.broadcast)

    def _draw(self, population: int, count: int, purpose: str) -> list[int]:
        if not self.conf.server.random_selection or count == population:
            return list(range(count))
        generator = numpy_generator(self.conf.seed, self._current_round, purpose)
        return generator.choice(population, count, replace=False).tolist()

    def _test_global(self, split: str) -> dict[str, float]:
        federation = self._federation
        if getattr(federation.site.data, split) is None:
            return {}
        metrics = federation.test_global(self._dispatch(), split, self.conf.server.batch_size, self._tests_left())
        return evaluation.whole_figures(metrics, federation.site.objective)

    def _tests_left(self) -> float:
        return max(1.0, (self.conf.server.rounds - self._current_round) / self.conf.server.test_every)

    def _track_figures(self, prefix: str, figures: Mapping[str, Any] | None) -> None:
        if figures is not None and not isinstance(figures, Mapping):
            raise TrainingError(
                f"A server's test_in_server or test_in_client must return a dict, not a {type(figures).__name__}: "
                "{'loss': ..., 'accuracy': ...}, with the accuracy in percent."
            )
        for name, value in (figures or {}).items():
            # An EasyFL server's test_in_server answers with test_loss and test_accuracy.
            self.track(f"{prefix}/{name.removeprefix('test_').removeprefix(f'{prefix}/')}", value)


class _Uploads(dict[str, dict[str, Any]]):
    def __missing__(self, key: str) -> dict[str, Any]:
        if key == MODEL:
            raise TrainingError(
                "The uploads were summed as they arrived. Set keep_uploads = True on your server class."
            )
        raise KeyError(key)


#: The attributes that each run or round sets anew, and that checkpoints therefore leave out.
MANAGED_ATTRIBUTES = frozenset({*vars(BaseServer(None)), "_federation"} - {"broadcast", "summary"})
