"""mas.measure=updates: against a plain loop, its rule for groups, and in a private run."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, TrainingError
from easyfl_ext.algorithms.mas import MASServer, group_tasks, grouping, updates
from tests.algorithms.mas.mas_support import (
    DATA,
    RATE,
    SIZES,
    TASKS,
    TaskNet,
    by_pair,
    partitions,
    plain_turn,
    register_tasks,
    run_mas,
)
from tests.deploy.test_sites import assert_as_simulated
from tests.plain_support import InOrder, fix_cohorts, mean, state, with_state
from tests.support import assert_identical, seeded_model, without_times

UPDATES = {"mas.measure": "updates", "mas.merge_rounds": 2, "server.rounds": 3}
CONSTANT = UPDATES | {"client.optimizer.lr_type": "constant"}
PRIVATE = {"privacy.epsilon": None, "privacy.clip_norm": 100, "mas.merge_rounds": 1}


def plain_update(model, cid, task):
    alone = copy.deepcopy(model)
    for other in set(TASKS) - {task}:
        del alone.decoders[other]
    pairs = zip(plain_turn(alone, cid, RATE)[0].encoder.parameters(), model.encoder.parameters(), strict=True)
    return torch.cat([(after - before).detach().flatten() for after, before in pairs]).double()


def summed(model, holders):
    return {task: sum(SIZES[cid] * plain_update(model, cid, task) for cid in cids) for task, cids in holders.items()}


def cosine(first, second):
    return functional.cosine_similarity(first, second, dim=0).item()


def cosines(vectors):
    return {source: {target: cosine(own, vectors[target]) for target in vectors} for source, own in vectors.items()}


def norms(vectors):
    largest = max(own.norm() for own in vectors.values())
    return {task: (own.norm() / largest).item() for task, own in vectors.items()}


def total(vectors, groups):
    return sum(cosine(vectors[task], sum(vectors[own] for own in group)) for group in groups for task in group)


def best(vectors, splits):
    ways = [groups for groups in partitions(sorted(vectors)) if len(groups) == splits]
    return sorted(max(ways, key=lambda groups: total(vectors, groups)))


def drawn(count, seed, dimensions=6):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, dimensions, generator=generator) * torch.randn(count, 1, generator=generator).exp()
    return {f"t{place:03}": row.double() for place, row in enumerate(rows)}


def test_it_groups_by_each_tasks_round_alone_and_counts_the_bytes():
    model = register_tasks()
    merged = with_state(model, mean([state(plain_turn(model, cid)[0]) for cid in SIZES], list(SIZES.values())))
    expected = summed(merged, dict.fromkeys(TASKS, SIZES))

    result = run_mas(CONSTANT)

    assert by_pair(result.summary["affinity"]) == pytest.approx(by_pair(cosines(expected)), abs=1e-4)
    assert result.summary["update_norms"] == pytest.approx(norms(expected), abs=1e-4)
    assert result.summary["groups"] == best(expected, 2)
    # Three clients send three changes of an encoder with 25 numbers.
    assert result.history[1]["bytes/up"] - result.history[0]["bytes/up"] == 3 * 3 * 25 * 4
    assert "the two tasks' updates" in result.describe()


def test_measuring_leaves_no_trace_but_on_the_clock():
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    settings = UPDATES | {"clock.speeds": "equal"}

    measured = run_mas(settings)

    unmeasured = run_mas(settings | {"client.lookahead": "n", "mas.groups": measured.summary["groups"]})
    assert_identical(measured, unmeasured)
    first, second = measured.history[1], unmeasured.history[1]
    differing = {tag for tag in first if first[tag] != second[tag] and "seconds" not in tag}
    assert {tag for tag in differing if not tag.startswith("clock/")} == {"bytes/up"}
    assert first["clock/seconds"] > 2 * second["clock/seconds"]


def register_holders(holders):
    model = seeded_model(TaskNet)
    data = {
        cid: {"x": own["x"], "y": {task: y if cid in holders[task] else y * math.nan for task, y in own["y"].items()}}
        for cid, own in DATA.items()
    }
    easyfl_ext.register_model(model)
    easyfl_ext.register_dataset(InOrder(data), InOrder(DATA))
    return model


def test_no_client_needs_two_tasks_and_one_that_nobody_trained_is_unknown():
    holders = {"a": "p", "b": "q", "c": "r"}
    model = register_holders(holders)
    fix_cohorts("mas", ["pq"] * 3)

    summary = run_mas(CONSTANT | {"mas.merge_rounds": 1}).summary

    expected = summed(model, {"a": "p", "b": "q"})
    assert summary["affinity"]["a"]["b"] == pytest.approx(cosine(*expected.values()), abs=1e-4)
    assert summary["update_norms"] == pytest.approx(norms(expected) | {"c": None}, abs=1e-4)
    assert set(summary["affinity"]["c"].values()) == {None}
    assert summary["groups"] == [["a", "c"], ["b"]]


@pytest.mark.slow
def test_under_masks_a_task_that_one_client_alone_has_is_unknown():
    model = register_holders({"a": "pq", "b": "qr", "c": "r"})

    summary = run_mas(CONSTANT | {"mas.merge_rounds": 1, "server.secure_aggregation": True}).summary

    assert summary["update_norms"] == pytest.approx(
        norms(summed(model, {"a": "pq", "b": "qr"})) | {"c": None}, abs=1e-4
    )
    assert summary["groups"] == [["a", "c"], ["b"]]


@pytest.mark.slow
def test_real_sites_give_the_simulations_bits_under_masks():
    register_tasks(shuffled=True)

    result, _ = assert_as_simulated({"algorithm": "mas", "server.secure_aggregation": True, **UPDATES})

    assert None not in result.summary["update_norms"].values()


def test_lookahead_shows_a_pair_that_no_client_has_as_unknown():
    register_holders({"a": "pq", "b": "pqr", "c": "r"})

    result = run_mas()

    unknown = {pair for pair, score in by_pair(result.summary["affinity"]).items() if score is None}
    assert unknown == {("a", "c"), ("c", "a")}
    assert "? is unknown" in result.describe()
    register_holders({"a": "p", "b": "q", "c": "r"})
    with pytest.raises(TrainingError, match="measure=updates"):
        run_mas()


@pytest.mark.slow
def test_the_split_waits_for_a_round_that_has_clients():
    register_tasks()
    fix_cohorts("mas", ["pq", "", "pq", "pq"])

    result = run_mas(UPDATES | {"server.rounds": 4})

    assert len(result.summary["groups"]) == 2
    assert result.history[0]["bytes/down"] == result.history[2]["bytes/down"] < result.history[3]["bytes/down"]


@pytest.mark.parametrize("splits", [2, 3, 5])
def test_no_partition_scores_higher(splits):
    vectors = drawn(6, splits)

    assert group_tasks(cosines(vectors), splits, norms(vectors)) == best(vectors, splits)


@pytest.mark.slow
def test_climbing_comes_close_to_the_exact_search(monkeypatch):
    cases = [(drawn(10, seed), splits) for seed in range(10) for splits in (2, 3, 5)]

    def totals():
        return np.array([total(own, group_tasks(cosines(own), splits, norms(own))) for own, splits in cases])

    exact = totals()
    monkeypatch.setattr(grouping, "MOST_EXACT", 0)
    assert (totals() / exact).min() > 0.98


@pytest.mark.slow
def test_hundreds_of_tasks_find_their_planted_groups():
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(7, 200, generator=generator).repeat(40, 1) + 1.5 * torch.randn(280, 200, generator=generator)
    tasks = [f"t{place:03}" for place in range(280)]
    summary = updates.summarise(dict(zip(tasks, rows, strict=True)), tasks)

    assert group_tasks(summary["affinity"], 7, summary["update_norms"]) == [tasks[first::7] for first in range(7)]


def test_a_sketch_is_linear_and_keeps_cosines():
    vectors = {task: own.abs() for task, own in drawn(3, 0, 100_000).items()}
    sketches = {task: updates.sketch(own, 4096, 0) for task, own in vectors.items()}

    assert by_pair(cosines(sketches)) == pytest.approx(by_pair(cosines(vectors)), abs=3 / 4096**0.5)
    assert torch.allclose(updates.sketch(sum(vectors.values()), 4096, 0), sum(sketches.values()), atol=1e-3)


@pytest.mark.parametrize(("settings", "most"), [({}, 3), ({"mas.time_budget": 1.8}, 2), ({"mas.min_gain": 1}, 3)])
@pytest.mark.slow
def test_auto_stops_where_a_group_gains_little_or_the_budget_ends(settings, most):
    settings = {"mas.splits": "auto", "mas.min_gain": 0.001, "mas.merge_rounds": 1, "mas.time_budget": 3, **settings}
    vectors = summed(register_tasks(), dict.fromkeys(TASKS, SIZES))
    scores = [total(vectors, best(vectors, splits)) / 3 for splits in range(1, most + 1)]
    gains = [after - before for before, after in itertools.pairwise(scores)]
    splits = 1 + len(list(itertools.takewhile(lambda gain: gain >= settings["mas.min_gain"], gains)))

    summary = run_mas(CONSTANT | settings | {"server.rounds": 4}).summary

    assert summary["groups"] == best(vectors, splits)
    # The encoder has 0.4 of the work, so the three tasks alone take 1.8 rounds.
    assert summary["estimated_time"] == pytest.approx(1 + (1.8 + 3 * (splits - 1) * 0.4) / 4)


@pytest.mark.parametrize("way", ["resume", "workers"])
@pytest.mark.slow
def test_every_way_to_run_gives_one_result(way):
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    settings = UPDATES | {"mas.affinity_rounds": 2}
    expected = run_mas(settings)

    if way == "resume":
        result = easyfl_ext.resume(run_mas(settings | {"stop.seconds": 1e-9}).run_dir, {"stop.seconds": None})
    else:
        result = run_mas(settings | {"execution.backend": "process", "execution.workers": 2})

    assert_identical(result, expected)
    assert result.summary["affinity"] == expected.summary["affinity"]
    assert without_times(result.history) == without_times(expected.history)


@pytest.mark.slow
def test_in_a_private_run_each_client_adds_its_updates_at_one_joint_norm():
    model, expected = register_tasks(), dict.fromkeys(TASKS, 0)
    for cid in SIZES:
        own = {task: plain_update(model, cid, task) for task in TASKS}
        expected = {task: expected[task] + own[task] / torch.cat(list(own.values())).norm() for task in TASKS}

    result = run_mas(CONSTANT | PRIVATE | {"mas.splits": "auto"})

    assert by_pair(result.summary["affinity"]) == pytest.approx(by_pair(cosines(expected)), abs=1e-4)


@pytest.mark.slow
def test_a_private_run_pays_for_the_updates_and_knows_their_noise():
    seen = []

    class Watching(MASServer):
        def post_train(self):
            sums = [own for tag, (own, _) in self.client_sums().items() if tag.startswith("updates/")]
            super().post_train()
            seen.append((sums, self.update_noise))

    register_tasks()
    easyfl_ext.register_server(Watching, name="watching")
    noisy = {"privacy.epsilon": 1, "privacy.noise_seed": 0, "privacy.figure_clip_norm": 2, "server.name": "watching"}

    result = run_mas(UPDATES | PRIVATE | noisy | {"mas.merge_rounds": 2})

    stds, multiplier = (
        [row["privacy/noise_std"] for row in result.history],
        result.summary["privacy"]["noise_multiplier"],
    )
    assert stds[0] == stds[2] == pytest.approx(stds[1] * math.sqrt(0.9))
    assert [len(sums) for sums, _ in seen] == [0, 3 * 256, 0]
    assert seen[1][1] == pytest.approx(np.var(seen[1][0]), rel=0.15)
    # The two releases of that round are together one mechanism with the accountant's multiplier.
    assert (100 / (3 * stds[1])) ** 2 + 2**2 / seen[1][1] == pytest.approx(multiplier**-2)
    assert not any(tag.startswith("updates/") for tag in result.history[1])
    assert len(result.summary["groups"]) == 2


def test_the_length_that_noise_adds_is_taken_off():
    generator = torch.Generator().manual_seed(0)
    shared, *noises = torch.randn(3, 10_000, generator=generator)

    summary = updates.summarise({"a": shared + noises[0], "b": shared + noises[1]}, "ab", variance=1.0)

    assert summary["affinity"]["a"]["b"] > 0.95


def test_a_client_that_cannot_measure_is_refused():
    register_tasks()
    easyfl_ext.register_client(type("Plain", (BaseClient,), {}), name="plain")

    with pytest.raises(ConfigError, match="MASClient"):
        run_mas(UPDATES | {"client.name": "plain"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"data.tasks_per_client": 1}, "No client has two"), ({"data.tasks_per_client": 2, **PRIVATE}, "counts as zero")],
)
def test_lookahead_is_refused_where_it_would_make_up_its_pairs(settings, message):
    register_tasks(shuffled=True)

    with pytest.raises(ConfigError, match=message):
        run_mas(settings)


def test_private_lookahead_is_refused_where_the_data_itself_has_gaps():
    data = copy.deepcopy(DATA)
    data["p"]["y"]["c"].fill_(math.nan)
    easyfl_ext.register_model(seeded_model(TaskNet))
    easyfl_ext.register_dataset(InOrder(data), InOrder(DATA))

    with pytest.raises(ConfigError, match="counts as zero"):
        run_mas(PRIVATE)
    assert sorted(itertools.chain(*run_mas(UPDATES | PRIVATE).summary["groups"])) == TASKS
