"""A site: it answers a server's requests from its own installation, config and data."""

import hashlib
import logging
import re
import time
from dataclasses import asdict
from pathlib import Path

import filelock
import torch
from omegaconf import DictConfig

from easyfl_ext import messages
from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.config.sources import Source
from easyfl_ext.coordinator import targets
from easyfl_ext.coordinator.assembly import load_data
from easyfl_ext.coordinator.share import Share
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.readers.table import shared
from easyfl_ext.deploy.describing import describe, kinds_of, require_like
from easyfl_ext.deploy.protocol import (
    ALLOWANCE,
    MB,
    Answer,
    Description,
    Greeting,
    Holdings,
    Request,
    Terms,
    pack,
    unpack,
)
from easyfl_ext.deploy.site_config import SiteConfig
from easyfl_ext.deploy.site_run import SiteRun, sizes_told
from easyfl_ext.errors import ConfigError, DataError, first_line, suggest
from easyfl_ext.messages import MessageError, Reply, parsed
from easyfl_ext.metrics import Metrics
from easyfl_ext.seeding import preserved_streams, seeded
from easyfl_ext.storage.files import to_json, writing
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.types import Tree
from easyfl_ext.weights import named_tensors

logger = logging.getLogger(__name__)
#: A request may hold this many models: MAS has one for each group of tasks, and a broadcast may have several.
MODELS_A_REQUEST = 16
#: Before a site has built its model, it takes the largest request that a link can be expected to carry.
FIRST_REQUEST = 4096 * MB
_NAME = re.compile(r"\w[\w.,=+-]{0,150}")
_WHERE = re.compile(r"in round \d+, stage \w+")


