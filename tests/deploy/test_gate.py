"""Nothing leaves a site that rests on fewer than site.min_count rows, and the figures keep their meaning."""

import csv
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.nn.functional import cross_entropy

import easyfl_ext
from easyfl_ext import BaseClient, ConfigError, DataError, FederatedTensorDataset
from easyfl_ext.coordinator.result import stored_spec
from easyfl_ext.deploy.gate import SiteGate
from easyfl_ext.deploy.local import local_sites
from easyfl_ext.deploy.server import serve
from easyfl_ext.deploy.site import Site
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.storage.run_folder import RunFolder
from easyfl_ext.tasks.scores import SCORES, in_bins
from tests.deploy.in_process import AS_DEPLOYED, InProcess, answer_of, with_reply, with_request
from tests.support import BASE, assert_identical, client_data, differ, register_problem, run, seeded_model
from tests.text_support import WORDS, write_csv

LINEAR = {"model_args.hidden": []}
STUDY = {**BASE, **LINEAR, "server.rounds": 1, "client.batch_size": 8, "tracking.sinks": []}
#: Most of these runs have one or two sites, whose own answers the tests can then read.
CONSENT = {"site.shares_updates": True}
RARE_TEXTS = ("leprosy", "isolation", "only twin")


def patients(count=43, seed=0, **columns):
    rng = np.random.default_rng(seed)
    usual = {"lab": rng.uniform(100, 300, count).round(4), "ill": np.resize(["no", "yes"], count).tolist()}
    return usual | columns


def column(usual, *rare, count=43):
    return [*rare, *np.resize(usual, count - len(rare)).tolist()]


def write(file, columns):
    with open(file, "w", newline="") as out:
        csv.writer(out).writerows([columns, *zip(*columns.values(), strict=True)])
    return str(file)


def hospitals(tables, carry=None, folder=Path(), own=None, model=LINEAR):
    usual = {"data.dataset": "table", "data.targets": ["ill"], "execution.threads": 1, **CONSENT, **model}
    configs = {
        name: {"data.root": write(folder / f"{name}.csv", columns), **(own or {}).get(name, {})}
        for name, columns in tables.items()
    }
    return InProcess(configs, carry, folder / "sites", usual)


def told(link, step):
    return [answer_of(answer).content for call, answer in link.wire if call.request.step == step]


def encoding(result, part="features"):
    return stored_spec(RunFolder(result.run_dir)).extra["table"][part]


@pytest.fixture
def batches(monkeypatch):
    """The inputs of every training step."""
    seen, compute_loss = [], BaseClient.compute_loss
    monkeypatch.setattr(
        BaseClient, "compute_loss", lambda self, batch: seen.append(batch[0]) or compute_loss(self, batch)
    )
    return seen


STEPS = {
    "batch_size": st.sampled_from([1, 4, 5, 6, 11, 33]),
    "local_steps": st.sampled_from([None, 1, 3]),
    "drop_last": st.booleans(),
    "local_test": st.booleans(),
    "test_batch_size": st.sampled_from([1, 128]),
}
SERVER_KEYS = {
    "seed": st.integers(0, 99),
    "data.train_test_split": st.sampled_from([0.001, 0.05, 0.13, 0.5, 0.8, 0.97, 0.999]),
    "data.validation_split": st.sampled_from([0, 0, 0.001, 0.3, 0.9, 0.999]),
    "data.data_amount": st.sampled_from([0.01, 1]),
    "site.min_count": st.just(1),
    "metrics": st.sampled_from([["auc"], ["balanced_accuracy"]]),
    **{f"client.{key}": values for key, values in STEPS.items()},
}


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.fixed_dictionaries({}, optional=SERVER_KEYS), st.fixed_dictionaries({}, optional=STEPS), st.integers(5, 7))
def test_whatever_a_server_sends_no_value_of_a_few_rows_is_in_an_answer(batches, keys, later_keys, least):
    assert_nothing_rare_leaves(batches, keys, later_keys, least)


