"""Built-in algorithms. Each registers itself on import, as a user's would."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
