"""Pinhole cameras that stand in a room and look across it."""

from dataclasses import dataclass

import numpy as np

#: The tangent of half the field of view, which is 70 degrees both ways.
HALF_VIEW = 0.7
POSE_NUMBERS = 5


@dataclass(frozen=True)
class Cameras:
    """Positions, and unit vectors along each camera's own axes, in the room's frame. Each is shaped (3, views)."""

    position: np.ndarray
    right: np.ndarray
    up: np.ndarray
    forward: np.ndarray

    def rays(self, resolution: int) -> np.ndarray:
        """The ray through each pixel, (3, views, height, width), scaled so that distance along it is z-depth."""
        steps = HALF_VIEW * ((2 * np.arange(resolution, dtype=np.float32) + 1) / resolution - 1)
        right, up, forward = (axis[..., None, None] for axis in (self.right, self.up, self.forward))
        return forward + right * steps - up * steps[:, None]

    def to_camera_frame(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors, (3, views, height, width), with x to the right, y up and z toward the viewer."""
        return np.stack([(vectors * axis[..., None, None]).sum(0) for axis in (self.right, self.up, -self.forward)])


def place_cameras(room_size: np.ndarray, poses: np.ndarray) -> Cameras:
    """A camera for each row of `poses`, which holds `POSE_NUMBERS` numbers between 0 and 1."""
    bearing, distance, height, turn, tilt = poses.T
    bearing = 2 * np.pi * bearing
    # The margin keeps cameras clear of the tall furniture along the walls.
    reach = (room_size[[0, 2], None] / 2 - 1.1) * (0.5 + 0.5 * distance)
    x, z = room_size[[0, 2], None] / 2 - reach * np.stack([np.sin(bearing), np.cos(bearing)])
    yaw, pitch = bearing + 1.4 * (turn - 0.5), -0.05 - 0.3 * tilt
    forward = np.stack([np.sin(yaw) * np.cos(pitch), np.sin(pitch), np.cos(yaw) * np.cos(pitch)])
    right = np.stack([-np.cos(yaw), np.zeros_like(yaw), np.sin(yaw)])
    vectors = np.stack([x, 1.3 + 0.4 * height, z]), right, np.cross(right, forward, axis=0), forward
    return Cameras(*(vector.astype(np.float32) for vector in vectors))
