"""`model: hf`, against transformers and PEFT themselves."""

import copy
import json
import math
import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext.errors import ConfigError
from tests.support import CLASSIFICATION_ALGORITHMS, REPOSITORY, assert_same_run, run
from tests.text_support import run_lora, save_beside_tokenizer, text_settings

CLASSIFY = {"data.targets": ["mood"]}
STILL = {"server.rounds": 1, "client.optimizer.lr": 0}


def exported(result, name, merged=False):
    """The export, as other tools load it."""
    import peft
    import transformers

    out, is_language = Path("out"), "test/perplexity" in result.metrics
    easyfl_ext.export(result.run_dir, out, merge=merged)
    auto = transformers.AutoModelForCausalLM if is_language else transformers.AutoModelForSequenceClassification
    assert transformers.AutoTokenizer.from_pretrained(out).pad_token is not None
    if merged:
        return auto.from_pretrained(out).eval()
    config = None if is_language else transformers.AutoConfig.from_pretrained(out / "base")
    base = auto.from_pretrained(name, config=config)
    return peft.PeftModel.from_pretrained(base, out).eval()


def assert_same_logits(result, other, tolerance=1e-5):
    x = next(iter(result.data.test.loader(8)))[0]
    with torch.no_grad():
        torch.testing.assert_close(other(**x).logits, result.model(**x), rtol=0, atol=tolerance)


def test_the_perplexity_is_over_tokens_and_the_adapter_gives_the_runs_logits(gpt2):
    result = run_lora(gpt2)
    theirs, surprise, tokens = exported(result, gpt2), 0.0, 0

    for x, y in result.data.test.loader(1):
        ids = torch.cat([x["input_ids"][:, :1], y], 1)
        surprise, tokens = surprise + theirs(input_ids=ids, labels=ids).loss.item() * y.numel(), tokens + y.numel()

    assert result.metrics["test/perplexity"] == pytest.approx(math.exp(surprise / tokens), rel=1e-5)
    assert_same_logits(result, theirs)


