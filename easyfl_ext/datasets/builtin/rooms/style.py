"""What makes one building look unlike another."""

import colorsys
from dataclasses import dataclass

import numpy as np

# Ranges of hue, saturation and value. They overlap little, so colour hints at the class in every building.
_MATERIALS = {
    "wall": ((0, 1), (0.08, 0.35), (0.8, 0.95)),
    "floor": ((0.05, 0.11), (0.2, 0.6), (0.45, 0.75)),
    "ceiling": ((0.1, 0.15), (0, 0.06), (0.92, 1)),
    "rug": ((0.7, 1.05), (0.25, 0.5), (0.45, 0.7)),
    "door": ((0.04, 0.1), (0.4, 0.65), (0.35, 0.55)),
    "wood": ((0.04, 0.08), (0.5, 0.7), (0.3, 0.45)),
    "veneer": ((0.07, 0.11), (0.4, 0.6), (0.65, 0.85)),
    "fabric": ((0.47, 0.68), (0.45, 0.7), (0.5, 0.75)),
    "blanket": ((0.92, 1.04), (0.5, 0.75), (0.65, 0.85)),
    "linen": ((0.1, 0.2), (0, 0.1), (0.92, 1)),
    "black": ((0.55, 0.7), (0.1, 0.3), (0.08, 0.16)),
    "clay": ((0.03, 0.06), (0.55, 0.7), (0.6, 0.8)),
    "leaves": ((0.24, 0.38), (0.55, 0.8), (0.45, 0.65)),
    "lampshade": ((0.11, 0.15), (0.3, 0.5), (0.98, 1)),
    "plastic": ((0.05, 0.15), (0.75, 0.9), (0.85, 1)),
    "sky": ((0.53, 0.6), (0.2, 0.4), (0.97, 1)),
}


@dataclass(frozen=True)
class Style:
    """A building's palette, textures, light and proportions. Lengths are in metres."""

    palette: dict[str, np.ndarray]
    tiled_floor: bool
    floor_pitch: float
    stripe_width: float
    stripe_contrast: float
    light_colour: np.ndarray
    ambient: float
    room_length: float
    ceiling_height: float


def draw_colour(rng: np.random.Generator, *ranges: tuple[float, float]) -> np.ndarray:
    """An RGB colour from ranges of hue, saturation and value."""
    hue, saturation, value = (rng.uniform(*limits) for limits in ranges)
    return np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value), np.float32)


def draw_style(rng: np.random.Generator) -> Style:
    warmth = rng.uniform(-0.05, 0.1)
    return Style(
        palette={name: draw_colour(rng, *ranges) for name, ranges in _MATERIALS.items()},
        tiled_floor=rng.random() < 0.4,
        floor_pitch=rng.uniform(0.35, 0.6),
        stripe_width=rng.uniform(0.2, 0.4),
        stripe_contrast=max(0.0, rng.uniform(-0.06, 0.1)),
        light_colour=np.array([1 + warmth, 1, 1 - warmth], np.float32) * rng.uniform(0.85, 1.1),
        ambient=rng.uniform(0.42, 0.58),
        room_length=rng.uniform(4.4, 5.8),
        ceiling_height=rng.uniform(2.4, 3.0),
    )
