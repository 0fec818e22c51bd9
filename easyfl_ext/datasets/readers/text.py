"""Texts from a table or JSON lines, as tokens: to be classified, or for a language model to continue."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from omegaconf import DictConfig
from torch import Tensor

from easyfl_ext import registry
from easyfl_ext.config.schema import ClientConfig, ServerConfig
from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.hub import Pretrained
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


@dataclass(eq=False)
class TokenSamples(Samples):
    """Texts whose tokens lie end to end. A batch is padded to its own longest text.

    Without `classes`, each token is the target of the one before it.
    """

    tokens: Tensor
    starts: Tensor
    lengths: Tensor
    pad_id: int
    classes: Tensor | None
    is_ragged = True

    def __len__(self) -> int:
        return len(self.starts)

    def fetch(self, rows: Tensor) -> Batch:
        lengths = self.lengths[rows, None] - int(self.classes is None)
        steps = torch.arange(int(lengths.max()) if len(rows) else 0)
        is_token = steps < lengths
        places = (self.starts[rows, None] + steps) * is_token
        x = {"input_ids": self.tokens[places].long().where(is_token, self.pad_id), "attention_mask": is_token.long()}
        return x, self.tokens[places + 1].long().where(is_token, IGNORED) if self.classes is None else self.classes[
            rows
        ]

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
    columns, source = _read(data, read_classes or _read_classes), _find_tokenizer(conf)
    tokenizer, (texts,) = source.tokenizer(), columns.features.values()
    target = cast(TextColumn | None, next(iter(columns.targets.values()), None))
    pool = _tokenized(cast(TextColumn, texts), target, tokenizer, data)
    clients = _usable_rows(pool, columns.clients, data.min_texts)
    if data.train_test_split is None:
        data.train_test_split = TRAINING_SHARE
    facts = {"tokenizer": source.name, "revision": source.revision, "pad_id": pool.pad_id}
    facts |= {"longest": int(pool.lengths.max()), "is_language": target is None}
    facts["highest_id"] = max(int(pool.tokens.max()), pool.pad_id)
    if target is None:
        logger.info("The task is to predict each next token. data.targets names a column to classify instead.")
        _limit_test_batches(conf, int(pool.lengths.max()) * len(tokenizer) * 4)
    return DataBundle(
        IndexedDataset(pool, clients) if columns.clients else IndexedDataset(SubsetSamples(pool, clients[""])),
        tasks={SINGLE: CLASSIFICATION} if target else with_metrics({SINGLE: TOKENS}, ["perplexity"]),
        outputs={SINGLE: (len(target.values if target else tokenizer),)},
        default_model="hf",
        extra={EXTRA_KEY: facts, "classes": target.values if target else []},
        after_division=partial(_with_tests_by_length, pool.lengths if columns.clients else pool.lengths[clients[""]]),
        digest=columns.digest(),
        source_rows=columns.source_rows,
    )


def open_texts(data: DictConfig) -> TableSource:
    return TableSource(data.root, [str(data.text_column), *filter(None, [data.client_column]), *data.targets], data)


def _read_classes(source: TableSource, name: str) -> Column:
    return read_target(source, name, "classification", "data.dataset=text")


def _read(data: DictConfig, read_classes: Callable[[TableSource, str], Column]) -> Columns:
    if not data.root:
        raise ConfigError("data.dataset=text needs data.root: a table, JSON lines, or a folder with a file a client.")
    if len(data.targets) > 1 or "regression" in stated_types(data).values() or data.features:
        raise ConfigError(
            "data.dataset=text reads one text, and at most one column of classes. Name one in data.targets, and "
            "set neither data.features nor a regression in data.target_types."
        )
    name = str(data.text_column)
    source = open_texts(data)
    try:
        source.require(name)
    except DataError as error:
        raise DataError(f"{error} data.text_column names the column of texts.") from None
    if source.find(name) in map(source.find, filter(None, [data.client_column, *data.targets])):
        raise ConfigError(f"The column {shown(name)} is data.text_column, so it cannot be the client or the target.")
    texts = source.text(name)
    if len(empty := np.flatnonzero(texts.codes < 0)) and not (data.skip_blank_texts and texts.values):
        more = f", as it is in {len(empty) - 1:,} more rows" if len(empty) > 1 else ""
        fix = "Give every row a text, or leave such rows out by data.skip_blank_texts=true."
        raise DataError(f"{source.where(int(empty[0]), name)} is empty{more}. {fix}")
    targets = {target: read_classes(source, target) for target in data.targets}
    columns = Columns({name: texts}, targets, read_clients(source, data.client_column))
    if len(empty):
        logger.info("%s rows have no text, and are left out (data.skip_blank_texts).", f"{len(empty):,}")
        columns = columns.select(texts.codes >= 0)
    return with_targets(columns) if targets else columns


def _find_tokenizer(conf: DictConfig) -> Pretrained:
    """For `hf`, the config keeps the folder or the commit that was found, so that a resume loads the same."""
    arguments, own = conf.model_args, None
    if conf.model == "hf" or (not conf.model and registry.models.unnamed is None):
        own = Pretrained.find(arguments.get("name"), arguments.get("revision"))
        arguments.update({"name": escaped(own.name)} | ({"revision": own.revision} if own.revision else {}))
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
    if max(sizes) > tokenizer.model_max_length:
        raise ConfigError(f"The tokenizer is for {tokenizer.model_max_length} tokens at most. Lower data.max_length.")
    if full := int((lengths >= most).sum()):
        logger.info(
            "%s of %s texts reach data.max_length=%d tokens, and end there.", f"{full:,}", f"{len(codes):,}", most
        )
    tokens = torch.from_numpy(np.concatenate(parts))
    return TokenSamples(tokens, starts, lengths, tokenizer.pad_token_id, class_indices(target) if target else None)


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


def _with_tests_by_length(lengths: Tensor, divided: DataBundle) -> DataBundle:
    """Texts of like length share a batch, so that an evaluation spends little on padding."""

    def in_order(rows: Tensor) -> Tensor:
        return rows[lengths[rows].argsort(stable=True)]

    def by_client(split: FederatedDataset | None) -> IndexedDataset | None:
        if not isinstance(split, IndexedDataset):
            return None
        return IndexedDataset(split.pool, {cid: in_order(rows) for cid, rows in split.rows.items()})

    test = by_client(divided.client_test)
    pooled = test and IndexedDataset(SubsetSamples(test.pool, in_order(torch.cat(list(test.rows.values())))))
    return replace(divided, test=pooled, client_test=test, val=by_client(divided.val))
