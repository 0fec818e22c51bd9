"""FedBuff and FedAsync against a plain simulation of their events."""

import pytest
import torch

import easyfl_ext
from easyfl_ext import BaseClient, BaseServer, ConfigError, TrainingError
from easyfl_ext.algorithms.fedbuff import FedBuffServer
from easyfl_ext.algorithms.feddyn import FedDynClient
from easyfl_ext.clock import flights
from easyfl_ext.storage import state_store
from tests.coordinator.test_resume import interrupted
from tests.plain_support import state
from tests.schedules.support import TURN, column, register_in_order, traced, trained
from tests.support import assert_close, assert_identical, assert_same_run, register_problem, run, seeded_model

MANY = {f"c{place}": 5 + place % 7 for place in range(30)}
BUSY = {"server.clients_per_round": 3, "server.rounds": 6, "fedbuff.concurrency": 12, "fedasync.concurrency": 12}
both = pytest.mark.parametrize("algorithm", ["fedbuff", "fedasync"])


def plain_events(model, data, arrivals, buffer_size, step, mu=0.0):
    """Every client trains, and starts again once its update has been applied."""
    weights, version, buffer = state(model), 0, []
    under_way = {cid: (TURN[cid], version, weights) for cid in data}
    for _ in range(arrivals):
        cid = min(under_way, key=lambda cid: under_way[cid][0])
        now, downloaded, start = under_way.pop(cid)
        buffer.append((version - downloaded, start, trained(model, start, data[cid], mu)))
        if len(buffer) == buffer_size:
            weights = {
                name: step(value, [(stale, start[name], end[name]) for stale, start, end in buffer])
                for name, value in weights.items()
            }
            version, buffer = version + 1, []
            under_way |= {cid: (now + TURN[cid], version, weights) for cid in data if cid not in under_way}
    return weights, now


@pytest.mark.parametrize("clip", [None, 0.05])
def test_fedbuff(clip):
    model, data = register_in_order(torch.nn.Linear(4, 3, bias=False) if clip else None)
    # The one tensor of 12 numbers takes a second each way too.
    settings = traced(**{"bandwidth": 12 * 32 / 1e6} if clip else {}) | {"server.clip_norm": clip}

    def step(weight, buffer):
        changes = [(stale, end - start) for stale, start, end in buffer]
        clipped = [(stale, u * min(1, clip / u.norm()) if clip else u) for stale, u in changes]
        return weight + 0.8 * sum(u / (1 + stale) ** 0.5 for stale, u in clipped) / 2

    expected, seconds = plain_events(model, data, 12, 2, step)
    result = run(
        settings | {"server.rounds": 6, "server.clients_per_round": 2, "fedbuff.server_lr": 0.8}, algorithm="fedbuff"
    )

    assert_close(result, expected)
    assert result.history[-1]["clock/seconds"] == pytest.approx(seconds)
    assert max(column(result, "clock/staleness")) >= 1


@pytest.mark.parametrize(
    ("kind", "share"),
    [
        ("constant", lambda t: 1),
        ("polynomial", lambda t: (1 + t) ** -2),
        ("hinge", lambda t: 1 / (2 * max(t - 1, 0) + 1)),
    ],
)
def test_fedasync(kind, share):
    model, data = register_in_order()

    def step(weight, buffer):
        ((stale, _, end),) = buffer
        return (1 - 0.7 * share(stale)) * weight + 0.7 * share(stale) * end

    expected, seconds = plain_events(model, data, 12, 1, step, mu=0.3)
    options = {"alpha": 0.7, "staleness": kind, "decay": 2, "hinge": 1, "mu": 0.3}
    result = run(traced(), algorithm="fedasync", fedasync=options)

    assert_close(result, expected)
    assert result.history[-1]["clock/seconds"] == pytest.approx(seconds)
    assert column(result, "bytes/up") == [4 * 172] * 3


def test_fedbuff_with_equal_speeds_is_plain_averaging():
    register_problem(seeded_model(norm=True, dropout=0.2), dict.fromkeys("abcd", 9))
    settings = {"clock.speeds": "equal", "execution.batched": False}

    buffered, plain = run(settings, algorithm="fedbuff"), run(settings)

    assert_close(buffered, plain, 1e-6)
    assert column(buffered, "clock/staleness") == [0, 0, 0]
    for tag in ("clock/seconds", "train/loss", "bytes/up", "bytes/down"):
        assert column(buffered, tag) == pytest.approx(column(plain, tag))


def test_fedasync_with_one_client_is_fedavg():
    register_problem(sizes={"a": 9})

    assert_close(run(algorithm="fedasync", fedasync={"alpha": 1, "mu": 0}), run(), 1e-6)


def test_two_turns_of_one_round_are_shuffled_differently():
    draws = []

    class Drawing(BaseClient):
        def pre_train(self):
            draws.append((self.cid, self.conf.round_id, torch.rand(()).item()))

    register_problem()
    easyfl_ext.register_client(Drawing, name="drawing")

    run(traced() | {"client.mixins": ["drawing"]}, algorithm="fedasync")

    assert len({draw[:2] for draw in draws}) < len(draws) == len({draw[2] for draw in draws})


@both
@pytest.mark.wide
def test_a_run_resumes_exactly_with_updates_in_flight(algorithm):
    register_problem(seeded_model(norm=True, dropout=0.2), MANY)
    stateful = {"client.mixins": ["fedper"], "compression.upload": "topk", "server.dropout_rate": 0.2}
    away = {"clock.away_share": 0.4, "clock.period": 1.0, "clock.bandwidth": 0.001}
    settings = {**BUSY, **stateful, **away, "algorithm": algorithm, "checkpoint.every": 2, "server.test_every": 6}
    whole = run(settings)
    interrupted(lambda: run(settings, task_id="x"), 5)

    assert_same_run(easyfl_ext.resume("runs/x"), whole)
    assert max(column(whole, "clock/staleness")) > 1


