"""Whole MAS runs: against a plain loop, their config, and what they leave in the run folder."""

import copy
import io
from pathlib import Path

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import easyfl_ext
from easyfl_ext import ConfigError
from tests.algorithms.mas.mas_support import (
    RATE,
    SIZES,
    TASKS,
    TEST_DATA,
    TaskNet,
    brute_force,
    by_pair,
    losses_of,
    mean_scores,
    plain_turn,
    register_tasks,
    run_mas,
)
from tests.plain_support import fix_cohorts, mean, state, with_state
from tests.support import assert_close, assert_identical, register_problem, run, seeded_model

COHORTS = ["pq", "pqr", "r", "qr", "pr"]
ROUNDS = len(COHORTS)
TEST_X = torch.cat([own["x"] for own in TEST_DATA.values()])
TEST_Y = {task: torch.cat([own["y"][task] for own in TEST_DATA.values()]) for task in TASKS}


def poly(round_id):
    return RATE * (1 - round_id / ROUNDS) ** 0.9


def plain_rounds(model, rounds, **training):
    """FedAvg over `rounds`. Returns the model, and each turn's mean lookahead."""
    measured = []
    for round_id in rounds:
        turns = [plain_turn(model, cid, poly(round_id), **training) for cid in COHORTS[round_id]]
        model = with_state(model, mean([state(own) for own, _ in turns], [SIZES[cid] for cid in COHORTS[round_id]]))
        measured += [scores for _, scores in turns]
    return model, measured


def only(model, tasks):
    model = copy.deepcopy(model)
    for task in set(TASKS) - set(tasks):
        del model.decoders[task]
    return model


def simulate(settings):
    fix_cohorts("mas", COHORTS)
    return run_mas({"server.rounds": ROUNDS, **settings})


def test_merge_measure_group_and_split():
    initial = register_tasks()
    merged, measured = plain_rounds(initial, range(2), every=3)
    merged, _ = plain_rounds(merged, [2])
    # Each turn counts once, whatever its client's size, its number of batches or its round's number of clients.
    affinity = mean_scores(measured)
    groups = brute_force(affinity, TASKS, 2)
    finals = [plain_rounds(only(merged, group), range(3, ROUNDS))[0] for group in groups]

    result = simulate({"mas.merge_rounds": 3, "mas.affinity_rounds": 2, "client.lookahead_step": 3})

    assert min(affinity.values()) < 0
    assert by_pair(result.summary["affinity"]) == pytest.approx(affinity, abs=1e-4)
    assert result.summary["groups"] == groups
    for actual, expected in zip(result.model.groups, finals, strict=True):
        assert_close(actual, expected)
    assert [row["lr"] for row in result.history] == pytest.approx([poly(round_id) for round_id in range(ROUNDS)])
    for models, figures in (([initial], result.summary["initial_metrics"]), (finals, result.metrics)):
        losses = {task: loss.item() for model in models for task, loss in losses_of(model, TEST_X, TEST_Y).items()}
        assert {task: figures[f"test/loss/{task}"] for task in TASKS} == pytest.approx(losses, abs=1e-5)
        assert figures["test/loss"] == pytest.approx(sum(losses.values()), abs=1e-5)
    # After the split a client uploads once: two encoders of 25 numbers, and three decoders of 12.
    assert [row["bytes/up"] / 4 for row in result.history] == [2 * 61, 3 * 61, 61, 2 * 86, 2 * 86]


def test_one_by_one_trains_each_task_alone():
    model = register_tasks()

    result = simulate({"mas.groups": [[task] for task in TASKS], "mas.merge_rounds": 0})

    for task, actual in zip(TASKS, result.model.groups, strict=True):
        assert_close(actual, plain_rounds(only(model, [task]), range(ROUNDS))[0])


@pytest.mark.wide
@pytest.mark.parametrize("given", [None, {"a": 2, "c": 0.25}, [2, 1, 0.25], "2,1,0.25"])
def test_all_in_one_is_fedavg_on_the_weighted_sum_of_the_losses(given):
    weights = {"a": 2, "b": 1, "c": 0.25} if given else dict.fromkeys(TASKS, 1)
    expected, _ = plain_rounds(register_tasks(), range(ROUNDS), weights=weights)

    result = simulate({"mas.splits": 1, "client.lookahead": "n", "client.task_weights": given})

    assert_close(result, expected)
    assert result.summary["groups"] == [TASKS]
    losses = losses_of(expected, TEST_X, TEST_Y)
    assert result.metrics["test/loss"] == pytest.approx(sum(weights[task] * losses[task].item() for task in TASKS))
    assert result.metrics["test/loss/a"] == pytest.approx(losses["a"].item(), abs=1e-5)


