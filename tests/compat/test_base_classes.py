"""Each name of EasyFL's two base classes works, or says at once that it does not and what to use."""

import copy
import inspect

import pytest
import torch
from torch import nn

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer
from easyfl_ext.server.base import DATA_SIZE, MODEL
from easyfl_ext.tracking import metric
from tests.support import SIZES, assert_close, assert_identical, assert_same_run, register_problem, run, seeded_model

#: Every method and attribute of EasyFL's classes: those that a run calls, those that it only offers, and the rest.
NAMES = {
    BaseClient: {
        "called": "download decompression pre_train train post_train pretrain_setup load_loss_fn load_optimizer "
        "load_loader test_local pre_test test post_test encryption compression post_upload simulate_straggler",
        "offered": "cid conf train_data train_loader test_data test_loader device train_time test_time train_accuracy "
        "train_loss test_accuracy test_loss _sleep_time compressed_model model is_remote _tracker _is_train track",
        "absent": "run_train run_test upload construct_upload_request upload_remotely start_service connect_to_server "
        "operate save_metrics round_time profiled _upload_holder local_port _server_addr _tracker_addr _server_stub",
    },
    BaseServer: {
        "called": "pre_train post_train pre_test test post_test should_stop test_in_client selection compression "
        "distribution_to_train get_test_clients decompression aggregation aggregate save_model track "
        "track_test_results",
        "offered": "conf test_data val_data is_remote _is_training _should_stop _current_round _model "
        "_compressed_model _clients selected_clients grouped_clients _tracker stop test_in_server is_training "
        "set_model set_clients num_of_clients get_client_uploads _do_every print_ is_primary_server",
        "absent": "start train grouping_for_distributed distribution_to_train_locally distribution_to_train_remotely "
        "distribution_to_test distribution_to_test_locally distribution_to_test_remotely _distribution_remotely "
        "aggregation_test _mean_value _weighted_value _reset set_client_uploads_train set_client_uploads_test "
        "set_client_uploads start_service connect_remote_clients init_etcd start_remote_training init_tracker "
        "save_tracker track_communication_cost _should_track _should_gather_metrics gather_client_train_metrics "
        "condition notify_all profile_training_speed update_default_time _should_update_round_time local_port "
        "_client_uploads _etcd _server_metric _round_time _begin_train_time _start_time client_stubs default_time "
        "_cumulative_times _accuracies _condition",
    },
}
ONE_ROUND = {"server.rounds": 1}


def register(cls):
    register_problem()
    (easyfl_ext.register_client if issubclass(cls, BaseClient) else easyfl_ext.register_server)(cls)
    return cls


@pytest.mark.parametrize("base", NAMES)
def test_each_name_is_called_offered_or_explained(base, caplog):
    called, offered, absent = (names.split() for names in NAMES[base].values())
    instances, calls = [], set()

    def recorded(name):
        def method(self, *arguments, **options):
            instances.append(self)
            calls.add(name)
            return getattr(base, name)(self, *arguments, **options)

        return method

    register(type("Own", (base,), {name: recorded(name) for name in called}))
    run({**ONE_ROUND, "client.local_test": True}, test_mode="test_in_client")
    assert calls == set(called)
    assert [name for name in offered if not hasattr(instances[0], name)] == []
    for name in absent:
        with pytest.raises(AttributeError, match=rf"EasyFL's {name} does not exist here\. \w.+\."):
            getattr(instances[0], name)

    register(type("Own", (base,), dict.fromkeys(absent, lambda self: 1 / 0)))
    run(ONE_ROUND)
    assert [name for name in absent if f"Own.{name} is not a stage here" not in caplog.text] == []


@pytest.mark.parametrize("base", NAMES)
def test_a_subclass_may_keep_values_of_its_own_under_the_new_names(base):
    (holder,) = base.__bases__
    names = [
        name for name, value in vars(holder).items() if not name.startswith("__") and not inspect.isfunction(value)
    ]
    names = [name for name in names if name not in ("_should_stop", "_sleep_time")] + ["_do_every"]

    class Counting(base):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            for name in names:
                setattr(self, name, 0)

        def post_train(self):
            for name in names:
                setattr(self, name, getattr(self, name) + 1)
            self.track("count", [getattr(self, name) for name in names])

    register(Counting)
    resumed = easyfl_ext.resume(run({"server.rounds": 2}).run_dir, {"server.rounds": 3})
    assert [row["count"] for row in resumed.history] == [1, 2, 3]


def test_methods_of_a_subclass_and_of_a_later_parent_keep_their_meaning():
    class Helper:
        def num_of_clients(self):
            return 77

        def _mean_value(self):
            return 5

    class Own(BaseServer, Helper):
        def _should_stop(self):
            return False

        def post_test(self):
            self.summary.setdefault("seen", []).append(self.num_of_clients() + self._mean_value())

    register(Own)
    assert run(test_mode="test_in_client").summary["seen"] == [82] * 3


