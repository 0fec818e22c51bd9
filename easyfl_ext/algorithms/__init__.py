"""Built-in algorithms. Each registers itself on import, as a user's would."""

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
