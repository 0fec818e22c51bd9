"""Where the modules, classes and functions that stored pickles name are today. Paths are within the package."""

_PACKAGE = "easyfl_ext."
_READERS = ("image_files", "image_folder", "leaf", "taskonomy", "vision_files")
_ATTACKS = ("Backdoor", "InnerProduct", "LabelFlip", "LittleIsEnough", "Noise", "SignFlip")
#: A package's modules have moved with it, unless they are listed.
_MODULES = {
    "algorithms.sgdmf.accounting": "privacy.accounting",
    "client.batches": "training.batches",
    "client.schedule": "training.rates",
    "compat": "easyfl",
    "compression": "transforms",
    "coordinator.answers": "planning.answers",
    "coordinator.own_losses": "planning.own_losses",
    **{f"datasets.{name}": f"datasets.readers.{name}" for name in _READERS},
    **{f"datasets.{name}": f"datasets.builtin.{name}" for name in ("multi_fashion", "rooms", "synthetic", "vision")},
    "datasets.ratings": "algorithms.sgdmf.dataset",
    "datasets.readers.tox21": "datasets.readers.molecules",
    "datasets.table_dataset": "datasets.readers.table",
    "datasets.tables": "datasets.readers.table_files",
    "datasets.tables.files": "datasets.readers.table_files.reader",
    "formats": "version",
    "frozen": "weights.frozen",
    "hub": "datasets.hub",
    "ledger": "figures.ledger",
    "metrics": "figures.metrics",
    "models.weights": "weights",
    "nested": "tasks.nested",
    **dict.fromkeys(("reports.publish", "tools.reports.publish"), "tools.reports.reporting"),
    "scope": "tasks.scope",
    **dict.fromkeys(("sweeps.conduct", "tools.sweeps.conduct"), "tools.sweeps.runner"),
    "training.replay": "training.fast.replay",
    "training.schedule": "training.rates",
    "training.tracing": "training.fast.tracing",
    "transforms.adversary": "attacks.adversary",
    "using": "tools",
}
#: What has another name, or has not gone where its module did.
_NAMES = {
    "frozen.Recipe": "weights.frozen.FrozenReference",
    "algorithms.sgdmf.draws.Draws": "algorithms.sgdmf.draws.SecretDraws",
    "tasks.objective.get_losses": "tasks.mas_losses.get_losses",
    **{f"transforms.attacks.{name}": f"attacks.builtin.{name}" for name in _ATTACKS},
    "weights.load_script": "weights.named.load_script",
}


def present_module(module: str) -> str:
    path = module.removeprefix(_PACKAGE) if module.startswith(_PACKAGE) else ""
    moved = path
    while moved and moved not in _MODULES:
        moved = moved.rpartition(".")[0]
    return _PACKAGE + _MODULES[moved] + path.removeprefix(moved) if moved else module


def present_name(module: str, name: str) -> tuple[str, str]:
    """The module and the qualified name."""
    first, dot, rest = name.partition(".")
    if module.startswith(_PACKAGE) and (path := _NAMES.get(f"{module.removeprefix(_PACKAGE)}.{first}")):
        module, _, first = (_PACKAGE + path).rpartition(".")
        return module, first + dot + rest
    return present_module(module), name
