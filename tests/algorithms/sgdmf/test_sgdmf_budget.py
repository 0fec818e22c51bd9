"""The reported epsilon, checked by a second accountant, and what keeps a run within it."""

import functools
import shutil
from collections import Counter
from pathlib import Path

import pytest
from dp_accounting import dp_event
from dp_accounting.pld import PLDAccountant
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import easyfl_ext
from easyfl_ext import ConfigError, DataError, TrainingError, registry
from easyfl_ext.algorithms.sgdmf import SGDMFClient, SGDMFServer
from easyfl_ext.privacy import Budget, epsilon_after, least_noise
from tests.algorithms.sgdmf import test_sgdmf
from tests.algorithms.sgdmf.test_sgdmf import PUBLIC, register
from tests.support import assert_same_run


def run(settings=None):
    """Registered ratings get their public lists, so that there is an epsilon."""
    return test_sgdmf.run((PUBLIC if registry.datasets.unnamed else {}) | (settings or {}))


def second_opinion(noise_multiplier, sample_rate, steps, delta, precision=1e-3, **others):
    return epsilon_by_pld(noise_multiplier, sample_rate, steps, delta, precision)


@functools.cache
def epsilon_by_pld(noise_multiplier, sample_rate, steps, delta, precision):
    step = dp_event.PoissonSampledDpEvent(sample_rate, dp_event.GaussianDpEvent(noise_multiplier))
    return PLDAccountant(value_discretization_interval=precision).compose(step, steps).get_epsilon(delta)


def assert_confirmed(result, asked=4):
    privacy = result.summary["privacy"]
    assert second_opinion(**privacy) <= privacy["epsilon"] <= asked
    assert privacy["epsilon"] == pytest.approx(second_opinion(**privacy), abs=0.03)


def count_steps():
    taken = Counter()

    @easyfl_ext.register_client
    class Client(SGDMFClient):
        def post_train(self):
            taken[self.cid] += self.steps_taken

    return taken


@pytest.mark.parametrize(("epsilon", "expected"), [(1, 3.954), (4, 1.387), (8, 0.936)])
@pytest.mark.wide
def test_the_default_noise_is_the_least_that_keeps_to_the_budget(epsilon, expected):
    noise = least_noise(Budget(epsilon, 1e-5, 0.1, 100))
    assert noise == pytest.approx(expected, rel=0.01)
    assert second_opinion(noise, 0.1, 100, 1e-5) <= epsilon < second_opinion(0.98 * noise, 0.1, 100, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "budget",
    [
        *(Budget(0.05, 1e-5, 0.1, 100), Budget(50, 1e-5, 0.1, 100), Budget(1, 1e-5, 0.5, 20), Budget(2, 0.5, 1, 1)),
        *(Budget(2, 1e-9, 0.001, 20_000), Budget(1000, 1e-5, 1, 20)),
    ],
    ids=str,
)
def test_unusual_budgets_are_kept(budget):
    noise = least_noise(budget)
    confirmed = second_opinion(noise, **vars(budget), precision=budget.epsilon / 20_000)
    assert 0.8 * budget.epsilon < confirmed <= epsilon_after(budget.steps, noise, budget) <= budget.epsilon


def test_a_budget_out_of_reach_is_refused():
    with pytest.raises(ConfigError, match=r"Raise sgdmf\.epsilon"):
        least_noise(Budget(1e-6, 1e-9, 0.1, 100), "sgdmf")


@pytest.mark.wide
@pytest.mark.parametrize("clients_per_round", [3, 1])
@pytest.mark.parametrize("unit", ["rating", "user"])
@pytest.mark.parametrize("partition", ["horizontal", "vertical"])
def test_a_second_accountant_confirms_the_summary(partition, unit, clients_per_round):
    register()
    taken = count_steps()
    result = run({"sgdmf.partition": partition, "sgdmf.unit": unit, "server.clients_per_round": clients_per_round})
    composes = (partition, unit) == ("vertical", "user")
    privacy = result.summary["privacy"]
    assert privacy["steps"] == (sum if composes else max)(taken.values())
    assert (privacy["unit"], privacy["delta"]) == (unit, 1e-5)
    assert (privacy["epsilon"] > 3.98) == (composes or clients_per_round == 3)
    assert_confirmed(result)


def test_the_budget_spent_is_in_tensorboard_each_round():
    register()
    result = run()
    events = EventAccumulator(str(next(result.run_dir.rglob("events.*")).parent)).Reload()
    spent = [event.value for event in events.Scalars("privacy/epsilon")]
    expected = [second_opinion(**result.summary["privacy"] | {"steps": steps}) for steps in (2, 4, 6)]
    assert spent == pytest.approx(expected, abs=0.03)


