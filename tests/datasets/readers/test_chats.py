"""Instruction tuning, against a tiny random model in plain transformers."""

import json
import random
from pathlib import Path

import pytest
import torch

import easyfl_ext
from easyfl_ext.errors import ConfigError, DataError
from tests.deploy.in_process import deployed
from tests.support import assert_identical, assert_same_run, run
from tests.text_support import write_csv

pytestmark = pytest.mark.slow
WORDS = ["user", "assistant", "system", "think", *(f"word{number}" for number in range(8))]
MARKS = ["<end>", "<?>", "<turn>", "<stop>"]
PLAIN = (
    "{% for m in messages %}<turn>{{ m.role }} {{ m.content }}<end> {% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant {% endif %}"
)
#: As Phi-3's closes a conversation, and as Qwen3's opens its last answer alone.
CLOSING = PLAIN.replace("{% endif %}", "{% else %}<stop>{% endif %}")
THINKING = PLAIN.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}think {% endif %}{{ m.content }}"
)
#: Writes the system's text only while the last message is the user's, and into that.
MOVING = PLAIN.replace("in messages", "in messages[1:]").replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}{{ m.content }}"
)
PRIVATE = {"privacy": {"unit": "sample", "epsilon": 4, "clip_norm": 1, "sample_rate": 0.5, "log_raw_figures": True}}


def save_chat_model(folder, template=PLAIN):
    import tokenizers
    import transformers

    vocabulary = {word: place for place, word in enumerate(MARKS + WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<?>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(MARKS)
    options = {"eos_token": "<end>", "chat_template": template}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), eos_token_id=0, initializer_range=0.3, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("llama"))


