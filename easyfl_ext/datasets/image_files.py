"""Image files as samples, read when a batch needs them."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from easyfl_ext.datasets.pixels import Normalize
from easyfl_ext.datasets.samples import Batch, Samples
from easyfl_ext.errors import DataError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
TO_UNIT_RANGE = Normalize((0.5,), (0.5,))


class ImageFileSamples(Samples):
    """Files and their classes. Each becomes a square RGB image with values from -1 to 1."""

    def __init__(self, files: Sequence[str], classes: Tensor, image_size: int) -> None:
        self.files, self.classes, self.image_size = files, classes, image_size

    def __len__(self) -> int:
        return len(self.files)

    def fetch(self, rows: Tensor) -> Batch:
        pixels = np.empty((len(rows), 3, self.image_size, self.image_size), dtype=np.uint8)
        for place, row in enumerate(rows.tolist()):
            pixels[place] = _read_image(self.files[row], self.image_size).transpose(2, 0, 1)
        return TO_UNIT_RANGE(torch.from_numpy(pixels), self.classes[rows])

    def labels(self) -> Tensor:
        return self.classes


def _read_image(file: str, size: int) -> np.ndarray:
    try:
        with Image.open(file) as stored:
            # A large JPEG decodes several times faster at a fraction of its size.
            stored.draft(None, (2 * size, 2 * size))
            ImageOps.exif_transpose(stored, in_place=True)
            return np.asarray(_as_rgb(stored).resize((size, size), Image.Resampling.BILINEAR))
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(f"Cannot read the image {file} ({reason}). Replace it or remove it.") from None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion cuts these off at 255.
        values, white = np.asarray(image), 1.0 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values are not between 0 and {white}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
