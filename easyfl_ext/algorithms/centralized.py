"""No federation: one client holds everyone's training data. It is the figure that federated methods aim for."""

from dataclasses import replace

from omegaconf import DictConfig

from easyfl_ext.datasets import ID_BYTES, DataBundle, IndexedDataset, check_fits, consecutive_rows
from easyfl_ext.needs import Need
from easyfl_ext.registry import register_algorithm
from easyfl_ext.server import BaseServer


class CentralizedServer(BaseServer):
    needs = (Need.ALL_DATA, Need.POOLED_CLIENTS)
    on_device = self_contained = True

    @classmethod
    def arrange_data(cls, data: DataBundle, conf: DictConfig) -> DataBundle:
        """The data is pooled after the split, so the held-out samples are those of any other algorithm."""
        clients = len(data.train.users)
        check_fits(clients * ID_BYTES, f"Pooling {clients:,} clients", "Lower data.num_of_clients.")
        data, conf.server.clients_per_round = super().arrange_data(data, conf), 1
        pool = data.train.samples()
        return replace(data, train=IndexedDataset(pool, consecutive_rows({"all": len(pool)}), data.train.augment))


register_algorithm("centralized", server=CentralizedServer)
