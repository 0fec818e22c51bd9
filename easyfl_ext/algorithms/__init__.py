"""Built-in algorithms. Each registers itself on import, as a user's would."""

import importlib
import pkgutil

from easyfl_ext import registry

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

_FIRST_RELEASE = (
    *("centralized", "ditto", "fedadam", "fedavg", "fedavgm", "fedbn", "feddyn", "fednova", "fedper", "fedprox"),
    *("fedrep", "fedyogi", "local", "mas", "moon", "scaffold", "sgdmf"),
)
registry.giving_way += [entry for name, entry in registry.algorithms.named.items() if name not in _FIRST_RELEASE]
