"""Any image file as pixels of one size, the right way up."""

import contextlib
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from mlrun.errors import InputError

MAX_PIXELS = 250_000_000
# Not every format that Pillow knows: for some it starts another program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "PPM", "WEBP", "AVIF", "JPEG2000", "TGA")
_FAINT = 48  # a shape whose levels all lie this near to its background's is lost in it

Shape = tuple[int, int, int]  # channels, height, width


class Stored(NamedTuple):
    shape: Shape
    deep: bool  # more than 8 bits to a channel


@contextlib.contextmanager
def own_limits() -> Iterator[None]:
    """Raises Pillow's global size limit, which is below a phone camera's. Enter it once, outside any thread."""
    theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2  # it refuses twice its setting
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # about size and damaged metadata
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = theirs


def read_header(path: Path) -> Stored:
    with _opened(path) as image:
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        # Asking a PNG for EXIF that its header does not have would decode it.
        has_exif = image.format != "PNG" or "exif" in image.info
        turned = has_exif and image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        height, width = image.size if turned else image.size[::-1]
        return Stored((1 if grey else 3, height, width), image.mode[0] in "IF" or bool(_low_bytes(image)))


def decode(path: Path, shape: Shape, version: int = 2) -> np.ndarray:
    """An image's pixels, scaled to cover the shape and cut to it about the centre. White is 255.

    A deep image gives float32, since a sensor may use so few of its levels that 8 bits would not tell them apart.
    Runs of `version` 1 were trained on 8 bits, with all transparency on white.
    """
    channels, height, width = shape
    with _opened(path) as image:
        image.draft(None, (2 * max(height, width),) * 2)  # JPEG can skip detail that would be lost anyway
        low = _low_bytes(image) if version > 1 else None
        ImageOps.exif_transpose(image, in_place=True)
        if low:
            planes = _deep_colours(path, image, low, channels)
        elif image.mode[0] in "IF" and version > 1:
            planes = [Image.fromarray(_levels(image))] * channels
        else:
            flat = Image.fromarray(_bytes(image)) if image.mode[0] in "IF" else image
            planes = list(_opaque(flat, version).convert("L" if channels == 1 else "RGB").split())
        if image.size != (width, height):
            planes = [ImageOps.fit(plane, (width, height), Image.Resampling.BICUBIC) for plane in planes]
        return np.stack(list(map(np.asarray, planes)))


def _levels(image: Image.Image) -> np.ndarray:
    values = np.asarray(image, np.float32)
    values = np.where(np.abs(values) < 1e30, values, 0)  # NaN, and the huge numbers that mark a gap in a map
    return values * np.float32(255 if image.mode == "F" else 255 / 65535)


def _bytes(image: Image.Image) -> np.ndarray:
    levels = _levels(image).round()
    if levels.min() < 0 or levels.max() > 255:
        raise ValueError(f"its values are not within 0 to {1 if image.mode == 'F' else 65535}")
    return levels.astype(np.uint8)


def _low_bytes(image: ImageFile.ImageFile) -> list[ImageFile._Tile]:
    """Tiles that decode the low byte of 16-bit colours, which Pillow drops unless told the other byte order."""
    tiles = []
    for tile in image.tile:
        mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        if found := re.fullmatch("(RGB[AX]?;16)([BLN])", str(mode)):
            big = found[2] == "B" or (found[2] == "N" and sys.byteorder == "big")
            tiles.append(tile._replace(args=(found[1] + ("L" if big else "B"), *rest)))
    return tiles


def _deep_colours(path: Path, high: Image.Image, tiles: list[ImageFile._Tile], channels: int) -> list[Image.Image]:
    with path.open("rb") as file, Image.open(file, formats=("PNG", "TIFF")) as low:
        low.tile = tiles
        ImageOps.exif_transpose(low, in_place=True)
        levels = (np.asarray(high, np.float32) * 256 + np.asarray(low)) / 257
    colours, alpha = levels[..., :3], levels[..., 3:] / 255
    if alpha.size:
        colours = colours * alpha + _background(high) * (1 - alpha)
    if channels == 1:
        colours = (colours * np.array([0.299, 0.587, 0.114], np.float32)).sum(2, keepdims=True)  # Pillow's weights
    return [Image.fromarray(colours[..., channel]) for channel in range(channels)]


def _opaque(image: Image.Image, version: int) -> Image.Image:
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    return _lay(image, _background(image) if version > 1 else 255)


def _background(image: Image.Image) -> int:
    """The level to put behind transparency: white, unless all that is drawn is nearly white too."""
    drawn = image.getchannel("A").getbbox()
    return 0 if drawn and np.asarray(_lay(image, 255)).min() >= 255 - _FAINT else 255


def _lay(image: Image.Image, level: int) -> Image.Image:
    return Image.alpha_composite(Image.new("RGBA", image.size, (level, level, level)), image)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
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
