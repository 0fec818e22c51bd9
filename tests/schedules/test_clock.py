"""Simulated time in synchronous rounds, against times worked out by hand."""

import itertools
import math
import statistics
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, DataError
from easyfl_ext.clock.devices import Profile, generated_devices, sometimes_away
from easyfl_ext.clock.trace import read_trace
from easyfl_ext.config.schema import ClockConfig
from easyfl_ext.config.settings import as_settings
from easyfl_ext.server import DATA_SIZE
from tests.coordinator.test_resume import interrupted
from tests.plain_support import mean, state
from tests.schedules.support import BATCHES, LINK, STEP, TRACE, TURN, column, register_in_order, traced, trained
from tests.support import (
    CLASSIFICATION_ALGORITHMS,
    SIZES,
    assert_close,
    assert_identical,
    assert_same_run,
    register_problem,
    run,
    seeded_model,
)

ONE = {"server.rounds": 1}


def options(**given):
    return as_settings(asdict(ClockConfig(**given)))


def noting_cohorts():
    cohorts = []

    class Noting(BaseServer):
        def post_train(self):
            cohorts.append("".join(sorted(self.get_client_uploads()[DATA_SIZE])))

    easyfl_ext.register_server(Noting)
    return cohorts


@pytest.mark.parametrize("batched", [False, True])
def test_a_plain_round_is_fedavg_timed_by_its_slowest_client(batched):
    register_problem()
    settings = traced() | {"execution.batched": batched}

    result = run(settings)

    assert column(result, "clock/seconds") == pytest.approx([11.3, 22.6, 33.9])
    assert_identical(result, run({key: value for key, value in settings.items() if key != "clock"}))


def test_time_follows_the_real_batches_and_bytes():
    register_problem(sizes={"a": 7})
    settings = traced() | ONE

    coded = run(settings, compression={"upload": "topk", "ratio": 0.1}).history[0]
    assert coded["bytes/up"] < 172 / 2
    assert coded["clock/seconds"] == pytest.approx(1 + 2 + coded["bytes/up"] / 172)
    # Ditto trains twice, and SCAFFOLD sends twice as much.
    assert column(run(settings, algorithm="ditto"), "clock/seconds") == pytest.approx([1 + 4 + 1])
    assert column(run(settings, algorithm="scaffold"), "clock/seconds") == pytest.approx([1 + 2 + 2])
    accumulating = {"client.local_steps": 3, "client.virtual_batch_multiplier": 2}
    assert column(run(settings | accumulating), "clock/seconds") == pytest.approx([1 + 6 + 1])


def test_a_poll_lasts_as_long_as_its_slowest_client():
    register_problem()

    result = run(traced() | ONE | {"server.clients_per_round": 3}, algorithm="powerofchoice")

    # Client d downloads, reads its 9 samples in fours, and answers with 8 bytes. Then c or d is the last to train.
    poll = 1 + 9 / 4 * STEP["d"] / 3 + 8 / 172
    assert round(result.history[0]["clock/seconds"] - poll, 6) in (8.5, 11.3)


def test_a_loop_of_the_users_own_is_timed_as_the_config_describes_it(caplog):
    class Idle(BaseClient):
        def train(self, conf, device):
            self.train_loss = [1.0]

    register_problem()
    easyfl_ext.register_client(Idle)

    result = run(traced() | ONE | {"client.local_epoch": 2})

    assert column(result, "clock/seconds") == pytest.approx([2 + 2 * BATCHES["d"] * STEP["d"]])
    assert "loop of their own" in caplog.text


def test_a_loop_of_the_users_own_is_timed_by_the_batches_that_it_loads(caplog):
    class Thrice(BaseClient):
        def train(self, conf, device):
            self.train_loss = [1.0 for _ in range(3) for _ in self.load_loader(conf)]

    register_problem()
    easyfl_ext.register_client(Thrice)

    result = run(traced() | ONE | {"client.local_epoch": 2})

    assert column(result, "clock/seconds") == pytest.approx([2 + 3 * BATCHES["d"] * STEP["d"]])
    assert "loop of their own" not in caplog.text


@pytest.mark.wide
@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize(
    ("clock", "places", "first", "seconds"),
    [
        ({"over_selection": 2}, 2, "ab", TURN["b"]),
        ({"over_selection": 1.3}, 3, "abc", TURN["c"]),
        ({"deadline": 9}, 4, "abc", 9),
        ({"deadline": 99}, 4, "abcd", TURN["d"]),
        ({"over_selection": 2, "deadline": 4.05}, 2, "a", 4.05),
    ],
)
def test_a_round_keeps_those_that_are_in_when_it_closes(clock, places, first, seconds, keeps):
    model, data = register_in_order()
    easyfl_ext.register_server(type("Keeper", (BaseServer,), {"keep_uploads": keeps}))

    result = run(traced(**clock) | ONE | {"server.clients_per_round": places})

    uploads = [trained(model, state(model), data[cid]) for cid in first]
    assert_close(result, mean(uploads, [SIZES[cid] for cid in first]))
    (row,) = result.history
    assert row["clock/seconds"] == pytest.approx(seconds)
    assert (row["clock/late"], row["bytes/up"], row["bytes/down"]) == (4 - len(first), 172 * len(first), 172 * 4)


