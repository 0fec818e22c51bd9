"""Checks a run's aggregation rule against its arguments, its cohort and the memory."""

import functools
import inspect
import logging
import math
import typing
from collections.abc import Callable

from easyfl_ext import registry
from easyfl_ext.datasets.memory import check_fits
from easyfl_ext.errors import ConfigError
from easyfl_ext.inspection import is_built_in
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.server.aggregation import Rule
from easyfl_ext.server.rules import MEANS, count_of, weighted_mean
from easyfl_ext.types import Tree
from easyfl_ext.weights import Layout, named_tensors

logger = logging.getLogger(__name__)
#: A rule holds the updates, a copy as one matrix, and about as much again while it sorts or mixes.
COPIES = 3


def check_defence(plan: RunPlan) -> None:
    rule = Rule.of(plan.conf)
    combine: Callable[..., object] = (
        weighted_mean if rule.strategy in MEANS else registry.aggregations[rule.strategy].combine
    )
    check_arguments("server.aggregation_args", rule.strategy, functools.partial(combine, None), rule.arguments)
    for name, value in rule.arguments.items() if is_built_in(combine) else ():
        if value is not None and value <= 0:
            raise ConfigError(f"server.aggregation_args.{name} must be above 0, not {value}.")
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


def check_arguments(key: str, name: str, function: Callable[..., object], arguments: Tree) -> None:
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
