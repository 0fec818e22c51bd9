"""Where rays first meet a room, and what they find there. Vectors are shaped (3, rays).

It is all element-wise numpy, so no result depends on the number of threads.
"""

from dataclasses import dataclass

import numpy as np

from easyfl_ext.datasets.builtin.rooms.furniture import Part
from easyfl_ext.datasets.builtin.rooms.scene import FACE_AXES, TEXELS, Room


@dataclass(frozen=True)
class Hits:
    """For each ray: the distance in ray lengths, and the surface there."""

    distance: np.ndarray
    normal: np.ndarray
    colour: np.ndarray
    label: np.ndarray
    is_glass: np.ndarray


def cast(room: Room, origins: np.ndarray, rays: np.ndarray) -> Hits:
    """Follow rays that start inside the room and outside its furniture."""
    inverse = 1 / np.where(rays == 0, np.float32(1e-12), rays)
    hits = _hit_faces(room, origins, rays, inverse)
    for piece in room.pieces:
        # Few rays come near any one piece, so only those meet its parts.
        near = np.flatnonzero(_enter_box(piece.low, piece.high, origins, inverse)[0] < hits.distance)
        if not len(near):
            continue
        nearby = origins.take(near, 1), rays.take(near, 1), inverse.take(near, 1)
        for part in piece.parts:
            _hit_part(part, room.style.palette[part.material], hits, near, *nearby)
    return hits


def _hit_faces(room: Room, origins: np.ndarray, rays: np.ndarray, inverse: np.ndarray) -> Hits:
    size, ascending = room.size[:, None], inverse > 0
    exits = (size * ascending - origins) * inverse
    distance = exits.min(0)
    on_axis = _first_match(exits, distance)
    face = (on_axis * (np.array([[0], [2], [4]], np.uint8) + ascending)).sum(0, dtype=np.int32)
    cell = ((origins + distance * rays) * (TEXELS / size)).astype(np.int32).clip(0, TEXELS - 1)
    u, v = (cell.take(axes.take(face) * len(face) + np.arange(len(face))) for axes in FACE_AXES.T)
    texel = (face * TEXELS + u) * TEXELS + v
    faces = room.faces
    colour = faces.colour.reshape(3, -1).take(texel, 1)
    return Hits(distance, -np.sign(inverse) * on_axis, colour, faces.label.take(texel), faces.is_glass.take(texel))


def _hit_part(
    part: Part,
    colour: np.ndarray,
    hits: Hits,
    rows: np.ndarray,
    origins: np.ndarray,
    rays: np.ndarray,
    inverse: np.ndarray,
) -> None:
    """Record the part in those `rows` of `hits` where it is the nearest thing so far."""
    low, high = np.array([part.low, part.high], np.float32)
    if part.is_sphere:
        radius, from_centre = (high[0] - low[0]) / 2, origins - (low + high)[:, None] / 2
        distance = _enter_sphere(radius, from_centre, rays)
        won = np.flatnonzero(distance < hits.distance[rows])
        normal = (from_centre.take(won, 1) + distance[won] * rays.take(won, 1)) / radius
    else:
        distance, entries = _enter_box(low, high, origins, inverse)
        won = np.flatnonzero(distance < hits.distance[rows])
        normal = -np.sign(inverse.take(won, 1)) * _first_match(entries.take(won, 1), distance[won])
    rows = rows[won]
    hits.distance[rows], hits.label[rows], hits.is_glass[rows] = distance[won], part.label, False
    hits.normal[:, rows], hits.colour[:, rows] = normal, colour[:, None]


def _enter_box(
    low: np.ndarray, high: np.ndarray, origins: np.ndarray, inverse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The distance to a box (infinite for a miss, negative from inside), and to its nearer plane on each axis."""
    to_low, to_high = (low[:, None] - origins) * inverse, (high[:, None] - origins) * inverse
    entries = np.minimum(to_low, to_high)
    enter, leave = entries.max(0), np.maximum(to_low, to_high).min(0)
    return np.where((enter < leave) & (leave > 0), enter, np.float32(np.inf)), entries


def _enter_sphere(radius: float, from_centre: np.ndarray, rays: np.ndarray) -> np.ndarray:
    squared_length, along = (rays * rays).sum(0), (from_centre * rays).sum(0)
    discriminant = along**2 - squared_length * ((from_centre * from_centre).sum(0) - radius**2)
    distance = (-along - np.sqrt(np.maximum(discriminant, 0))) / squared_length
    return np.where((discriminant > 0) & (distance > 0), distance, np.float32(np.inf))


def _first_match(by_axis: np.ndarray, value: np.ndarray) -> np.ndarray:
    """One-hot over the axes: the first that holds `value`, so that a ray into an edge still gets one face."""
    x, y = by_axis[0] == value, by_axis[1] == value
    return np.stack([x, y & ~x, ~(x | y)])