def test_of_equally_fast_clients_only_the_wanted_number_count():
    register_problem(sizes=dict.fromkeys("abcd", 8))

    result = run({"clock.speeds": "equal", "clock.over_selection": 2, "server.clients_per_round": 2})

    assert column(result, "bytes/up") == [2 * 172] * 3


def test_a_client_that_fails_leaves_its_place_to_the_next():
    class Failing(BaseClient):
        def post_train(self):
            assert self.cid != "a"

    register_problem()
    easyfl_ext.register_client(Failing)
    cohorts = noting_cohorts()

    run(traced(over_selection=2) | ONE | {"server.clients_per_round": 2, "server.on_client_error": "skip"})

    assert cohorts == ["bc"]


def test_a_late_client_keeps_its_old_state_and_an_empty_round_changes_nothing(caplog):
    model, _ = register_problem()

    result = run(traced(deadline=9), algorithm="fedper")
    with pytest.raises(ConfigError, match="'d' never trained"):
        result.client_model("d")
    assert not result.client_model("c").head.weight.equal(model.head.weight)

    missed = run(traced(deadline=1))
    assert_identical(missed, model)
    assert column(missed, "clock/seconds") == [1, 2, 3]
    assert "all missed the deadline" in caplog.text


def test_clients_that_are_away_are_not_chosen_and_a_turn_pauses_for_them():
    register_problem(sizes={"a": 7, "b": 12})
    cohorts = noting_cohorts()
    trace = "client,step_seconds,away_from,away_until\na,1,0,5\na,,6,16\nb,0.7,0,20\n"

    result = run(traced(trace, period=100))

    # Nobody is there until 5. Then a has 1 second before its second absence, and 3 after it.
    assert column(result, "clock/seconds") == pytest.approx([19, 23, 27.1])
    assert cohorts == ["a", "a", "ab"]


@given(st.sets(st.integers(0, 9), min_size=1), st.integers(0, 9), st.integers(0, 40), st.integers(0, 40))
def test_a_device_works_only_in_the_seconds_in_which_it_is_there(there, shift, start, work):
    device = Profile(1, 1, 1, [(second, second + 1) for second in sorted(there)], 10, shift)
    usable = [second for second in range(start, 600) if (second + shift) % 10 in there]

    assert device.after(start + 0.0, work + 0.5) == usable[work] + 0.5
    assert device.is_present(start + 0.25) == (usable[0] == start)


def test_generated_devices_have_the_stated_median_spread_and_share_of_absence():
    given = options(speeds="lognormal", spread=0.7, step_seconds=2, bandwidth=5, away_share=0.3)
    devices = sometimes_away(generated_devices(given, 0), given, 0)
    drawn = [devices(str(cid)) for cid in range(3000)]

    for values, median in (([one.step_seconds for one in drawn], 2), ([one.upload for one in drawn], 5)):
        assert statistics.median(values) == pytest.approx(median, rel=0.06)
        assert statistics.stdev(map(math.log, values)) == pytest.approx(0.7, rel=0.05)
    assert statistics.fmean(one.is_present(1234.5) for one in drawn) == pytest.approx(0.7, abs=0.03)
    assert devices("7") == drawn[7] != generated_devices(given, 1)("7")


def test_a_trace_as_a_spreadsheet_saves_it():
    text = "\ufeffDevice;Step Seconds;Upload;Away-From;Away-Until\r\nx;0,5;2;80;10\r\nx;;;5;20\r\n\r\ny;1,25;;;\r\n"
    Path("trace.csv").write_text(text, encoding="utf-8")

    profiles, is_by_client = read_trace(options(speeds="trace.csv", period=100))

    assert profiles == {"x": Profile(0.5, 10, 2, ((20, 80),), 100), "y": Profile(1.25, 10, 10, (), 100)}
    assert not is_by_client


def test_a_gap_and_a_misspelt_id_in_a_trace_get_a_warning(caplog):
    register_problem()

    run(traced(TRACE.replace("0.7", "") + "A,3\n") | ONE)

    assert "gives 'b' no step_seconds" in caplog.text
    assert "no clients, such as 'A'" in caplog.text


