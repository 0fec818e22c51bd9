"""Registrations that installed packages offer through entry points."""

import logging
import sys
import threading
from importlib import metadata

from easyfl_ext import registry

logger = logging.getLogger(__name__)
GROUP = "easyfl_ext.plugins"
_lock = threading.RLock()
_waiting: list[metadata.EntryPoint] | None = None


def load_plugins() -> None:
    """Load each plug-in once. An entry point names a module that registers on import, or a function to call.

    Nothing calls this while easyfl_ext is being imported, so a plug-in may import all of it.
    """
    global _waiting
    with _lock:
        if _waiting is None:
            _waiting = sorted(metadata.entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value))
        # Taken off the list first, as a plug-in that reads a config comes back here.
        while entry := next((entry for entry in _waiting if not _is_being_imported(entry)), None):
            _waiting.remove(entry)
            _load(entry)


def _is_being_imported(entry: metadata.EntryPoint) -> bool:
    module = sys.modules.get(entry.value.partition(":")[0].strip())
    return bool(getattr(getattr(module, "__spec__", None), "_initializing", False))


def _load(entry: metadata.EntryPoint) -> None:
    """A plug-in adds names. It changes nothing that is registered already, and nothing at all if it fails."""
    name = f"'{entry.name}' ({entry.value}{f', from {entry.dist.name}' if entry.dist else ''})"
    before = [(entries, dict(entries.named), entries.unnamed) for entries in registry.ALL]
    try:
        loaded = entry.load()
        if callable(loaded):
            loaded()
    except (Exception, SystemExit) as error:
        logger.warning("The plug-in %s is broken and left out: %r. Mend or uninstall it.", name, error)
        for entries, named, unnamed in before:
            entries.named, entries.unnamed = named, unnamed
        return
    for entries, named, unnamed in before:
        for taken in (key for key in named if entries.named.get(key) is not named[key]):
            logger.warning("The plug-in %s cannot register the %s '%s': that name is taken.", name, entries.kind, taken)
        if entries.unnamed is not unnamed:
            logger.warning("The plug-in %s must register its %s by name, so it is left out.", name, entries.kind)
        entries.named, entries.unnamed = entries.named | named, unnamed
