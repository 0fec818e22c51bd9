"""`server.secure_aggregation`: what it brings to the table of conflicts, and its transport in a simulation."""

import re
from collections.abc import Callable

from omegaconf import DictConfig

from easyfl_ext import registry
from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.conflicts import Setting, Trait, in_use
from easyfl_ext.inspection import overrides
from easyfl_ext.planning.choices import class_in_use
from easyfl_ext.planning.plan import Feature, RunPlan
from easyfl_ext.planning.traits import of_cohort
from easyfl_ext.server.base import BaseServer
from easyfl_ext.sums.holders import FEWEST
from easyfl_ext.sums.transport import SummedSimulation
from easyfl_ext.tasks.nested import Batch
from easyfl_ext.transport.simulation import Simulation
from easyfl_ext.weights import has_batch_norm


class SecureAggregation(Feature):
    @classmethod
    def is_on(cls, conf: DictConfig, server_class: type[BaseServer]) -> bool:
        return conf.server.secure_aggregation is True

    def traits(self) -> dict[Trait, str]:
        conf, server_class = self.conf, class_in_use(registry.servers, self.conf)
        leaving_out = {
            f"{server_class.__name__}.get_test_clients": overrides(server_class, BaseServer, "get_test_clients"),
        }
        by_client = {
            "test_method=average": conf.test_method == "average",
            f"stop.metric={conf.stop.metric}": re.search(r"_(mean|std|worst10|lowest10|highest10)$", conf.stop.metric),
        }
        settings = {Setting.SOME_CLIENTS: leaving_out, Setting.FIGURES_BY_CLIENT: by_client}
        found = {setting: next((key for key in keys if keys[key]), "") for setting, keys in settings.items()}
        return in_use({Setting.MASKS: True, **found})

    def traits_of_roster(self, clients: int) -> dict[Trait, str]:
        few = clients < FEWEST and f"A run of {clients} client{'s' * (clients > 1)}"
        return in_use({Setting.FEW_CLIENTS: few}) | of_cohort(self.conf, clients)

    def traits_of_plan(self, plan: RunPlan) -> dict[Trait, str]:
        data, client = plan.data.train, plan.conf.client
        if traits := self.traits_of_roster(len(data.users)):
            return traits
        least = max(client.batch_size if client.drop_last else 1, 1 + has_batch_norm(plan.model))
        small = next((cid for cid in data.users if data.size(cid) < least), None)
        return in_use({Setting.SOME_CLIENTS: small is not None and f"Client '{small}', with too few samples to train,"})

    def outline(self) -> str:
        return "Secure aggregation: the server gets only sums over all clients"

    def simulation(self, runtime: ClientRuntime, batch: Batch | None, warn: Callable[[str], None]) -> Simulation:
        return SummedSimulation(self.plan, runtime, batch, warn)
