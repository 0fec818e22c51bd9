"""A study as a site's reviewer reads it: its keys, and in plain words what would leave."""

import hashlib
import json
import textwrap
from collections.abc import Iterator

from omegaconf import DictConfig

from easyfl_ext.config.resolve import as_tree, privacy_unit
from easyfl_ext.config.settings import flatten
from easyfl_ext.deploy.protocol import Greeting, Terms, printable
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.storage.files import json_ready, to_json
from easyfl_ext.types import Tree

#: The sections of a site's own config that bear on what leaves.
_SITES_OWN = ("data", "model", "model_args", "init_from", "site", "privacy", "attack")
_FACTS = ("study", "sites", "masks", "the site's own config")


def keys_of(terms: Terms, conf: DictConfig, policy: SitePolicy) -> Tree:
    """All that an approval is for. `conf` is the run's config at the site."""
    training, rest = split(as_tree(conf))
    options = policy.options
    own = [{name: rest.get(name) for name in _SITES_OWN}, options.client, options.shares_errors, options.shares_figures]
    facts = terms.name, terms.sites, terms.is_masked, hashlib.sha256(to_json(own).encode()).hexdigest()
    return dict(zip(_FACTS, facts, strict=True)) | flatten(training)


def changes_in(sent: Tree, plan: RunPlan, terms: Terms) -> Tree:
    """The keys in which the config of one turn differs from that of the run."""
    agreed = flatten(json_ready(terms.settings)) | flatten(json_ready(terms.settings.get("client", {})))
    planned, changes = flatten(json_ready(plan.client_conf)), {}
    # A site goes by its own section `privacy`, if by any.
    free = ("round_id", "task_id", "privacy", *plan.server_class.varied_keys)
    for key, value in flatten(json_ready(sent)).items():
        if key.partition(".")[0] in free or any(key in known and known[key] == value for known in (planned, agreed)):
            continue
        name = f"client.{key}" if f"client.{key}" in agreed else key
        changes["server.rounds" if key == "rounds" else name] = value
    return changes


def describe(keys: Tree, terms: Terms, conf: DictConfig, policy: SitePolicy, greeting: Greeting | None) -> str:
    """`greeting` is what the site would say first. Without one, the run has begun and its keys have changed."""
    data, sent = conf.data, flatten(terms.settings)
    source = f"{data.dataset or 'the registered data'}{f' in {data.root}' if data.root else ''}"
    lines = [
        f"The study '{terms.name}' trains {conf.model or 'a model'} by {conf.algorithm} for {keys['server.rounds']} "
        f"rounds, on this site's data: {source}.",
        f"Its sites are {', '.join(terms.sites) or 'those that it began with'}.",
        *["It has begun under an earlier approval, and the server now sends other keys."] * (greeting is None),
        "",
        *_what_leaves(terms, conf, policy, greeting),
        "",
        "Its keys:",
    ]
    wrapped = [
        textwrap.fill(printable(line, None), 100, subsequent_indent="    " * line.startswith(" ")) for line in lines
    ]
    for key, value in json_ready(keys).items():
        is_own = greeting is not None and key in sent and json_ready(sent[key]) != value
        note = f"  (this site's; the server asks for {json.dumps(sent[key])})" if is_own else ""
        wrapped += [f"  {printable(key)} = {json.dumps(value)}{note}"] * (key not in _FACTS)
    return "\n".join(wrapped)


def _what_leaves(terms: Terms, conf: DictConfig, policy: SitePolicy, greeting: Greeting | None) -> Iterator[str]:
    options, table, unit = policy.options, greeting and greeting.table, privacy_unit(conf)
    yield "The server would learn, of this site by itself:"
    yield "  - its numbers of training and held-out rows, and the names and shapes of its model's tensors and tasks"
    if table and table.features:
        yield f"  - the names of the columns {', '.join(table.features)}, and how the file is written"
    if table and (texts := [name for name, kind in table.features.items() if kind == "categories"]):
        yield f"  - the categories of {', '.join(texts)} that {options.min_count} or more rows have"
    for name, target in table.targets.items() if table else ():
        values = f", and its values {', '.join(target.values)}" if target.values else ""
        yield f"  - about how many rows have the target {name}{values}"
    if options.shares_errors:
        yield "  - its warnings and the first line of an error, which may quote a cell (site.shares_errors)"
    if terms.is_masked:
        yield "  - which of the following it has a part in, but not that part"
        yield f"It would learn, only as sums over the {len(terms.sites)} sites:"
    if table and table.features:
        yield "  - the count, the mean and the deviation of each column of numbers"
    noise = f", with noise for epsilon {conf.privacy.epsilon}" if unit == "sample" and conf.privacy.epsilon else ""
    yield f"  - in each round, the change of the model, but for any personal parts{noise}"
    yield f"  - whatever else the algorithm sends{'' if unit == 'sample' else ', and the training losses'}"
    if policy.tells_figures(terms.is_masked):
        yield "  - the figures of the model on the held-out rows, or if it asks on the training rows, without noise"
    if not terms.is_masked and not noise:
        yield "THIS STUDY HAS NO MASKS. Rows can be rebuilt from one site's change of a model."
        yield "The server may also ask for a round more than once."
    yield f"No row leaves, and nothing that rests on fewer than {options.min_count} rows (site.min_count)."
