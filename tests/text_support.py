"""Tiny random transformers in folders, and generated texts for them."""

import csv
import random
import shutil
from pathlib import Path

import torch

from tests.support import run

WORDS = ["good", "bad", "king", "queen", "the", "is", "my", "lord", "Zoë", ","]
SPEAKERS = {"Ann": 9, "Bob": 14, "Cy": 6}


def save_transformer(folder, kind="gpt2"):
    """GPT-2 keeps its weights transposed and has no padding token. BERT's are square."""
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: place for place, word in enumerate(["<end>", "<?>", *WORDS])}, "<?>")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    sizes = {"vocab_size": len(WORDS) + 2, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"max_position_embeddings": 16, "initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 0}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "gpt2":
            config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
            transformers.GPT2LMHeadModel(config).save_pretrained(folder)
        else:
            config = transformers.BertConfig(**sizes, intermediate_size=8, hidden_dropout_prob=0)
            config.attention_probs_dropout_prob = 0
            transformers.BertForMaskedLM(config).save_pretrained(folder)
    return str(folder)


def save_beside_tokenizer(model, source, folder="other"):
    """Another model, with the tokenizer of one that `save_transformer` wrote."""
    shutil.copytree(source, folder)
    model.save_pretrained(folder)
    return folder


def speeches():
    draw = random.Random(0)
    return [
        {"speaker": speaker, "text": " ".join([mood, *draw.choices(WORDS[2:], k=draw.randint(1, 9))]), "mood": mood}
        for speaker, count in SPEAKERS.items()
        for mood in draw.choices(WORDS[:2], k=count)
    ]


def write_csv(rows, file="speeches.csv"):
    with open(file, "w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return file


def text_settings(name):
    if not Path("speeches.csv").exists():
        write_csv(speeches())
    data = {"data.dataset": "text", "data.root": "speeches.csv", "data.client_column": "speaker"}
    return {**data, "model_args.name": name, "server.rounds": 2, "server.clients_per_round": 3}


def run_lora(name, settings=None, **top_level):
    lora = {"model_args.lora": {"r": 2, "lora_alpha": 6}, "client.batch_size": 16, "client.local_steps": 2}
    return run({**text_settings(name), **lora, **(settings or {})}, **top_level)
