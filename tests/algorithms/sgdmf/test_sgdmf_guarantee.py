"""A summary says "holds" only where one unit, added or removed, changes nothing but the clipped sum."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext import ConfigError, DataError, EasyFLError
from easyfl_ext.algorithms.sgdmf import Recommender, SGDMFServer
from easyfl_ext.server import MODEL
from tests.algorithms.sgdmf import test_sgdmf
from tests.algorithms.sgdmf.test_sgdmf import register, rows_of, run, tables, write
from tests.algorithms.sgdmf.test_sgdmf_budget import assert_confirmed, crash
from tests.support import REPOSITORY, assert_same_run

ROWS = [(user, item, 1 + user * item % 5) for user in range(1, 31) for item in range(1, 21) if (user + item) % 3]
PUBLIC = {"sgdmf.user_ids": "1..32", "sgdmf.item_ids": "1..25", "sgdmf.expected_ratings": 450}
PUBLIC |= {"sgdmf.require_guarantee": True}
PATIENT = {"stop.metric": "test/rmse", "stop.patience": 5}
NO_NOISE = {"sgdmf.epsilon": None}


def on_file(settings, rows=ROWS):
    return run({**PUBLIC, "data.root": write("ratings.csv", rows), **settings})


@pytest.mark.wide
@pytest.mark.parametrize("unit", ["rating", "user"])
@pytest.mark.parametrize("partition", ["horizontal", "vertical"])
def test_a_unit_with_new_ids_changes_only_the_clipped_sum_in_what_the_server_gets(partition, unit):
    """With the same noise, the uploads on neighbouring files differ by one clipped gradient over a public divisor."""
    seen = []

    @easyfl_ext.register_server
    class Watching(SGDMFServer):
        def aggregate(self, models, weights):
            seen.append((list(weights), self.get_client_uploads()[MODEL]))
            return super().aggregate(models, weights)

    settings = {"partition": partition, "unit": unit, "sample_rate": 1, "clip_norm": 0.5, "noise_seed": 0}
    settings = {f"sgdmf.{key}": value for key, value in settings.items()}
    settings |= {"server.rounds": 1, "client.local_steps": 1, "client.optimizer.lr": 0.1, "data.train_test_split": 0.99}
    results = [on_file(settings, rows) for rows in (ROWS, [*ROWS, (32, 25, 0)])]
    assert results[1].data.train.size() == results[0].data.train.size() + 1
    assert seen[0][0] == seen[1][0] == [1, 1, 1]

    train, shared = results[0].data.train, "embed_item" if partition == "horizontal" else "embed_user"
    holder = next(cid for cid in train.users if ("32", "25", 0) in rows_of(results[1].data.train, cid))
    users = len(train.owned(holder)) if partition == "horizontal" else 32
    step = 0.1 / (450 * 0.99 / 3 if unit == "rating" else users)
    for cid in train.users:
        before, after = (uploads[cid].state_dict()[f"{shared}.weight"] for _, uploads in seen)
        assert before.shape == after.shape == ({"embed_item": 25, "embed_user": 32}[shared], 10)
        assert (before != after).any(1).sum() == (cid == holder)
    whole = [torch.cat(Recommender(result)._tables).double() for result in results]
    changed = (whole[0] - whole[1]).norm(dim=1).topk(2).values
    # The kept row moves by its part of the gradient, and the shared row by a third of its part.
    assert float(torch.hypot(changed[0], 3 * changed[1])) == pytest.approx(0.5 * step, rel=0.01)


@pytest.mark.parametrize("settings", [{}, {"sgdmf.unit": "user", "sgdmf.expected_ratings": None}, PATIENT], ids=str)
def test_with_public_lists_and_a_public_count_it_holds(settings, caplog):
    result = on_file(settings)
    assert (result.summary["privacy"]["guarantee"], result.summary["privacy"]["relation"]) == ("holds", "add_or_remove")
    assert "guarantee" not in caplog.text
    assert_confirmed(result)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"sgdmf.user_ids": None}, "set sgdmf.user_ids)"),
        ({"sgdmf.item_ids": None}, "set sgdmf.item_ids)"),
        ({"sgdmf.user_ids": None, "sgdmf.unit": "user"}, "set sgdmf.user_ids)"),
        ({"sgdmf.expected_ratings": None}, "set sgdmf.expected_ratings"),
        ({"sgdmf.user_ids": "1..99", "data.num_of_clients": 40}, "data.num_of_clients"),
        ({"sgdmf.unit": "user", "data.num_of_clients": 20}, "data.num_of_clients"),
        ({"sgdmf.calibration": "formula"}, "sgdmf.calibration"),
        ({"sgdmf.delta": 1 / 250}, "sgdmf.delta"),
        ({"sgdmf.unit": "user", "sgdmf.delta": 1 / 30}, "sgdmf.delta"),
        ({"client.drop_last": True}, "client.drop_last"),
        ({"sgdmf.unit": "user", **PATIENT}, "stop.target"),
    ],
    ids=str,
)
def test_an_epsilon_that_would_not_hold_is_refused_or_not_reported(settings, remedy, caplog):
    settings = {"server.rounds": 1, "client.local_steps": 1, **settings}
    with pytest.raises(ConfigError, match=rf"{re.escape(remedy)}.*sgdmf.require_guarantee=false"):
        on_file(settings)
    assert not Path("runs").exists()
    result = on_file(settings | {"sgdmf.require_guarantee": False})
    assert result.summary["privacy"]["epsilon"] is None and result.summary["privacy"]["noise_std"] > 0
    assert not any("privacy/epsilon" in row for row in result.history)
    verdict = result.summary["privacy"]["guarantee"]
    assert verdict.startswith("none: ") and "holds" not in verdict
    assert all(remedy in text for text in (verdict, result.describe(), caplog.text))
    assert caplog.text.count("privacy guarantee") == 1


def test_ratings_of_ones_own_need_the_public_figures_too():
    register()
    assert run().summary["privacy"]["guarantee"].startswith("none")
    assert run(test_sgdmf.PUBLIC).summary["privacy"]["guarantee"] == "holds"


def test_the_generated_ratings_are_weighed_by_their_public_number():
    result = run()
    assert result.summary["privacy"]["guarantee"] == "holds"
    seeded = {"sgdmf.noise_seed": 1}
    assert_same_run(run(seeded), run({**seeded, "sgdmf.expected_ratings": 40_000}))


def test_a_run_stored_with_true_counts_no_longer_says_holds():
    folder = Path(shutil.copytree(REPOSITORY / "tests/stored_runs/v1/sgdmf", "run"))
    summary = json.loads((folder / "summary.json").read_text())
    summary["privacy"]["guarantee"] = "holds"
    assert "unchecked" in SGDMFServer.describe(summary)
    assert "true counts" in easyfl_ext.resume(folder).summary["privacy"]["guarantee"]


def test_every_form_of_a_list_gives_the_same_run():
    Path("movies.csv").write_text("title;movieId\n" + "".join(f'"A; {n}";{n}\n' for n in range(25, 0, -1)), "utf-8-sig")
    Path("people.txt").write_text("id\n" + "".join(f" {n}\n" for n in range(1, 33)))
    by_range = on_file(NO_NOISE)
    assert_same_run(by_range, on_file({**NO_NOISE, "sgdmf.item_ids": "movies.csv", "sgdmf.user_ids": "people.txt"}))
    assert_same_run(by_range, on_file({**NO_NOISE, "sgdmf.user_ids": list(range(32, 0, -1))}))
    kept = rows_of(by_range.data.train) + rows_of(by_range.data.test)
    assert sorted(kept) == sorted((str(user), str(item), value) for user, item, value in ROWS)


def test_a_range_keeps_its_leading_zeros():
    result = on_file({**NO_NOISE, "sgdmf.user_ids": "001..120"}, [(f"{user:03d}", *rest) for user, *rest in ROWS])
    assert result.data.train.user_ids == [f"{number:03d}" for number in range(1, 121)]


def test_ratings_of_unlisted_ids_are_left_out_only_when_asked(caplog):
    for stranger, words in (((77, 1, 5), "user_ids .* such as '77'"), ((1, "new", 5), "item_ids .* such as 'new'")):
        with pytest.raises(DataError, match=rf"{words}.*sgdmf.drop_unlisted"):
            on_file({}, [*ROWS, stranger])
    settings = {"sgdmf.noise_seed": 0, "sgdmf.drop_unlisted": True}
    with_strangers = on_file(settings, [*ROWS, (77, 1, 5), (1, "new", 5)])
    assert "'77'" not in caplog.text
    torch.testing.assert_close(tables(with_strangers), tables(on_file(settings)), rtol=0, atol=0)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("given", "words"),
    [
        ("ratings.csv", "is the ratings file"),
        ("copy.csv", "List every user once"),
        ("bare.txt", "needs a header row"),
        ("absent.csv", "absent.csv"),
        ("100..200", "lists none"),
        ("9..1", "no id"),
        (30, "a range such as"),
        ([1, None], "a range such as"),
    ],
)
def test_a_list_that_cannot_be_right_is_refused(given, words):
    write("copy.csv", ROWS)
    Path("bare.txt").write_text("ann\nbob\n")
    with pytest.raises(EasyFLError, match=words):
        on_file({"sgdmf.user_ids": given})
    assert not Path("runs").exists()


def test_a_resume_needs_the_same_list_and_keeps_the_public_count(monkeypatch):
    listed = "item\n" + "".join(f"{n}\n" for n in range(1, 26))
    Path("items.csv").write_text(listed)
    settings = {**PUBLIC, "data.root": write("ratings.csv", ROWS), "sgdmf.item_ids": "items.csv"}
    settings |= {"sgdmf.noise_seed": 2, "checkpoint.every": 1}
    unbroken, folder = run(settings), crash(monkeypatch, settings).absolute()
    Path("items.csv").write_text(listed.replace("25", "26"))
    with pytest.raises(DataError):
        easyfl_ext.resume(folder)
    Path("items.csv").write_text(listed)
    with monkeypatch.context() as patch:
        patch.chdir("runs")
        resumed = easyfl_ext.resume(folder)
    assert_same_run(resumed, unbroken)
    assert resumed.summary["privacy"] == unbroken.summary["privacy"]


def test_a_list_is_read_in_the_stated_encoding_from_a_folder_of_any_name(monkeypatch):
    Path("${x}").mkdir()
    monkeypatch.chdir("${x}")
    rows = [(user, f"Coruña {item}", value) for user, item, value in ROWS]
    items = [(f"Coruña {item}",) for item in range(1, 21)]
    settings = {"data.root": write("ratings.csv", rows, encoding="cp850"), "data.encoding": "cp850"}
    result = run({**PUBLIC, **settings, "sgdmf.item_ids": write("items.csv", items, "item\n", "{}\n", "cp850")})
    assert result.data.train.item_ids == sorted(name for (name,) in items)
