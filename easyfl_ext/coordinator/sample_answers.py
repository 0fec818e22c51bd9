"""Keeps a few held-out prompts of a chat run, with the model's answers before and after training."""

import logging
from collections.abc import Iterator
from typing import Any

import torch

from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.coordinator.session import Session
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import IndexedDataset
from easyfl_ext.datasets.hub import Pretrained
from easyfl_ext.datasets.readers.chats import ASSISTANT, Conversation
from easyfl_ext.datasets.readers.text import EXTRA_KEY, TokenSamples
from easyfl_ext.datasets.samples import SubsetSamples
from easyfl_ext.errors import ConfigError, first_line
from easyfl_ext.seeding import seeded
from easyfl_ext.weights.named import ModelCopier

logger = logging.getLogger(__name__)
PROMPTS, NEW_TOKENS = 3, 32


def record_answers(session: Session, moment: str) -> None:
    """Add the likeliest answers to the run's file, as "before" or "after". A private run has no such file."""
    plan, folder = session.plan, session.folder
    if privacy_unit(plan.conf) or not hasattr(plan.model, "generate") or not (held := dict(_held_out(plan.data))):
        return
    facts = plan.spec.extra[EXTRA_KEY]
    tokenizer: Any = Pretrained(facts["tokenizer"], facts["revision"]).tokenizer()
    records = folder.read_json(folder.answers) if folder.answers.exists() else {}
    is_personal = moment == "after" and session.server.has_local_parts()
    for cid, (*prompt, reference) in held.items():
        try:
            model = session.client_model(cid) if is_personal else ModelCopier(session.driver.model).copy()
        except ConfigError:  # The client never trained, so it has no answer of its own.
            continue
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        inputs, length = inputs.to(next(model.parameters()).device), inputs["input_ids"].shape[1]
        options = {"max_new_tokens": max(1, min(NEW_TOKENS, plan.conf.data.max_length - length)), "do_sample": False}
        try:
            with seeded("answers"), torch.no_grad():
                tokens = model.eval().generate(**inputs, **options, pad_token_id=facts["pad_id"])  # type: ignore[operator]
        except Exception as error:
            logger.warning("The report will show no answers, as the model's generate fails: %s", first_line(error))
            return
        answer = tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
        records[cid] = records.get(cid, {}) | {"prompt": prompt, "reference": reference["content"], moment: answer}
    folder.write_json(folder.answers, records)


def _held_out(data: DataBundle) -> Iterator[tuple[str, Conversation]]:
    """For a few clients, a test conversation of middling length, up to its first answer."""
    if not isinstance(test := data.client_test, IndexedDataset):
        return
    for cid in [cid for cid, rows in test.rows.items() if len(rows)][:PROMPTS]:
        pool, row = test.pool, test.rows[cid][len(test.rows[cid]) // 2]
        while isinstance(pool, SubsetSamples):
            row, pool = pool.rows[row], pool.base
        if isinstance(pool, TokenSamples) and pool.conversations:
            messages = pool.conversations[int(row)]
            yield cid, messages[: [message["role"] for message in messages].index(ASSISTANT, 1) + 1]
