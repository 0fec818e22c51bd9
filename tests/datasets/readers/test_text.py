"""Texts from tables and JSON lines."""

import gzip
import json
import sys
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext.datasets.readers.table_files import read_table
from easyfl_ext.datasets.readers.text import text
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.planning.building import load_data
from tests.text_support import WORDS, speeches, text_settings, write_csv


def load(name, settings=None):
    return load_data(easyfl_ext.load_config({**text_settings(name), **(settings or {})}))[0]


def words_of(ids):
    return " ".join(WORDS[token - 2] for token in ids.tolist())


def test_a_batch_is_padded_to_its_own_longest_text_and_each_token_predicts_the_next(gpt2):
    data, found = load(gpt2, {"data.max_length": 7}), []

    for split in (data.train, data.test):
        for x, y in split.loader(2):
            assert x["attention_mask"][:, -1].any()
            for ids, mask, targets in zip(x["input_ids"], x["attention_mask"].bool(), y, strict=True):
                assert torch.equal(ids[mask][1:], targets[mask][:-1]) and (targets[~mask] == -100).all()
                found.append(words_of(torch.cat([ids[:1], targets[mask]])))

    assert sorted(found) == sorted(" ".join(row["text"].split()[:7]) for row in speeches())


def test_a_target_gives_classes_and_rows_without_one_are_left_out(gpt2):
    write_csv([*speeches(), {"speaker": "Ann", "text": "the king", "mood": ""}])
    data = load(gpt2, {"data.targets": ["mood"], "data.client_column": "", "data.num_of_clients": 2})

    x, y = next(iter(data.train.loader(100)))
    assert [data.extra["classes"][label] for label in y] == words_of(x["input_ids"][:, 0]).split()
    assert (len(data.train.users), data.train.size() + data.test.size()) == (2, len(speeches()))


def test_rows_with_a_blank_text_can_be_skipped(gpt2):
    whole = load(gpt2)
    write_csv([{"speaker": "Ann", "text": " ", "mood": "good"}, *speeches()])
    data = load(gpt2, {"data.skip_blank_texts": True})
    assert data.digest == whole.digest and data.source_rows[0] == 1


def test_small_clients_and_texts_of_one_token_are_left_out(gpt2, caplog):
    write_csv([*speeches(), {"speaker": "Ann", "text": "king", "mood": "good"}])
    data = load(gpt2, {"data.min_texts": 9})

    assert {cid: data.train.size(cid) + data.client_test.size(cid) for cid in data.train.users} == {"Ann": 9, "Bob": 14}
    assert "1 texts have fewer than 2 tokens" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_json_lines_give_the_tables_data(gpt2, saved):
    lines = [json.dumps({**row, "notes": {"act": 1}}, ensure_ascii=False) for row in speeches()]
    Path("speeches.jsonl").write_bytes(saved("\n".join(lines)))

    assert load(gpt2, {"data.root": "speeches.jsonl"}).digest == load(gpt2).digest


def test_json_values_stay_as_they_were_written():
    Path("rows.jsonl").write_text('{"id": 1.10, "x": 2.5}\n\n{"id": "b", "x": null}\n{"id": true, "y": [1]}\n')
    table = read_table("rows.jsonl")

    assert (table.columns, table.text("id").values, table.line_of(2)) == (["id", "x"], ["1.10", "b", "true"], 4)
    assert table.numbers("x").tolist() == pytest.approx([2.5, float("nan"), float("nan")], nan_ok=True)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("speaker,text\nAnn,the king\nAnn, \n", {}, "line 3, column 'text' is empty"),
        ('{"speaker": "A", "text": "my lord"}\n{"speaker": "A"}', {}, "line 2, column 'text' is empty"),
        ('{"speaker": "A", "text": "my lord"}\n{"speaker": ', {}, "line 2 is no JSON object"),
        ('# Act 1\n{"speaker": "A", "text": "my lord"}', {}, "line 1 is no JSON object"),
        ('{"speaker": "A", "text": ["my", "lord"]}', {}, "hold lists or objects are left out: 'text'"),
        ("speaker,line\nAnn,the king\n", {}, "no column 'text'.*data.text_column"),
        ("speaker,text\nAnn,king\n", {}, "No text has 2 or more tokens"),
        ("speaker,text\nAnn,my king\n", {"data.min_texts": 2}, "No client has data.min_texts=2"),
        ("speaker,text\nAnn,my king\n", {"data.max_length": "all"}, "data.max_length must be a whole number"),
        ("speaker,text\nAnn,my king\n", {"data.targets": ["a", "b"]}, "at most one column of classes"),
        ("speaker,text\nAnn,my king\n", {"model_args.name": ""}, "Set model_args.name"),
        ("speaker,text\nAnn,my king\n", {"model_args.name": "./absent"}, "no folder with a config.json"),
    ],
)
def test_bad_input_is_named(gpt2, content, settings, message):
    Path("speeches.csv").write_text(content)
    with pytest.raises((ConfigError, DataError), match=message):
        load(gpt2, settings)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"easyfl_ext\[text\]"):
        load("any")


def test_a_model_that_cannot_be_downloaded_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="'nobody/nothing', which is no folder here and cannot be downloaded"):
        load("nobody/nothing")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "<s> a < / s > a </s>"),
        ({"data.max_length": 5}, "<s> a < / </s>"),
        ({"data.special_tokens": True}, "<s> a </s> a </s>"),
    ],
)
def test_a_special_tokens_text_stays_text(settings, expected):
    import tokenizers
    import transformers

    words = ["<s>", "</s>", "<?>", *"a</s>"]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<?>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<?>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **marks).save_pretrained("framing")
    data = {"data.root": write_csv([{"text": "a </s> a"}]), "data.tokenizer": "framing", "model": "mlp"}

    tokens = text(easyfl_ext.load_config({**data, **settings})).train.pool.base.tokens

    assert " ".join(words[token] for token in tokens) == expected


@pytest.mark.parametrize("slip", ["NA", "Good"])
def test_a_slip_among_the_classes_is_refused(gpt2, slip):
    write_csv([*speeches(), {"speaker": "Ann", "text": "my lord", "mood": slip}])
    with pytest.raises((ConfigError, DataError), match=slip):
        load(gpt2, {"data.targets": ["mood"]})
