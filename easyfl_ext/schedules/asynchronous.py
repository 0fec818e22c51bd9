"""The base of servers whose clients start and finish at their own times. The clock runs their rounds."""

from typing import Any, ClassVar

from omegaconf import DictConfig

from easyfl_ext.needs import Need
from easyfl_ext.server.base import BaseServer


class AsynchronousServer(BaseServer):
    """A server whose clients train without waiting for each other, on the simulated clock.

    A round is `server.clients_per_round` arrivals. After every `buffer_size` of them, `apply_update` gets the model
    moved by the mean of their weighted updates. An update's *staleness* is how many such steps its client has missed.
    """

    needs: ClassVar[Any] = {Need.ASYNCHRONY}
    #: Whether an update leads from the present model to the client's. Else it is the client's own change.
    mixes_models: ClassVar[bool] = False

    @classmethod
    def concurrency(cls, conf: DictConfig) -> int:
        """How many clients train at once."""
        return 2 * conf.server.clients_per_round

    @classmethod
    def buffer_size(cls, conf: DictConfig) -> int:
        """How many arrivals make a step of the global model. A round's last step takes what is left."""
        return conf.server.clients_per_round

    def staleness_weight(self, staleness: int) -> float:
        """What an update is multiplied by."""
        return 1.0