def test_clients_draw_the_devices_of_a_trace_that_does_not_name_them():
    register_problem(sizes={f"c{place}": 4 for place in range(20)})

    result = run(traced("step_seconds\n1\n5\n") | {"server.clients_per_round": 1, "server.rounds": 12})

    times = [0, *column(result, "clock/seconds")]
    assert {round(end - start, 6) for start, end in itertools.pairwise(times)} == {3, 7}


@pytest.mark.parametrize(
    ("trace", "message"),
    [
        (TRACE.replace("d,", "e,"), "no row for client 'd'"),
        (TRACE.replace("0.7", "0"), "line 3, column 'step_seconds' must be above 0"),
        (TRACE.replace("0.7", "fast"), "line 3.*is not a number"),
        (TRACE + "a,2\n", "line 6.*differs from line 2"),
        (TRACE + ",2\n", "line 6.*is empty"),
        ("client,speed\na,1\n", "at least one of step_seconds"),
        ("client,away_from\na,1\n", "both away_from and away_until"),
        ("client,away_from,away_until\na,1,1e6\n", "line 2.*clock.period"),
        ("client,away_from,away_until\na,0,86400\n", "away for all"),
    ],
)
def test_a_bad_trace_is_refused_before_anything_is_written(trace, message):
    register_problem()
    with pytest.raises(DataError, match=message):
        run(traced(trace), task_id="x")
    assert not Path("runs/x/config.yaml").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clock.speeds": "lognorml"}, "equal, lognormal or a trace file"),
        ({"clock.over_selection": 1.5, "privacy.clip_norm": 1, "privacy.epsilon": None}, "push out another"),
        ({"clock.away_share": 0.5, "privacy.clip_norm": 1, "privacy.epsilon": None}, "who is away"),
    ],
)
def test_refusals(settings, message):
    register_problem()
    with pytest.raises(ConfigError, match=message):
        run(settings)


def test_a_private_run_is_timed_and_may_have_a_deadline():
    register_problem()

    result = run(traced(deadline=9) | {"privacy.clip_norm": 1, "privacy.epsilon": None})

    assert column(result, "clock/seconds") == [9, 18, 27]


def test_a_resume_needs_the_same_trace_and_opening_the_run_needs_none():
    register_problem()
    settings = traced(over_selection=1.5) | {"server.clients_per_round": 2, "checkpoint.every": 1}
    whole = run(settings, algorithm="feddyn")
    interrupted(lambda: run(settings, algorithm="feddyn", task_id="x"), 2)

    traced(TRACE.replace("0.7", "0.8"))
    with pytest.raises(DataError, match="not the trace"):
        easyfl_ext.resume("runs/x")
    traced()
    easyfl_ext.resume("runs/x")
    Path("trace.csv").unlink()

    assert_same_run(easyfl_ext.open_run("runs/x"), whole)


def test_a_run_can_stop_at_a_simulated_time():
    register_problem()

    result = run(traced() | {"server.rounds": 9, "stop.metric": "clock/seconds", "stop.target": 20})

    assert len(result.history) == 2


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", sorted(set(CLASSIFICATION_ALGORITHMS) - {"fedbuff", "fedasync"}))
def test_a_deadline_that_all_meet_changes_no_algorithm(algorithm):
    register_problem(seeded_model(norm=algorithm == "fedbn"))
    settings = {"algorithm": algorithm, "server.rounds": 2, "execution.batched": False}

    timed = run(settings, clock={"speeds": "lognormal", "deadline": 1e9, "bandwidth": LINK})

    assert_identical(timed, run(settings))
    assert 0 < timed.history[0]["clock/seconds"] < timed.history[1]["clock/seconds"] < 1e9


@pytest.mark.parametrize(
    ("section", "clock"),
    [
        ({}, {"speeds": "lognormal", "spread": 0.99}),
        ({"hetero_type": "dir", "level": 2}, {"speeds": "lognormal", "spread": round(math.log(5) ** 0.5, 2)}),
        ({"level": 0}, {"speeds": "equal"}),
    ],
)
def test_easyfls_delays_become_a_clock(section, clock, caplog):
    register_problem()

    result = run(ONE, resource_heterogeneous={"simulate": True, **section})

    assert_same_run(result, run(ONE, clock=clock))
    assert "stands for clock" in caplog.text


@pytest.mark.parametrize(("share", "count"), [(0.5, 2), (1, 4), (0.01, 1)])
def test_the_cohort_as_a_share(share, count):
    register_problem()

    result = run({"server.client_share": share, "server.clients_per_round": 3, "server.rounds": 2})

    assert_same_run(result, run({"server.clients_per_round": count, "server.rounds": 2}))
    assert len(easyfl_ext.resume(result.run_dir, {"server.rounds": 3}).history) == 3
