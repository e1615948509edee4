import json
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image

import mlrun
from data.tables import assert_same_data, whole
from mlrun.data.builtin import FashionMNIST
from mlrun.data.dataset import DataRequest
from mlrun.data.images import cache
from mlrun.data.images.decoding import decode, own_limits, read_header
from mlrun.data.images.pixels import Pixels, augmented
from mlrun.data.images.settings import ImageFolder
from mlrun.data.keys import Key
from mlrun.errors import InputError
from support import assert_same_run, command, saved

pytestmark = pytest.mark.usefixtures("project")

GREY = (np.arange(12 * 16).reshape(12, 16) // 48 * 60 + np.arange(16) * 4).astype(np.uint8)
TRAIN = ["data=images", "data.path=photos"]


def photos(folder="photos", count=10, classes=("cat", "dog"), seed=0):
    """Noise, redder for the first class."""
    rng = np.random.default_rng(seed)
    for label, name in enumerate(classes):
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(0, 156, (8, 8, 3)) + 100 * (np.arange(3) == label)
            Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/{name}/{index}.png")


def load(path="photos", **keys):
    return ImageFolder(path=path, **keys).load(DataRequest("float64"))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"grey.{kind}", Image.fromarray(GREY)) for kind in ("png", "bmp", "gif", "tif", "pgm", "jpg", "webp")),
        *((f"deep.{kind}", Image.fromarray(GREY.astype(np.uint16) * 257)) for kind in ("png", "tif", "pgm")),
        *((f"{mode}.tif", Image.fromarray(GREY).convert(mode)) for mode in ("RGB", "RGBA", "LA", "P", "CMYK")),
        ("float.tif", Image.fromarray(GREY.astype(np.float32) / 255)),
        ("ink.png", Image.fromarray(np.dstack([0 * GREY, 255 - GREY]))),  # black, and transparent where GREY is light
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("channels", [1, 3])
def test_every_kind_of_image_gives_its_pixels(name, image, channels):
    image.save(name, **{"jpg": {"quality": 100}, "ebp": {"lossless": True}}.get(name[-3:], {}))
    with own_limits():
        pixels = decode(Path(name), (channels, 12, 16))
    np.testing.assert_allclose(pixels.round().astype(int), [GREY] * channels, atol=2 * name.endswith("jpg"))


