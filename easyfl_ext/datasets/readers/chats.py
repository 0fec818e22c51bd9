"""A conversation as the tokens of a chat template, and which of them are answers. No error quotes a message."""

import json
from collections.abc import Sequence
from os.path import commonprefix
from typing import TYPE_CHECKING, cast

from easyfl_ext.errors import ConfigError, first_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Conversation = list[dict[str, str]]
ASSISTANT = "assistant"
_ROLES = ("system", "developer", "user", ASSISTANT, "tool")
_FORM = 'Write it in JSON, as [{"role": "user", "content": "..."}, {"role": "assistant", "content": "..."}].'


class ConversationError(ValueError):
    """Its text goes on after "the conversation"."""


def conversation_of(cells: Sequence[str]) -> Conversation:
    """From one cell of messages, or from a prompt and its answer."""
    if len(cells) == 2:
        return [{"role": "user", "content": cells[0]}, {"role": ASSISTANT, "content": cells[1]}]
    try:
        messages = json.loads(cells[0], parse_int=str, parse_float=str, strict=False)
    except (ValueError, RecursionError):
        messages = None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ConversationError(f"is no list of messages. {_FORM}")
    for number, message in enumerate(messages, 1):
        message["role"] = str(message.get("role")).strip().lower()
        if message["role"] not in _ROLES:
            raise ConversationError(f"has no role of {', '.join(_ROLES)} in message {number}. {_FORM}")
        if not isinstance(message.get("content"), str) or message.get("tool_calls"):
            raise ConversationError(f"has something else than a text in message {number}. {_FORM}")
    # Half of an emoji has no UTF-8, which a tokenizer needs.
    return [{"role": own["role"], "content": own["content"].encode(errors="replace").decode()} for own in messages]


def _common_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are no paths)


class ChatTemplate:
    """A tokenizer's template. Few mark their answers, so these are found by comparing shorter conversations."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", allows_special_tokens: bool) -> None:
        if not (tokenizer.chat_template and tokenizer.is_fast):
            raise ConfigError(
                f"The tokenizer of '{tokenizer.name_or_path}' has no chat template. Use an instruction-tuned model, "
                "such as HuggingFaceTB/SmolLM2-135M-Instruct, or name a tokenizer that has one in data.tokenizer."
            )
        self._tokenizer = tokenizer
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._refused = [] if allows_special_tokens else sorted(special - {tokenizer.unk_token})

    def encode(self, messages: Conversation, most: int) -> tuple[list[int], list[bool]]:
        """At most so many tokens, up to the last that is an answer's, and whether each is one."""
        answers = [place for place, message in enumerate(messages) if message["role"] == ASSISTANT]
        if not answers or not all(messages[place]["content"].strip() for place in answers):
            raise ConversationError(f"has no answer, or an empty one. Give it the {ASSISTANT}'s message, or remove it.")
        # An opening greeting answers nothing.
        if not (answers := [place for place in answers if place]):
            raise ConversationError("has no prompt before its answer. Give it the user's message, or remove it.")
        if mark := next((mark for message in messages for mark in self._refused if mark in message["content"]), ""):
            raise ConversationError(f"holds the special token {mark}. Remove that, or set data.special_tokens=true.")
        whole = self._render(messages)
        spans = [self._span(messages, place, whole) for place in answers]
        encoded = self._tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        is_answer = [any(start < last <= end for start, end in spans) for _, last in encoded["offset_mapping"]]
        if not any(is_answer[1:most]):
            raise ConversationError(
                f"has no answer within data.max_length={most} tokens, as it takes {len(is_answer)}. Raise that key."
            )
        length = min(most, len(is_answer) - is_answer[::-1].index(True))
        return encoded["input_ids"][:length], is_answer[:length]

    def _span(self, messages: Conversation, place: int, whole: str) -> tuple[int, int]:
        """Where `whole` has the answer at this place, with the mark that ends it."""
        prompt, answer = self._render(messages[:place], add_generation_prompt=True), messages[place]["content"].strip()
        start = len(prompt)
        if not whole.startswith(prompt):
            # A template may rewrite a prompt that is answered, as by moving the system's text. What follows it counts.
            changed = [*messages]
            changed[place - 1] = {**messages[place - 1], "content": f"{messages[place - 1]['content']}\0"}
            opening = prompt[len(_common_start(prompt, self._render(changed[:place], add_generation_prompt=True))) :]
            start = len(_common_start(whole, self._render(changed)))
            start += len(_common_start(opening, whole[start:]))
        if (found := whole.find(answer, start)) < 0:
            raise ConversationError("has an answer that the chat template rewrites. Write it as the template would.")
        # A template may close the last answer in another way than the earlier ones.
        end, closing = found + len(answer), self._render(messages[: place + 1]).rpartition(answer)[2]
        return start, end + len(_common_start(closing, whole[end:]).rstrip())

    def _render(self, messages: Conversation, add_generation_prompt: bool = False) -> str:
        try:
            render = self._tokenizer.apply_chat_template
            return cast(str, render(messages, tokenize=False, add_generation_prompt=add_generation_prompt))
        except Exception as error:  # A template raises what it likes.
            raise ConversationError(f"does not fit the chat template: {first_line(error)[:200]}") from None
