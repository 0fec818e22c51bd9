"""The robust rules against their identities and plain loops."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, TrainingError, registry
from easyfl_ext.server import Updates, rules
from easyfl_ext.version import begun_in
from tests.algorithms.mas.mas_support import register_tasks
from tests.coordinator.test_resume import interrupted
from tests.support import assert_close, assert_identical, assert_same_run, register_problem, run, seeded_model

WHOLE = ["krum", "multi_krum", "geometric_median", "centered_clipping"]
TEN = {f"c{number}": 5 + number for number in range(10)}


def updates(rows, hostile=0, weights=None, memory=None):
    values = torch.as_tensor(rows, dtype=torch.float32).reshape(len(rows), -1)
    weights = torch.tensor(weights or [1] * len(rows), dtype=torch.float64)
    return Updates(values, weights, hostile, 0.2, {} if memory is None else memory)


def test_krum_counts_n_minus_f_minus_two_neighbours():
    assert rules.krum(updates([0, 1, 3, 7, 100], hostile=1)).item() == 1
    assert rules.multi_krum(updates([0, 1, 3, 7, 100], hostile=1)).item() == 11 / 4


@settings(max_examples=20)
@given(st.integers(0, 1000), st.integers(5, 12))
def test_krum_and_mixing_equal_plain_loops(seed, count):
    rows, hostile = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)), (count - 2) // 2
    by_distance = [sorted(rows, key=lambda other: float((other - row).norm())) for row in rows]
    scores = [sum((other - near[0]).square().sum() for other in near[1 : count - hostile - 1]) for near in by_distance]
    assert torch.equal(rules.krum(updates(rows, hostile)), rows[int(torch.stack(scores).argmin())])
    mixed = torch.stack([torch.stack(near[: count - hostile]).mean(0) for near in by_distance])
    torch.testing.assert_close(rules.mix_neighbours(rows, hostile), mixed)


def test_the_geometric_median_finds_the_fermat_point():
    corners = updates([[0, 0], [2, 0], [1, 50]])
    torch.testing.assert_close(
        rules.geometric_median(corners, passes=500), torch.tensor([1, 3**-0.5]), atol=0.05, rtol=0
    )


@settings(max_examples=10)
@given(st.integers(0, 1000), st.sampled_from([1, 1e6, 1e37]), st.booleans())
def test_the_geometric_median_is_where_a_solver_finds_it(seed, size, has_idler):
    from scipy.optimize import root

    rows = 1 + 0.1 * torch.randn(10, 6, generator=torch.Generator().manual_seed(seed))
    rows[:2] *= -size
    rows[2] *= not has_idler
    points, weights = rows.double().numpy(), np.arange(10.0, 20)

    def slope(centre):
        return weights @ ((centre - points) / np.linalg.norm(centre - points, axis=1, keepdims=True))

    solved = root(slope, points[3:].mean(0))
    assert solved.success
    found = rules.geometric_median(updates(rows, 2, weights.tolist()))
    torch.testing.assert_close(found, torch.tensor(solved.x).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("rule", [*WHOLE, "median", "trimmed_mean"])
@pytest.mark.parametrize(
    "size", [torch.tensor(1e6), torch.tensor(3e38), torch.tensor(1e300, dtype=torch.float64)], ids=str
)
@pytest.mark.parametrize("count", [10, 30])
def test_no_rule_follows_huge_updates_that_claim_huge_sizes(rule, size, count):
    rows = 1 + 0.1 * torch.randn(count, 6, generator=torch.Generator().manual_seed(0), dtype=size.dtype)
    hostile, weights = count // 5, torch.ones(count, dtype=torch.float64)
    rows[:hostile], weights[:hostile] = -size, 1e12
    for values in (rows, rules.mix_neighbours(rows, hostile)):
        memory = {"centre": torch.ones(6)}
        step = registry.aggregations[rule].combine(Updates(values, weights, hostile, 0.2, memory))
        assert (step - 1).abs().max() < 0.3


def test_a_run_of_an_earlier_format_keeps_its_geometric_median():
    with begun_in(2):
        assert rules.geometric_median(updates([0, 1, 3, 7, 1000])).item() == 6.898726940155029


def test_centred_clipping_starts_from_its_last_step():
    memory = {}
    steps = [rules.centered_clipping(updates([10, 10], memory=memory), radius=4).item() for _ in range(4)]
    assert steps == [4, 8, 10, 10]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("keys", "plain"),
    [
        ({"aggregation_strategy": "geometric_median", "aggregation_args": {"smoothing": 1e9}}, "FedAvg"),
        ({"aggregation_strategy": "centered_clipping", "aggregation_args": {"radius": 1e9}}, "equal"),
        ({"aggregation_strategy": "multi_krum", "hostile_share": 0}, "equal"),
        ({"aggregation_strategy": "krum", "mixing": "nnm", "hostile_share": 0}, "equal"),
        ({"aggregation_strategy": "median", "mixing": "nnm", "hostile_share": 0}, "equal"),
        ({"mixing": "nnm", "hostile_share": 0}, "equal"),
    ],
    ids=str,
)
def test_a_rule_with_nothing_to_fear_is_a_mean(keys, plain):
    register_problem()
    assert_close(run(server=keys), run({"server.aggregation_strategy": plain}))


@pytest.mark.wide
@pytest.mark.parametrize("rule", WHOLE)
def test_a_rule_withstands_a_wild_client_and_its_buffers(rule):
    class Wild(BaseClient):
        def post_train(self):
            for tensor in self.model.state_dict().values() if self.cid == "c0" else ():
                tensor += 1000

    register_problem(seeded_model(norm=True), TEN)
    easyfl_ext.register_client(Wild)
    model = run({"server.aggregation_strategy": rule, "server.clients_per_round": 10}).model
    assert max(tensor.abs().max() for tensor in model.state_dict().values()) < 15


def test_a_rule_keeps_its_memory_through_a_resume_and_a_split():
    register_tasks()
    keys = {"algorithm": "mas", "server.aggregation_strategy": "centered_clipping", "mas.merge_rounds": 1}
    keys |= {"server.rounds": 4, "checkpoint.every": 2, "server.clients_per_round": 3}
    interrupted(lambda: run(keys, task_id="x"), 3)
    assert_same_run(easyfl_ext.resume("runs/x"), run(keys))


def test_a_cohort_that_is_too_small(caplog):
    model, _ = register_problem()
    with pytest.raises(ConfigError, match="krum needs 3 clients a round"):
        run({"server.aggregation_strategy": "krum", "server.clients_per_round": 2})

    class Two(easyfl_ext.BaseServer):
        def selection(self, clients, clients_per_round):
            return clients[:2]

    easyfl_ext.register_server(Two)
    assert_identical(run({"server.aggregation_strategy": "krum"}), model)
    assert "too few for krum" in caplog.text


def test_a_users_own_rule():
    easyfl_ext.register_aggregation("damped", lambda updates, factor=1: factor * updates.values.mean(0))
    easyfl_ext.register_aggregation("wrong", lambda updates: updates.values)
    model, _ = register_problem()
    assert_close(run({"server.aggregation_strategy": "damped"}), run({"server.aggregation_strategy": "equal"}))
    assert_identical(run({"server.aggregation_strategy": "damped", "server.aggregation_args.factor": 0}), model)
    with pytest.raises(ConfigError, match=r"does not suit damped.*It takes factor"):
        run({"server.aggregation_strategy": "damped", "server.aggregation_args.facter": 0})
    with pytest.raises(TrainingError, match="must return one vector"):
        run({"server.aggregation_strategy": "wrong"})
