"""Texts or conversations from a table or JSON lines, as tokens: to be classified, continued or answered."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.config.schema import ClientConfig, ServerConfig
from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.hub import Pretrained
from easyfl_ext.datasets.readers.chats import ChatTemplate, Conversation, ConversationError, conversation_of
from easyfl_ext.datasets.readers.table.columns import (
    Column,
    Columns,
    listed,
    read_clients,
    read_target,
    stated_types,
    with_targets,
)
from easyfl_ext.datasets.readers.table.dataset import TRAINING_SHARE, rows_by_client
from easyfl_ext.datasets.readers.table.preprocessing import class_indices
from easyfl_ext.datasets.readers.table.source import TableSource
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.table_files.names import shown
from easyfl_ext.datasets.samples import Samples, SubsetSamples
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.tasks.labels import IGNORED
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.tasks.objective import SINGLE
from easyfl_ext.tasks.task import CLASSIFICATION, TOKENS
from easyfl_ext.tasks.task_setup import with_metrics
from easyfl_ext.version import predates

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)
#: Where in a run's `spec.extra` a model finds the tokenizer, the padding token and the longest input.
EXTRA_KEY = "text"
#: A language model gives a score for every word at every place. An evaluation's batch may have this many bytes of them.
LOGIT_BYTES = 2**28
_TEXTS_AT_ONCE = 4096
_CHAT_KEYS = ("messages_column", "prompt_column", "answer_column")
_CHAT_HINT = " For conversations, set data.messages_column, or data.prompt_column and data.answer_column."


@dataclass(eq=False)
class TokenSamples(Samples):
    """Texts whose tokens lie end to end. A batch is padded to its own longest text.

    Without `classes`, each token is the target of the one before it. In `conversations`, only one that `is_answer`.
    """

    tokens: Tensor
    starts: Tensor
    lengths: Tensor
    pad_id: int
    classes: Tensor | None
    is_answer: Tensor | None = None
    conversations: Sequence[Conversation] = ()
    is_ragged = True

    def __len__(self) -> int:
        return len(self.starts)

    def fetch(self, rows: Tensor) -> Batch:
        lengths = self.lengths[rows, None] - int(self.classes is None)
        steps = torch.arange(int(lengths.max()) if len(rows) else 0)
        is_token = steps < lengths
        places = (self.starts[rows, None] + steps) * is_token
        x = {"input_ids": self.tokens[places].long().where(is_token, self.pad_id), "attention_mask": is_token.long()}
        if self.classes is not None:
            return x, self.classes[rows]
        is_target = is_token if self.is_answer is None else is_token & self.is_answer[places + 1]
        return x, self.tokens[places + 1].long().where(is_target, IGNORED)

    def labels(self) -> Tensor | None:
        return self.classes


@registry.register_dataset(name="text")
def text(conf: DictConfig, read_classes: Callable[[TableSource, str], Column] | None = None) -> DataBundle:
    """`data.text_column` of `data.root`, by `data.client_column`: classes with `data.targets`, else next tokens.

    Real sites give `read_classes`, as they agree on the classes.
    """
    data = conf.data
    for key, least in (("max_length", 2), ("min_texts", 1)):
        if type(data[key]) is not int or data[key] < least:
            raise ConfigError(f"data.{key} must be a whole number of at least {least}, not {data[key]!r}.")
    if not data.root:
        raise ConfigError("data.dataset=text needs data.root: a table, JSON lines, or a folder with a file a client.")
    if len(data.targets) > 1 or "regression" in stated_types(data).values() or data.features:
        raise ConfigError(
            "data.dataset=text reads one text, and at most one column of classes. Name one in data.targets, and "
            "set neither data.features nor a regression in data.target_types."
        )
    table = open_texts(data)
    columns, source = _read(table, data, read_classes or _read_classes), _find_tokenizer(conf)
    tokenizer, texts = source.tokenizer(), cast(TextColumn, next(iter(columns.features.values())))
    target = cast(TextColumn | None, next(iter(columns.targets.values()), None))
    is_chat = "text_column" not in _text_columns(data)
    pool = _chats(table, columns, tokenizer, data) if is_chat else _tokenized(texts, target, tokenizer, data)
    if (longest := int(pool.lengths.max())) > tokenizer.model_max_length:
        raise ConfigError(f"The tokenizer is for {tokenizer.model_max_length} tokens at most. Lower data.max_length.")
    if full := int((pool.lengths >= data.max_length).sum()):
        counts = f"{full:,} of {len(pool):,}"
        logger.info("%s texts reach data.max_length=%d tokens, and end there.", counts, data.max_length)
    clients = _usable_rows(pool, columns.clients, data.min_texts)
    if data.train_test_split is None:
        data.train_test_split = TRAINING_SHARE
    facts = {"tokenizer": source.name, "revision": source.revision, "pad_id": pool.pad_id}
    facts |= {"longest": longest, "is_language": target is None}
    facts["highest_id"] = max(int(pool.tokens.max()), pool.pad_id)
    if target is None:
        rest = "of the answers." if is_chat else "of a text. data.targets names a column to classify instead."
        logger.info("The task is to predict each next token %s", rest)
        _limit_test_batches(conf, longest * len(tokenizer) * 4)
    lengths = pool.lengths if columns.clients else pool.lengths[clients[""]]
    return DataBundle(
        IndexedDataset(pool, clients) if columns.clients else IndexedDataset(SubsetSamples(pool, clients[""])),
        tasks={SINGLE: CLASSIFICATION} if target else with_metrics({SINGLE: TOKENS}, ["perplexity"]),
        outputs={SINGLE: (len(target.values if target else tokenizer),)},
        default_model="hf",
        extra={EXTRA_KEY: facts, "classes": target.values if target else []},
        after_division=partial(_with_tests_by_length, lengths, bool(privacy_unit(conf)) and not predates(3)),
        digest=columns.digest(),
        source_rows=columns.source_rows,
    )


def open_texts(data: DictConfig) -> TableSource:
    return TableSource(data.root, [*_text_columns(data).values(), *_other_columns(data)], data)


def _text_columns(data: DictConfig) -> dict[str, str]:
    """By the keys that name them."""
    chat = {key: str(data[key]) for key in _CHAT_KEYS if data[key] not in ("", None)}
    is_mixed = data.targets or data.text_column != "text"
    if chat and (is_mixed or tuple(chat) not in (_CHAT_KEYS[:1], _CHAT_KEYS[1:])):
        raise ConfigError(
            "For conversations, set either data.messages_column, or data.prompt_column with data.answer_column, and "
            "neither data.text_column nor data.targets."
        )
    return chat or {"text_column": str(data.text_column)}


def _other_columns(data: DictConfig) -> list[str]:
    return [*filter(None, [data.client_column]), *data.targets]


def _read_classes(source: TableSource, name: str) -> Column:
    return read_target(source, name, "classification", "data.dataset=text")


def _read(source: TableSource, data: DictConfig, read_classes: Callable[[TableSource, str], Column]) -> Columns:
    texts: dict[str, TextColumn] = {}
    for key, name in _text_columns(data).items():
        try:
            source.require(name)
        except DataError as error:
            raise DataError(f"{error} data.{key} names that column.{_CHAT_HINT * (key == 'text_column')}") from None
        if source.find(name) in map(source.find, [*texts, *_other_columns(data)]):
            raise ConfigError(f"The column {shown(name)} is data.{key}, so it cannot be the client or the target.")
        texts[name] = column = source.text(name)
        if len(empty := np.flatnonzero(column.codes < 0)) and not (data.skip_blank_texts and column.values):
            more = f", as it is in {len(empty) - 1:,} more rows" if len(empty) > 1 else ""
            fix = "Give every row a text, or leave such rows out by data.skip_blank_texts=true."
            raise DataError(f"{source.where(int(empty[0]), name)} is empty{more}. {fix}")
    targets = {target: read_classes(source, target) for target in data.targets}
    columns = Columns(dict(texts), targets, read_clients(source, data.client_column))
    if blank := int((is_blank := np.any([column.codes < 0 for column in texts.values()], axis=0)).sum()):
        logger.info("%s rows have no text, and are left out (data.skip_blank_texts).", f"{blank:,}")
        columns = columns.select(~is_blank)
    return with_targets(columns) if targets else columns


def _find_tokenizer(conf: DictConfig) -> Pretrained:
    arguments, own = conf.model_args, None
    if conf.model == "hf" or (not conf.model and registry.models.unnamed is None):
        own = Pretrained.find(arguments.get("name"), arguments.get("revision"))
        own.pin(arguments)
    if own is None or conf.data.tokenizer:
        name = conf.data.tokenizer or arguments.get("name")
        own = Pretrained.find(name, key="data.tokenizer", file="tokenizer_config.json")
        conf.data.tokenizer = escaped(own.name)
    return own


def _tokenized(
    texts: TextColumn, target: TextColumn | None, tokenizer: "PreTrainedTokenizerBase", data: DictConfig
) -> TokenSamples:
    """Each distinct text is kept once."""
    parts, sizes, most = [], list[int](), data.max_length
    if most <= (frame := tokenizer.num_special_tokens_to_add()) and not predates(3):
        raise ConfigError(
            f"The tokenizer frames a text in {frame} tokens, which leaves it none. Raise data.max_length."
        )
    for start in range(0, len(texts.values), _TEXTS_AT_ONCE):
        some = texts.values[start : start + _TEXTS_AT_ONCE]
        if data.special_tokens or predates(3):
            ids = tokenizer(some, truncation=True, max_length=most)["input_ids"]
        else:
            ids = _as_plain_text(some, tokenizer, most)
        parts.append(np.fromiter(itertools.chain.from_iterable(ids), np.int32))
        sizes += map(len, ids)
    counts, codes = torch.tensor(sizes), torch.from_numpy(texts.codes).long()
    starts, lengths = (counts.cumsum(0) - counts)[codes], counts[codes]
    tokens = torch.from_numpy(np.concatenate(parts))
    return TokenSamples(tokens, starts, lengths, tokenizer.pad_token_id, class_indices(target) if target else None)


def _chats(
    table: TableSource, columns: Columns, tokenizer: "PreTrainedTokenizerBase", data: DictConfig
) -> TokenSamples:
    template, texts = ChatTemplate(tokenizer, data.special_tokens), cast(dict[str, TextColumn], columns.features)
    conversations, tokens, is_answer = [], [], []
    for row, cells in enumerate(zip(*([own.values[at] for at in own.codes] for own in texts.values()), strict=True)):
        try:
            conversations.append(conversation_of(cells))
            ids, marks = template.encode(conversations[-1], data.max_length)
        except ConversationError as error:
            place = table.where(row if columns.source_rows is None else columns.source_rows[row], next(iter(texts)))
            raise DataError(f"{place}: the conversation {error}") from None
        tokens.append(torch.tensor(ids, dtype=torch.int32))
        is_answer.append(torch.tensor(marks))
    lengths = torch.tensor(list(map(len, tokens)))
    starts, pad_id = lengths.cumsum(0) - lengths, tokenizer.pad_token_id
    return TokenSamples(torch.cat(tokens), starts, lengths, pad_id, None, torch.cat(is_answer), conversations)


def _as_plain_text(texts: list[str], tokenizer: "PreTrainedTokenizerBase", most: int) -> list[list[int]]:
    """The texts' tokens, among which `</s>` or `[SEP]` is special only where the tokenizer itself has put it."""
    encode = partial(tokenizer.__call__, split_special_tokens=True)
    encoded = encode(texts, truncation=True, max_length=most, return_special_tokens_mask=True)
    # A vocabulary such as SentencePiece's also has them as words, so they are spelt out.
    spelt = {
        tokenizer.convert_tokens_to_ids(mark): list(
            itertools.chain.from_iterable(encode(list(mark), add_special_tokens=False)["input_ids"])
        )
        for mark in tokenizer.all_special_tokens
        if mark != tokenizer.unk_token and len(mark) > 1
    }

    def plain(ids: list[int], is_frame: list[int]) -> list[int]:
        if all(is_frame):
            return ids
        start, end = is_frame.index(0), len(ids) - is_frame[::-1].index(0)
        if spelt.keys().isdisjoint(ids[start:end]):
            return ids
        inner = [piece for token in ids[start:end] for piece in spelt.get(token, [token])]
        return [*ids[:start], *inner[: most - sum(is_frame)], *ids[end:]]

    return list(map(plain, encoded["input_ids"], encoded["special_tokens_mask"]))


