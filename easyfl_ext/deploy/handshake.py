"""The start of a deployed run: the server learns from the sites what it would else read off the data."""

import json
import logging
import math
import re
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from omegaconf import DictConfig

from easyfl_ext.config.resolve import as_tree, built_in_section, privacy_unit
from easyfl_ext.config.schema import USUAL_ROUNDS
from easyfl_ext.config.settings import escaped
from easyfl_ext.datasets.readers.table import shared
from easyfl_ext.datasets.readers.table.dataset import EXTRA_KEY
from easyfl_ext.deploy.description import first_difference, model_difference, problem_of
from easyfl_ext.deploy.link import Link
from easyfl_ext.deploy.masked_sites import masked_sum
from easyfl_ext.deploy.poll import Poll
from easyfl_ext.deploy.protocol import (
    ALLOWANCE,
    TOLD_FORM_KEYS,
    Description,
    Greeting,
    Holdings,
    ModelFacts,
    ServerRequest,
    SignedKey,
    Step,
    Terms,
    pack,
    printable,
)
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.deploy.transport import Agreement, Member
from easyfl_ext.errors import ClientError, ConfigError
from easyfl_ext.messages import MessageError, parsed
from easyfl_ext.planning.rounds import choose_rounds
from easyfl_ext.privacy.by_sample import plan_turns
from easyfl_ext.server.base import BaseServer
from easyfl_ext.sums.holders import Holders
from easyfl_ext.sums.terms import moments_of
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
Told = TypeVar("Told")
#: A site must start and read its data, so at first it gets at least this long, whatever `server.turn_timeout` is.
START_SECONDS = 60.0
#: The server builds a model of the shapes that it is told.
MOST_VALUES = 10**8
_ACTIVITIES = {
    "greet": "greeting the sites",
    "keys": "agreeing on keys",
    "tally": "summing the tables' statistics",
    "describe": "counting the sites' samples",
    "build": "comparing the sites' models",
}