def test_a_virtual_batch_is_one_step_on_successive_batches_even_when_the_last_is_short():
    expected, _ = plain_rounds(register_tasks(), range(ROUNDS), batch_size=12, epochs=2)

    result = simulate({"mas.splits": 1, "client.virtual_batch_multiplier": 3, "client.local_epoch": 2})

    assert_close(result, expected)


def test_the_training_loss_is_the_sum_over_tasks_before_and_after_the_split():
    register_tasks()

    for row in run_mas().history:
        assert row["train/loss"] == pytest.approx(sum(row[f"train/loss/{task}"] for task in TASKS), rel=1e-5)


@pytest.mark.wide
@pytest.mark.parametrize(("rounds", "merged", "measured"), [(1, 1, 1), (10, 3, 3), (11, 4, 4), (40, 12, 10)])
def test_the_default_phases(rounds, merged, measured):
    register_tasks()

    result = run_mas({"server.rounds": rounds, "stop.seconds": 1e-9})

    stored = easyfl_ext.load_config(result.run_dir / "config.yaml").mas
    assert (stored.splits, stored.merge_rounds, stored.affinity_rounds) == (2, merged, measured)


def test_load_model_rebuilds_the_split_model():
    register_tasks(seeded_model(TaskNet, noisy=True))
    result = run_mas()
    easyfl_ext.reset()

    loaded = easyfl_ext.load_model(result.run_dir, TaskNet(noisy=True))

    assert [list(group.decoders) for group in loaded.groups] == result.summary["groups"]
    assert_identical(loaded, result)
    assert sum(losses_of(loaded, TEST_X, TEST_Y).values()).item() == pytest.approx(result.metrics["test/loss"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"client.lookahead": "n"}, "client.lookahead=y"),
        ({"mas.merge_rounds": 0}, "without measuring"),
        ({"mas.affinity_rounds": 0}, "without measuring"),
        ({"mas.splits": 4}, "3 tasks cannot form 4 groups"),
        ({"mas.splits": 0}, "mas.splits"),
        ({"mas.merge_rounds": 4}, r"above server.rounds \(3\)"),
        ({"mas.groups": [["a"], ["b"]]}, "each of"),
        ({"mas.groups": [["a", "b"], ["b", "c"]]}, "once"),
        ({"mas.groups": [TASKS, []]}, "not empty"),
        ({"mas.groups": [["a", "b"], ["see"]]}, "'see'"),
        ({"client.lookahead": "maybe"}, "client.lookahead"),
        ({"client.lookahead_step": 0}, "client.lookahead_step"),
        ({"client.virtual_batch_multiplier": 0}, "client.virtual_batch_multiplier"),
        ({"client.task_weights": [1, 2]}, "2 weights for the 3 tasks"),
    ],
)
def test_config_mistakes_are_refused_before_a_run_folder_exists(settings, message):
    register_tasks()

    with pytest.raises(ConfigError, match=message):
        run_mas(settings)

    assert not list(Path().glob("runs/*"))


def test_a_single_task_model_is_refused():
    register_problem()

    with pytest.raises(ConfigError, match="`encoder` and `decoders`"):
        run(algorithm="mas")


def test_a_forward_that_could_not_survive_the_split_is_refused_at_the_start():
    class Rigid(TaskNet):
        def forward(self, x):
            return {task: self.decoders[task](self.encoder(x)) for task in TASKS}

    register_tasks(Rigid)

    with pytest.raises(ConfigError, match=r"self\.decoders\.items"):
        run_mas()


def test_tensorboard_has_the_losses_the_rate_the_transference_and_the_pictures():
    rooms = {"num_of_clients": 2, "samples_per_client": 4, "image_size": 8}
    tasks = ["segment_semantic", "depth_zbuffer", "normal"]

    result = run_mas({"data": rooms, "client.task_str": "sdn", "mas.groups": "sn,d", "server.rounds": 2})

    assert result.summary["groups"] == [["segment_semantic", "normal"], ["depth_zbuffer"]]
    events = EventAccumulator(str(result.run_dir)).Reload()
    for tag in ["lr", *(f"{kind}/loss/{task}" for kind in ("train", "test") for task in tasks)]:
        assert [(event.step, event.value) for event in events.Scalars(tag)] == [
            (row["round"], pytest.approx(row[tag])) for row in result.history
        ]
    for (source, target), score in by_pair(result.summary["affinity"]).items():
        assert [event.value for event in events.Scalars(f"transference/{source}/{target}")] == [pytest.approx(score)]
    for tag, step in (("affinity", 0), ("predictions", 1)):
        event = events.Images(tag)[-1]
        picture = Image.open(io.BytesIO(event.encoded_image_string))
        assert (event.step, picture.size) == (step, (event.width, event.height))
        assert len(picture.getcolors(2**24)) > 50