def test_no_value_of_a_few_rows_is_in_an_answer(batches):
    link = assert_nothing_rare_leaves(batches, {"client.batch_size": 11, "metrics": ["auc"], "client.local_test": True})
    assert link.replies("test")
    assert_nothing_rare_leaves(batches, {"data.train_test_split": 0.97, "client.local_test": True}, {"batch_size": 1})
    assert_nothing_rare_leaves(batches, {"data.train_test_split": 0.05})
    # Five rows train, of which one has the flag.
    assert_nothing_rare_leaves(batches, {"seed": 77, "data.train_test_split": 0.13})


def assert_nothing_rare_leaves(batches, keys, later_keys=(), least=5):
    table = patients(
        ward=column(["a", "b"], "isolation", "isolation"),
        notes=column([""], "", "", "only twin"),
        troponin=column([""], *[""] * 9, 1234.5678),
        crp=column([""], *[""] * 20, *(round(7.1234 * 1.1**place, 4) for place in range(7))),
        flag=column([0], *[0] * 12, 1),
        ill=column(["no", "yes"], "no", "leprosy"),
    )

    def carry(call, handle):
        if call.trains("north"):
            later = with_request(call, lambda _, fields: fields["conf"].update(later_keys))
            link.wire.append((call, handle(later)))
        return handle(call.payload)

    folder = Path(tempfile.mkdtemp(dir="."))
    link = hospitals({"north": table}, carry, folder, {"north": {"site.min_count": least}})
    batches.clear()
    with suppress(ConfigError, DataError):
        serve({**STUDY, **keys}, link, folder / "server")

    wire = b"".join(answer for _, answer in link.wire)
    assert not [
        value
        for value in (*RARE_TEXTS, 1234.5678, *table["lab"], *filter(None, table["crp"]))
        if str(value).encode() in wire
    ]
    for statistics in filter(None, told(link, "tally")):
        assert statistics["rows"] >= least and statistics["numbers"]["flag"]["mean"] == 0
        assert not [own for own in statistics["numbers"].values() if 0 < own["count"] < least]
    assert all(len(batch) >= least for batch in batches)
    for reply in (*link.replies("train"), *link.replies("test")):
        weights = [weight for tag, (_, weight) in (reply.measured.sums() | reply.tracked.sums()).items() if tag != "lr"]
        counts = [count for (bins,) in reply.measured.kept.get("rows", ()) for count in bins[:, 2]]
        hits, _, misses = reply.measured.tallies.get("outcomes", torch.zeros(3, 1))
        assert not [count for count in (*weights, *counts, *(hits + misses)) if 0 < count < least]
    return link


def test_the_gate_is_closed_to_what_it_does_not_know():
    with pytest.raises(TypeError, match="may not leave"):
        SiteGate(SitePolicy({}), 5, is_masked=False).let_out({"rows": [1]})


def test_rare_categories_and_classes_become_other_and_the_run_goes_on():
    wards = column(["a", "b"], *(f"bed {place}" for place in range(10)))
    classes = column(["no", "yes"], *["no"] * 10, *"ppqqrr")
    link = hospitals({"north": patients(ward=wards, ill=classes), "south": patients(seed=1, ward=column(["a"], "c"))})
    result = serve(STUDY, link)
    assert encoding(result)["ward"] == {"values": ["a", "b", "other"], "other": "other"}
    assert encoding(result, "targets")["ill"]["values"] == ["no", "other", "yes"]
    assert sum(told(link, "describe")[0]["sizes"].values()) == 43


@pytest.mark.slow
def test_a_site_that_plays_one_client_of_a_table_tells_no_rare_category_either():
    root = write("all.csv", patients(site=column(["n", "s"]), ward=column(["a", "b"], "isolation")))
    conf = {**STUDY, "data": {"dataset": "table", "root": root, "targets": ["ill"], "client_column": "site"}}
    for least, is_told in ((None, False), (1, True)):
        own = conf | CONSENT | ({"site.min_count": least} if least else {})
        serve(own, link := InProcess(local_sites(own), folder=f"sites{least}", usual=CONSENT))
        assert any(b"isolation" in answer for _, answer in link.wire) == is_told