@pytest.mark.parametrize(
    ("kind", "settings", "merged"),
    [
        ("bert", {**CLASSIFY, "algorithm": "fedexlora"}, False),
        ("gpt2", {"algorithm": "fedexlora"}, True),
        ("gpt2", {"model_args.lora": {"target_modules": "wte"}}, True),
        pytest.param("gpt2", {"model_args.lora": {"target_modules": "lm_head"}}, True, marks=pytest.mark.slow),
        pytest.param("gpt2", {"algorithm": "fedexlora"}, False, marks=pytest.mark.slow),
        pytest.param("gpt2", {**CLASSIFY, "algorithm": "ffalora"}, False, marks=pytest.mark.slow),
        pytest.param(
            "gpt2",
            {"algorithm": "fedexlora", "model_args.lora": {"r": 2, "lora_alpha": 6, "lora_bias": True}},
            False,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "bert",
            {**CLASSIFY, "model_args.lora": {"layer_replication": [[0, 1], [0, 1]]}},
            True,
            marks=pytest.mark.slow,
        ),
        pytest.param("bert", CLASSIFY, True, marks=pytest.mark.slow),
        pytest.param("gpt2", {"model_args.lora": None}, True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.wide
def test_a_stored_runs_export_gives_its_logits(kind, settings, merged, request):
    name = request.getfixturevalue(kind)
    result = run_lora(name, settings)
    assert_same_logits(result, exported(result, name, merged))


@pytest.mark.slow
def test_an_export_that_is_not_the_runs_model_is_refused(bert, monkeypatch):
    monkeypatch.setattr("easyfl_ext.models.hf.merged_copy", lambda adapted: copy.deepcopy(adapted).unload())
    with pytest.raises(ConfigError, match="not the run's model"):
        easyfl_ext.export(run_lora(bert, CLASSIFY).run_dir, "out", merge=True)
    assert not Path("out").exists()


@pytest.mark.slow
def test_an_adapter_starts_only_one_of_its_own_scale(gpt2):
    first = run_lora(gpt2, {"server.rounds": 1})
    again = run_lora(gpt2, STILL, init_from=str(first.run_dir))
    assert again.metrics["test/loss"] == first.metrics["test/loss"]
    with pytest.raises(ConfigError, match="Keep its lora_alpha"):
        run_lora(gpt2, {"model_args.lora": {"r": 2}}, init_from=str(first.run_dir))


@pytest.mark.parametrize(
    ("labels", "rows"), [(["good", "bad"], [1, 0]), (["BAD", "GOOD"], [0, 1]), (["LABEL_0", "LABEL_1"], None)]
)
def test_each_class_gets_its_own_row_of_a_trained_head(bert, labels, rows):
    import transformers

    trained = transformers.BertForSequenceClassification.from_pretrained(bert, id2label=dict(enumerate(labels)))
    name = save_beside_tokenizer(trained, bert)
    network = run_lora(name, {**CLASSIFY, **STILL}).model.network
    assert network.config.id2label == {0: "bad", 1: "good"}
    head = network.classifier.modules_to_save["default"].weight
    if rows:
        assert torch.equal(head, trained.classifier.weight[rows])
    else:
        assert not torch.isin(head, trained.classifier.weight).any()


@pytest.mark.parametrize(
    "settings",
    [
        {"model_args.lora": None},
        pytest.param({**CLASSIFY, "model_args.lora": {"modules_to_save": ["wte", "ln_f"]}}, marks=pytest.mark.slow),
    ],
)
def test_the_weights_of_a_bfloat16_model_take_small_steps(gpt2, settings):
    settings = {**settings, "server.rounds": 1, "client.optimizer.type": "Adam", "client.optimizer.lr": 1e-4}
    results = [run_lora(gpt2, {**settings, "model_args.dtype": dtype}) for dtype in ("float32", "bfloat16")]
    exact, found = (
        next(own for name, own in result.model.named_parameters() if "ln_f" in name and own.requires_grad) - 1
        for result in results
    )
    assert found.abs().mean().item() == pytest.approx(exact.abs().mean().item(), rel=0.2)
    easyfl_ext.export(results[1].run_dir, "out")


def test_no_kernel_comes_from_the_hub(gpt2, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    config = Path(shutil.copytree(gpt2, "quick"), "config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "attn_implementation": "flash_attention_2"}))
    model = run_lora("quick", STILL).model
    assert model.network.config._attn_implementation == "sdpa"
    assert not any(getattr(module, "use_kernels", False) for module in model.modules())
    seen = []
    model.network.register_forward_pre_hook(lambda *_: seen.append(os.environ["USE_HUB_KERNELS"]))
    model(torch.tensor([[1, 2]]))
    assert (seen, os.environ["USE_HUB_KERNELS"]) == (["NO"], "YES")


def test_a_vision_model_is_refused_for_texts(gpt2):
    import transformers

    transformers.Dinov2Config().save_pretrained("dino")
    with pytest.raises(ConfigError, match=r"has no images.*dinov2"):
        run(text_settings("dino") | CLASSIFY | {"data.tokenizer": gpt2})


@pytest.mark.slow
def test_the_advised_length_leaves_room_for_robertas_first_places(gpt2):
    import transformers

    sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.RobertaConfig(**sizes, num_attention_heads=1, max_position_embeddings=8)
    name = save_beside_tokenizer(transformers.RobertaModel(config), gpt2)
    with pytest.raises(ConfigError, match=r"Set data\.max_length=7"):
        run_lora(name, CLASSIFY)
    assert run_lora(name, {**CLASSIFY, "data.max_length": 7}).summary["rounds"] == 2


def test_padding_does_not_change_a_decoders_class(gpt2):
    result = run_lora(gpt2, {**CLASSIFY, "server.rounds": 1}, algorithm="fedper")
    model, test = result.client_model("Ann"), result.data.test

    together, alone = (torch.cat([model(**x) for x, _ in test.loader(size, shuffle=False)]) for size in (100, 1))

    torch.testing.assert_close(together, alone)
    assert result.history[0]["bytes/up"] == 3 * 4 * 2 * (16 + 48), "FedPer keeps the classifier"


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gpt2", {"model_args.lora": {"target_modules": ["c_attn", "c_prj"]}}, "matches no layer.*mean 'c_proj'"),
        ("gpt2", {"model_args.lora": {"target_modules": ".*query"}}, "matches no layer"),
        ("gpt2", {"model_args.lora": {"modules_to_save": "ln_g"}}, "modules_to_save names 'ln_g'"),
        ("gpt2", {"model_args.lora": {"alfa": 4}}, "lora.alfa is no option.*lora_alpha"),
        ("gpt2", {"model_args.lora": 8}, "model_args.lora.r=8"),
        ("gpt2", {"algorithm": "moon"}, "MOON compares features"),
        ("bert", {}, "cannot learn to predict next tokens"),
    ],
)
def test_what_cannot_work_is_refused_before_training(kind, settings, message, request):
    with pytest.raises(ConfigError, match=message):
        run_lora(request.getfixturevalue(kind), settings)
    assert not Path("runs").exists()


def test_texts_longer_than_the_model_takes_are_refused(gpt2):
    Path("speeches.csv").write_text("speaker,text\n" + f"Ann,{'my lord ' * 9}\n" * 2)
    with pytest.raises(ConfigError, match=r"Set data\.max_length=16"):
        run_lora(gpt2)


def test_a_token_that_the_model_lacks_is_refused(gpt2):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    tokenizer.add_tokens(["rare"])
    tokenizer.save_pretrained("wider")
    Path("speeches.csv").write_text("speaker,text\n" + "Ann,my lord\n" * 20 + "Bob,my rare lord\n")
    with pytest.raises(ConfigError, match="knows 12 tokens, and the tokenizer gives number 12"):
        run_lora(gpt2, {"data.tokenizer": "wider"})


def test_a_models_own_code_is_never_run(gpt2):
    folder = Path(shutil.copytree(gpt2, "custom"))
    (folder / "own.py").write_text("open('was_run', 'w').close()\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))

    with pytest.raises(ConfigError, match="needs code of its own"):
        run_lora("custom")
    assert not Path("was_run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "algorithm",
    [*sorted(set(CLASSIFICATION_ALGORITHMS) - {"moon", "fedbn", "fedproto", "heterofl"}), "ffalora", "fedexlora"],
)
def test_every_algorithm_resumes_exactly(gpt2, algorithm):
    settings = {
        "algorithm": algorithm,
        **(CLASSIFY if algorithm in ("fedper", "fedrep", "fedbabu", "lgfedavg", "feddf", "matfl") else {}),
    }
    whole, half = run_lora(gpt2, settings), run_lora(gpt2, {**settings, "server.rounds": 1})
    assert_same_run(easyfl_ext.resume(half.run_dir, ["server.rounds=2"]), whole)


@pytest.mark.slow
def test_workers_give_the_same_bits(bert):
    settings = {**CLASSIFY, "algorithm": "fedexlora"}
    pool = {"execution.backend": "process", "execution.workers": 1}
    assert_same_run(run_lora(bert, {**settings, **pool}), run_lora(bert, settings))


@pytest.mark.slow
def test_the_application_prints_the_three_methods(gpt2, monkeypatch, capsys):
    script = str(REPOSITORY / "applications/shakespeare_lora/main.py")
    settings = {**text_settings(gpt2), "data.min_texts": 1, "task_id": "trial", "execution.backend": "inline"}
    monkeypatch.setattr(sys, "argv", [script, *(f"{key}={value}" for key, value in settings.items())])
    runpy.run_path(script, run_name="__main__")

    rows = {line.split()[0]: line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]}
    assert list(rows) == ["pretrained", "fedavg", "ffalora", "fedexlora"]
    for name, shown in rows.items():
        assert shown == f"{easyfl_ext.open_run(f'runs/trial-{name}').metrics['test/perplexity']:.1f}"


@pytest.mark.slow
def test_distilgpt2_sends_and_stores_only_its_adapter():
    name = "distilbert/distilgpt2"
    brief = {"server.rounds": 1, "server.clients_per_round": 2, "client.local_steps": 1, "model_args.lora.r": 8}
    try:
        result = run({**text_settings(name), **brief})
    except ConfigError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(str(error))

    assert result.history[0]["bytes/up"] == 2 * 4 * 6 * 8 * (768 + 2304)
    assert sum(file.stat().st_size for file in result.run_dir.rglob("*")) < 5e6
    assert_same_logits(result, exported(result, name))


def register_tokens(change=lambda tokens: tokens):
    tokens = torch.randint(2, 10, (12, 6), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": own, "labels": change(own).index_fill(0, torch.arange(2), -100)} for own in tokens]
    easyfl_ext.register_dataset({"a": samples[:4], "b": samples[4:8]}, samples[8:])
    return torch.utils.data.default_collate(samples[8:])


@pytest.mark.slow
def test_own_batches_have_their_labels_shifted_as_in_transformers(gpt2, bert):
    batch, conf = (
        register_tokens(),
        {"model": "hf", "model_args": {"name": gpt2, "lora": True}, "metrics": ["perplexity"]},
    )
    result = run(conf)
    assert result.metrics["test/perplexity"] == pytest.approx(
        exported(result, gpt2)(**batch).loss.exp().item(), rel=1e-5
    )
    with pytest.raises(ConfigError, match="depend on later tokens"):
        run(conf | {"model_args": {"name": bert}})
    register_tokens(lambda tokens: tokens % 2)
    with pytest.raises(ConfigError, match="`labels` must repeat `input_ids`"):
        run(conf)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["fedavg", "ffalora"])
def test_a_peft_model_of_ones_own_stores_only_what_its_base_lacks(gpt2, algorithm):
    import peft
    import safetensors.torch
    import transformers

    def register():
        base = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
        base.transformer.wpe.weight.data.normal_()
        easyfl_ext.register_model(peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True)))

    register_tokens()
    register()
    conf = {"algorithm": algorithm, "data.dataset": "", "client.model_loss": True}
    whole, begun = run(conf), run(conf | {"server.rounds": 1})
    files = [*whole.run_dir.glob("frozen/*"), whole.run_dir / "model.safetensors"]
    shapes = sorted(tuple(own.shape) for file in files for own in safetensors.torch.load_file(file).values())
    assert shapes == [(2, 16), (16, 16), (48, 2)] and whole.summary["pretrained"]["name"] == gpt2
    register()
    torch.testing.assert_close(easyfl_ext.load_model(whole.run_dir).state_dict(), whole.model.state_dict())
    assert_same_run(easyfl_ext.resume(begun.run_dir, {"server.rounds": 3}), whole)
