"""Images whose content would be lost in 8 bits on a white background."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mlrun
from data.tables import whole
from mlrun.data.dataset import DataRequest
from mlrun.data.images.decoding import decode
from mlrun.data.images.pixels import Pixels
from mlrun.data.images.settings import ImageFolder
from mlrun.errors import InputError

pytestmark = pytest.mark.usefixtures("project")


def deep_png(values, name):
    """Pillow cannot write 16-bit colours."""
    height, width, channels = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = [b"IHDR" + struct.pack(">IIBB3x", width, height, 16, {3: 2, 4: 6}[channels])]
    parts += [b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(part) - 4) + part + struct.pack(">I", zlib.crc32(part)) for part in parts)
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def white_on_nothing(bar, name):
    Image.fromarray(np.dstack([np.full_like(bar, 255)] * 3 + [255 * (bar > 60)]).astype(np.uint8)).save(f"{name}.png")


SAVERS = {
    "12-bit sensor": lambda bar, name: Image.fromarray((bar + 1030).astype(np.uint16)).save(f"{name}.png"),
    "12-bit colours": lambda bar, name: deep_png(np.dstack([bar + 1030] * 3), f"{name}.png"),
    "floats": lambda bar, name: Image.fromarray((bar + 30).astype(np.float32)).save(f"{name}.tif"),
    "negative floats": lambda bar, name: Image.fromarray((bar - 900).astype(np.float32)).save(f"{name}.tif"),
    "white shapes": white_on_nothing,
}


def bars(save):
    rng, made = np.random.default_rng(0), []
    for name in ("across", "down"):
        Path("bars", name).mkdir(parents=True)
        for index in range(15):
            bar = rng.integers(0, 20, (8, 8))
            bar[3 + index % 2] += 100
            made.append(bar if name == "across" else bar.T)
            save(made[-1], f"bars/{name}/{index}")
    return np.array(made)


@pytest.mark.parametrize("kind", SAVERS)
def test_the_inputs_are_the_standardised_levels(kind):
    levels = bars(SAVERS[kind])
    levels = levels > 60 if kind == "white shapes" else levels
    data = ImageFolder(path="bars", channels=1, val_fraction=0).load(DataRequest("float64"))
    x = whole(data)["x"]
    np.testing.assert_allclose(x[:, 0], (levels - levels.mean()) / levels.std(), atol=1e-4)
    new = Pixels(data.preprocessing, "float64").inputs(list(Path("bars/across").glob("0.*")))
    np.testing.assert_array_equal(new, x[:1])


def test_a_narrow_band_of_levels_trains():
    bars(SAVERS["12-bit sensor"])
    assert mlrun.train(None, ["data=images", "data.path=bars", "trainer.epochs=20"]).metrics["val/accuracy"] == 1


def test_deep_colours_keep_both_bytes():
    values = np.random.default_rng(0).integers(0, 2**16, (4, 6, 4))
    deep_png(values, "deep.png")
    alpha = values[..., 3:] / 65535
    expected = values[..., :3] / 257 * alpha + 255 * (1 - alpha)
    np.testing.assert_allclose(decode(Path("deep.png"), (3, 4, 6)).transpose(1, 2, 0), expected, atol=1e-3)


def test_a_run_from_before_deep_images_keeps_its_eight_bits_on_white():
    bar = np.arange(64).reshape(8, 8) * 2
    SAVERS["12-bit sensor"](bar, "deep")
    white_on_nothing(bar, "white")
    saved = Pixels({"shape": [1, 8, 8], "mean": [0], "std": [1 / 255]}, "float64")
    x = saved.inputs([Path("deep.png"), Path("white.png")])
    np.testing.assert_allclose(x[:, 0], [((bar + 1030) / 257).round(), np.full((8, 8), 255)])


def test_images_that_cannot_be_compared_or_told_apart_are_refused():
    bars(SAVERS["floats"])
    Image.new("L", (8, 8)).save("bars/down/plain.png")
    with pytest.raises(InputError, match=r"0\.tif has values far above white.* bars/down/plain\.png"):
        ImageFolder(path="bars").load(DataRequest("float32"))
    for file in Path("bars").glob("*/*"):
        Image.new("L", (8, 8)).save(file)
    with pytest.raises(InputError, match="all the same"):
        ImageFolder(path="bars").load(DataRequest("float32"))


def test_a_given_deviation_that_flattens_the_images_is_pointed_out(caplog):
    bars(SAVERS["12-bit sensor"])
    ImageFolder(path="bars", std=0.25).load(DataRequest("float32"))
    assert "but data.std is 0.25" in caplog.text