def test_should_stop_ends_the_run():
    class Stopping(BaseServer):
        def post_train(self):
            assert self.is_training() and not self._should_stop
            self._should_stop = self._current_round == 1

    register(Stopping)
    assert len(run({"server.rounds": 5}).history) == 2


def test_get_test_clients_decides_who_is_tested():
    class Choosing(BaseServer):
        def get_test_clients(self):
            assert [client.cid for client in super().get_test_clients()] == list(SIZES)
            return self.grouped_clients

    register(Choosing)
    result = run({"server.clients_per_round": 1, "server.random_selection": False}, test_mode="test_in_client")
    x, y = result.data.test.samples("a").fetch(torch.arange(5))
    assert result.metrics["test/subset/loss"] == pytest.approx(nn.functional.cross_entropy(result.model(x), y).item())


def test_track_test_results_gets_easyfls_names_and_no_time_enters_the_history():
    seen = []

    class Watching(BaseServer):
        def test_in_server(self, device):
            results = super().test_in_server(device)
            seen.append(results[metric.TEST_ACCURACY])
            return results

        def track_test_results(self, results):
            super().track_test_results(results)
            seen.extend([results[metric.TEST_ACCURACY], results[metric.TEST_LOSS], results[metric.TEST_TIME] > 0])

    register_problem()
    expected = run(ONE_ROUND)
    register(Watching)
    assert_same_run(run(ONE_ROUND), expected)
    assert seen == [*[expected.metrics["test/accuracy"]] * 2, expected.metrics["test/loss"], True]


def test_track_test_results_is_called_after_each_test_even_if_the_class_calls_it_too():
    seen = []

    class Calling(BaseServer):
        def track_test_results(self, results):
            seen.append(metric.TEST_TIME in results)

        def post_test(self):
            self.track_test_results({metric.TEST_LOSS: 1.0})

    register(Calling)
    run(ONE_ROUND)
    assert seen == [True, False]


def test_the_servers_small_helpers_and_keys(caplog):
    class Asking(BaseServer):
        def post_train(self):
            conf = self.conf
            assert self.is_primary_server() and not (conf.is_distributed or conf.gpu or conf.distributed.rank)
            assert self.grouped_clients is self.selected_clients and conf.server.save_model_path == ""
            due = [self._do_every(every, self._current_round, conf.server.rounds) for every in (0, 2)]
            self.print_(f"100% of {self.num_of_clients()}: {due}")

    register(Asking)
    run()
    printed = [line for line in caplog.messages if line.startswith("100% of 4")]
    assert [line[11:] for line in printed] == ["[False, False]", "[False, True]", "[True, True]"]


def test_save_model_path_gets_easyfls_files(tmp_path):
    register_problem()
    result = run({"server.save_model_path": "kept/here", "server.save_model_every": 2}, task_id="t")
    files = sorted((tmp_path / "kept/here").iterdir())
    assert [file.name for file in files] == ["t_global_model_r_1.pth", "t_global_model_r_2.pth"]
    assert_identical(torch.load(files[1]), result)


class PartByPart(BaseServer):
    needs = frozenset({easyfl_ext.Need.SINGLE_UPLOADS})

    def aggregation(self):
        uploads = self.get_client_uploads()
        for part in ("encoder", "head"):
            parts = [getattr(model, part) for model in uploads[MODEL].values()]
            before = copy.deepcopy(parts[0])
            combined = self.aggregate(parts, list(uploads[DATA_SIZE].values()))
            getattr(self._model, part).load_state_dict(combined.state_dict())
            assert_identical(parts[0], before)


@pytest.mark.parametrize("strategy", ["FedAvg", "equal", "median"])
def test_aggregate_takes_submodules(strategy):
    register_problem(seeded_model(norm=True))
    settings = {**ONE_ROUND, "server.aggregation_strategy": strategy}
    expected = run(settings)
    easyfl_ext.register_server(PartByPart)
    assert_close(run(settings), expected)


def test_aggregate_refuses_to_clip_a_part():
    register(PartByPart)
    with pytest.raises(easyfl_ext.TrainingError, match="act on whole updates"):
        run({"server.clip_norm": 1})


def test_a_clients_accuracy_test_time_and_sleep(monkeypatch):
    slept = []
    monkeypatch.setattr("time.sleep", slept.append)

    class Slow(BaseClient):
        def __init__(self, cid, conf, train_data, test_data, device):
            super().__init__(cid, conf, train_data, test_data, device, 0.25)

        def post_train(self):
            assert self._is_train and (self.test_time, self.sleep_time) == (0, 0.25)
            self.train_accuracy += [self.conf.round_id, self.conf.round_id + 1]

        def post_test(self):
            assert self.test_time > 0 and not self._is_train

    register(Slow)
    result = run({"client.local_epoch": 2, "execution.batched": True}, test_mode="test_in_client")
    assert [row["train/accuracy"] for row in result.history] == [0.5, 1.5, 2.5]
    assert slept == [0.25] * 12