@pytest.mark.parametrize("name", ["turned.jpg", "turned.png", "turned.tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(name, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(GREY, turns)).save(name, exif=exif, **({"quality": 100} if "jpg" in name else {}))
    with own_limits():
        assert read_header(Path(name)).shape == (1, 12, 16)
        np.testing.assert_allclose(decode(Path(name), (1, 12, 16))[0].astype(int), GREY, atol=2)


def test_other_sizes_are_scaled_and_cut_about_the_centre():
    wide = np.zeros((40, 200), np.uint8)
    wide[:, 60:140] = 200
    Image.fromarray(wide).save("wide.png")
    assert (decode(Path("wide.png"), (1, 10, 10)) == 200).all()
    photos()
    assert load().input_shape == [3, 8, 8]
    shutil.copy("wide.png", "photos/cat")
    assert load().input_shape == [3, 64, 64]
    assert load(size=(4, 6), channels=1).input_shape == [1, 4, 6]


def test_scaling_is_fitted_on_training_images_and_applies_from_data_json():
    photos()
    data = load()
    np.testing.assert_allclose(whole(data)["x"].mean((0, 2, 3)), 0, atol=1e-12)
    np.testing.assert_allclose(whole(data)["x"].std((0, 2, 3)), 1)
    run = mlrun.train(None, [*TRAIN, "data.augment=true", "trainer.epochs=1"])
    pixels = Pixels(json.loads((run.dir / "data.json").read_text())["preprocessing"], "float64")
    files = [Path("photos", ("cat", "dog")[row // 10], f"{row % 10}.png") for row in data.splits["val"].rows]
    np.testing.assert_array_equal(pixels.inputs(files), whole(data, "val")["x"])
    given = whole(load(mean=(0.1, 0.2, 0.3), std=0.5), "val")["x"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(given, (np.asarray(Image.open(files[0])) / 255 - (0.1, 0.2, 0.3)) / 0.5, atol=1e-12)


def test_strays_change_nothing(caplog):
    photos()
    clean = load()
    Path("photos/__MACOSX/cat").mkdir(parents=True)
    for name in ("cat/Thumbs.db", "cat/._0.png", ".DS_Store", "__MACOSX/cat/0.png", "dog/notes.txt"):
        Path("photos", name).write_text("stray")
    Path("photos/dog/3.png").rename("photos/dog/3.JPG")
    assert_same_data(load(), clean)
    assert "not an image in a class's folder: photos/dog/notes.txt." in caplog.text


def test_splits_in_folders_or_named_by_keys():
    photos("photos/Train")
    photos("photos/validation", 3, seed=1)
    photos("photos/test", 2, ["dog"], seed=2)
    data = load()
    assert [whole(data, name)["y"].tolist() for name in ("val", "test")] == [[0, 0, 0, 1, 1, 1], [1, 1]]
    assert_same_data(load("photos/Train", val_path="photos/validation", test_path="photos/test"), data)
    photos("vehicles", 3, ["car", "train"])
    assert load("vehicles").classes == ("car", "train")


def test_images_are_decoded_once_until_one_changes(project, monkeypatch):
    photos()
    decoded = []
    monkeypatch.setattr(cache, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    first = load().fingerprint()
    assert (load().fingerprint(), len(decoded)) == (first, 20)
    (stored,) = (project / ".cache").rglob("*.npy")
    stored.write_bytes(stored.read_bytes()[:300])
    assert (load().fingerprint(), len(decoded)) == (first, 40)
    Image.new("RGB", (8, 8)).save("photos/cat/0.png")
    assert load().fingerprint() != first
    assert len(list((project / ".cache").rglob("*.npy"))) == 1


def claiming_size(png, side):
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda png: b"", "is not an image"),
        (lambda png: png[:100], "cannot be read"),
        (lambda png: claiming_size(png, 16_000), "has more than the limit of 250,000,000 pixels"),
    ],
)
def test_an_unreadable_image_is_named(project, damage, message):
    photos()
    Path("photos/dog/4.png").write_bytes(damage(Path("photos/dog/4.png").read_bytes()))
    with pytest.raises(InputError, match=rf"photos/dog/4\.png {message}"):
        load()
    assert not list(project.rglob("*.npy*"))


def test_the_command_exits_2_on_an_unreadable_image():
    photos()
    Path("photos/dog/4.png").write_text("<html>")
    result = command("train", *TRAIN)
    assert (result.returncode, "4.png" in result.stderr.replace("\n", ""), "Traceback" in result.stderr) == (
        2,
        True,
        False,
    )


def test_folders_that_are_not_classes():
    photos(classes=["cat"])
    photos("other", classes=["cat", "cow"])
    for message, path, keys in (
        ("one class only, 'cat'", "photos", {}),
        ("has no folders of images", "photos/cat", {}),
        ("Cannot read absent", "absent", {}),
    ):
        with pytest.raises(InputError, match=message):
            load(path, **keys)
    photos(classes=["dog"])
    with pytest.raises(InputError, match="other has the class 'cow', but the training classes are cat, dog"):
        load(val_path="other")


def test_augmentation_is_a_shift_and_a_mirror_that_follow_from_the_key():
    images, key = np.tile(GREY[:8, :8] + np.eye(8, dtype=np.uint8), (200, 1, 1, 1)), Key(0, "train", 5, 0)
    padded = np.pad(images[0, 0], 1, mode="reflect")
    crops = [padded[top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    result = augmented(images, ["crop", "flip"], key)
    assert {each.tobytes() for each in result} == {each.tobytes() for crop in crops for each in (crop, crop[:, ::-1])}
    np.testing.assert_array_equal(augmented(images[7:], ["crop", "flip"], key._replace(row=7)), result[7:])
    for other in (key._replace(seed=1), key._replace(step=6)):
        assert not np.array_equal(augmented(images, ["crop", "flip"], other), result)


def test_an_augmented_run_resumes_exactly_and_keeps_its_augmentation():
    photos()
    overrides = [*TRAIN, "data.augment=[crop,flip]", "model=cnn", "scheduler=constant", "trainer.batch_size=4"]
    unbroken, resumed = (mlrun.train(None, [*overrides, f"trainer.epochs={epochs}"]) for epochs in (4, 2))
    with pytest.raises(InputError, match="cannot change its data"):
        mlrun.resume(resumed, ["trainer.epochs=4", "data.augment=false"])
    assert_same_run(unbroken.dir, mlrun.resume(resumed, ["trainer.epochs=4"]).dir)
    plain = mlrun.train(None, [*overrides, "trainer.epochs=4", "data.augment=false"])
    assert plain.metrics["train/loss"] != unbroken.metrics["train/loss"]


SMALL_TORCH_MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self, model_name, pretrained, num_classes):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 8, 3, bias=False), torch.nn.BatchNorm2d(8)
        self.fc = torch.nn.Linear(8, num_classes)

    def forward(self, x):
        return self.fc(self.norm(self.conv(x)).relu().mean((2, 3)))
"""


def test_the_fine_tuning_example_with_a_small_torch_module_in_timms_place():
    photos(count=30, classes=["red", "green", "blue"])
    Path("small.py").write_text(SMALL_TORCH_MODEL)
    config = yaml.safe_load((Path(__file__).parents[2] / "examples/images_timm/finetune.yaml").read_text())
    config["model"]["_target_"] = "small.Net"
    Path("finetune.yaml").write_text(yaml.safe_dump(config))
    run = mlrun.train("finetune.yaml", ["data.path=photos", "data.size=8", "optimizer.lr=1e-2"])
    assert run.metrics["val/accuracy"] == 1
    assert saved(run.dir)["model/fc.weight"].shape == (3, 8)


@pytest.mark.parametrize("count", [3000, pytest.param(60_000, marks=pytest.mark.long)])
def test_fashion_mnist_trains_as_well_from_png_folders_as_from_idx(count):
    if not FashionMNIST.system_folder.is_dir():
        pytest.skip("Debian's dataset-fashion-mnist is not installed")
    Path("idx").mkdir()
    for (split, arrays), prefix in zip(FashionMNIST().read().items(), ("train", "t10k"), strict=True):
        images, labels = (array[:count] for array in arrays)
        for name, array in {"images-idx3": images, "labels-idx1": labels}.items():
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            Path(f"idx/{prefix}-{name}-ubyte").write_bytes(header + array.tobytes())
        for label in range(10):
            Path(f"photos/{split}/{label}").mkdir(parents=True)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            Image.fromarray(image).save(f"photos/{split}/{label}/{index}.png")
    idx, png = (
        mlrun.train(None, [*data, "data.val_fraction=0.1", "trainer.epochs=5"]).metrics["test/accuracy"]
        for data in (["data=fashion_mnist", "data.root=idx"], TRAIN)
    )
    print(f"test accuracy: IDX {idx:.4f}, PNG {png:.4f}")
    shutil.rmtree("photos")
    assert idx > 0.78
    assert png > idx - 0.015