@pytest.mark.parametrize(
    ("keys", "fix"),
    [
        ({"client.batch_size": 4}, "client.batch_size=4"),
        ({"data.train_test_split": 0.05}, "Hold out fewer"),
        ({"data.validation_split": 0.001}, "Raise data.validation_split"),
        ({"client.local_steps": 1}, "Raise client.local_steps"),
    ],
    ids=str,
)
def test_what_would_get_below_the_limit_is_refused_before_training(keys, fix):
    table = patients(days=[round(day**0.5, 2) if day % 3 == 0 else "" for day in range(43)])
    link = hospitals({"north": table}, own={"north": {"data.targets": ["ill", "days"]}}, model={})
    with pytest.raises(ConfigError, match=fix) as refusal:
        serve({**BASE, "client.batch_size": 8, **keys}, link)
    assert "site.min_count=5" in str(refusal.value) and not link.replies("train")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "epsilon", "fix"),
    [(0.02, 1, "would draw too few"), (0.2, None, "too little noise"), (0.2, 200, "too little noise"), (0.2, 2, "")],
)
def test_dp_sgd_draws_few_rows_only_under_noise(rate, epsilon, fix):
    privacy = {"unit": "sample", "epsilon": epsilon, "clip_norm": 1, "sample_rate": rate, "public_statistics": True}
    link = hospitals({"north": patients()})
    with pytest.raises(ConfigError, match=fix) if fix else nullcontext():
        serve({**STUDY, "privacy": privacy}, link)
    assert bool(link.replies("train")) == (not fix)


@pytest.mark.slow
def test_the_bits_are_the_simulations_but_for_a_short_last_batch():
    register_problem(sizes={"a": 13, "b": 18})

    def deployed(conf, folder):
        return serve(conf, InProcess(local_sites(conf), folder=folder, usual=CONSENT))

    whole, short = {**BASE, "client.batch_size": 13}, {**BASE, "client.batch_size": 8}
    assert_identical(deployed(whole, "whole"), run({**AS_DEPLOYED, **whole}))
    result = deployed(short, "short")
    assert differ(result, run({**AS_DEPLOYED, **short}))
    assert_identical(result, run({**AS_DEPLOYED, **short, "site.min_count": 5}))


def test_what_a_sites_config_states_holds_in_every_turn(batches):
    def carry(call, handle):
        forged = {"batch_size": 6, "local_steps": 1, "optimizer": {"lr": 9.0}}
        is_turn = call.trains("north")
        return handle(with_request(call, lambda _, own: own["conf"].update(forged)) if is_turn else call.payload)

    own = {"client": {"batch_size": 17, "local_epoch": 2, "optimizer.lr": 0.25}}
    result = serve(STUDY, hospitals({"north": patients()}, carry, own={"north": own}))
    assert list(map(len, batches)) == [17] * 4 and result.history[0]["lr"] == 0.25
    with pytest.raises(ConfigError, match=r"runs compression\.upload=topk alone"):
        serve(STUDY, hospitals({"north": patients()}, own={"north": {"compression.upload": "topk"}}))


@pytest.mark.parametrize("privacy", [{"epsilom": 1}, {"epsilon": 1, "delto": 1e-9}, {"delta": 1e-6}, {}, None], ids=str)
def test_a_site_without_a_clear_budget_is_refused(privacy):
    easyfl_ext.register_client(type("Own", (BaseClient,), {"__module__": __name__}))
    with pytest.raises(ConfigError, match="privacy"):
        Site("north", {"privacy": privacy}, Path("north"))


def test_an_error_that_quotes_a_cell_stays_at_the_site(caplog):
    link = hospitals({"north": patients(dose=column([1.5, 2.5], "ask Dr Doe"))})
    with pytest.raises(ConfigError, match="DataError"):
        serve(STUDY, link)
    assert "Dr Doe" in caplog.text and not any(b"Doe" in answer for _, answer in link.wire)


