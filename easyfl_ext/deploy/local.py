"""The sites of `deploy local`: each plays one client of a simulation's config."""

import re
from pathlib import Path

from easyfl_ext.config.resolve import as_tree, resolve
from easyfl_ext.config.settings import escaped
from easyfl_ext.config.sources import Source, merge
from easyfl_ext.coordinator import checks
from easyfl_ext.deploy.server_keys import split
from easyfl_ext.errors import ConfigError
from easyfl_ext.planning.building import load_data, resolve_client_share
from easyfl_ext.seeding import preserved_streams
from easyfl_ext.training.numerics import allowed_cores, repeatable
from easyfl_ext.types import Tree
from easyfl_ext.version import predates

#: Each is a process that holds torch and the data.
MOST_SITES = 64
#: Other ids get a made-up name. These are the engine's own, or look like made-up ones.
_NAME = re.compile(r"(?!(server|authority|site-\d+)$)[A-Za-z][A-Za-z0-9_-]{0,63}")
_SERVERS_OWN = ("task_id", "server", "checkpoint", "stop", "tracking")


def local_sites(conf: Source) -> dict[str, Tree]:
    """Each site's name and its own config, in the order of the clients."""
    resolved = resolve(conf)[0]
    checks.refuse_at_sites(resolved)
    given = as_tree(resolved)
    with repeatable(1, "cpu"), preserved_streams():
        clients = load_data(resolved)[0].train.users
    if len(clients) > MOST_SITES:
        raise ConfigError(
            f"The data has {len(clients):,} clients, and each would be a process. Have at most {MOST_SITES}, "
            "as with data.num_of_clients=3."
        )
    resolve_client_share(resolved, len(clients))
    own = {name: value for name, value in split(given)[1].items() if name not in _SERVERS_OWN}
    # As many threads as a simulation's turn has, since they change the rounding.
    threads = max(1, allowed_cores() // min(resolved.server.clients_per_round, len(clients)))
    settled: Tree = {
        "algorithm": given["algorithm"],
        **{kind: {key: given[kind][key] for key in ("name", "mixins")} for kind in ("client", "server")},
        "data": {key: as_tree(resolved)["data"][key] for key in ("root", "partition_file")},
        "execution": {"threads": resolved.execution.threads or threads},
    }
    if predates(3):
        # The run began without masks, and whoever resumes it speaks for all its sites.
        settled["site"] = {"shares_updates": True}
    if "privacy" in own:
        # The budget is the run's, and not one on which each site insists.
        settled["privacy"] = {"epsilon": None}
    if resolved.init_from and (source := Path(str(resolved.init_from)).expanduser()).exists():
        settled["init_from"] = escaped(str(source.absolute()))
    return {
        cid if _NAME.fullmatch(cid) else f"site-{place}": merge(
            own, settled, {"site": {"client": escaped(cid), "shares_errors": True}}
        )
        for place, cid in enumerate(clients, 1)
    }
