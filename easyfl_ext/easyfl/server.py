"""The names of EasyFL's `BaseServer` that are no part of a round's stages."""

import io
import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from omegaconf import DictConfig
from torch import nn

from easyfl_ext.easyfl.attributes import DATABASE, DISTRIBUTED, REMOTE, Absent, Computed, EasyFLNames
from easyfl_ext.easyfl.metric import TEST_TIME
from easyfl_ext.inspection import overrides
from easyfl_ext.server.context import RunContext
from easyfl_ext.server.handles import ClientHandle, ClientList
from easyfl_ext.storage.files import write_atomically, writing

logger = logging.getLogger(__name__)
_TEST = "Override test_in_client, or get_test_clients to choose who is tested."
_TIMES = "A round's seconds are in round_metrics['round_seconds'], from post_train on."
_UPLOADS = "Read the uploads with get_client_uploads(), and change them in decompression or aggregation."


class Figures(dict[str, float]):
    """A test's figures, which also answer to EasyFL's `test_loss` and `test_accuracy`."""

    def __missing__(self, name: str) -> float:
        if name.removeprefix("test_") not in self:
            raise KeyError(name)
        return self[name.removeprefix("test_")]


class EasyFLServer(EasyFLNames):
    conf: DictConfig
    _model: nn.Module
    _clients: Sequence[ClientHandle]
    _run_context: RunContext
    _current_round: int
    _is_stop: bool
    _track_figures: Callable[..., None]
    _draw: Callable[..., list[int]]

    is_remote = False
    _tracker = None
    _should_stop = Computed[bool](lambda server: server._is_stop)
    _is_training = Computed[bool](lambda server: not server._is_stop)
    grouped_clients = Computed[Sequence[ClientHandle]](lambda server: server.selected_clients)

    def get_test_clients(self) -> Sequence[ClientHandle]:
        """The clients that `test_in_client` evaluates: all, or without `server.test_all` a draw of a round's size."""
        return ClientList(self._run_context, clients_to_test(self, "client_test"))

    def track_test_results(self, results: Mapping[str, float]) -> None:
        """Log the global model's figures. After each test it gets `test_loss`, `test_accuracy` and `test_time`."""
        self._track_figures("test", {name: value for name, value in results.items() if name != TEST_TIME})

    def num_of_clients(self) -> int:
        return len(self._clients)

    def set_clients(self, clients: Sequence[ClientHandle]) -> None:
        self._clients = clients

    def is_primary_server(self) -> bool:
        """Always: a run has one server, however many workers it uses."""
        return True

    def is_training(self) -> bool:
        return self._is_training

    def print_(self, content: object) -> None:
        logger.info("%s", content)

    def _do_every(self, every: int, current_round: int, rounds: int) -> bool:
        """True once in `every` rounds, and in the last. With 0, as `server.save_model_every` may be, in that alone."""
        return current_round + 1 == rounds or (every > 0 and (current_round + 1) % every == 0)

    start = Absent("The run has the loop over rounds. Use pre_run, pre_train, post_train and should_stop.")
    _reset = Absent("Use pre_run.")
    train = Absent("Override the stages: selection, compression, distribution_to_train and aggregation.")
    distribution_to_train_locally = Absent("Override distribution_to_train, and call super().")
    distribution_to_test = Absent(_TEST)
    distribution_to_test_locally = Absent(_TEST)
    aggregation_test = Absent(f"test_method says how the clients' figures are combined. {_TEST}")
    _mean_value = Absent("Use numpy.mean.")
    _weighted_value = Absent("Use numpy.average.")
    _client_uploads = Absent(_UPLOADS)
    set_client_uploads = Absent(_UPLOADS)
    set_client_uploads_train = Absent(_UPLOADS)
    set_client_uploads_test = Absent(_TEST)
    _accuracies = Absent("Keep a list of your own in track_test_results, or read the result's history.")
    _cumulative_times = Absent(_TIMES)
    _start_time = Absent(_TIMES)
    _round_time = Absent(_TIMES)
    _begin_train_time = Absent(_TIMES)
    track_communication_cost = Absent("Each round logs bytes/up and bytes/down.")
    init_tracker = Absent(DATABASE)
    save_tracker = Absent(DATABASE)
    _should_track = Absent(DATABASE)
    _server_metric = Absent(DATABASE)
    _should_gather_metrics = Absent(DATABASE)
    gather_client_train_metrics = Absent("client_sums() has what the round's clients tracked.")
    grouping_for_distributed = Absent(f"grouped_clients is selected_clients. {DISTRIBUTED}")
    default_time = Absent(DISTRIBUTED)
    profile_training_speed = Absent(DISTRIBUTED)
    update_default_time = Absent(DISTRIBUTED)
    _should_update_round_time = Absent(DISTRIBUTED)
    distribution_to_train_remotely = Absent(REMOTE)
    distribution_to_test_remotely = Absent(REMOTE)
    _distribution_remotely = Absent(REMOTE)
    start_service = Absent(REMOTE)
    start_remote_training = Absent(REMOTE)
    connect_remote_clients = Absent(REMOTE)
    client_stubs = Absent(REMOTE)
    local_port = Absent(REMOTE)
    init_etcd = Absent(REMOTE)
    _etcd = Absent(REMOTE)
    condition = Absent(REMOTE)
    _condition = Absent(REMOTE)
    notify_all = Absent(REMOTE)


def clients_to_test(server: EasyFLServer, split: str) -> Sequence[str]:
    users, conf = server._run_context.transport.clients(split), server.conf.server
    if conf.test_all:
        return users
    return [users[place] for place in server._draw(len(users), min(conf.clients_per_round, len(users)), "test")]


def is_asked_to_stop(server: EasyFLServer) -> bool:
    # A method of that name would be true, and so end the run after one round.
    flag = server._should_stop
    return server._is_stop or (isinstance(flag, int | np.bool_ | torch.Tensor) and bool(flag))


def report_test(server: EasyFLServer, figures: Mapping[str, float] | None, seconds: float) -> None:
    """Log a test's figures, and show them to the subclass's `track_test_results`, as EasyFL does."""
    server._track_figures("test", figures)
    if figures is not None and overrides(type(server), EasyFLServer, "track_test_results"):
        results = {f"test_{tag.removeprefix('test_').removeprefix('test/')}": one for tag, one in figures.items()}
        server.track_test_results({**results, TEST_TIME: seconds})


def save_state_dict(server: EasyFLServer) -> None:
    """Under `server.save_model_path`, write the file that EasyFL writes."""
    conf, number = server.conf.server, server._current_round
    if conf.save_model_path and (
        EasyFLServer._do_every(server, conf.save_model_every, number, conf.rounds) or is_asked_to_stop(server)
    ):
        path = Path(conf.save_model_path).expanduser() / f"{server.conf.task_id}_global_model_r_{number}.pth"
        state = server._model.state_dict()
        state.update({name: value.cpu() for name, value in state.items() if isinstance(value, torch.Tensor)})
        torch.save(state, file := io.BytesIO())
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, file.getvalue())