def chat(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def dialogues(turns=(2, 3, 4)):
    draw = random.Random(0)
    said = lambda: " ".join(draw.choices(WORDS[4:], k=draw.randint(1, 4)))  # noqa: E731
    return [{"who": who, "messages": chat(*(said() for _ in range(draw.choice(turns))))} for who in "abc" * 10]


def settings(name, rows=None, **more):
    Path("chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows or dialogues()))
    data = {"dataset": "text", "root": "chats.jsonl", "client_column": "who", "messages_column": "messages"}
    model = {"model": "hf", "model_args": {"name": name, "lora": {"r": 2}}, "client.local_steps": 2}
    return {**{f"data.{key}": value for key, value in (data | more).items()}, **model, "server.rounds": 2}


def test_the_loss_is_that_of_the_answers_and_the_export_answers_as_the_run(llama):
    import peft
    import transformers

    result = run(settings(llama), **{"client.optimizer.lr": 1})
    out = easyfl_ext.export(result.run_dir, "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(llama), out)

    losses = []
    for row in torch.cat(list(result.data.client_test.rows.values())):
        messages = dialogues()[row]["messages"]
        for place in range(1, len(messages), 2):
            prompt = tokenizer.apply_chat_template(messages[:place], add_generation_prompt=True)["input_ids"]
            answer = tokenizer.convert_tokens_to_ids([*messages[place]["content"].split(), "<end>"])
            scores = model(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].log_softmax(-1)
            losses += [-scores[at, token].item() for at, token in enumerate(answer)]
    assert result.metrics["test/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)

    def answer_to(prompt):
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    records = json.loads((result.run_dir / "answers.json").read_text())
    report = easyfl_ext.report(result.run_dir, figures=False)
    assert list(records) == ["a", "b", "c"] and any(own["before"] != own["after"] for own in records.values())
    for record in records.values():
        assert answer_to(record["prompt"]) == record["after"]
        with model.disable_adapter():
            assert answer_to(record["prompt"]) == record["before"]
        assert (
            record["after"][:60] in report.text and record["before"][:60] in (report.folder / "report.html").read_text()
        )


@pytest.mark.parametrize(
    ("template", "last"),
    [(CLOSING, "word4 <end> <stop>"), (THINKING, "think word4 <end>"), (MOVING, "word4 <end>")],
    ids=["closing", "thinking", "moving"],
)
def test_a_template_may_write_its_last_turn_in_another_way(template, last):
    system = {"role": "system", "content": "word5"}
    rows = [{"who": "a", "messages": [system, *chat("word1", "word1 word2", "word3", "word4")]}] * 5
    result = run(settings(save_chat_model("model", template), rows))
    y = result.data.train.samples().fetch(torch.tensor([0]))[1][0]
    assert [(MARKS + WORDS)[token] for token in y[y >= 0]] == ["word1", "word2", "<end>", *last.split()]


def test_conversations_that_lose_an_answer_are_counted(llama, caplog):
    rows = [{"who": "a", "messages": chat("word1", "word2", "word3 " * 20, "word4")}] * 5
    y = run(settings(llama, rows, max_length=16)).data.train.samples().fetch(torch.tensor([0]))[1][0]
    assert [(MARKS + WORDS)[token] for token in y[y >= 0]] == ["word2", "<end>"]
    assert "5 of 5 texts reach data.max_length=16" in caplog.text


def test_every_form_of_file_gives_the_same_run(llama):
    import pyarrow.parquet

    rows = dialogues(turns=[2])
    expected = run(settings(llama, rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "chats.parquet")
    write_csv([row | {"messages": json.dumps(row["messages"])} for row in rows], "chats.csv")
    pairs = [
        {"who": row["who"], "q": row["messages"][0]["content"], "a": row["messages"][1]["content"]} for row in rows
    ]
    write_csv([*pairs, {"who": "a", "q": "word1", "a": ""}], "pairs.csv")
    by_pairs = {"messages_column": "", "prompt_column": "q", "answer_column": "a", "skip_blank_texts": True}
    for more in ({"root": "chats.parquet"}, {"root": "chats.csv"}, {"root": "pairs.csv", **by_pairs}):
        assert_identical(run(settings(llama, **more)), expected)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        (chat("word1"), "has no answer"),
        (chat("word1", " "), "an empty one"),
        (chat("word1", "word2")[1:], "no prompt"),
        ("word1", "no list of messages"),
        ([{"from": "human", "value": "word1"}], "no role .* in message 1"),
        (chat("word1", [{"text": "word2"}]), "than a text in message 2"),
        (chat("word1 <end>", "word2"), "special token <end>"),
        (chat("word1 " * 200, "word2"), "within data.max_length=128 tokens, as it takes 207"),
    ],
)
def test_a_bad_conversation_is_named_by_its_line_and_never_quoted(llama, messages, words):
    with pytest.raises(DataError, match=f"line 31, column 'messages'.*{words}") as raised:
        run(settings(llama, [*dialogues(), {"who": "a", "messages": messages}]))
    assert "word1" not in str(raised.value)


def test_what_cannot_hold_conversations_is_refused(llama, gpt2):
    with pytest.raises(ConfigError, match="has no chat template"):
        run(settings(gpt2))
    for keys in ({"prompt_column": "q"}, {"targets": ["who"]}, {"messages_column": "", "answer_column": "a"}):
        with pytest.raises(ConfigError, match=r"either data\.messages_column"):
            run(settings(llama, **keys))


@pytest.mark.parametrize("algorithm", ["ffalora", "fedexlora", "local"])
def test_a_resume_gives_the_same_run_and_answers(llama, algorithm):
    conf = settings(llama) | {"algorithm": algorithm}
    whole, begun = run(conf), run(conf | {"server.rounds": 1})
    assert_same_run(easyfl_ext.resume(begun.run_dir, {"server.rounds": 2}), whole)
    assert (begun.run_dir / "answers.json").read_text() == (whole.run_dir / "answers.json").read_text()


def test_a_client_that_never_trained_has_no_later_answer(llama):
    result = run(settings(llama) | {"algorithm": "local", "server.rounds": 1, "server.clients_per_round": 1})
    records = json.loads((result.run_dir / "answers.json").read_text())
    assert sorted("after" in record for record in records.values()) == [False, False, True]


def test_a_private_run_shows_no_figure_of_the_clients_texts(llama):
    result = run(settings(llama) | {"privacy": PRIVATE["privacy"] | {"log_raw_figures": False}})
    assert "test/loss" not in result.metrics and "test/*" not in result.summary["privacy"]["covered"]


def test_no_text_leaves_a_private_run_or_a_site(llama):
    private = run(settings(llama) | PRIVATE)
    served, link = deployed(settings(llama))
    assert private.summary["privacy"]["steps"] == 4 and "test/perplexity" in served.metrics
    folders = (private.run_dir, served.run_dir, Path("server-sites"))
    written = [file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()]
    for content in [*written, *(bytes(answer) for _, answer in link.wire)]:
        assert not any(word.encode() in content for word in WORDS[4:])
