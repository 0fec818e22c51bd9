"""Modules under the paths that an earlier release gave them. Programs import those, and stored pickles name them."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

_READERS = ("image_files", "image_folder", "leaf", "taskonomy", "vision_files")
#: Old path -> present one, within the package. A package's modules have moved with it, unless they are listed.
MOVED = {
    **{f"cli.{name}": "cli.commands" for name in ("look", "study", "train", "use")},
    "algorithms.sgdmf.accounting": "privacy.accounting",
    "client.batching": "client.stacking",
    "client.schedule": "training.rates",
    "compression": "transforms",
    "datasets.ratings": "algorithms.sgdmf.dataset",
    "datasets.table_dataset": "datasets.readers.table",
    "datasets.tables": "datasets.readers.table_files",
    **{f"datasets.{name}": f"datasets.readers.{name}" for name in _READERS},
    **{f"datasets.{name}": f"datasets.builtin.{name}" for name in ("multi_fashion", "rooms", "synthetic", "vision")},
    **{f"datasets.{name}": "datasets.readers.files" for name in ("compressed", "folders", "json_file")},
    "execution": "transport",
    "models.weights": "weights",
    "reports": "tools.reports",
    "sweeps": "tools.sweeps",
    "tracking.text": "tracking.console",
    "training.schedule": "training.rates",
    "using": "tools",
    "using.finished": "tools.saved_models",
}


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if f"{name}.".startswith(f"easyfl_ext.{old}.") and find_spec(present := name.replace(old, new, 1)):
                return ModuleSpec(name, self, loader_state=present)
        return None

    def exec_module(self, module: ModuleType) -> None:
        # The very same module, so that its classes and registrations exist once.
        sys.modules[module.__name__] = importlib.import_module(getattr(module.__spec__, "loader_state", ""))


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _Finder())
    for old, new in MOVED.items():
        parent, _, name = f"easyfl_ext.{old}".rpartition(".")
        if parent in sys.modules:
            module = sys.modules[f"easyfl_ext.{old}"] = importlib.import_module(f"easyfl_ext.{new}")
            setattr(sys.modules[parent], name, module)
