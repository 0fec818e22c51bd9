"""`server.secure_aggregation`: what it brings to the table of conflicts, and its transport in a simulation."""

from collections.abc import Callable

from omegaconf import DictConfig

from easyfl_ext.client.runtime import ClientRuntime
from easyfl_ext.conflicts import Setting, Trait, in_use
from easyfl_ext.planning.plan import Feature, RunPlan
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
        server = self.conf.server
        leaves_out = (server.dropout_rate > 0 and "server.dropout_rate") or (
            server.on_client_error == "skip" and "server.on_client_error=skip"
        )
        by_client = self.conf.test_method == "average"
        return in_use({Setting.MASKS: True, Setting.SOME_CLIENTS: leaves_out, Setting.FIGURES_BY_CLIENT: by_client})

    def traits_of_roster(self, clients: int) -> dict[Trait, str]:
        server = self.conf.server
        keys = [key for key in ("clients_per_round", "min_sites") if (server[key] or clients) < clients]
        leaves_out = keys and f"server.{keys[0]}={server[keys[0]]}, of {clients} clients,"
        few = clients < FEWEST and f"A run of {clients} client{'s' * (clients > 1)}"
        return in_use({Setting.FEW_CLIENTS: few, Setting.SOME_CLIENTS: leaves_out})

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