@pytest.mark.parametrize(("least", "tolerance"), [(1, 1e-6), (5, 0.015)])
@pytest.mark.parametrize("scale", [1e-4, 1, 30])
def test_bins_give_the_ranking_figures_of_the_pooled_rows(least, tolerance, scale):
    generator = torch.Generator().manual_seed(0)
    truth = (torch.rand(3, 90, generator=generator) < torch.tensor([[0.15], [0.5], [0.85]])).long()
    odds = (torch.randn(3, 90, generator=generator) + truth + torch.tensor([[-1], [0], [1]])).double() * scale
    logits = torch.stack([torch.zeros_like(odds), odds], 2)
    bins = torch.cat([in_bins(values, labels, least) for values, labels in zip(logits, truth, strict=True)])
    assert bins[:, 2].min() >= least and bins[:, 2].sum() == truth.numel()
    for name, reference in (("auc", roc_auc_score), ("average_precision", average_precision_score)):
        assert SCORES[name].compute(bins) == pytest.approx(reference(truth.flatten(), odds.flatten()), abs=tolerance)


def own_data(test, train=None):
    train = train or client_data(dict.fromkeys(test, 32))
    easyfl_ext.register_model(seeded_model())
    easyfl_ext.register_dataset(FederatedTensorDataset(train), FederatedTensorDataset(test))
    return InProcess({name: {"site.client": name, "execution.threads": 1} for name in test}, usual=CONSENT)


def held_out(*labels):
    parts = client_data({name: len(own) for name, own in zip("ab", labels, strict=True)}, seed=1)
    return {name: part | {"y": torch.tensor(own)} for (name, part), own in zip(parts.items(), labels, strict=True)}


@pytest.mark.slow
def test_a_figure_has_the_plain_tag_only_if_it_is_that_of_all_rows(caplog):
    conf = {**BASE, "client.batch_size": 8, "server.rounds": 1, "metrics": ["auc", "f1"]}
    found = serve(conf, own_data(held_out([0, 1, 2] * 20, [0, 1] * 30))).metrics
    pooled = run({**AS_DEPLOYED, **conf}).metrics
    assert found["test/f1"] == pooled["test/f1"] and found["test/auc"] == pytest.approx(pooled["test/auc"], abs=0.01)

    found = serve(conf, link := own_data(held_out([0, 1, 2] * 20, [0, 1] * 30 + [2]))).metrics
    assert not {"test/auc", "test/f1"} & found.keys() and "test/accuracy" in found
    assert "test/f1_by_site" in found and "test/auc_by_site" in found and "'auc' is not pooled" in caplog.text
    assert not link.replies("test")[1].measured.kept and "outcomes" not in link.replies("test")[1].measured.tallies

    found = serve(conf, link := own_data(held_out([0, 1, 2] * 20, [0, 1, 2, 0]))).metrics
    assert "test/subset/loss" in found and "test/loss" not in found
    assert [reply.cid for reply in link.replies("test")] == ["a"]


@pytest.mark.slow
def test_a_training_turn_tells_no_figure_by_class():
    conf = {**BASE, "client.batch_size": 8, "server.rounds": 1, "metrics": ["f1"], "client.local_test": True}
    serve(conf, link := own_data(held_out([0, 1] * 5 + [2], [0, 1] * 5 + [2])))
    tags = {tag for reply in link.replies("train") for tag in reply.tracked.sums() if "local" in tag}
    assert tags == {"local/loss", "local/accuracy"}


@pytest.mark.slow
def test_a_loss_over_the_whole_set_is_told_by_site_and_the_scores_are_still_pooled():
    easyfl_ext.register_task(
        "worst", lambda output, target: cross_entropy(output, target, reduction="none").max(), kind="classification"
    )
    conf = {**BASE, "client.batch_size": 8, "server.rounds": 1, "client.tasks": ["worst"], "metrics": ["f1"]}
    found = serve(conf, own_data(held_out([0, 1, 2] * 5, [0, 1] * 5))).metrics
    assert found["test/f1"] == run({**AS_DEPLOYED, **conf}).metrics["test/f1"]
    assert "test/loss_by_site" in found and "test/loss" not in found


