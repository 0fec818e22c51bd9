"""The semantic classes, and furniture made of boxes and spheres. Lengths are in metres, and y points up."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

Triple = tuple[float, float, float]


class Label(IntEnum):
    UNLABELLED = 0
    WALL = 1
    FLOOR = 2
    CEILING = 3
    RUG = 4
    DOOR = 5
    SOFA = 6
    BED = 7
    TABLE = 8
    CHAIR = 9
    WARDROBE = 10
    SIDEBOARD = 11
    SCREEN = 12
    PLANT = 13
    LAMP = 14
    BALL = 15


class Part(NamedTuple):
    """An axis-aligned box, or the sphere inside a cube. `material` names a colour of the building's palette."""

    label: Label
    material: str
    low: Triple
    high: Triple
    is_sphere: bool = False


@dataclass(frozen=True)
class Piece:
    """Parts that stand together."""

    parts: tuple[Part, ...]

    @cached_property
    def low(self) -> np.ndarray:
        return np.min([part.low for part in self.parts], axis=0).astype(np.float32)

    @cached_property
    def high(self) -> np.ndarray:
        return np.max([part.high for part in self.parts], axis=0).astype(np.float32)

    def overlaps(self, other: "Piece") -> bool:
        return bool(np.all((self.low < other.high) & (other.low < self.high)))

    def placed(self, x: float, z: float, quarter_turns: int, scale: float) -> "Piece":
        """This piece scaled, turned about its origin so that +z becomes +x, and moved to (x, z) on the floor."""
        corners = np.array([(part.low, part.high) for part in self.parts]) * scale
        for _ in range(quarter_turns):
            corners = corners[..., ::-1] * (1, 1, -1)
        corners += (x, 0, z)
        boxes = zip(self.parts, corners.min(1).tolist(), corners.max(1).tolist(), strict=True)
        return Piece(tuple(part._replace(low=tuple(low), high=tuple(high)) for part, low, high in boxes))


def _sphere(label: Label, material: str, centre: Triple, radius: float) -> Part:
    x, y, z = centre
    return Part(label, material, (x - radius, y - radius, z - radius), (x + radius, y + radius, z + radius), True)


def _legs(label: Label, xs: tuple[float, float], zs: tuple[float, float], height: float) -> list[Part]:
    return [Part(label, "wood", (x - 0.04, 0, z - 0.04), (x + 0.04, height, z + 0.04)) for x in xs for z in zs]


def _piece(*parts: Part) -> Piece:
    return Piece(parts)


# Each of these has its back to a wall at z = 0, and is centred on x = 0.
WALL_PIECES = (
    _piece(
        Part(Label.SOFA, "fabric", (-0.75, 0, 0.05), (0.75, 0.45, 0.9)),
        Part(Label.SOFA, "fabric", (-0.75, 0.45, 0.05), (0.75, 0.95, 0.3)),
        Part(Label.SOFA, "fabric", (-0.95, 0, 0.05), (-0.75, 0.68, 0.92)),
        Part(Label.SOFA, "fabric", (0.75, 0, 0.05), (0.95, 0.68, 0.92)),
    ),
    _piece(
        Part(Label.BED, "wood", (-0.7, 0, 0.02), (0.7, 1.0, 0.1)),
        Part(Label.BED, "linen", (-0.65, 0, 0.1), (0.65, 0.5, 0.65)),
        Part(Label.BED, "linen", (-0.45, 0.5, 0.12), (0.45, 0.64, 0.45)),
        Part(Label.BED, "blanket", (-0.68, 0, 0.65), (0.68, 0.53, 1.7)),
    ),
    _piece(
        Part(Label.WARDROBE, "wood", (-0.6, 0, 0.02), (0.6, 1.95, 0.55)),
        Part(Label.WARDROBE, "veneer", (-0.55, 0.1, 0.55), (-0.03, 1.88, 0.57)),
        Part(Label.WARDROBE, "veneer", (0.03, 0.1, 0.55), (0.55, 1.88, 0.57)),
    ),
    _piece(
        Part(Label.SIDEBOARD, "veneer", (-0.75, 0, 0.02), (0.75, 0.6, 0.55)),
        Part(Label.SCREEN, "black", (-0.15, 0.6, 0.2), (0.15, 0.7, 0.3)),
        Part(Label.SCREEN, "black", (-0.55, 0.7, 0.22), (0.55, 1.35, 0.3)),
    ),
    _piece(
        Part(Label.PLANT, "clay", (-0.2, 0, 0.3), (0.2, 0.45, 0.7)),
        _sphere(Label.PLANT, "leaves", (0, 0.8, 0.5), 0.42),
        _sphere(Label.PLANT, "leaves", (0.1, 1.27, 0.48), 0.28),
    ),
    _piece(
        Part(Label.SIDEBOARD, "veneer", (-0.45, 0, 0.02), (0.45, 0.85, 0.55)),
        Part(Label.LAMP, "black", (-0.05, 0.85, 0.25), (0.05, 1.05, 0.35)),
        _sphere(Label.LAMP, "lampshade", (0, 1.25, 0.3), 0.25),
    ),
    _piece(
        Part(Label.CHAIR, "blanket", (-0.3, 0.38, 0.2), (0.3, 0.5, 0.8)),
        Part(Label.CHAIR, "blanket", (-0.3, 0.5, 0.2), (0.3, 1.05, 0.3)),
        *_legs(Label.CHAIR, (-0.25, 0.25), (0.25, 0.75), 0.38),
    ),
)

# These stand free, around the origin, and stay below every camera.
FLOOR_PIECES = (
    _piece(
        Part(Label.TABLE, "wood", (-0.6, 0.52, -0.4), (0.6, 0.62, 0.4)),
        *_legs(Label.TABLE, (-0.52, 0.52), (-0.32, 0.32), 0.52),
    ),
    _piece(_sphere(Label.BALL, "plastic", (0, 0.35, 0), 0.35)),
)
