"""A site: it answers a server's requests from its own installation, config and data."""

import hashlib
import logging
import re
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import torch
from omegaconf import DictConfig

from easyfl_ext import messages, registry
from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.config.sources import Source
from easyfl_ext.conflicts import Conflicts
from easyfl_ext.coordinator import runs
from easyfl_ext.coordinator.checks import problems_of
from easyfl_ext.datasets.bundle import DataBundle
from easyfl_ext.datasets.readers.table import shared
from easyfl_ext.datasets.readers.table.source import file_form
from easyfl_ext.deploy import consent, review
from easyfl_ext.deploy.counts import RowCounts, frequent_outputs
from easyfl_ext.deploy.description import describe, kinds_of, require_like
from easyfl_ext.deploy.gate import SiteGate
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.deploy.masked_part import MaskedPart, Masking
from easyfl_ext.deploy.masks import offer_key
from easyfl_ext.deploy.protocol import (
    ALLOWANCE,
    MB,
    TOLD_FORM_KEYS,
    Description,
    Greeting,
    Holdings,
    ServerRequest,
    SiteAnswer,
    Terms,
    Waiting,
    pack,
    unpack,
)
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.deploy.site_run import SiteRun, as_begun, check_share
from easyfl_ext.deploy.studies import Studies
from easyfl_ext.errors import ConfigError, DataError
from easyfl_ext.figures.metrics import Metrics
from easyfl_ext.messages import Instruction, MessageError, parsed
from easyfl_ext.needs import Need, needs_of
from easyfl_ext.planning import targets
from easyfl_ext.planning.building import load_data
from easyfl_ext.planning.choices import class_in_use
from easyfl_ext.planning.site_part import SitePart
from easyfl_ext.seeding import preserved_streams, seeded
from easyfl_ext.storage.files import to_json, writing
from easyfl_ext.sums.fixed_point import GROWTH
from easyfl_ext.training.numerics import repeatable
from easyfl_ext.types import Tree
from easyfl_ext.weights import named_tensors

logger = logging.getLogger(__name__)
#: A request may hold this many models: MAS has one for each group of tasks, and a broadcast may have several.
MODELS_A_REQUEST = 16
#: Before a site has built its model, it takes the largest request that a link can be expected to carry.
FIRST_REQUEST = 4096 * MB
#: In a site's folder, that of each run's key for masks.
KEYS = "keys"
_NAME = re.compile(r"\w[\w.,=+-]{0,150}")


