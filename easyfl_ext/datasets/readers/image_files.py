"""Image files as samples, read when a batch needs them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor

from easyfl_ext.datasets.pixels import Normalize
from easyfl_ext.datasets.samples import Batch, Samples
from easyfl_ext.errors import DataError

IMAGE_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
TO_UNIT_RANGE = Normalize((0.5,), (0.5,))
_BITS_PER_SAMPLE = 258  # A TIFF tag.
_DEEP_SUFFIXES = (".pgm", ".png", ".tif", ".tiff")
#: A 16-bit image that stays below this has fewer than 64 shades left.
LEAST_BRIGHTNESS = 2**14


class ImageFileSamples(Samples):
    """Files and their classes. Each becomes a square RGB image, which `decode` gives values from -1 to 1.

    `bits` is how many a grey image of over 8 bits uses; by default, what its file says.
    """

    decode = TO_UNIT_RANGE

    def __init__(self, files: Sequence[str], classes: Tensor, image_size: int, bits: int | None = None) -> None:
        self.files, self.classes, self.image_size, self.bits = files, classes, image_size, bits

    def __len__(self) -> int:
        return len(self.files)

    def fetch(self, rows: Tensor) -> Batch:
        pixels = np.empty((len(rows), 3, self.image_size, self.image_size), dtype=np.uint8)
        for place, row in enumerate(rows.tolist()):
            pixels[place] = _read_image(self.files[row], self.image_size, self.bits).transpose(2, 0, 1)
        return self.decode(torch.from_numpy(pixels), self.classes[rows])

    def labels(self) -> Tensor:
        return self.classes


def unused_bits(files: Sequence[str], colour_only: bool = False) -> tuple[str, int] | None:
    """If the 16-bit images among `files` would all come out dark: words for that, and the bits that they use.

    Cameras and scanners put 10 to 14 bits in a 16-bit file, and seldom say so.
    """
    brightest, dark = 0, ""
    for file in (file for file in files if file.lower().endswith(_DEEP_SUFFIXES)):
        with suppress(DataError), opened(file) as image:
            # Of 16-bit colour, Pillow keeps the upper 8 bits.
            is_grey, is_deep = image.mode.startswith("I"), ";16" in str([tile[3] for tile in image.tile])
            if (not colour_only if is_grey else is_deep) and _stated_bits(image) == 16:
                value = int(np.asarray(image).max()) if is_grey else 256 * int(np.asarray(image.convert("RGB")).max())
                brightest, dark = max(brightest, value), dark or file
        if brightest >= LEAST_BRIGHTNESS:
            return None
    words = f"{dark} and the 16-bit images beside it reach only {brightest} of 65535, so they would come out dark."
    return (words, max(8, brightest.bit_length() + brightest.bit_length() % 2)) if dark else None


def _read_image(file: str, size: int, bits: int | None) -> np.ndarray:
    with opened(file) as stored:
        # A large JPEG decodes several times faster at a fraction of its size.
        stored.draft(None, (2 * size, 2 * size))
        ImageOps.exif_transpose(stored, in_place=True)
        return np.asarray(as_rgb(stored, bits or _stated_bits(stored)).resize((size, size), Image.Resampling.BILINEAR))


def _stated_bits(image: Image.Image) -> int:
    return 12 if getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE) == (12,) else 16


@contextmanager
def opened(file: str) -> Iterator[ImageFile.ImageFile]:
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and cuts a turned one's rows at the wrong width.
        with open(file, "rb") as stream, Image.open(stream) as image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        reason = "it is not an image" if isinstance(error, Image.UnidentifiedImageError) else error
        raise DataError(f"Cannot read the image {file} ({reason}). Replace it or remove it.") from None


def as_rgb(image: Image.Image, bits: int = 16) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion cuts these off at 255.
        values, white = np.asarray(image), 1.0 if image.mode == "F" else 2**bits - 1
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(
                f"its values are not between 0 and {white}{'' if image.mode == 'F' else '; see data.image_bits'}"
            )
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
