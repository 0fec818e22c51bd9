"""What a run records of the user's own code, by which a sweep and a report tell it from an edited version."""

from typing import TYPE_CHECKING

from easyfl_ext.types import Tree

if TYPE_CHECKING:
    from easyfl_ext.coordinator.assembly import Assembly


def code_record(assembly: "Assembly") -> Tree:
    return {}
