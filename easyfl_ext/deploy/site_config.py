"""A site's own config, and the run's config that it makes of that and the server's training keys."""

import logging
from dataclasses import dataclass, field
from typing import TypeVar, cast

from omegaconf import DictConfig

from easyfl_ext.config.checking import check_values, defaults_of, schema_of
from easyfl_ext.config.migration import migrated
from easyfl_ext.config.resolve import (
    CORE_KEYS,
    PASSED_ON,
    as_tree,
    full_schema,
    privacy_unit,
    read_layers,
    resolve,
    without_keys,
)
from easyfl_ext.config.schema import SiteConfig, option
from easyfl_ext.config.settings import escaped, flatten
from easyfl_ext.config.sources import Source, merge, nest
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.messages import MessageError
from easyfl_ext.training.numerics import allowed_cores
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

logger = logging.getLogger(__name__)
Options = TypeVar("Options")
#: Keys that server and site must have alike, so that a site which states another value cannot take part.
ALIKE = ("algorithm", "compression.upload", "compression.ratio")
#: Before format 3, the only training keys for which a site's own value held.
_ONCE_OWN = (
    *("data.train_test_split", "data.validation_split", "client.name", "client.mixins"),
    *("client.model_inputs", "client.output_item", "client.model_loss"),
)
#: A site runs one turn at a time, and the server does the rest.
AT_A_SITE: Tree = {
    "test_mode": "test_in_client",
    "execution": {"backend": "inline", "batched": False, "address": ""},
    "server": {"turn_timeout": None, "on_client_error": "raise", "client_share": None, "secure_aggregation": False},
    "stop": {"target": None, "patience": None, "metric": ""},
    "tracking": {"sinks": []},
}


@dataclass
class SiteOptions(SiteConfig):
    """The section `site`. docs/reference/sites.md says what its keys mean."""

    client: str = ""
    approval: str | None = option(None, choices=("auto", "manual"))
    members: list[str] = field(default_factory=list)
    shares_errors: bool = False
    shares_figures: bool = False
    request_limit_mb: float | None = option(None, above=0)


class SitePolicy:
    """What a site's own config states, which holds against the server's."""

    def __init__(self, source: Source) -> None:
        self._own = read_layers(source)
        self._section = self._own.pop("site", None) or {}
        self.options = read_section("site", SiteOptions, self._section)
        # `deploy local` passes on the keys that an earlier release left to a user's class.
        own = without_keys(self._own, self._own.get(PASSED_ON, ()))
        resolved = resolve(own)[0]
        privacy, self._stated = resolved.get("privacy"), _stated(own, as_tree(resolved))
        #: The (epsilon, delta) on which the site insists, over all its runs.
        self.budget = (privacy.epsilon, privacy.delta) if privacy and privacy.get("epsilon") else None
        self.has_public_statistics = bool(privacy and privacy.get("public_statistics"))
        if privacy and self.budget and (privacy.noise_seed is not None or own["privacy"].get("unit") == "client"):
            raise ConfigError(
                "privacy.epsilon in a site's config is a budget for each of its samples, under secret noise. "
                "Leave out privacy.unit and privacy.noise_seed."
            )

    def with_settings(self, settings: Tree) -> DictConfig:
        """The run's config at this site. A `MessageError` says what is wrong with the server's `settings`."""
        require_settable(settings)
        own, flat, sent = dict(self._own), flatten(self._own), flatten(settings)
        kept, limit = escaped(self._stated), {"site": {"min_count": self.options.min_count}}
        if predates(3):
            settings = migrated(settings, has_own_classes=True) | {key: own[key] for key in own if key == PASSED_ON}
            kept = nest({key: flat[key] for key in ("algorithm", *_ONCE_OWN) if key in flat})
            limit = limit if "min_count" in self._section else {}
        for key, value in flatten(kept).items():
            if key in ALIKE and value != sent.get(key):
                raise MessageError(f"this site runs {key}={value} alone")
        if "privacy" not in settings:
            own.pop("privacy", None)
            kept.pop("privacy", None)
        elif self.budget:
            kept = merge(kept, {"privacy": {"public_statistics": flat.get("privacy.public_statistics", False)}})
        try:
            taken = settings if predates(3) else _without_servers_keys(settings, own, kept)
            conf, warnings = resolve(own, taken, kept, limit, AT_A_SITE)
        except ConfigError as error:
            raise MessageError(str(error)) from None
        for warning in warnings:
            logger.debug(warning)
        if self.budget and not (privacy_unit(conf) == "sample" and conf.privacy.epsilon):
            raise MessageError(
                f"this site insists on privacy.unit=sample, with privacy.epsilon up to {self.budget[0]:g}"
            )
        # An algorithm's server half may be what refuses privacy, so a client half alone has not been checked.
        chosen = [key for key in ("name", "mixins") if conf.client[key] and f"client.{key}" not in flat]
        if self.budget and chosen:
            raise MessageError(f"a site with a privacy budget takes client.{chosen[0]} from its own config alone")
        conf.execution.threads = conf.execution.threads or allowed_cores()
        return conf

    def tells_figures(self, is_masked: bool) -> bool:
        """Figures of held-out rows have no noise, and without masks they are this site's own."""
        return self.options.shares_figures or (not self.budget and (is_masked or self.options.shares_updates))

    def for_clients(self) -> Tree:
        """The site's stated training keys as a client's config has them. They hold against every instruction too."""
        sections = {name: value for name, value in self._stated.items() if name == "seed" or name not in CORE_KEYS}
        sections.pop("privacy", None)
        return {} if predates(3) else sections | self._stated.get("client", {})

    def differences(self, settings: Tree) -> list[str]:
        sent = flatten(settings)
        return [f"{key}={value}" for key, value in flatten(self._stated).items() if sent.get(key, value) != value]


def _stated(own: Tree, resolved: Tree) -> Tree:
    """The keys of a site's config that a server could set too, but for its budget and the section `server`."""

    def picked(given: Tree, values: Tree) -> Tree:
        return {
            name: picked(given[name], value) if isinstance(value, dict) and isinstance(given[name], dict) else value
            for name, value in values.items()
            if name in given and (given[name] is not None or not isinstance(value, dict))
        }

    stated = split(picked(own, resolved))[0]
    stated.pop("server", None)
    for key in ("epsilon", "delta", "unit"):
        stated.get("privacy", {}).pop(key, None)
    if "local_epoch" in stated.get("client", {}):
        # A number of steps would take the place of the epochs.
        stated["client"].setdefault("local_steps", None)
    return stated


def require_settable(settings: Tree) -> None:
    if forbidden := flatten(split(settings)[1]):
        raise MessageError(f"it sets {', '.join(list(forbidden)[:5])}. A server sets no path, import or model source")


def read_section(name: str, kind: type[Options], given: object) -> Options:
    """A section of a party's own config that is no part of the run's."""
    schema, unknown = {name: schema_of(cast(type, kind))}, list[str]()
    options = check_values(merge(defaults_of(schema), {name: given}), schema, unknown)[name]
    if unknown:
        raise ConfigError(f"Unknown key {unknown[0]}. {suggest(unknown[0], flatten(schema))}")
    return kind(**options)


def _without_servers_keys(settings: Tree, own: Tree, kept: Tree) -> Tree:
    """A key that no schema has, and that the site's classes do not take, is for a class at the server alone."""
    unknown, refused = list[str](), list[str]()
    check_values(settings, full_schema(), unknown)
    for key in unknown:
        try:
            resolve(own, without_keys(settings, set(unknown) - {key}), kept, AT_A_SITE)
        except ConfigError:
            refused.append(key)
    return without_keys(settings, refused)
