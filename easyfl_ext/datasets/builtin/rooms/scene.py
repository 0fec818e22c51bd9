"""A furnished room: a box from the origin to `size`, whose six faces carry painted textures."""

from dataclasses import dataclass

import numpy as np

from easyfl_ext.datasets.builtin.rooms.furniture import FLOOR_PIECES, WALL_PIECES, Label, Piece
from easyfl_ext.datasets.builtin.rooms.style import Style, draw_colour

TEXELS = 128
#: Face 2 * axis lies at 0 on that axis, and face 2 * axis + 1 opposite. Its texture spans these two axes.
FACE_AXES = np.array([(2, 1), (2, 1), (0, 2), (0, 2), (0, 1), (0, 1)])
FLOOR, CEILING = 2, 3
_QUARTER_TURNS_BY_WALL = {4: 0, 0: 1, 5: 2, 1: 3}

Span = tuple[float, float]


class Faces:
    """The colour and the class of every texel of the walls, floor and ceiling, and whether it is window glass."""

    def __init__(self, size: np.ndarray) -> None:
        self.size = size
        self.colour = np.zeros((3, 6, TEXELS, TEXELS), np.float32)
        self.label = np.zeros((6, TEXELS, TEXELS), np.uint8)
        self.is_glass = np.zeros((6, TEXELS, TEXELS), bool)

    def coordinates(self, face: int) -> tuple[np.ndarray, np.ndarray]:
        """The texels' positions along the face's two axes, as a column and a row."""
        u, v = self.size[FACE_AXES[face], None] * (np.arange(TEXELS, dtype=np.float32) + 0.5) / TEXELS
        return u[:, None], v[None, :]

    def paint(
        self, face: int, colour: np.ndarray, label: Label, u: Span = (0, 99), v: Span = (0, 99), is_glass: bool = False
    ) -> None:
        """Cover a rectangle, by default the whole face."""
        us, vs = self.coordinates(face)
        area = (face, slice(*np.searchsorted(us[:, 0], u)), slice(*np.searchsorted(vs[0], v)))
        self.colour[(slice(None), *area)] = colour[:, None, None]
        self.label[area], self.is_glass[area] = label, is_glass


@dataclass(frozen=True)
class Room:
    style: Style
    size: np.ndarray
    faces: Faces
    pieces: list[Piece]
    light: np.ndarray


def draw_room(style: Style, rng: np.random.Generator) -> Room:
    width, length = style.room_length * rng.uniform(0.9, 1.15, 2)
    size = np.array([width, style.ceiling_height, length], np.float32)
    faces = Faces(size)
    _paint_floor(faces, style, rng)
    faces.paint(CEILING, style.palette["ceiling"], Label.CEILING)
    pieces = _furnish_walls(faces, style, rng)
    for piece in FLOOR_PIECES:
        pieces += _find_place(piece, pieces, size, rng)
    for piece in pieces:
        _paint_shadow(faces, piece)
    light = size * (rng.uniform(0.3, 0.7), 0.8, rng.uniform(0.3, 0.7))
    return Room(style, size, faces, pieces, light.astype(np.float32))


def _paint_floor(faces: Faces, style: Style, rng: np.random.Generator) -> None:
    faces.paint(FLOOR, style.palette["floor"], Label.FLOOR)
    column, row = ((position / style.floor_pitch).astype(int) for position in faces.coordinates(FLOOR))
    if style.tiled_floor:
        faces.colour[:, FLOOR] *= 0.85 + 0.3 * ((column + row) % 2)
    else:
        faces.colour[:, FLOOR] *= rng.uniform(0.85, 1.15, column.max() + 1)[column]
    x, _, z = faces.size / 2
    half_x, half_z = rng.uniform(0.8, 1.3, 2)
    faces.paint(FLOOR, style.palette["rug"], Label.RUG, (x - half_x, x + half_x), (z - half_z, z + half_z))


def _furnish_walls(faces: Faces, style: Style, rng: np.random.Generator) -> list[Piece]:
    """Fill two places on each wall: one with the door, the others with furniture under a window or a picture."""
    contents = iter(rng.permutation(len(WALL_PIECES) + 1))
    pieces = []
    for wall, quarter_turns in _QUARTER_TURNS_BY_WALL.items():
        faces.paint(wall, style.palette["wall"], Label.WALL)
        stripe = (faces.coordinates(wall)[0] // style.stripe_width) % 2
        faces.colour[:, wall] *= 1 - style.stripe_contrast * stripe
        faces.paint(wall, style.palette["linen"], Label.WALL, v=(0, 0.1))
        for share in (0.3, 0.7):
            along = faces.size[FACE_AXES[wall, 0]] * (share + rng.uniform(-0.03, 0.03))
            content = next(contents)
            if content == len(WALL_PIECES):
                faces.paint(wall, style.palette["door"], Label.DOOR, (along - 0.45, along + 0.45), (0, 2.05))
                continue
            across = faces.size[wall // 2] * (wall % 2)
            x, z = (across, along) if wall // 2 == 0 else (along, across)
            pieces.append(WALL_PIECES[content].placed(x, z, quarter_turns, rng.uniform(0.85, 1.1)))
            if pieces[-1].high[1] < 1.6:
                _decorate(faces, wall, along, style, rng)
    return pieces


def _decorate(faces: Faces, wall: int, along: float, style: Style, rng: np.random.Generator) -> None:
    """Paint a framed window or picture."""
    is_window = rng.random() < 0.5
    half, bottom, top = (rng.uniform(0.45, 0.7), 1.05, 2.15) if is_window else (rng.uniform(0.3, 0.5), 1.4, 2.0)
    frame = style.palette["linen" if is_window else "wood"]
    inside = style.palette["sky"] if is_window else draw_colour(rng, (0, 1), (0.4, 0.8), (0.5, 0.9))
    for colour, inset, is_glass in ((frame, 0, False), (inside, 0.08, is_window)):
        u, v = (along - half + inset, along + half - inset), (bottom + inset, top - inset)
        faces.paint(wall, colour, Label.UNLABELLED, u, v, is_glass)


def _find_place(piece: Piece, others: list[Piece], size: np.ndarray, rng: np.random.Generator) -> list[Piece]:
    """The piece on free floor, as near the middle as a few tries find. Nothing in a room that is too full."""
    for spread in np.linspace(0.08, 0.3, 12):
        x, z = size[[0, 2]] * (0.5 + rng.uniform(-spread, spread, 2))
        placed = piece.placed(x, z, int(rng.integers(2)), rng.uniform(0.85, 1.1))
        if not any(placed.overlaps(other) for other in others):
            return [placed]
    return []


def _paint_shadow(faces: Faces, piece: Piece) -> None:
    """Darken the floor under and around a piece: much of the look of traced shadows, at none of the cost."""
    x, z = faces.coordinates(FLOOR)
    low, high = piece.low, piece.high
    outside = np.hypot(x - x.clip(low[0], high[0]), z - z.clip(low[2], high[2]))
    faces.colour[:, FLOOR] *= 0.65 + 0.35 * np.minimum(outside / 0.3, 1)
