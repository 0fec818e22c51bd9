"""Whether a site may take part in a run at all: with which others, and with or without masks."""

import json
from collections.abc import Collection
from pathlib import Path

from omegaconf import DictConfig

from easyfl_ext.config.resolve import privacy_unit
from easyfl_ext.config.settings import flatten
from easyfl_ext.deploy.identity import Identity
from easyfl_ext.deploy.protocol import Declined, Terms, printable
from easyfl_ext.deploy.site_config import SitePolicy
from easyfl_ext.storage.files import write_atomically
from easyfl_ext.sums.holders import FEWEST
from easyfl_ext.types import Tree

#: The server chooses a run's budget. Beyond this one, its noise is no reason to send a single update.
WEAKEST_EPSILON, WEAKEST_DELTA = 10.0, 1e-3
#: The keys of a client in which a site may differ from the others under masks. They do not scale its update.
_MAY_DIFFER = ("seed", "batch_size", "test_batch_size", "name", "mixins", "model_inputs", "output_item", "model_loss")


def check_single_updates(policy: SitePolicy, conf: DictConfig) -> None:
    """For a run without masks."""
    if policy.options.shares_updates or policy.budget:
        return
    privacy = conf.privacy if privacy_unit(conf) == "sample" else None
    if not (privacy and privacy.epsilon and privacy.epsilon <= WEAKEST_EPSILON and privacy.delta <= WEAKEST_DELTA):
        noise = f", under a budget beyond epsilon {WEAKEST_EPSILON:g} or delta {WEAKEST_DELTA:g}" * bool(privacy)
        raise Declined(
            f"without masks the server would see this site's own update{noise}. "
            "To consent, set site.shares_updates=true in the site's config"
        )


def check_single_statistics(policy: SitePolicy) -> None:
    """For a run without masks on a table. Its statistics have no noise, however private the run is."""
    if not (policy.options.shares_updates or policy.has_public_statistics):
        raise Declined(
            "without masks the server would see the means and deviations of this site's columns. To consent, set "
            "site.shares_updates=true in the site's config, or privacy.public_statistics=true in its budget"
        )


def check_steps_alike(policy: SitePolicy, sent: Tree, varied: Collection[str] = ()) -> None:
    """For a run with masks. Were one site to keep its own rate, a server could set the others' to next to nothing."""
    asked = flatten(sent)
    for key, value in flatten(policy.for_clients()).items():
        if key not in (*_MAY_DIFFER, *varied) and asked.get(key, value) != value and not policy.options.shares_updates:
            raise Declined(
                f"the site's config has {key}={value}, and a sum over sites that train unlike each other may show one "
                "of them alone. Give the server that value too, or set site.shares_updates=true in the site's config"
            )


def check_roster(site: str, policy: SitePolicy, identity: Identity | None, terms: Terms, home: Path) -> Identity:
    """Before a run's keys are made. Two runs whose sites differ by one would give that one away."""
    if identity is None:
        raise Declined("the site has no certificate, and so cannot agree on masks")
    roster, file = sorted(terms.sites), home / "members.json"
    if len(set(roster)) < max(len(roster), FEWEST) or site not in roster or "server" in roster:
        raise Declined(f"a masked sum needs {FEWEST} or more different sites, with this one among them")
    if not (members := policy.options.members or identity.members):
        # A kit that lists no sites leaves the site to go by the first run that it joins.
        members = json.loads(file.read_bytes()) if file.exists() else roster
        if terms.keys and not file.exists():
            write_atomically(file, json.dumps(roster).encode())
    if sorted(members) != roster:
        raise Declined(
            f"the run's sites are {printable(', '.join(roster))}, and the site knows the federation as "
            f"{', '.join(sorted(members))}. If that has changed, give the site its new kit.yaml, or set site.members"
        )
    return identity
