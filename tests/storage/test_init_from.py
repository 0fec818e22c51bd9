"""`init_from`. A run at rate 0 ends with the weights that it began with."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import easyfl_ext
from easyfl_ext.errors import ConfigError
from tests.algorithms.mas.mas_support import DATA, TaskNet, register_tasks, run_mas
from tests.coordinator.test_resume import interrupted
from tests.plain_support import state, with_state
from tests.support import REPOSITORY, Net, assert_identical, assert_same_run, register_problem, run, seeded_model
from tests.tasks.test_decoders import ListedNet, assert_same_answers

STILL = {"client.optimizer.lr": 0, "server.rounds": 1}
SPLIT = {"mas.groups": [["a"], ["b", "c"]], "mas.merge_rounds": 0, "server.rounds": 1}


def other_weights(model):
    return {name: value * 2 + 0.1 for name, value in state(model).items()}


def test_a_run_goes_as_one_whose_model_was_given_the_weights():
    model, _ = register_problem(seeded_model(norm=True))
    first = run(task_id="first")
    started = [run(init_from=source) for source in ("runs/first", "runs/first/model.safetensors")]
    register_problem(with_state(model, state(first.model)))
    for result in started:
        assert_same_run(result, run(), personal=False)


def test_it_logs_what_was_and_was_not_matched(caplog):
    model, _ = register_problem()
    given = other_weights(model)
    saved = {"module.encoder.0.weight": given["encoder.0.weight"], "encoder.0.bias": given["encoder.0.bias"].double()}
    save_file({**saved, "head.weight": torch.ones(7, 5), "extra.weight": torch.ones(1)}, "w.safetensors")
    result = run(STILL, init_from="w.safetensors")
    assert_identical(result.model.encoder, with_state(model, given).encoder)
    assert_identical(result.model.head, model.head)
    log = (result.run_dir / "run.log").read_text()
    for words in ("2 of 4 tensors", ": encoder.", "built: head.bias.", "(3, 5) here and (7, 5)", "no place for extra."):
        assert words in log


def test_what_the_sources_clients_kept_is_not_taken():
    register_problem()
    local, fedper = (run({"server.rounds": 1}, algorithm=algorithm) for algorithm in ("local", "fedper"))
    with pytest.raises(ConfigError, match=r"init_from: .*kept the whole model"):
        run(STILL, init_from=str(local.run_dir))
    model, _ = register_problem(with_state(Net(), other_weights(seeded_model())))
    started = run(STILL, init_from=str(fedper.run_dir)).model
    assert_identical(started.encoder, fedper.client_model("a").encoder)
    assert_identical(started.head, model.head)


def test_a_source_of_an_earlier_release_needs_its_kept_parts_named():
    settings = {**STILL, "init_from": str(REPOSITORY / "tests/stored_runs/v2/fedrep")}
    register_problem()
    with pytest.raises(ConfigError, match=r"did not record which. List them in init_except"):
        run(settings)


def test_more_than_a_head_starts_as_built_only_where_the_user_says_so():
    model, _ = register_problem()
    given = other_weights(model)
    save_file({**given, "encoder.0.weight": torch.ones(9, 4)}, "w.safetensors")
    with pytest.raises(ConfigError, match=r"no weights for encoder.0.weight .*\(9, 4\) there.*init_except"):
        run(STILL, init_from="w.safetensors")
    with pytest.raises(ConfigError, match="Did you mean 'encoder'"):
        run(STILL, init_from="w.safetensors", init_except=["encodr"])
    started = run(STILL, init_from="w.safetensors", init_except=["encoder"]).model
    assert_identical(started.encoder, model.encoder)
    assert_identical(started.head, with_state(model, given).head)


def test_a_last_layer_of_any_name_is_a_head():
    model, _ = register_problem(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)))
    save_file({"0.weight": torch.ones(5, 4), "0.bias": torch.ones(5)}, "w.safetensors")
    assert_identical(run(STILL, init_from="w.safetensors").model[1], model[1])


@pytest.mark.slow
def test_one_name_of_a_tied_weight_is_enough_and_frozen_ones_outlive_the_source(caplog):
    model = seeded_model()
    model.again = model.head
    model.encoder.requires_grad_(False)
    register_problem(model)
    given = other_weights(seeded_model())
    save_file(given, "w.safetensors")
    unbroken = run(init_from="w.safetensors")
    assert "as built" not in caplog.text
    assert torch.equal(unbroken.model.encoder[0].weight, given["encoder.0.weight"])
    for name, rounds in (("early", 1), ("late", 3)):
        interrupted(lambda name=name: run({"checkpoint.every": 2}, init_from="w.safetensors", task_id=name), rounds)
    shutil.rmtree("runs/early/checkpoints")
    assert_same_run(easyfl_ext.resume("runs/early"), unbroken, personal=False)
    Path("w.safetensors").unlink()
    assert_same_run(easyfl_ext.resume("runs/late"), unbroken, personal=False)
    assert_identical(easyfl_ext.open_run("runs/late"), unbroken)
    assert_identical(easyfl_ext.open_run("runs/late").client_model("a"), unbroken)


@pytest.mark.parametrize("cls", [TaskNet, pytest.param(ListedNet, marks=pytest.mark.slow)])
def test_merged_and_split_models_start_each_other(cls):
    register_tasks(seeded_model(cls))
    merged = run({"server.rounds": 1}, task_id="merged").model
    assert_same_answers(run_mas({**SPLIT, **STILL, "init_from": "runs/merged"}).model, merged)
    split = run_mas({**SPLIT, "task_id": "split"})
    again = run_mas({**SPLIT, **STILL, "mas.groups": [["c", "b"], ["a"]], "init_from": "runs/split"})
    assert_same_answers(again.model, split.model)
    assert again.summary["initial_metrics"]["test/loss"] == split.history[-1]["test/loss"]
    assert_identical(run(STILL, init_from="runs/split").model.encoder, split.model.groups[1].encoder)
    x = DATA["p"]["x"]
    for tasks in ("a", "cb"):
        register_tasks(seeded_model(ListedNet, tasks=tasks))
        answers = run(STILL, init_from="runs/split").model(x)
        assert all(torch.equal(answers[task], split.model(x)[task]) for task in tasks)


@pytest.mark.slow
def test_each_group_may_freeze_its_own_encoder_from_a_split_source():
    register_tasks()
    split = run_mas({**SPLIT, "task_id": "split"}).model
    model = seeded_model(TaskNet)
    model.encoder.requires_grad_(False)
    register_tasks(model)
    settings = {**SPLIT, "server.rounds": 3, "init_from": "runs/split", "checkpoint.every": 1}
    unbroken = run_mas(settings)
    interrupted(lambda: run_mas({**settings, "task_id": "x"}), 2)
    shutil.rmtree("runs/split")
    assert_same_run(easyfl_ext.resume("runs/x"), unbroken, personal=False)
    for own, source in zip(easyfl_ext.load_model("runs/x").groups, split.groups, strict=True):
        assert_identical(own.encoder, source.encoder)


def test_a_file_with_numbered_decoders_needs_their_tasks():
    listed = seeded_model(ListedNet)
    save_file(other_weights(listed), "w.safetensors")
    fewer, x = register_tasks(seeded_model(ListedNet, tasks="cb")), DATA["p"]["x"]
    with pytest.raises(ConfigError, match=r"numbers its 3 decoders.*init_tasks"):
        run(STILL, init_from="w.safetensors")
    answers = run(STILL, init_from="w.safetensors", init_tasks=list("abc")).model(x)
    assert all(torch.equal(answers[task], with_state(listed, other_weights(listed))(x)[task]) for task in "bc")
    assert_identical(run(STILL, init_from="w.safetensors", init_except=["decoders"]).model.decoders, fewer.decoders)


def test_a_useless_source_is_refused_before_a_folder_is_made():
    register_problem(seeded_model(norm=True))
    save_file({"fc.weight": torch.ones(2), "encoder.1.num_batches_tracked": torch.tensor(3)}, "other.safetensors")
    save_file({"head.bias": torch.full((3,), torch.nan)}, "nan.safetensors")
    torch.save(Net().state_dict(), "model.pt")
    for source, message in {
        "other.safetensors": "no parameter in .* the model has encoder.0.weight",
        "nan.safetensors": "NaN",
        "model.pt": "cannot be read as a safetensors file",
        "absent": "does not exist",
        ".": "not a run folder",
    }.items():
        with pytest.raises(ConfigError, match=f"init_from: .*{message}"):
            run(init_from=source)
    assert not Path("runs").exists()