class Start:
    """The sites that are still in, through the steps that lead to an `Agreement`."""

    def __init__(self, link: Link, conf: DictConfig, name: str, against_masks: Sequence[str]) -> None:
        self._link, self._conf, self._present = link, conf, list(link.sites)
        # The sites are asked with the usual number, until they have told whether they hold small tables.
        self._chooses_rounds, conf.server.rounds = conf.server.rounds is None, conf.server.rounds or USUAL_ROUNDS
        self._least, self._faults = conf.server.min_sites or len(link.sites), list[str]()
        self._terms = Terms(secrets.token_hex(6), re.sub(r"^\W|[^\w.,=+-]", "_", name)[:150], settings_of(conf))
        self._terms.sites, self._terms.is_masked = list(link.sites), conf.server.secure_aggregation is True
        self._against_masks, self._is_declined = against_masks, False
        self._descriptions: dict[str, Description] = {}

    def agree(self, server_class: type[BaseServer]) -> Agreement:
        conf, terms = self._conf, self._terms
        logger.info("Waiting for the sites: %s.", ", ".join(self._present))
        greetings = self._greet()
        if terms.is_masked:
            terms.keys = self._ask("keys", SignedKey)
        if surveys := {site: own.table for site, own in greetings.items() if own.table}:
            self._share_table(surveys)
        members, unlike_forms = self._count(greetings), self._adopt_forms(greetings)
        if self._chooses_rounds and any(own.form for own in greetings.values()):
            choose_rounds(conf, [own.sizes["train"] for own in members.values()])
            terms.settings = settings_of(conf)
        if privacy_unit(conf) == "sample":
            plan_turns(conf, server_class, len(members), sum(own.sizes["train"] for own in members.values()))
            terms.settings = settings_of(conf)
        self._descriptions = self._ask("build", Description)
        self._keep_alike(self._descriptions, problem_of)
        described = [self._descriptions[site] for site in self._present]
        if not _is_modest(described[0].problem.spec.input_shape) or described[0].problem.spec.outputs != terms.outputs:
            raise ConfigError("The sites describe inputs or outputs for which no model can be built.")
        tables = [table for own in described if isinstance(table := own.problem.spec.extra.get(EXTRA_KEY), dict)]
        if pages := {str(page) for table in tables if (page := table.get("code_page"))}:
            tables[0]["code_page"] = min(pages)
            unlike_forms += ["encoding"] * (len(pages) > 1 and not conf.data.encoding)
        frozen = set.intersection(*(set(own.frozen) for own in described))
        return Agreement(terms, members, replace(described[0], frozen=sorted(frozen), tasks=None), unlike_forms)

    def check_models(self, own: ModelFacts, members: dict[str, Member]) -> None:
        for site in list(self._present):
            if difference := model_difference(own, self._descriptions[site].model):
                self._drop(site, f"Site '{site}' builds another model than the server: {difference}")
            else:
                members[site].is_checked, members[site].tasks = True, self._descriptions[site].tasks
        self._require_enough()

    def _greet(self) -> dict[str, Greeting]:
        greetings, taken = self._ask("greet", Greeting), set[str]()
        for site, own in greetings.items():
            if own.client in taken or (own.client != site and own.client in self._link.sites):
                self._drop(
                    site, f"Site '{site}' calls itself '{printable(own.client)}', as another does (site.client)."
                )
            elif not own.client.isprintable() or not 0 < len(own.client) < 200:
                self._drop(site, f"Site '{site}' has a site.client that cannot be a client's id.")
            elif own.torch != torch.__version__:
                logger.warning(
                    "Site '%s' has torch %s, and the server %s. Results may differ from a simulation's in rounding.",
                    *(site, printable(own.torch), torch.__version__),
                )
            taken.add(own.client)
        self._keep_alike(greetings, lambda own: {"a table of its own": own.table is not None})
        return {site: greetings[site] for site in self._present}

    def _share_table(self, surveys: dict[str, shared.Survey]) -> None:
        schema = shared.agree_on_schema(surveys, list(self._conf.data.real_values))
        # Texts have classes to agree on, and no features.
        self._terms.table = shared.SharedTable(schema, None if schema.features else {}, [])
        if schema.features:
            self._terms.table = shared.agree_on_preprocessing(schema, self._tally(schema))
        for name, classes in schema.targets.items():
            kind = "regression" if classes is None else f"classification into {shared.listed(classes)}"
            logger.info("Target %s: %s. data.target_types at the sites overrules this.", shared.shown(name), kind)

    def _tally(self, schema: shared.Schema) -> list[shared.Statistics]:
        if not self._terms.is_masked:
            return list(self._ask("tally", shared.Statistics, lambda own: shared.fits(own, schema)).values())

        def requests(holders: Holders) -> dict[str, bytes]:
            return dict.fromkeys(self._present, pack(ServerRequest("tally", self._terms, holders=holders.table)))

        try:
            total, holders, answers = masked_sum(self._link, requests, Holders({}), ALLOWANCE, _ACTIVITIES["tally"])
            parts = [parsed(shared.Statistics, answer.content) for answer in answers.values()]
        except (ClientError, MessageError) as error:
            raise ConfigError(f"The run cannot start. {error}") from None
        if holders.lone:
            site = self._present[holders.table[holders.lone[0].text].index("1")]
            raise ConfigError(
                f"Only the site '{site}' has values in the column '{printable(holders.lone[0].path[-1])}', so a masked "
                "sum would show its mean. Leave it out of data.features or data.targets at every site."
            )
        pooled = dict(empty := dict.fromkeys(shared.number_columns(schema), shared.Moments(0, 0.0, 0.0)))
        for slot in (slot for slot in total.places if slot.kind == "exact" and slot.shape == (3,)):
            count, mean, squares = moments_of(*total.fractions(slot))
            pooled[str(slot.path[-1])] = shared.Moments(int(count), mean, math.sqrt(squares / (count or 1)))
        # The first part stands for all rows, and each of the others tells only its categories and gaps.
        first = replace(parts[0], rows=sum(part.rows for part in parts), numbers=pooled)
        parts = [first, *(replace(part, rows=0, numbers=empty) for part in parts[1:])]
        if not all(shared.fits(part, schema) for part in parts):
            raise ConfigError("The run cannot start. The sites' counts and columns do not fit the run.")
        return parts

    def _adopt_forms(self, greetings: dict[str, Greeting]) -> list[str]:
        """Have `predict` read a file as the sites read theirs. Returns the keys in which they differ."""
        data, unlike = self._conf.data, []
        for key in (key for key in TOLD_FORM_KEYS if not data[key]):
            told = [_read_form(key, form[key]) for site in self._present if key in (form := greetings[site].form)]
            # An encoding or a decimal mark that is not stated is found from each file. Codes are not.
            told = told if key == "missing_values" else list(filter(None, told))
            if any(own != told[0] for own in told):
                unlike.append(key)
            elif told and (key != "columns" or len(told) == len(self._present)):
                data[key] = escaped(told[0])
        return unlike

    def _count(self, greetings: dict[str, Greeting]) -> dict[str, Member]:
        """Also settles the outputs: as many classes as the site that has the most."""

        def is_sound(own: Holdings) -> bool:
            has_sizes = own.sizes.keys() == {"train", "client_test", "val"} and min(own.sizes.values()) >= 0
            return (
                has_sizes and bool(own.outputs) and all(shape and _is_modest(shape) for shape in own.outputs.values())
            )

        holdings = self._ask("describe", Holdings, is_sound)
        self._keep_alike(holdings, lambda own: {f"output {task}": shape[1:] for task, shape in own.outputs.items()})
        known = [holdings[site] for site in self._present]
        self._terms.outputs = {task: max(own.outputs[task] for own in known) for task in known[0].outputs}
        # A site that is not here yet may still join. Until its replies tell, it counts as one of the mean size.
        usual = {name: math.ceil(sum(own.sizes[name] for own in known) / len(known)) for name in known[0].sizes}
        members = {site: Member(site, usual) for site in self._link.sites}
        for site in self._present:
            members[site] = Member(greetings[site].client, holdings[site].sizes, withheld=holdings[site].withheld)
        if silent := [site for site, own in members.items() if own.withheld]:
            logger.warning(
                "No figures of some held-out rows come from %s: they are fewer than site.min_count, or the site has "
                "a budget (site.shares_figures).",
                ", ".join(silent),
            )
        return members

    def _ask(self, step: Step, kind: type[Told], is_sound: Callable[[Told], bool] = bool) -> dict[str, Told]:
        timeout = self._conf.server.turn_timeout and max(self._conf.server.turn_timeout, START_SECONDS)
        requests = dict.fromkeys(self._present, pack(ServerRequest(step, self._terms)))
        poll = Poll(self._link, requests, ALLOWANCE, _ACTIVITIES[step])
        poll.run(lambda _, answer, __: parsed(kind, answer.content), timeout, lambda: self._least - len(poll.answers))
        self._is_declined |= any("without masks" in poll.faults[site] for site in poll.declined)
        for site in list(self._present):
            if site in poll.answers and not is_sound(poll.answers[site]):
                poll.refuse(site, "its counts and shapes do not fit the run")
            if site not in poll.answers:
                self._drop(site, poll.why_not(site))
        self._require_enough()
        return {site: poll.answers[site] for site in self._present}

    def _keep_alike(self, told: dict[str, Told], essence: Callable[[Told], Tree]) -> None:
        """Leave out the sites that differ from most others."""
        essences = {site: essence(told[site]) for site in self._present}
        texts = {site: json.dumps(own, sort_keys=True) for site, own in essences.items()}
        votes = Counter(texts.values())
        usual = max(texts, key=lambda site: votes[texts[site]], default="")
        for site in [site for site in texts if texts[site] != texts[usual]]:
            difference = printable(first_difference(essences[usual], essences[site]))
            self._drop(site, f"Site '{site}' differs from '{usual}': {difference}. Give them the same kind of data.")
        self._require_enough()

    def _drop(self, site: str, fault: str) -> None:
        self._present.remove(site)
        self._faults.append(fault)
        if self._least < len(self._link.sites):
            logger.warning("The run starts without it: %s", fault)

    def _require_enough(self) -> None:
        if len(self._present) < self._least:
            may_go_on = bool(self._present) and self._least > 1 and not self._terms.is_masked
            way_on = " To start without some sites, set server.min_sites." * may_go_on
            if self._is_declined and self._against_masks:
                way_on = f" Why the run has no masks: {self._against_masks[0]}"
            raise ConfigError(
                f"The run cannot start. {' '.join(self._faults[: 1 if self._is_declined else 3])}{way_on}"
            )


def settings_of(conf: DictConfig) -> Tree:
    """The keys that the sites are sent."""
    settings = split(as_tree(conf))[0]
    # The rule is the server's affair, and so is the noise where it adds that itself.
    if conf.server.aggregation_strategy != "equal":
        settings["server"]["aggregation_strategy"] = "FedAvg"
    if built_in_section(conf, "privacy") is not None and privacy_unit(conf) != "sample":
        del settings["privacy"]
    return settings


def _read_form(key: str, told: object) -> object:
    if key != "missing_values":
        return parsed(list[str] if key == "columns" else str, told)
    if isinstance(told, dict):
        return {column: sorted(set(codes)) for column, codes in parsed(dict[str, list[str]], told).items()}
    return sorted(set(parsed(list[str], told)))


def _is_modest(shape: tuple[int, ...]) -> bool:
    return all(size >= 0 for size in shape) and math.prod(size or 1 for size in shape) <= MOST_VALUES
