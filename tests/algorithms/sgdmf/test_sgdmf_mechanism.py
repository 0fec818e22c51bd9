"""The mechanism itself, measured from outside: the noise, the clipping, the projection and what is uploaded."""

import math

import numpy as np
import pytest
import torch

import easyfl_ext
from easyfl_ext.algorithms.sgdmf import SGDMFClient, SGDMFServer
from easyfl_ext.algorithms.sgdmf.dataset import ITEM, OWNED_COLUMN, USER, generate_ratings
from easyfl_ext.algorithms.sgdmf.draws import SecretDraws
from easyfl_ext.algorithms.sgdmf.gradients import Rated, clipped_sum
from easyfl_ext.server import MODEL
from tests.algorithms.sgdmf.test_sgdmf import SMALL, register, run, subset, tables
from tests.support import assert_same_run, differ

PARTITIONS = ("horizontal", "vertical")
ONE_STEP = {"data.num_of_clients": 1, "server.rounds": 1, "client.local_steps": 1, "data.train_test_split": 0.9999}
WIDE = generate_ratings(1000, 1000, 10_000)
#: No rating touches a row from 500 on.
HALF_RATED = subset(WIDE, (WIDE.users < 500) & (WIDE.items < 500))
#: The tables before the step, by their sizes.
STARTS = {}


def one_step(ratings, settings, rate):
    """A lone client's result, and the gradient that it stepped by. `rate` must keep the projection idle."""
    register(ratings)
    if (shape := (len(ratings.user_ids), len(ratings.item_ids))) not in STARTS:
        STARTS[shape] = tables(run({**ONE_STEP, "client.optimizer.lr": 0, "sgdmf.epsilon": None}))
    start = STARTS[shape]
    result = run({**ONE_STEP, "sgdmf.noise_seed": 0, **settings, "client.optimizer.lr": rate})
    return result, [(before.double() - after) / rate for before, after in zip(start, tables(result), strict=True)]


@pytest.mark.wide
@pytest.mark.parametrize("unit", ["rating", "user"])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_rows_that_no_rating_touched_get_the_reported_noise(partition, unit):
    result, gradient = one_step(HALF_RATED, {"sgdmf.partition": partition, "sgdmf.unit": unit}, 0.05)
    units = result.data.train.size() if unit == "rating" else 1000
    expected = result.summary["privacy"]["noise_multiplier"] * 3 / (0.1 * units)
    users, items = (part[500:].flatten() for part in gradient)
    assert items.std() == pytest.approx(expected, rel=0.04)
    assert abs(items.mean()) < 0.06 * expected
    if (partition, unit) == ("horizontal", "user"):
        assert users.abs().max() == 0
    else:
        assert users.std() == pytest.approx(expected, rel=0.04)
        assert abs(np.corrcoef(users, items)[0, 1]) < 0.06


def test_the_formula_adds_its_noise_to_both_tables_and_claims_nothing(caplog):
    settings = {"sgdmf.calibration": "formula", "sgdmf.theta": 2, "sgdmf.constant": 3, "sgdmf.epsilon": 2}
    result, gradient = one_step(HALF_RATED, settings, 0.001)
    expected = 2 * 5**1.5 * math.sqrt(3 * (64 / 1000) ** 2 * math.log(1e5)) / 2
    assert [float(part[500:].std()) for part in gradient] == pytest.approx([expected] * 2, rel=0.04)
    assert result.summary["privacy"]["epsilon"] is None
    assert "privacy/epsilon" not in result.history[0]
    assert "guarantee is none" in caplog.text


def test_an_empty_batch_still_steps():
    result, gradient = one_step(subset(WIDE, [0]), {"sgdmf.sample_rate": 0.01, "sgdmf.epsilon": 0.5}, 1e-5)
    expected = result.summary["privacy"]["noise_std"] / 0.01
    assert gradient[ITEM].std() == pytest.approx(expected, rel=0.04)


@pytest.mark.wide
@pytest.mark.parametrize("unit", ["rating", "user"])
@pytest.mark.parametrize("partition", PARTITIONS)
def test_one_added_unit_moves_the_clipped_sum_by_the_clip_norm_at_most(partition, unit):
    settings = {"partition": partition, "unit": unit, "epsilon": None, "sample_rate": 1, "clip_norm": 0.5}
    settings = {f"sgdmf.{key}": value for key, value in settings.items()}
    worst = SMALL.values.argmin()
    added = np.arange(len(SMALL)) == worst if unit == "rating" else SMALL.users == SMALL.users[worst]
    sums = []
    for ratings in (SMALL, subset(SMALL, ~added)):
        result, gradient = one_step(ratings, settings, 1.0)
        sums.append(torch.cat(gradient) * (result.data.train.size() if unit == "rating" else len(SMALL.user_ids)))
    # Its gradient is far longer than the bound, so it moves the sum by just that.
    assert (sums[0] - sums[1]).norm() == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("per_user", [False, True])
