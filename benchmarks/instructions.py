"""Tunes SmolLM2-135M-Instruct with LoRA to answer as Shakespeare's speakers do, and checks it against transformers.

    python -m benchmarks.instructions SPEECHES.csv [key=value ...]

A speech is the prompt, and the next one its answer. The six speakers with most short answers are the clients.
"""

import csv
import itertools
import json
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import easyfl_ext
from easyfl_ext.coordinator.sample_answers import NEW_TOKENS
from easyfl_ext.datasets.partition_file import Partition

CONFIG = Path(__file__).parents[1] / "configs" / "instructions.yaml"
SPEAKERS, DIALOGUES, LETTERS = 6, 30, 70


def write_dialogues(speeches: Path, file: Path) -> None:
    by_speaker = defaultdict(list)
    with speeches.open(encoding="utf-8", newline="") as stream:
        for before, speech in itertools.pairwise(csv.DictReader(stream)):
            texts = [" ".join(own["text"].split()) for own in (before, speech)]
            if before["speaker"] != speech["speaker"] and all(0 < len(text) <= LETTERS for text in texts):
                messages = [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}]
                by_speaker[speech["speaker"]].append({"speaker": speech["speaker"], "messages": messages})
    chosen = sorted(by_speaker.values(), key=len, reverse=True)[:SPEAKERS]
    file.write_text("".join(f"{json.dumps(row)}\n" for rows in chosen for row in rows[:DIALOGUES]))


@torch.no_grad()
def loss_by_hand(model: Any, tokenizer: Any, dialogues: list[Any]) -> float:
    """The mean over the tokens of each answer and of the mark that ends it."""
    losses = []
    for question, answer in dialogues:
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
        reply = tokenizer(answer["content"] + tokenizer.eos_token, add_special_tokens=False)["input_ids"]
        logits = model(input_ids=torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none"))
    return float(torch.cat(losses).mean())


def main(speeches: str, *settings: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), time.perf_counter()
        write_dialogues(Path(speeches), file := folder / "dialogues.jsonl")
        places = [f"data.root={file}", f"tracking.log_dir={folder / 'runs'}"]
        conf = easyfl_ext.load_config(CONFIG, [*places, *settings])
        result = easyfl_ext.run(conf)
        print(
            f"The run took {time.perf_counter() - start:.0f} s, and the process {time.process_time():.0f} CPU seconds."
        )
        print(f"Its folder has {sum(own.stat().st_size for own in result.run_dir.rglob('*')) / 1e6:.1f} MB.")
        print(easyfl_ext.report(result.run_dir, folder / "report", figures=False))

        out = easyfl_ext.export(result.run_dir, folder / "adapter")
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(out)
        base = transformers.AutoModelForCausalLM.from_pretrained(conf.model_args.name, dtype=torch.float32)
        model = peft.PeftModel.from_pretrained(base, out).eval()
        rows = [json.loads(line)["messages"] for line in file.read_text().splitlines()]
        held = Partition.load(result.run_dir).client_test or {}
        dialogues = [rows[row] for own in held.values() for row in own]
        with model.disable_adapter():
            print(f"The loss on {len(dialogues)} held-out dialogues, by hand, before: ", end="")
            print(f"{loss_by_hand(model, tokenizer, dialogues):.6f}")
        print(
            "The run's, by round:", {row["round"] + 1: row["test/loss"] for row in result.history if "test/loss" in row}
        )
        print(f"The export's, by hand: {loss_by_hand(model, tokenizer, dialogues):.6f}")
        for cid, record in json.loads((result.run_dir / "answers.json").read_text()).items():
            inputs = tokenizer.apply_chat_template(record["prompt"], add_generation_prompt=True, return_tensors="pt")
            length = inputs["input_ids"].shape[1]
            most = min(NEW_TOKENS, conf.data.max_length - length)
            tokens = model.generate(**inputs, max_new_tokens=most, do_sample=False)[0, length:]
            answer = tokenizer.decode(tokens, skip_special_tokens=True)
            print(f"The export answers {cid}'s prompt {'as the run' if answer == record['after'] else repr(answer)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
