"""What `export` writes loads without this package, and gives the run's own outputs."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import easyfl_ext
from benchmarks import kills
from easyfl_ext import ConfigError, FederatedTorchDataset, StorageError, registry
from easyfl_ext.cli import main
from tests.coordinator.test_resume import interrupted
from tests.support import Net, assert_identical, register_problem, run, seeded_model

ONE_ROUND = {"server.rounds": 1}


@pytest.fixture
def no_onnx(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)


def onnx_outputs(folder, **inputs):
    session = pytest.importorskip("onnxruntime").InferenceSession(Path(folder, "model.onnx"))
    values = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.from_numpy(value) for output, value in zip(session.get_outputs(), values, strict=True)}


def weights_in(folder):
    return safetensors.torch.load_file(Path(folder, "model.safetensors"))


def facts_in(folder):
    return json.loads(Path(folder, "export.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("has_data", [True, False])
def test_onnx_gives_the_models_outputs_for_any_batch_size(has_data, caplog):
    register_problem(seeded_model(norm=True, dropout=0.5))
    result = run(ONE_ROUND)
    if not has_data:
        registry.datasets.unnamed = None
    assert main(["export", str(result.run_dir), "out"]) == 0
    assert ("Without the run's data" in caplog.text) != has_data
    assert facts_in("out")["onnx"] == {"inputs": {"input": ["any", 4]}, "outputs": {"output": ["any", 3]}}
    for x in (torch.randn(1, 4), torch.randn(9, 4)):
        torch.testing.assert_close(onnx_outputs("out", input=x), {"output": result.model(x)})


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.recur, self.head = nn.Embedding(9, 4), nn.LSTM(4, 4, batch_first=True), nn.Linear(4, 2)

    def forward(self, tokens, mask):
        return {"logits": self.head((self.recur(self.embed(tokens))[0] * mask[..., None]).sum(1))}


def padded(samples):
    tokens = pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {"tokens": tokens, "mask": tokens > 0, "label": torch.tensor([sample["label"] for sample in samples])}


@pytest.mark.slow
def test_a_dicts_entries_are_named_inputs_of_any_length():
    samples = [{"tokens": torch.arange(1, 3 + place % 5), "label": place % 2} for place in range(8)]
    data = FederatedTorchDataset({"a": samples, "b": samples})
    easyfl_ext.register_dataset(data, data, collate_fn=padded, target="label")
    easyfl_ext.register_model(Reader)
    result, tokens = run(ONE_ROUND), torch.arange(33).view(3, 11) % 9
    out = easyfl_ext.export(result.run_dir, "out")
    expected = result.model(tokens, tokens > 0)["logits"]
    torch.testing.assert_close(onnx_outputs(out, tokens=tokens, mask=tokens > 0), {"output": expected})


@pytest.mark.slow
def test_each_mas_group_is_a_model_of_its_own(tmp_path):
    result = easyfl_ext.run(kills.config("mas", tmp_path / "mas", {"server.rounds": 2, "mas.merge_rounds": 1}))
    out, x = easyfl_ext.export(result.run_dir, "out"), torch.rand(3, 3, 8, 8)
    expected = result.model(x)
    torch.testing.assert_close(onnx_outputs(out, input=x), expected)
    for place, tasks in enumerate(result.summary["groups"], 1):
        spec = facts_in(out)["spec"]
        spec = easyfl_ext.DataSpec(spec["input_shape"], {task: spec["outputs"][task] for task in tasks})
        alone, own = registry.models["multitask"](spec, width=4).eval(), {task: expected[task] for task in tasks}
        alone.load_state_dict(weights_in(out / f"group-{place}"))
        torch.testing.assert_close(alone(x), own)
        torch.testing.assert_close(onnx_outputs(out / f"group-{place}", input=x), own)


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


@pytest.mark.slow
def test_a_model_that_onnx_cannot_hold_gets_its_weights_and_the_reason(caplog):
    register_problem(seeded_model(Branching))
    result = run(ONE_ROUND)
    out = easyfl_ext.export(result.run_dir, "out")
    assert sorted(path.name for path in out.iterdir()) == ["export.json", "model.safetensors"]
    assert "data-dependent" in facts_in(out)["onnx"]["left_out"]
    assert "no ONNX file" in caplog.text


class Doubling(Net):
    def forward(self, x):
        return super().forward(x) * (2 if torch.compiler.is_exporting() else 1)


@pytest.mark.slow
def test_a_graph_that_gives_other_outputs_is_not_kept():
    register_problem(seeded_model(Doubling))
    out = easyfl_ext.export(run(ONE_ROUND).run_dir, "out")
    assert sorted(path.name for path in out.iterdir()) == ["export.json", "model.safetensors"]
    assert "is not the model" in facts_in(out)["onnx"]["left_out"]


class Projecting(Net):
    def __init__(self):
        super().__init__()
        self.projection = torch.randn(4, 4)

    def forward(self, x):
        return super().forward(x @ self.projection)


def test_weights_that_do_not_give_the_runs_outputs_are_refused(no_onnx):
    register_problem()
    easyfl_ext.register_model(Projecting)
    with pytest.raises(ConfigError, match="register_buffer"):
        easyfl_ext.export(run(ONE_ROUND).run_dir, "out")
    assert not Path("out").exists()


def test_a_personal_model_is_whole_and_a_missing_extra_is_named(no_onnx, caplog):
    model = seeded_model()
    model.encoder.requires_grad_(False).tied = model.head.bias
    register_problem(model)
    result = run(ONE_ROUND, algorithm="ditto")
    assert main(["export", str(result.run_dir), "out", "--client", "b"]) == 0
    assert_identical(weights_in("out"), result.client_model("b"))
    assert not torch.equal(weights_in("out")["head.weight"], result.model.head.weight)
    assert "easyfl_ext[export]" in caplog.text


class Writing(Net):
    def export_to(self, folder, merged):
        (folder / "own.txt").write_text(str(self.head.bias.tolist()))
        if merged:
            raise ConfigError("It cannot be merged.")


def test_a_model_may_write_itself_and_a_failure_leaves_nothing():
    register_problem(seeded_model(Writing))
    result = run(ONE_ROUND)
    with pytest.raises(ConfigError, match="cannot be merged"):
        easyfl_ext.export(result.run_dir, "out", merge=True)
    assert not Path("out").exists()
    (file,) = easyfl_ext.export(result.run_dir, "out").iterdir()
    assert file.read_text() == str(result.model.head.bias.tolist())


def test_what_cannot_be_exported_is_refused_before_anything_is_written():
    register_problem()
    shared, personal = run(ONE_ROUND).run_dir, run(ONE_ROUND, algorithm="fedper").run_dir
    for folder, out, options, message in [
        (shared, shared, {}, "overwrites nothing"),
        (shared, shared / "config.yaml", {}, "overwrites nothing"),
        (shared, "out", {"client": "a"}, "no personal models"),
        (shared, "out", {"merge": True}, "for a model with adapters"),
        (personal, "out", {}, "Give --client ID"),
        (personal, "out", {"client": "aa"}, "Did you mean 'a'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            easyfl_ext.export(folder, out, **options)
    interrupted(lambda: run(task_id="stopped"), after_rounds=1)
    with pytest.raises(StorageError, match="has not finished"):
        easyfl_ext.export("runs/stopped", "out")
    assert not Path("out").exists()
