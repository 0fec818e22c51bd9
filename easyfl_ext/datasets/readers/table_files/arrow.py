"""pyarrow is an extra, so it is imported when a table is first read."""

from typing import Any

from easyfl_ext.errors import import_extra


class _LazyModule:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Introspection (inspect, pickle) must work without the extra.
            raise AttributeError(name)
        return getattr(import_extra(self._module, "tables"), name)


pa = _LazyModule("pyarrow")
pc = _LazyModule("pyarrow.compute")
pa_parquet = _LazyModule("pyarrow.parquet")


def release_memory() -> None:
    """Arrow's allocator otherwise keeps freed pages for the rest of the run."""
    pa.default_memory_pool().release_unused()