class Site:
    """`folder` holds all that must outlive the process: a run folder for each run, and the log of what was sent.

    Masks need an `identity`. `approval` holds where the config has no `site.approval`.
    """

    def __init__(
        self,
        name: str,
        conf: Source,
        folder: Path,
        *,
        identity: Identity | None = None,
        approval: str = "auto",
        trust: bool = False,
    ) -> None:
        self.name, self._config, self._folder = name, SitePolicy(conf), Path(folder).absolute()
        self._identity = identity
        self._studies = Studies(self._folder) if (self._config.options.approval or approval) == "manual" else None
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        self._gate = SiteGate(self._config, self._config.options.min_count, is_masked=True)
        #: Under manual approval, the keys of the latest run, and the study that the server was last told to wait for.
        self._keys, self._was_waiting_for = dict[str, Any](), ""
        self._run: SiteRun | None = None
        self._model_bytes = 0
        #: The run folders whose states have been vetted. What this object adds to them needs no check.
        self._trust, self._vetted = trust, set[Path]()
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
                return self._sent(self._answer(request, entry), entry)
        except Exception as error:
            fault = error
        if isinstance(fault, Waiting):
            if str(fault) == self._was_waiting_for:
                # The server asks every few seconds, and the log has this answer already.
                return pack(self._gate.let_out(fault)[0])
            self._was_waiting_for = str(fault)
        elif isinstance(fault, MessageError):
            logger.warning("A request is refused: %s.", fault)
        else:
            logger.error("%s", fault, exc_info=None if isinstance(fault, ConfigError | DataError) else fault)
        try:
            return self._sent(fault, entry)
        except Exception:
            logger.exception("The log of what is sent cannot be written.")
            return pack(SiteAnswer("failed", "The site cannot write to its folder"))

    def _answer(self, payload: bytes, entry: Tree) -> object:
        """What the site would tell, for the gate to judge."""
        if len(payload) > self.largest_request:
            raise MessageError(f"it has more than {self.largest_request / MB:.0f} MB (site.request_limit_mb)")
        request, message = unpack(ServerRequest, payload)
        terms, self.is_finished = request.terms, False
        if not (_NAME.fullmatch(terms.name) and _NAME.fullmatch(terms.run)):
            raise MessageError("the run's name is not that of a folder")
        entry |= {"run": terms.name, "step": request.step}
        if request.step in ("greet", "keys", "tally", "describe"):
            # A new run, whose model may be of any size.
            self._run, self._model_bytes = None, 0
            self._gate = SiteGate(self._config, self._config.options.min_count, terms.is_masked)
            return self._tell_of_data(request)
        with as_begun(terms, self._folder):
            run = self._run_under(terms)
            if request.step == "build":
                return replace(describe(run.plan, terms.settings), tasks=run.tasks())
            if request.expected:
                require_like(parsed(Description, request.expected), describe(run.plan, terms.settings))
            if request.step == "turn":
                admit = partial(self._admit_turn, terms, run)
                with runs.numerics(run.plan.conf):
                    if terms.is_masked:
                        return run.masked_turn(request, message, entry, admit, GROWTH * self.largest_request)
                    return run.turn(request, message, entry, admit)
            run.finish(request, message)
        self.is_finished = True
        return None

    def _tell_of_data(self, request: ServerRequest) -> object:
        step, terms = request.step, request.terms
        conf = self._config.with_settings(terms.settings)
        if problems := problems_of(conf):
            raise MessageError(" ".join(problems))
        share, identity = self._share(terms, conf), self._admit(terms, conf)
        if identity is None and share.needs_table(conf) and conf.data.dataset == "table":
            consent.check_single_statistics(self._config)
        if step == "greet":
            return self._greeting(terms, conf)
        if step == "keys" and identity:
            return offer_key(self._folder / KEYS, self.name, identity, terms)
        if step == "keys" or (step == "tally") != (share.table is not None and share.table.preprocessing is None):
            raise MessageError("it comes out of order")
        with repeatable(1, "cpu"), preserved_streams():
            data = load_data(conf, True, share)[0]
            check_share(data, share)
            self._gate.check_data(RowCounts.of(data, share.client), conf.data.dataset == "table")
            if step == "describe":
                return self._holdings(data, share, conf)
        if identity is None:
            return data.extra[shared.STATISTICS]
        summands = self._gate.summands(data.extra[shared.STATISTICS])
        return Masking(self._folder / KEYS, self.name, identity, terms).part(request, b"", summands, step, ALLOWANCE)

    def _greeting(self, terms: Terms, conf: DictConfig) -> Greeting:
        share = self._share(terms, conf)
        form = {key: file_form(conf.data)[key] for key in TOLD_FORM_KEYS if conf.data.dataset == "table"}
        survey = share.survey(conf) if share.needs_table(conf) else None
        return Greeting(share.client, str(torch.__version__), survey, form)

    def _admit(self, terms: Terms, conf: DictConfig) -> Identity | None:
        """Raise unless the site takes part in this run. Returns who it is, if the run has masks."""
        if terms.is_masked:
            consent.check_steps_alike(self._config, terms.settings | terms.settings.get("client", {}))
            identity = consent.check_roster(self.name, self._config, self._identity, terms, self._folder)
        else:
            identity = None
            consent.check_single_updates(self._config, conf)
        if self._studies:
            self._keys = keys = review.keys_of(terms, conf, self._config)
            text = partial(review.describe, keys, terms, conf, self._config)
            self._studies.require_approval(keys, terms.run, lambda: text(self._greeting(terms, conf)))
        return identity

    def _admit_turn(self, terms: Terms, run: SiteRun, instruction: Instruction) -> None:
        """An approval may have been withdrawn, and a turn brings a config of its own."""
        if not self._studies:
            return
        conf, approved = run.plan.conf, self._keys
        changed = approved | review.changes_in(instruction.conf, run.plan, terms)
        if not isinstance(rounds := changed["server.rounds"], int) or instruction.round_id >= rounds:
            raise MessageError("it is for a round beyond server.rounds")
        for keys in (approved, changed):
            text = partial(review.describe, keys, terms, conf, self._config, None)
            self._studies.require_approval(keys, terms.run, text, begins=True)

    def _holdings(self, data: DataBundle, share: SitePart, conf: DictConfig) -> Holdings:
        with seeded(conf.seed, "setup"):
            batch = targets.first_batch(data.train)
            objective = targets.build_objective(data, batch[1], targets.listed_tasks(conf), conf)
            outputs = targets.describe_data(data, batch, objective, reads_all=True).outputs
        if share.takes_all:
            outputs = frequent_outputs(data, share.client, objective, outputs, self._gate.least)
        counts = RowCounts.of(data, share.client, objective)
        sizes = self._gate.sizes(counts)
        return Holdings(sizes, outputs, [split for split, size in counts.sizes.items() if size and not sizes[split]])

    def _share(self, terms: Terms, conf: DictConfig) -> SitePart:
        client = self._config.options.client
        is_exact = Need.EXACT_SUMS in needs_of(class_in_use(registry.clients, conf), "client", conf)
        share = SitePart(client or self.name, not client, terms.table, terms.outputs, terms.is_masked and is_exact)
        if terms.table and not share.needs_table(conf):
            raise MessageError("the other sites each read a table of their own, and this one does not")
        is_table = share.needs_table(conf) and conf.data.dataset == "table"
        if is_table and privacy_unit(conf) and not conf.privacy.public_statistics:
            raise MessageError(
                "a table's categories, counts and sums would leave the site without noise. If they may, set "
                f"privacy.public_statistics=true in the {'site' if self._config.budget else 'server'}'s config"
            )
        return share

    def _run_under(self, terms: Terms) -> SiteRun:
        if self._run is None or self._run.digest != terms.digest():
            self._run = None
            conf = self._config.with_settings(terms.settings)
            share, identity = self._share(terms, conf), self._admit(terms, conf)
            masking = Masking(self._folder / KEYS, self.name, identity, terms) if identity else None
            try:
                run = SiteRun(self._config, conf, terms, share, self._folder, masking)
            except Conflicts as error:
                # They speak of the config, the classes and the model, and never of a row.
                raise MessageError(" ".join(error.args)) from None
            if not self._trust and run.folder.path not in self._vetted:
                run.vet_states()
                self._vetted.add(run.folder.path)
            if own := self._config.differences(terms.settings):
                logger.info("The site's own config holds against the server's: %s.", ", ".join(own))
            self._run, self._model_bytes = run, sum(own.nbytes for own in named_tensors(run.plan.model).values())
            size = run.plan.data.train.size(share.client)
            logger.info("Run %s: %s on %s training samples.", terms.name, conf.algorithm, f"{size:,}")
        return self._run

    def _sent(self, content: object, entry: Tree) -> bytes:
        """What the gate lets out of it, once sent.jsonl has all of that but the update's and the extras' values."""
        answer, reply = (self._run.gate if self._run else self._gate).let_out(content)
        masked = content.vector.parts() if isinstance(content, MaskedPart) and content.vector else ()
        payload = pack(answer, *([messages.encode(reply)] if reply else masked))
        line = {"time": time.strftime("%Y-%m-%dT%H:%M:%S%z"), **entry, "bytes": len(payload)}
        line |= {"sha256": hashlib.sha256(payload).hexdigest(), **vars(answer)}
        if isinstance(content, MaskedPart):
            line["masked_bytes"] = sum(map(len, masked))
        if reply:
            line["reply"] = {name: _shown(value) for name, value in vars(reply).items()}
        with writing(file := self._folder / "sent.jsonl"), open(file, "a", encoding="utf-8") as log:
            log.write(f"{to_json(line)}\n")
        return payload


def _shown(value: object) -> object:
    if isinstance(value, Metrics):
        return {"sums": value.sums(), "tallies": value.tallies, "kept": value.kept}
    if isinstance(value, dict):
        return {name: _shown(part) for name, part in value.items()}
    if isinstance(value, torch.Tensor):
        return kinds_of({"": value})[""]
    return f"{len(value)} bytes" if isinstance(value, bytes) else value
