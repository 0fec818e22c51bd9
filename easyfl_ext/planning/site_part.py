"""What one real site holds of a run: its own rows as one client, read as all the sites have agreed."""

import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch
from omegaconf import DictConfig

from easyfl_ext.config.resolve import built_in_section
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.contents import SPLITS
from easyfl_ext.datasets.federated import FederatedDataset, IndexedDataset
from easyfl_ext.datasets.partition import SPLIT_TYPES
from easyfl_ext.datasets.readers.table import shared
from easyfl_ext.datasets.readers.table.columns import read_target
from easyfl_ext.datasets.readers.table.source import TableSource
from easyfl_ext.datasets.readers.table_files import TextColumn
from easyfl_ext.datasets.readers.text import open_texts, text
from easyfl_ext.errors import ConfigError
from easyfl_ext.messages import parsed
from easyfl_ext.planning.choices import is_built_in_data
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
#: The keys of run.json by which the folder of a deployed server, and that of a site, differ from a simulation's.
SERVER_KEY, SITE_KEY = "sites", "site"


@dataclass
class SitePart:
    client: str
    #: False where the site plays one of the clients among which its config divides the data.
    takes_all: bool
    table: shared.SharedTable | None = None
    #: The shapes that the model must give. One site may lack some of the classes.
    outputs: dict[str, tuple[int, ...]] = field(default_factory=dict)
    #: Whether rows keep a category that is rare here, if another site has named it. Exact masked sums count it whole.
    keeps_categories: bool = False

    @classmethod
    def stored_in(cls, manifest: Tree) -> "SitePart | None":
        return parsed(cls, {"keeps_categories": False} | manifest[SITE_KEY]["share"]) if SITE_KEY in manifest else None

    def needs_table(self, conf: DictConfig) -> bool:
        """Whether the sites must agree on how to read a table, or on the classes of their texts."""
        return self.takes_all and bool(_columns_read(conf))

    def survey(self, conf: DictConfig) -> shared.Survey:
        data, least = conf.data, min_count(conf)
        if data.dataset == "table":
            return shared.survey(data, least)
        source, name = open_texts(data), data.targets[0]
        return shared.Survey({}, {name: shared.survey_target(source, name, "classification", least)})

    def builder(self, conf: DictConfig) -> Callable[[DictConfig], DataBundle] | None:
        """What takes the place of the config's data set, so that its columns are read as agreed and tell of no one."""
        kind, least = _columns_read(conf), min_count(conf)
        if self.table and kind == "text":
            return partial(text, read_classes=partial(shared.agreed_classes, self.table.schema, least))
        if self.table:
            return partial(shared.shared_table, self.table, least, self.keeps_categories)
        if not kind or least == 1:
            return None
        if kind == "text":
            return partial(text, read_classes=partial(_own_classes, least))
        return partial(shared.divided_table, least)

    def of(self, data: DataBundle, conf: DictConfig) -> DataBundle:
        """The data, yet to be divided, with all that the site takes under its client's id."""
        if not self.takes_all:
            return data
        if conf.data.split_type in SPLIT_TYPES or conf.data.partition_file:
            raise ConfigError(
                "A site's rows are one client, so data.split_type and data.partition_file do not apply. "
                "Unset them, or name in site.client which of their clients this site is."
            )
        if len(data.train.users) > 1:
            logger.info("The data's %d clients count as one. site.client would pick one.", len(data.train.users))
        splits = {name: self._as_one(split) for name in SPLITS if (split := getattr(data, name)) is not None}
        return replace(data, **splits)  # type: ignore[arg-type]

    def _as_one(self, data: FederatedDataset) -> FederatedDataset:
        if len(data.users) == 1 and data.has_client(self.client) and getattr(data, "has_own_clients", True):
            return data
        samples = data.samples()
        rows = torch.arange(len(samples))
        if isinstance(data, IndexedDataset) and data.rows and not predates(3):
            # A reader's `after_division` knows a row by its place in the pool.
            samples, rows = data.pool, torch.cat(list(data.rows.values()))
        # A copy, so that a subclass keeps its methods.
        whole = copy.copy(data) if isinstance(data, IndexedDataset) else IndexedDataset(samples)
        IndexedDataset.__init__(whole, samples, {self.client: rows}, data.augment)
        return whole


def min_count(conf: DictConfig) -> int:
    """The fewest rows on which anything may rest that leaves a site. Runs of earlier releases have no such limit."""
    section = built_in_section(conf, "site")
    return 1 if section is None else section.min_count


def _columns_read(conf: DictConfig) -> str:
    name = conf.data.dataset
    return name if (name == "table" or (name == "text" and conf.data.targets)) and is_built_in_data(conf) else ""


def _own_classes(least: int, source: TableSource, name: str) -> TextColumn:
    column = read_target(source, name, "classification", "data.dataset=text")
    return shared.own_classes(name, cast(TextColumn, column), least)
