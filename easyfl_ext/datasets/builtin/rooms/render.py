"""Pictures of a room, with the geometry behind each pixel."""

from dataclasses import dataclass

import numpy as np

from easyfl_ext.datasets.builtin.rooms.camera import Cameras
from easyfl_ext.datasets.builtin.rooms.raycast import Hits, cast
from easyfl_ext.datasets.builtin.rooms.scene import Room

#: Up to this size a pixel averages four rays. Larger pictures look smooth with one.
_LARGEST_ANTIALIASED = 64


@dataclass(frozen=True)
class Views:
    """Images shaped (views, height, width), or (3, views, height, width) for `rgb` and `normal`.

    `depth` is z-depth in metres, `normal` is in the camera's frame, and `reshading` is the brightness of a white
    scene under a lamp on the camera. Window glass has the geometry of its wall, and is not `valid`.
    """

    rgb: np.ndarray
    depth: np.ndarray
    normal: np.ndarray
    reshading: np.ndarray
    label: np.ndarray
    valid: np.ndarray


def rays_per_side(size: int) -> int:
    return 2 * size if size <= _LARGEST_ANTIALIASED else size


def render(room: Room, cameras: Cameras, size: int) -> Views:
    resolution = rays_per_side(size)
    step = resolution // size
    rays = cameras.rays(resolution).reshape(3, -1)
    origins = cameras.position.repeat(resolution**2, axis=1)
    hits = cast(room, origins, rays)

    def as_images(values: np.ndarray) -> np.ndarray:
        return values.reshape(*values.shape[:-1], -1, resolution, resolution)

    def to_pixels(values: np.ndarray) -> np.ndarray:
        images = as_images(values)
        return np.stack([images[..., y::step, x::step] for y in range(step) for x in range(step)]).mean(0)

    ray_length = np.sqrt((rays * rays).sum(0))
    facing = -(hits.normal * rays).sum(0) / ray_length
    return Views(
        rgb=to_pixels(_shade(room, hits, origins + hits.distance * rays)),
        depth=to_pixels(hits.distance),
        normal=cameras.to_camera_frame(to_pixels(hits.normal)),
        reshading=to_pixels(np.minimum(1.5 * facing / (1 + 0.1 * (hits.distance * ray_length) ** 2), 1)),
        label=as_images(hits.label)[..., ::step, ::step],
        valid=to_pixels(hits.is_glass) < 0.5,
    )


def _shade(room: Room, hits: Hits, points: np.ndarray) -> np.ndarray:
    """Ambient light, and a lamp under the ceiling. Windows shine by themselves."""
    to_light = room.light[:, None] - points
    squared_distance = (to_light * to_light).sum(0)
    facing = np.maximum((hits.normal * to_light).sum(0), 0) / np.sqrt(squared_distance)
    # Ambient light that differs by direction keeps the corners between walls visible.
    ambient = room.style.ambient * (1 + 0.22 * np.abs(hits.normal[1]) - 0.2 * np.abs(hits.normal[0]))
    light = room.style.light_colour[:, None] * (ambient + 0.65 * facing / (1 + 0.05 * squared_distance))
    return np.minimum(hits.colour * np.where(hits.is_glass, np.float32(1), light), 1)
