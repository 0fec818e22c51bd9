"""Which clients have a term for each slot. A sum of one term would be that client's own, and is never taken."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from easyfl_ext.sums.fixed_point import Slot, slot_of

#: The fewest clients of a run. Of two, each could take its own part from the sum.
FEWEST = 3
#: The first part of the path of a slot without values, which tells by its holders alone.
FLAG = "flag"


@dataclass(frozen=True)
class Holders:
    #: By a slot's text, a 1 or a 0 for each client.
    table: dict[str, str]

    @classmethod
    def of(cls, holdings: Sequence[Collection[str]]) -> "Holders":
        """`holdings` has the texts of each client's slots."""
        sets, texts = list(map(set, holdings)), dict.fromkeys(text for held in holdings for text in held)
        return cls({text: "".join("01"[text in held] for held in sets) for text in texts})

    def held_by(self, place: int) -> set[str]:
        return {text for text, marks in self.table.items() if marks[place : place + 1] == "1"}

    @cached_property
    def counts(self) -> dict[Slot, int]:
        return {slot_of(text): marks.count("1") for text, marks in self.table.items()}

    @cached_property
    def lone(self) -> list[Slot]:
        return [slot for slot, count in self.counts.items() if count == 1 and slot.path[0] != FLAG]

    @cached_property
    def summed(self) -> list[Slot]:
        # A lone task's `train/loss/x` would follow from `train/loss` and the other tasks' losses.
        figures = (slot.path for slot in self.lone if slot.path[-1] == "mean" and len(slot.path) == 3)
        totals = {(part, str(tag).rpartition("/")[0], "mean") for part, tag, _ in figures}
        shared = (slot for slot, count in self.counts.items() if count > 1)
        return [slot for slot in shared if slot.path[0] != FLAG and slot.path not in totals]

    def flags(self, name: str) -> dict[tuple[str | int, ...], int]:
        """How many clients have raised each flag of this name, by the rest of its path."""
        return {slot.path[2:]: count for slot, count in self.counts.items() if slot.path[:2] == (FLAG, name)}