def test_a_long_run_logs_upper_bounds_and_ends_exact(monkeypatch):
    monkeypatch.setattr("easyfl_ext.algorithms.sgdmf.server.MOST_READINGS", 2)
    register()
    result = run()
    spent = [row["privacy/epsilon"] for row in result.history]
    assert second_opinion(**result.summary["privacy"] | {"steps": 2}) < spent[0] < spent[1] == spent[2]
    assert_confirmed(result)


def test_a_turn_whose_result_is_dropped_is_still_counted():
    @easyfl_ext.register_client
    class Client(SGDMFClient):
        def post_train(self):
            if self.cid == f"f{self.conf.round_id:07d}":
                raise OSError("lost on the way")

    register()
    assert run({"server.on_client_error": "skip"}).summary["privacy"]["steps"] == 6


@pytest.mark.parametrize(("unit", "expected"), [("rating", [6, 6, 6]), ("user", [3, 3])])
def test_a_client_whose_budget_is_spent_trains_no_more(unit, expected):
    @easyfl_ext.register_server
    class Greedy(SGDMFServer):
        def selection(self, clients, clients_per_round):
            self.conf.client.local_steps = 3
            return list(clients)

    register()
    taken = count_steps()
    result = run({"sgdmf.partition": "vertical", "sgdmf.unit": unit, "server.clients_per_round": 1})
    assert result.history[-1]["bytes/up"] == 0
    assert list(taken.values()) == expected
    assert_confirmed(result)


def crash(monkeypatch, settings):
    """A run that fails in its last round, after the clients have stepped."""

    def fail(server):
        if server._current_round == 2:
            raise OSError("power cut")

    with monkeypatch.context() as patch, pytest.raises(TrainingError, match="power cut"):
        patch.setattr(SGDMFServer, "post_train", fail)
        run({**settings, "task_id": "broken"})
    return Path("runs/broken")


@pytest.mark.parametrize("every", [0, 1])
def test_a_resumed_run_equals_an_unbroken_one(every, monkeypatch):
    register()
    settings = {"sgdmf.noise_seed": 7, "checkpoint.every": every, "server.clients_per_round": 2}
    resumed, unbroken = easyfl_ext.resume(crash(monkeypatch, settings)), run(settings)
    assert_same_run(resumed, unbroken)
    assert resumed.summary["privacy"] == unbroken.summary["privacy"]


def test_lost_steps_are_replayed_from_the_secret_key_which_is_then_gone(monkeypatch):
    register()
    folder = crash(monkeypatch, {"checkpoint.every": 1})
    key = (folder / "checkpoints" / "secret").read_bytes()
    shutil.copytree(folder, "twin")
    resumed = easyfl_ext.resume(folder)
    assert_same_run(resumed, easyfl_ext.resume("twin"))
    assert resumed.summary["privacy"]["steps"] == 6
    assert not [file for file in folder.rglob("*") if file.is_file() and key in file.read_bytes()]


def test_a_resume_that_could_spend_more_is_refused(monkeypatch):
    register()
    folder = crash(monkeypatch, {})
    for change in ("server.rounds=4", "server.rounds=2", "execution.threads=2", "stop.seconds=99"):
        with pytest.raises(ConfigError, match="cannot change when a private run resumes"):
            easyfl_ext.resume(folder, [change])


def test_a_resume_on_a_file_with_one_other_rating_is_refused(monkeypatch):
    """The same noise on two different gradients would cancel, and show that rating."""
    rows = [f"u{user},i{item},{1 + (user + item) % 5}" for user in range(60) for item in range(40)]
    file = Path("ratings.csv")
    file.write_text("\n".join(["user,item,rating", *rows]))
    folder = crash(monkeypatch, {"data.root": "ratings.csv"})
    for place in range(1, 4):
        edited = [*rows[:place], f"{rows[place][:-1]}0.5", *rows[place + 1 :]]
        file.write_text("\n".join(["user,item,rating", *edited]))
        with pytest.raises(DataError, match="not what the run was started on"):
            easyfl_ext.resume(folder)
    file.write_text("\n".join(["user,item,rating", *reversed(rows)]).replace(",", ";"))
    assert easyfl_ext.resume(folder).summary["status"] == "finished"


def test_a_run_without_noise_may_be_given_more_rounds():
    register()
    longer = easyfl_ext.resume(run({"sgdmf.epsilon": None}).run_dir, {"server.rounds": 4})
    assert_same_run(longer, run({"sgdmf.epsilon": None, "server.rounds": 4}))


def test_a_client_that_adds_no_noise_gets_no_guarantee():
    easyfl_ext.register_client(easyfl_ext.BaseClient, name="plain")
    register()
    with pytest.raises(ConfigError, match="takes the place of SGDMFClient"):
        run({"client.name": "plain"})
