import ast
import re

import pytest
import torch

from tests.algorithms.mas.mas_support import (
    BATCH,
    DATA,
    SIZES,
    TASKS,
    TaskNet,
    by_pair,
    make_trainer,
    plain_lookahead,
    plain_turn,
    register_tasks,
    run_mas,
)
from tests.plain_support import batches
from tests.support import assert_identical, reference, seeded_model

ONE_BATCH = [(DATA["p"]["x"], DATA["p"]["y"])]


def tensors(values):
    return {name: torch.tensor(value) for name, value in values.items()}


def test_matches_the_original_implementation():
    case, model = reference("lookahead"), TaskNet()
    model.load_state_dict(tensors(case["init"]))
    loader = [(torch.tensor(case["x"]), tensors(case["y"]))]

    measured = make_trainer(model, loader, case["lr"], case["weight_decay"], lookahead="y").train()

    assert by_pair(measured) == pytest.approx(by_pair(case["affinity"]), abs=1e-4)


def test_both_losses_see_one_dropout_mask_and_the_step_has_weight_decay():
    model = seeded_model(TaskNet, noisy=True)
    torch.manual_seed(1)
    expected = plain_lookahead(model, *ONE_BATCH[0], decay=0.5)

    measured = make_trainer(model, ONE_BATCH, decay=0.5, lookahead="y").train()

    assert by_pair(measured) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("multiplier", [1, 2])
def test_measuring_leaves_no_trace(multiplier):
    register_tasks(seeded_model(TaskNet, noisy=True), shuffled=True)
    settings = {
        "mas": {"groups": [["a", "c"], ["b"]], "merge_rounds": 2},
        "client": {"lookahead_step": 2, "local_epoch": 2, "virtual_batch_multiplier": multiplier},
    }

    on, off = (run_mas({**settings, "client.lookahead": switch}) for switch in (True, False))

    assert_identical(on, off)
    assert [row["train/loss"] for row in on.history] == [row["train/loss"] for row in off.history]
    assert ("affinity" in on.summary, "affinity" in off.summary) == (True, False)


def test_costs_one_encoder_pass_a_source_task_and_copies_no_model():
    class Uncopyable(TaskNet):
        def __reduce_ex__(self, protocol):
            raise AssertionError("the model was copied")

    model, passes = Uncopyable(), []
    model.encoder.register_forward_hook(lambda encoder, *_: passes.append(encoder))

    make_trainer(model, ONE_BATCH, lookahead="y").train()

    assert passes == [model.encoder] * (1 + len(TASKS))


def test_a_loss_of_zero_scores_zero():
    model, (x, y) = seeded_model(TaskNet), ONE_BATCH[0]
    perfect = {**y, "b": model(x)["b"].detach()}

    measured = make_trainer(model, [(x, perfect)], lookahead="y").train()

    assert [measured[source]["b"] for source in TASKS] == [0, 0, 0]
    assert measured["a"]["a"] > 0


def test_a_frozen_encoder_transfers_nothing():
    model = seeded_model(TaskNet)
    model.encoder.requires_grad_(False)

    assert set(by_pair(make_trainer(model, ONE_BATCH, lookahead="y").train()).values()) == {0}


@pytest.mark.parametrize("step", [1, 4, 100])
def test_a_turn_reports_the_mean_over_batches_0_k_2k_counted_across_epochs(step):
    model = seeded_model(TaskNet)
    _, expected = plain_turn(model, "r", epochs=2, every=step)

    trainer = make_trainer(model, list(batches(DATA["r"], BATCH)), lookahead="y", lookahead_step=step, local_epoch=2)

    assert by_pair(trainer.train()) == pytest.approx(expected, abs=1e-4)


def test_each_client_logs_its_transference_in_the_measured_rounds_alone(caplog):
    model = register_tasks()

    run_mas({"mas.merge_rounds": 2, "mas.affinity_rounds": 1})

    lines = re.findall(r"Round (\d+) - Client (\w+) transference: (.*)", caplog.text)
    assert [line[:2] for line in lines] == [("0", cid) for cid in SIZES]
    for _, cid, shown in lines:
        expected = plain_turn(model, cid, every=10)[1]
        assert by_pair(ast.literal_eval(shown)) == pytest.approx(expected, rel=1e-3, abs=1e-5)