class Site:
    """`folder` holds all that must outlive the process: a run folder for each run, and the log of what was sent."""

    def __init__(self, name: str, conf: Source, folder: Path) -> None:
        self.name, self._config, self._folder = name, SiteConfig(conf), Path(folder).absolute()
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        self._run: SiteRun | None = None
        self._model_bytes = 0
        #: Whether this object has been told that its run has finished.
        self.is_finished = False

    @property
    def run_dir(self) -> Path | None:
        return self._run.folder.path if self._run else None

    @property
    def largest_request(self) -> int:
        if (stated := self._config.options.request_limit_mb) is not None:
            return int(stated * MB)
        return MODELS_A_REQUEST * self._model_bytes + 2 * ALLOWANCE if self._model_bytes else FIRST_REQUEST

    def handle(self, request: bytes) -> bytes:
        """The answer. Whatever goes wrong is logged here in full, and the server learns only that it did."""
        entry: Tree = {}
        try:
            with filelock.FileLock(self._folder / ".lock"):
                return self._logged(*self._answer(request, entry), entry)
        except MessageError as error:
            logger.warning("A request is refused: %s.", error)
            answer = Answer("refused", str(error))
        except Exception as error:
            logger.error("%s", error, exc_info=not isinstance(error, ConfigError | DataError))
            where = _WHERE.search(first_line(error))
            told = f"{type(error).__name__}{f' {where[0]}' if where else ''}. The site's own log has the cause"
            answer = Answer("failed", first_line(error) if self._config.options.shares_errors else told)
        try:
            return self._logged(answer, None, entry)
        except Exception:
            logger.exception("The log of what is sent cannot be written.")
            return pack(Answer("failed", "The site cannot write to its folder"))

    def _answer(self, payload: bytes, entry: Tree) -> tuple[Answer, Reply | None]:
        if len(payload) > self.largest_request:
            raise MessageError(f"it has more than {self.largest_request / MB:.0f} MB (site.request_limit_mb)")
        request, message = unpack(Request, payload)
        terms, self.is_finished = request.terms, False
        if not (_NAME.fullmatch(terms.name) and _NAME.fullmatch(terms.run)):
            raise MessageError("the run's name is not that of a folder")
        entry |= {"run": terms.name, "step": request.step}
        if request.step in ("greet", "tally", "describe"):
            # A new run, whose model may be of any size.
            self._run, self._model_bytes = None, 0
            return Answer(content=asdict(self._tell_of_data(request.step, terms))), None
        run = self._run_under(terms)
        if request.step == "build":
            return Answer(content=asdict(describe(run.assembly, terms.settings))), None
        if request.expected:
            require_like(parsed(Description, request.expected), describe(run.assembly, terms.settings))
        if request.step == "finish":
            run.finish(request, message)
            self.is_finished = True
            return Answer(), None
        reply, state = run.turn(request, message, entry)
        return Answer(state=state), reply

    def _tell_of_data(self, step: str, terms: Terms) -> Greeting | shared.Statistics | Holdings:
        conf = self._config.with_settings(terms.settings)
        share = self._share(terms, conf)
        if step == "greet":
            survey = shared.survey(conf.data) if share.needs_table(conf) else None
            return Greeting(share.client, str(torch.__version__), survey)
        if (step == "tally") != (share.table is not None and share.table.preprocessing is None):
            raise MessageError("it comes out of order")
        with repeatable(1, "cpu"), preserved_streams():
            data = load_data(conf, True, share)[0]
            return data.extra[shared.STATISTICS] if step == "tally" else self._holdings(data, share, conf)

    def _holdings(self, data: DataBundle, share: Share, conf: DictConfig) -> Holdings:
        _check_share(data, share)
        with seeded(conf.seed, "setup"):
            batch = targets.first_batch(data.train)
            objective = targets.build_objective(data, batch[1], targets.listed_tasks(conf), conf)
            spec = targets.describe_data(data, batch, objective, reads_all=True)
        return Holdings(sizes_told(self._config, data, share.client), spec.outputs)

    def _share(self, terms: Terms, conf: DictConfig) -> Share:
        client = self._config.options.client
        share = Share(client or self.name, not client, terms.table, terms.outputs)
        if terms.table and not share.needs_table(conf):
            raise MessageError("the other sites each read a table of their own, and this one does not")
        if share.needs_table(conf) and privacy_unit(conf) and not conf.privacy.public_statistics:
            raise MessageError(
                "a table's categories, counts and sums would leave the site without noise. If they may, set "
                f"privacy.public_statistics=true in the {'site' if self._config.budget else 'server'}'s config"
            )
        return share

    def _run_under(self, terms: Terms) -> SiteRun:
        if self._run is None or self._run.digest != terms.digest():
            self._run = None
            conf = self._config.with_settings(terms.settings)
            run = SiteRun(self._config, conf, terms, share := self._share(terms, conf), self._folder)
            _check_share(run.assembly.data, share)
            self._run, self._model_bytes = run, sum(own.nbytes for own in named_tensors(run.assembly.model).values())
            size = run.assembly.data.train.size(share.client)
            logger.info("Run %s: %s on %s training samples.", terms.name, conf.algorithm, f"{size:,}")
        return self._run

    def _logged(self, answer: Answer, reply: Reply | None, entry: Tree) -> bytes:
        """The answer's bytes, once sent.jsonl has all of it but the tensors' values."""
        payload = pack(answer, messages.encode(reply) if reply else b"")
        line = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **entry, "bytes": len(payload)}
        line |= {"sha256": hashlib.sha256(payload).hexdigest(), **asdict(answer)}
        if reply:
            line["reply"] = {name: _shown(value) for name, value in vars(reply).items()}
        with writing(file := self._folder / "sent.jsonl"), open(file, "a", encoding="utf-8") as log:
            log.write(f"{to_json(line)}\n")
        return payload


def _check_share(data: DataBundle, share: Share) -> None:
    if not data.train.has_client(share.client):
        raise ConfigError(f"site.client is '{share.client}'. {suggest(share.client, data.train.users[:1000])}")
    if share.takes_all and data.is_fitted and share.table is None:
        raise MessageError(
            "the site's data set fits its preprocessing, such as a vocabulary, to its own rows, so the sites' inputs "
            "would mean different things. Give every site the same fixed one, such as a pretrained tokenizer"
        )


def _shown(value: object) -> object:
    if isinstance(value, Metrics):
        return {"sums": value.sums(), "tallies": value.tallies}
    if isinstance(value, dict):
        return {name: _shown(part) for name, part in value.items()}
    if isinstance(value, torch.Tensor):
        return kinds_of({"": value})[""]
    return f"{len(value)} bytes" if isinstance(value, bytes) else value
