"""Built-in algorithms. Each registers itself on import, as a user's would."""

from easyfl_ext import registry
from easyfl_ext.algorithms import (  # noqa: F401
    centralized,
    ditto,
    fedavg,
    fedavgm,
    fedbn,
    feddyn,
    fedexlora,
    fednova,
    fedopt,
    fedper,
    fedprox,
    fedrep,
    ffalora,
    local,
    mas,
    moon,
    scaffold,
    sgdmf,
)

_FIRST_RELEASE = (
    *("centralized", "ditto", "fedadam", "fedavg", "fedavgm", "fedbn", "feddyn", "fednova", "fedper", "fedprox"),
    *("fedrep", "fedyogi", "local", "mas", "moon", "scaffold", "sgdmf"),
)
registry.giving_way += [entry for name, entry in registry.algorithms.named.items() if name not in _FIRST_RELEASE]