@pytest.mark.parametrize("clip_norm", [None, 6.0])
def test_the_closed_form_equals_autograd_on_each_unit(clip_norm, per_user):
    generator = torch.Generator().manual_seed(0)
    both = [torch.rand(rows, 4, generator=generator, dtype=torch.float64, requires_grad=True) for rows in (6, 5)]
    cells = torch.randperm(30, generator=generator)[:18]
    batch = Rated(cells // 5, cells % 5, 3 * torch.rand(18, generator=generator, dtype=torch.float64))
    units, gradients = batch.users if per_user else torch.arange(18), []
    for unit in units.unique():
        users, items, values = (part[units == unit] for part in batch)
        loss = ((both[0][users] * both[1][items]).sum(1) - values).square().sum()
        gradients.append(torch.cat(torch.autograd.grad(loss, both)))
    norms = [float(gradient.norm()) for gradient in gradients]
    assert min(norms) < 6 < max(norms)
    expected = sum(part * min(1, (clip_norm or norm) / norm) for part, norm in zip(gradients, norms, strict=True))
    found = clipped_sum(both[0].detach(), both[1].detach(), batch, clip_norm, per_user)
    torch.testing.assert_close(torch.cat(found[:2]), expected)


@pytest.mark.parametrize("unit", ["rating", "user"])
def test_a_step_takes_its_share_of_the_units(unit):
    settings = {"sgdmf.unit": unit, "sgdmf.epsilon": None, "sgdmf.sample_rate": 0.3, "sgdmf.partition": "vertical"}
    one_rating_each = subset(WIDE, np.unique(WIDE.users, return_index=True)[1])
    gradient = one_step(one_rating_each, settings, 1.0)[1]
    assert (gradient[USER].norm(dim=1) > 1e-6).double().mean() == pytest.approx(0.3, abs=0.05)


def test_rows_without_noise_do_not_show_which_users_were_drawn():
    settings = {"sgdmf.unit": "user", "sgdmf.epsilon": None, "sgdmf.sample_rate": 0.3}
    first, second = (one_step(SMALL, {**settings, "sgdmf.noise_seed": seed}, 1.0)[1] for seed in (1, 2))
    assert torch.equal(first[USER], second[USER])
    assert not torch.equal(first[ITEM], second[ITEM])


def assert_in_the_set(table):
    assert table.min() >= 0
    assert table.norm(dim=1).max() <= math.sqrt(5) + 1e-5


@pytest.mark.parametrize("calibration", ["accountant", "formula"])
def test_every_row_is_in_the_set_after_each_step(calibration, monkeypatch):
    seen = []

    def watch(user_table, item_table, *arguments):
        seen.extend((user_table.clone(), item_table.clone()))
        return clipped_sum(user_table, item_table, *arguments)

    monkeypatch.setattr("easyfl_ext.algorithms.sgdmf.steps.clipped_sum", watch)
    register()
    result = run({"sgdmf.calibration": calibration, "client.optimizer.lr": 30})
    assert len(seen) == 2 * 3 * 3 * 2
    for table in (*seen, *tables(result)):
        assert_in_the_set(table)
    assert seen[-1].min() == 0


def test_the_average_is_in_the_set_under_a_lossy_codec():
    register()
    result = run({"compression.upload": "topk", "compression.ratio": 0.3, "client.optimizer.lr": 30})
    assert_in_the_set(result.model.embed_item.weight)


@pytest.mark.parametrize("partition", PARTITIONS)
def test_the_private_table_is_in_no_upload(partition):
    private, seen = OWNED_COLUMN[partition], []

    class Client(SGDMFClient):
        def encryption(self):
            seen.append(self.compressed_model.table(private).clone())

    class Server(SGDMFServer):
        keep_uploads = True

        def post_train(self):
            seen.extend(model.table(private) for model in self.get_client_uploads()[MODEL].values())

    register()
    settings = {"sgdmf.partition": partition, "client.local_test": True}
    start = tables(run({**settings, "client.optimizer.lr": 0}))
    streamed = run(settings)
    easyfl_ext.register_client(Client)
    easyfl_ext.register_server(Server)
    result = run(settings)
    assert len(seen) == 2 * 3 * 3
    assert all(torch.equal(table, start[private]) for table in (*seen, streamed.model.table(private)))
    assert not torch.equal(tables(result)[private], start[private])
    assert {row["bytes/up"] for row in streamed.history + result.history} == {3 * start[1 - private].nbytes}


def test_two_runs_with_one_seed_draw_different_noise():
    register()
    # At a rate of 1 the batches are the same, so only the noise can differ.
    first, second = (run({"sgdmf.sample_rate": 1}) for _ in range(2))
    assert differ(first, second)
    assert "void" not in first.summary["privacy"]["guarantee"]


def test_a_noise_seed_repeats_the_run_and_voids_the_guarantee():
    register()
    first, second, other = (run({"sgdmf.noise_seed": seed}) for seed in (1, 1, 1 + 2**32))
    assert_same_run(first, second)
    assert differ(first, other)
    assert "void" in first.summary["privacy"]["guarantee"]
    assert "void" in first.describe()


def test_every_part_of_the_address_changes_the_noise():
    address = {"key": bytes(32), "cid": "a", "round_id": 0, "downloaded": torch.zeros(2)}
    changes = [{}, {}, {"key": bytes(31) + b"\1"}, {"cid": "b"}, {"round_id": 1}, {"downloaded": torch.ones(2)}]
    draws = [float(SecretDraws(**address | change).noise(torch.zeros(1), 1)) for change in changes]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 5


@pytest.mark.parametrize("calibration", ["accountant", "formula"])
def test_only_a_run_without_noise_reports_a_training_loss(calibration):
    register()
    private, plain = (run({"sgdmf.calibration": calibration, "sgdmf.epsilon": epsilon}) for epsilon in (4, None))
    assert not [tag for row in private.history for tag in row if tag.startswith("train")]
    assert all(row["train/loss"] > 0 for row in plain.history)
    assert "privacy" not in plain.summary


def test_per_user_a_clients_number_of_ratings_is_not_its_weight():
    weights = set()

    @easyfl_ext.register_client
    class Client(SGDMFClient):
        def post_upload(self):
            weights.add(self.aggregation_weight)

    register()
    run({"sgdmf.unit": "user", "sgdmf.epsilon": None})
    assert weights == {1.0}
