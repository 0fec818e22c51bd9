"""All that a deployed server needs of the network."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Link(Protocol):
    """Carries requests to the sites, and their answers back. A site's name is the one that its certificate proves."""

    # What the next `ask` is for, such as "round 3: training". `deploy status` shows it at every party.
    # Without one, whom the server asks is secret.
    activity: str

    @property
    def sites(self) -> Sequence[str]:
        """All the federation's sites, in order, whether they are connected or not."""

    def ask(self, requests: Mapping[str, bytes], timeout: float | None, largest: int) -> dict[str, bytes]:
        """Deliver each site's request in parallel, and return the answers, by site.

        An answer is left out if it takes more than `timeout` seconds (None waits for ever), or has more than `largest`
        bytes. The link hides restarts, so a site may be given the same request more than once.
        """