@pytest.mark.slow
def test_r2_is_that_of_the_pooled_rows():
    tables = {name: patients(seed=at, ill=np.linspace(0, 1, 43) + 5 * at) for at, name in enumerate("ab")}
    conf = {**STUDY, "metrics": ["r2"], "client.batch_size": 17, "client.test_batch_size": 1}
    Path("tables").mkdir()
    result = serve(conf, hospitals(tables, folder=Path()))
    for name, columns in tables.items():
        write(f"tables/{name}.csv", columns)
    pooled = run({**AS_DEPLOYED, **conf, "data": {"dataset": "table", "root": "tables", "targets": ["ill"]}})
    assert result.metrics["test/r2"] == pytest.approx(pooled.metrics["test/r2"], abs=1e-5)


@pytest.mark.slow
def test_the_server_takes_no_bins_that_unfold_beyond_any_size(caplog):
    def carry(call, handle):
        if call.site == "a" or not call.instruction or call.instruction.action != "test" or call.request.step != "turn":
            return handle(call.payload)
        return with_reply(handle(call.payload), lambda reply: reply.measured.kept["rows"][0][0][:, 2].fill_(1e12))

    link = own_data(held_out([0, 1, 2] * 5, [0, 1, 2] * 5))
    link.carry = carry
    serve({**BASE, "client.batch_size": 8, "server.rounds": 1, "metrics": ["auc"]}, link)
    assert "not weighted means and counts" in caplog.text


@pytest.mark.slow
def test_a_rare_class_has_no_prototype_and_is_not_told_as_the_highest():
    train = client_data({"a": 16, "b": 16})
    train["a"]["y"], train["b"]["y"] = torch.tensor([0, 1] * 7 + [0, 2]), torch.tensor([0, 1, 2] * 5 + [0])
    easyfl_ext.register_model(seeded_model())
    for name, own in train.items():
        easyfl_ext.register_dataset(own, name=name)
    link = InProcess({name: {"data.dataset": name, "execution.threads": 1} for name in train}, usual=CONSENT)
    serve({**BASE, "client.batch_size": 8, "server.rounds": 1, "algorithm": "fedproto"}, link)
    assert [own["outputs"][""] for own in told(link, "describe")] == [[2], [3]]
    assert [sorted(reply.extras["prototypes"]) for reply in link.replies("train")] == [["0", "1"], ["0", "1", "2"]]


@pytest.mark.slow
def test_sites_pool_the_classes_of_their_texts_and_tell_of_no_single_text(gpt2):
    labels = {"a": ["spam", "fine"] * 5 + ["leprosy"], "b": ["fine"] * 10}
    own = {"model_args.name": str(gpt2), "data.dataset": "text", "data.targets": ["label"], "execution.threads": 1}
    files = {
        name: write_csv([{"text": " ".join(WORDS[:7]), "label": label} for label in held], f"{name}.csv")
        for name, held in labels.items()
    }
    link = InProcess({name: {"data.root": file} for name, file in files.items()}, usual=own | CONSENT)
    result = serve(
        {**BASE, "model": "hf", "model_args.name": str(gpt2), "server.rounds": 1, "client.batch_size": 8}, link
    )
    spec = stored_spec(RunFolder(result.run_dir))
    assert (spec.extra["classes"], spec.extra["text"]["longest"]) == (["fine", "spam"], 2)
    assert not any(b"leprosy" in answer for _, answer in link.wire)


@pytest.mark.slow
def test_the_servers_model_reads_a_file_as_the_sites_do_or_asks_how():
    def chances(run_dir, **overrides):
        with open(easyfl_ext.predict(run_dir, "a.csv", "out.csv", overrides=overrides)) as file:
            return [row["probability_ill_yes"] for row in csv.DictReader(file)]

    tables = {"a": patients(dose=column([-9, 1.5, 2.5, 3.5])), "b": patients(seed=1, dose=column([1.5, 2.5, 3.5]))}
    coded = {"data.missing_values": [-9]}
    serve(STUDY, hospitals(tables, own={"a": coded, "b": coded}), Path("alike"))
    assert chances("alike") == chances("sites/a/alike")
    serve(STUDY, hospitals(tables, own={"a": coded}), Path("unlike"))
    with pytest.raises(ConfigError, match=r"data\.missing_values"):
        chances("unlike")
    assert chances("unlike", **coded) == chances("sites/a/unlike")
