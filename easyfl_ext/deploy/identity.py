"""Who a site is, by its certificate."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Identity:
    """The PEM files of a site's key and certificate, and of the authority that has signed all the sites'."""

    key: Path
    certificate: Path
    root: Path
    #: All the federation's sites, if the site has been told of them by someone other than the server.
    members: tuple[str, ...] = ()