def _usable_rows(pool: TokenSamples, clients: TextColumn | None, min_texts: int) -> dict[str, Tensor]:
    """By client, or under "" where there are none."""
    rows = rows_by_client(clients) or {"": torch.arange(len(pool))}
    if small := [cid for cid, held in rows.items() if len(held) < min_texts]:
        if len(small) == len(rows):
            raise DataError(
                f"No client has data.min_texts={min_texts} texts. The most is {max(map(len, rows.values()))}."
            )
        logger.info("Clients with fewer than data.min_texts=%d texts are left out: %s.", min_texts, listed(small, 3))
    fewest, rows = 1 + (pool.classes is None), {cid: held for cid, held in rows.items() if len(held) >= min_texts}
    usable = {cid: kept for cid, held in rows.items() if len(kept := held[pool.lengths[held] >= fewest])}
    if not usable:
        raise DataError(f"No text has {fewest} or more tokens to learn from. Check data.text_column and the tokenizer.")
    if short := sum(map(len, rows.values())) - sum(map(len, usable.values())):
        logger.warning("%s texts have fewer than %d tokens, so nothing to learn from, and are left out.", short, fewest)
    return usable


def _limit_test_batches(conf: DictConfig, bytes_a_text: int) -> None:
    """The usual 128 texts would take gigabytes. A batch's size changes no figure."""
    most = max(1, LOGIT_BYTES // bytes_a_text)
    for section, key, usual in (
        ("server", "batch_size", ServerConfig.batch_size),
        ("client", "test_batch_size", ClientConfig.test_batch_size),
    ):
        if conf[section][key] == usual > most:
            conf[section][key] = most
            logger.info(
                "%s.%s is %d in place of %d, to save memory. Any other value is kept.", section, key, most, usual
            )


def _with_tests_by_length(lengths: Tensor, is_private: bool, divided: DataBundle) -> DataBundle:
    """Texts of like length share a batch, so that an evaluation spends little on padding."""

    def in_order(rows: Tensor) -> Tensor:
        return rows[lengths[rows].argsort(stable=True)]

    def by_client(split: FederatedDataset | None) -> IndexedDataset | None:
        if not isinstance(split, IndexedDataset):
            return None
        return IndexedDataset(split.pool, {cid: in_order(rows) for cid, rows in split.rows.items()})

    test = by_client(divided.client_test)
    pooled = test and IndexedDataset(SubsetSamples(test.pool, in_order(torch.cat(list(test.rows.values())))))
    # A private run would take a set without clients for a public one, and show its figures.
    return replace(divided, test=test if is_private else pooled, client_test=test, val=by_client(divided.val))
