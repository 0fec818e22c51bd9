"""Sets up a run's attack, and checks its defence, before training starts."""

import functools
import inspect
import logging
import math
import typing
from collections.abc import Callable

from easyfl_ext import registry
from easyfl_ext.attacks.adversary import Adversary
from easyfl_ext.config.resolve import as_tree, built_in_section
from easyfl_ext.datasets.loader import Loader
from easyfl_ext.datasets.memory import ID_BYTES, check_fits
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in, mentions, names_in, names_reached
from easyfl_ext.planning import targets
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.seeding import numpy_generator
from easyfl_ext.server.aggregation import Rule
from easyfl_ext.server.rules import MEANS, count_of, weighted_mean
from easyfl_ext.types import Tree
from easyfl_ext.version import predates
from easyfl_ext.weights import Layout, named_tensors

logger = logging.getLogger(__name__)
#: A rule holds the updates, a copy as one matrix, and about as much again while it sorts or mixes.
COPIES = 3


def make_adversary(plan: RunPlan) -> Adversary | None:
    conf, train = plan.conf, plan.data.train
    options = built_in_section(conf, "attack")
    if options is None or options.type == "none":
        return None
    kind, arguments = registry.attacks[options.type], as_tree(options)["args"]
    _check_arguments("attack.args", options.type, kind, arguments)
    attack = kind(**arguments)
    attack.prepare(plan.batch, _classes(plan) if attack.uses("poison") or attack.uses("prepare") else {})
    users, count = train.users, round(options.share * len(train.users))
    if options.share and not count:
        raise ConfigError(f"attack.share={options.share:g} of {len(users)} clients is none of them. Raise it.")
    if attack.uses("poison") and not isinstance(train.loader(1, users[0]), Loader):
        raise ConfigError(f"{options.type} changes batches, which a loader of your own hides. Try sign_flip or noise.")
    check_fits(
        len(users) * ID_BYTES, f"Choosing the hostile among {len(users):,} clients", "Lower data.num_of_clients."
    )
    # A prefix of one order, so that a larger share keeps the smaller one's clients.
    places = numpy_generator(conf.seed, "attack").permutation(len(users))[:count]
    logger.info("Attack %s: %d of %d clients are hostile. summary.json names them.", options.type, count, len(users))
    return Adversary(attack, frozenset(users[place] for place in places.tolist()))


def check_defence(plan: RunPlan) -> None:
    rule = Rule.of(plan.conf)
    combine: Callable[..., object] = (
        weighted_mean if rule.strategy in MEANS else registry.aggregations[rule.strategy].combine
    )
    _check_arguments("server.aggregation_args", rule.strategy, functools.partial(combine, None), rule.arguments)
    for name, value in rule.arguments.items() if is_built_in(combine) else ():
        if value is not None and value <= 0:
            raise ConfigError(f"server.aggregation_args.{name} must be above 0, not {value}.")
    hook = _hook_without_rule(plan.server_class) if rule.holds_updates or rule.transforms else None
    if hook and not predates(3):
        raise ConfigError(
            f"{plan.server_class.__name__}.{hook} combines the uploads by itself, which bypasses "
            "server.aggregation_strategy, server.mixing and server.clip_norm. "
            f"Call super().{hook} there, or unset them."
        )
    if not rule.holds_updates:
        return
    cohort = plan.cohort
    if cohort < rule.fewest(cohort):
        raise ConfigError(
            f"{rule.strategy} needs {rule.fewest(cohort)} clients a round to withstand "
            f"{count_of(rule.hostile_share, cohort)} hostile ones, and there are {cohort}. "
            "Raise server.clients_per_round, or lower server.hostile_share."
        )
    tensors = named_tensors(plan.model)
    size = cohort * sum(max(tensors[name].nbytes, 4 * tensors[name].numel()) for name in Layout.of(plan.model).sent)
    if rule.takes_whole_updates:
        size *= COPIES
        check_fits(size, f"The rule {rule.strategy} on {cohort:,} updates", "Lower server.clients_per_round.")
    logger.info("The rule %s holds all %d updates of a round: up to %.3g MB.", rule.strategy, cohort, size / 1e6)


def _hook_without_rule(cls: type) -> str | None:
    """A user's `aggregation` or `aggregate` that neither hands over to the built-in one nor reads the rule's key."""
    for hook in ("aggregation", "aggregate"):
        method = getattr(cls, hook)
        hands_over = hook in names_in(method) or (hook == "aggregation" and "aggregate" in names_reached(cls, hook))
        if not (is_built_in(method) or hands_over or mentions(cls, "aggregation_strategy")):
            return hook
    return None


def _check_arguments(key: str, name: str, function: Callable[..., object], arguments: Tree) -> None:
    signature = inspect.signature(function)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise ConfigError(f"{key} does not suit {name}: {error}. It takes {known}.") from None
    for argument, value in arguments.items():
        declared = getattr(signature.parameters.get(argument), "annotation", None)
        kinds = set(typing.get_args(declared) or [declared])
        allowed = (*kinds, int) if float in kinds else tuple(kinds)
        if kinds <= {int, float, type(None)} and (type(value) not in allowed or not math.isfinite(value or 0)):
            raise ConfigError(f"{key}.{argument} must be a {'' if float in kinds else 'whole '}number, not {value!r}.")


def _classes(plan: RunPlan) -> dict[str, int]:
    """The number of classes of each task that has some."""
    tasks, spec = plan.objective.tasks, plan.spec
    if not all(spec.outputs[name][0] for name, task in tasks.items() if task.classifies):
        spec = targets.describe_data(plan.data, plan.batch, plan.objective, reads_all=True)
    return {
        name: spec.outputs[name][0] if task.classifies else 2
        for name, task in tasks.items()
        if task.classifies or task.kind in ("binary", "multilabel")
    }
