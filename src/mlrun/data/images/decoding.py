"""Any image file as bytes of one size, the right way up."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mlrun.errors import InputError

MAX_PIXELS = 250_000_000
# Not every format that Pillow knows: for some it starts another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF", "JPEG2000", "TGA")

Shape = tuple[int, int, int]  # channels, height, width


@contextlib.contextmanager
def own_limits() -> Iterator[None]:
    """Pillow's limit is a global, and is below what a phone's camera gives. Enter this once, outside any thread."""
    theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2  # it refuses twice its setting
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about size and damaged metadata
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


def stored_shape(path: Path) -> Shape:
    """From the header alone."""
    with _opened(path) as image:
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        # Asking a PNG for EXIF that its header does not have would decode it.
        has_exif = image.format != "PNG" or "exif" in image.info
        turned = has_exif and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return 1 if grey else 3, height, width


def decode(path: Path, shape: Shape) -> np.ndarray:
    """Scaled until it covers the shape, and cut to it about the centre."""
    channels, height, width = shape
    with _opened(path) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # JPEG can skip detail that would be lost anyway
        ImageOps.exif_transpose(image, in_place=True)
        flat = _opaque(_eight_bit(image)).convert("L" if channels == 1 else "RGB")
        if flat.size != (width, height):
            flat = ImageOps.fit(flat, (width, height), Image.Resampling.BICUBIC)
        return np.asarray(flat).reshape(height, width, channels).transpose(2, 0, 1)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips these at 255, which leaves them white."""
    if image.mode[0] not in "IF":
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    full = 1 if image.mode == "F" else 65535
    if values.min() < 0 or values.max() > full:
        raise ValueError(f"its values are not within 0 to {full}")
    return Image.fromarray((values * (255 / full)).round().astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        formats = [name for name in _FORMATS if name in Image.OPEN]
        # Given a path, Pillow maps an uncompressed TIFF, and scrambles it if it is rotated.
        with path.open("rb") as file, Image.open(file, formats=formats) as image:
            yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than the limit of {MAX_PIXELS:,} pixels. Shrink or remove it.") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} is not an image that can be read. Save it as PNG or JPEG, or remove it.") from None
    except Exception as error:  # Pillow raises many kinds for a damaged file
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{path} cannot be read: {cause}. Save it again, or remove it.") from error