@both
def test_running_ahead_changes_nothing(algorithm, monkeypatch):
    register_problem(sizes=MANY)
    easyfl_ext.register_client(FedDynClient, name="drifting")
    settings = {**BUSY, "algorithm": algorithm, "client.mixins": ["drifting"]}
    ahead = run(settings)

    monkeypatch.setattr(flights, "RUN_AHEAD", 1)

    assert_same_run(run(settings), ahead, personal=False)


@pytest.mark.slow
@both
def test_workers_give_the_same_bits_with_large_states_under_way_at_a_checkpoint(algorithm):
    wide = torch.nn.Sequential(
        torch.nn.Linear(4, state_store.LARGE_STATE // 16), torch.nn.Linear(state_store.LARGE_STATE // 16, 3)
    )
    register_problem(wide, MANY)
    easyfl_ext.register_client(FedDynClient, name="drifting")
    settings = {**BUSY, "algorithm": algorithm, "client.mixins": ["drifting"], "checkpoint.every": 1}
    settings |= {"client.optimizer.lr": 1e-4, "server.rounds": 12}

    on_workers = run(settings, execution={"backend": "process", "workers": 2})

    assert_same_run(on_workers, run(settings), personal=False)


def test_only_the_versions_in_use_are_held():
    held = []

    class Counting(FedBuffServer):
        def post_train(self):
            kept = self._federation.schedule_state
            held.append((set(kept["versions"]), {flights.Flight(*flight).version for flight in kept["flights"]}))

    register_problem(sizes=MANY)
    easyfl_ext.register_server(Counting)

    run({**BUSY, "server.rounds": 25, "server.test_every": 25}, algorithm="fedbuff")

    assert all(versions == needed for versions, needed in held)
    assert 1 < max(len(versions) for versions, _ in held) <= 12


def test_the_server_waits_for_a_client_that_is_away():
    register_problem(sizes={"a": 7, "b": 12})
    trace = "client,step_seconds,away_from,away_until\na,1,0,5\nb,0.7,0,6\n"

    result = run(traced(trace) | {"server.clients_per_round": 1}, algorithm="fedbuff")

    assert column(result, "clock/seconds") == pytest.approx([9, 10.1, 13])


def test_stale_statistics_keep_a_variance_positive():
    register_problem(seeded_model(norm=True), MANY)
    settings = {**BUSY, "client.local_epoch": 10, "fedbuff.exponent": 0, "server.rounds": 4}

    assert (run(settings, algorithm="fedbuff").model.encoder[1].running_var > 0).all()


def test_as_a_mixin_it_makes_another_algorithm_asynchronous():
    register_problem(sizes=MANY)
    shared = {**BUSY, "clock.speeds": "lognormal", "server.aggregation_strategy": "equal"}

    mixed = run(shared | {"server.mixins": ["fedbuff"]}, algorithm="fedprox")

    assert_identical(mixed, run(shared | {"client.mixins": ["fedprox"]}, algorithm="fedbuff"))


@both
def test_a_failing_client_is_skipped_and_divergence_is_named(algorithm):
    class Broken(BaseClient):
        def post_train(self):
            assert self.cid != "a"

    register_problem()
    easyfl_ext.register_client(Broken, name="broken")
    skipping = traced() | {"client.mixins": ["broken"], "server.on_client_error": "skip"}

    assert all(0 < size < 4 * 172 for size in column(run(skipping, algorithm=algorithm), "bytes/up"))
    with pytest.raises(TrainingError, match="diverged"):
        run(
            {"client.optimizer.lr": 1e38, "client.local_epoch": 3, "client.optimizer.weight_decay": 1},
            algorithm=algorithm,
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"privacy.clip_norm": 1, "privacy.epsilon": None}, "asynchronous, cannot go with privacy"),
        ({"clock.deadline": 1}, "clock.deadline"),
        ({"clock.over_selection": 2}, "clock.over_selection"),
        ({"attack": {"type": "ipm", "share": 0.25}}, "honest updates"),
        ({"server.mixins": ["choosy"]}, "Choosy.selection"),
        ({"algorithm": "heterofl", "server.mixins": ["fedbuff"]}, "group by group"),
        ({"server.mixins": ["keeper"]}, "keep_uploads"),
        ({"algorithm": "fedasync", "server.aggregation_strategy": "median"}, "compares updates"),
    ],
)
def test_refusals(settings, message):
    register_problem()
    easyfl_ext.register_server(type("Choosy", (BaseServer,), {"selection": lambda *_: []}), name="choosy")
    easyfl_ext.register_server(type("Keeper", (BaseServer,), {"keep_uploads": True}), name="keeper")

    with pytest.raises(ConfigError, match=message) as raised:
        run({"algorithm": "fedbuff", **settings})
    assert "cannot go with" in str(raised.value)


def test_a_server_can_neither_change_the_architecture_nor_write_to_a_client():
    class Growing(FedBuffServer):
        def post_train(self):
            self.set_model(torch.nn.Sequential(self._model, torch.nn.Linear(3, 3)))

    class Writing(FedBuffServer):
        def post_train(self):
            self.selected_clients[0].note = 1

    register_problem()
    for server, message in ((Growing, "architecture"), (Writing, "in broadcast")):
        easyfl_ext.register_server(server)
        with pytest.raises(easyfl_ext.EasyFLError, match=message):
            run(algorithm="fedbuff")
