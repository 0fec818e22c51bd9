"""A site's own config, and the run's config that it makes of that and the server's training keys."""

import logging
from dataclasses import dataclass

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.checking import check_values, defaults_of, schema_of
from easyfl_ext.config.resolve import full_schema, privacy_unit, read_layers, resolve
from easyfl_ext.config.schema import option
from easyfl_ext.config.settings import flatten
from easyfl_ext.config.sources import Source, merge, nest
from easyfl_ext.coordinator.choices import class_in_use
from easyfl_ext.deploy.settable import split
from easyfl_ext.errors import ConfigError, suggest
from easyfl_ext.inspection import is_built_in
from easyfl_ext.messages import MessageError
from easyfl_ext.training.numerics import allowed_cores
from easyfl_ext.types import Tree

logger = logging.getLogger(__name__)
#: Training keys that depend on a site's data or code. Where its config sets one, that holds.
OWN_FIRST = (
    *("data.train_test_split", "data.validation_split", "client.name", "client.mixins"),
    *("client.model_inputs", "client.output_item", "client.model_loss"),
)
#: A site runs one turn at a time, and the server does the rest.
AT_A_SITE: Tree = {
    "test_mode": "test_in_client",
    "execution": {"backend": "inline", "batched": False, "address": ""},
    "server": {"turn_timeout": None, "on_client_error": "raise", "client_share": None},
    "stop": {"target": None, "patience": None, "metric": ""},
    "tracking": {"sinks": []},
}


@dataclass
class SiteOptions:
    """The section `site`. docs/reference/sites.md says what its keys mean."""

    client: str = ""
    shares_errors: bool = False
    shares_figures: bool = False
    request_limit_mb: float | None = option(None, above=0)


class SiteConfig:
    def __init__(self, source: Source) -> None:
        self._own = own = read_layers(source)
        self.options = _read_options(own.pop("site", None) or {})
        privacy = resolve(own)[0].get("privacy")
        #: The (epsilon, delta) on which the site insists, over all its runs.
        self.budget = (privacy.epsilon, privacy.delta) if privacy and privacy.get("epsilon") else None
        if privacy and self.budget and (privacy.noise_seed is not None or own["privacy"].get("unit") == "client"):
            raise ConfigError(
                "privacy.epsilon in a site's config is a budget for each of its samples, under secret noise. "
                "Leave out privacy.unit and privacy.noise_seed."
            )

    def with_settings(self, settings: Tree) -> DictConfig:
        """The run's config at this site. A `MessageError` says what is wrong with the server's `settings`."""
        require_settable(settings)
        own, flat = dict(self._own), flatten(self._own)
        if flat.get("algorithm") and flat["algorithm"] != settings.get("algorithm"):
            raise MessageError(f"this site runs algorithm={flat['algorithm']} alone")
        if "privacy" not in settings:
            own.pop("privacy", None)
        kept = {key: flat[key] for key in OWN_FIRST if key in flat}
        if self.budget and "privacy" in settings:
            kept["privacy.public_statistics"] = flat.get("privacy.public_statistics", False)
        try:
            conf, warnings = resolve(own, _known(settings, full_schema()), nest(kept), AT_A_SITE)
            # Keys that no schema has are for a user's own classes, which may be the server's alone.
            if not all(is_built_in(class_in_use(entries, conf)) for entries in (registry.clients, registry.servers)):
                conf, warnings = resolve(own, settings, nest(kept), AT_A_SITE)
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


def require_settable(settings: Tree) -> None:
    if forbidden := flatten(split(settings)[1]):
        raise MessageError(f"it sets {', '.join(list(forbidden)[:5])}. A server sets no path, import or model source")


def _read_options(given: object) -> SiteOptions:
    schema, unknown = {"site": schema_of(SiteOptions)}, list[str]()
    options = check_values(merge(defaults_of(schema), {"site": given}), schema, unknown)["site"]
    if unknown:
        raise ConfigError(f"Unknown key {unknown[0]}. {suggest(unknown[0], flatten(schema))}")
    return SiteOptions(**options)


def _known(settings: Tree, schema: Tree) -> Tree:
    return {
        name: _known(value, schema[name]) if isinstance(value, dict) and isinstance(schema[name], dict) else value
        for name, value in settings.items()
        if name in schema
    }
