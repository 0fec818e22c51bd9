"""What a run's classes and config bring to the table of conflicts, beside what its features do."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.config.resolve import built_in_section
from easyfl_ext.conflicts import Setting, Trait, in_use
from easyfl_ext.datasets.federated import FederatedDataset
from easyfl_ext.inspection import overrides
from easyfl_ext.needs import Need, checked, needs_of
from easyfl_ext.planning.plan import RunPlan
from easyfl_ext.server.aggregation import settings_on_updates
from easyfl_ext.server.rules import MEANS
from easyfl_ext.training import task_weighting
from easyfl_ext.weights import has_batch_norm

_ON_UPDATES = {
    "codec": Setting.CODEC,
    "clipping": Setting.CLIPPING,
    "rule": Setting.ROBUST_RULE,
    "attack": Setting.UPDATE_ATTACK,
}


def of_config(conf: DictConfig, client_class: type, server_class: type, is_at_sites: bool) -> dict[Trait, str]:
    server, has_timeout = conf.server, conf.server.turn_timeout is not None
    settings = {
        Setting.SITES: is_at_sites,
        Setting.LATE_SITES: is_at_sites and has_timeout,
        Setting.SKIPPED_TIMEOUTS: has_timeout and server.on_client_error == "skip",
        Setting.ORDERED_SELECTION: not server.random_selection,
        Setting.STOP_SECONDS: conf.stop.seconds is not None,
        Setting.STOP_ON_FIGURE: conf.stop.target is not None or conf.stop.patience is not None,
        Setting.ATTACK: (attack := built_in_section(conf, "attack")) is not None and attack.type != "none",
        Setting.SOME_CLIENTS: (server.dropout_rate and "server.dropout_rate")
        or (server.on_client_error == "skip" and "server.on_client_error=skip"),
        **{_ON_UPDATES[kind]: key for key, kind in settings_on_updates(conf).items()},
    }
    traits = in_use(settings) | of_steps(conf.client)
    if server.aggregation_strategy not in MEANS:
        rule = registry.aggregations[server.aggregation_strategy]
        traits |= dict.fromkeys(rule.needs, f"server.aggregation_strategy={server.aggregation_strategy}")
    if (codec := conf.compression.upload) != "none":
        needs = checked(getattr(registry.codecs[codec], "needs", ()), codec)
        traits |= dict.fromkeys(needs, f"compression.upload={codec}")
    traits.update([*needs_of(client_class, "client", conf).items(), *needs_of(server_class, "server", conf).items()])
    return traits


def of_steps(client: Mapping[str, Any] | DictConfig) -> dict[Trait, str]:
    """Those of the section `client`."""
    optimizer = client["optimizer"]
    return in_use(
        {
            Setting.TASK_WEIGHTING: str(client["task_weighting"]) in task_weighting.METHODS,
            Setting.BALANCED_CLASSES: client.get("class_weights") == "balanced",
            Setting.ACCUMULATION: client["virtual_batch_multiplier"] > 1,
            Setting.CUSTOM_RATE: optimizer["lr_type"] == "custom",
            Setting.SPECIAL_OPTIMIZER: optimizer["type"] in ("LBFGS", "SparseAdam"),
        }
    )


def of_cohort(conf: DictConfig, clients: int) -> dict[Trait, str]:
    """Whether a round may go by fewer than so many clients."""
    keys = [key for key in ("clients_per_round", "min_sites") if (conf.server[key] or clients) < clients]
    return in_use({Setting.SOME_CLIENTS: keys and f"server.{keys[0]}={conf.server[keys[0]]}, of {clients} clients,"})


def of_plan(plan: RunPlan) -> dict[Trait, str]:
    """Those that take the data or the model to tell."""
    client, data = plan.client_class, type(plan.data.train)
    traits = in_use(
        {
            Setting.LOCAL_PARTS: client.local_keys(plan.model, plan.client_conf) and f"{client.__name__}.local_keys",
            Setting.FITTED_DATA: plan.data.is_fitted,
            Setting.BATCH_NORM: has_batch_norm(plan.model),
        }
    )
    if plan.sites is None and overrides(data, FederatedDataset, "loader"):
        traits[Need.OWN_BATCHES] = f"{data.__name__}.loader"
    return traits | of_cohort(plan.conf, len(plan.data.train.users))
