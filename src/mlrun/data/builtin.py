"""The image sets that mlrun knows by name. Pixels stay bytes until a batch is taken."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from mlrun.data.dataset import ArraySplit, DataRequest, Dataset
from mlrun.data.holdout import DataSettings
from mlrun.data.keys import Key
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.settings import FilePath

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Standardise:
    mean: float
    std: float
    dtype: str

    def __call__(self, batch: Arrays, key: Key) -> Arrays:
        x = batch["x"].astype(self.dtype)
        x -= self.mean
        x *= 1 / self.std
        return {**batch, "x": x}


@dataclass(frozen=True, kw_only=True)
class _GreyImages(DataSettings):
    classes: ClassVar[tuple[Any, ...]] = tuple(range(10))
    mean: ClassVar[float]
    std: ClassVar[float]

    def read(self) -> Pairs:
        raise NotImplementedError

    def load(self, wanted: DataRequest) -> Dataset:
        transform = Standardise(self.mean, self.std, wanted.dtype)
        splits = {
            name: ArraySplit({"x": images[:, None], "y": labels}, wanted.dtype, transform=transform)
            for name, (images, labels) in self.read().items()
        }
        preprocessing = {"kind": "standardise", "mean": self.mean, "std": self.std}
        splits, positive = self.hold_out(splits, stratify=True), self.positive_class(self.classes)
        return Dataset(splits, "classification", self.classes, preprocessing, positive=positive)


@dataclass(frozen=True, kw_only=True)
class Digits(_GreyImages):
    """UCI handwritten digits, 8x8 with values to 16; credited in bundled/CREDITS.md."""

    name = "digits"
    # These are the default, so a key of another option most likely means that none was picked.
    hints: ClassVar = dict.fromkeys(
        ("path", "target"), "Say what kind of data it is too: data=table, images, text or arrays."
    )
    default_val_fraction = 0.2
    mean, std = 0.0, 16.0

    def read(self) -> Pairs:
        with np.load(Path(__file__).with_name("bundled") / "digits.npz") as stored:
            return {"train": (stored["images"], stored["labels"])}


@dataclass(frozen=True, kw_only=True)
class _IdxImages(_GreyImages):
    default_val_fraction = 0.1
    home: ClassVar[str]
    system_folder: ClassVar[Path | None] = None
    checksums: ClassVar[dict[str, str]]  # SHA-256 of each unpacked file
    root: FilePath | None = None
    """A folder that already has the IDX files, such as torchvision's."""
    mirror: str | None = None
    """Where to download from, instead of the data set's home."""

    def read(self) -> Pairs:
        from mlrun.data.idx import read_idx

        pairs = {}
        for split, prefix in (("train", "train"), ("test", "t10k")):
            files = [self._locate(f"{prefix}-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1")]
            images, labels = map(read_idx, files)
            if images.ndim != 3 or labels.shape != images.shape[:1] or labels.max() >= len(self.classes):
                raise InputError(
                    f"{files[0]} and {files[1].name} must hold grey images and a label below {len(self.classes)} for "
                    f"each, but hold {images.shape} and {labels.shape} up to {labels.max()}."
                )
            pairs[split] = images, labels
        return pairs

    def _locate(self, stem: str) -> Path:
        import platformdirs

        cache = platformdirs.user_cache_path("mlrun") / self.name
        if self.root:
            # torchvision keeps the files in <root>/FashionMNIST/raw.
            folders = [Path(self.root), Path(self.root, "raw"), Path(self.root, type(self).__name__, "raw")]
        else:
            folders = [cache] if self.mirror or not self.system_folder else [self.system_folder, cache]
        names = (f"{stem}.gz", stem, stem.replace("-idx", ".idx"))
        found = next((folder / name for folder in folders for name in names if (folder / name).is_file()), None)
        if found:
            return found
        if self.root:
            raise InputError(f"data.root: {self.root} has no {stem} or {stem}.gz. Name the folder of the IDX files.")
        from mlrun.data.download import download  # urllib and ssl are slow to import

        download(f"{(self.mirror or self.home).rstrip('/')}/{stem}.gz", cache / f"{stem}.gz", self.checksums[stem])
        return cache / f"{stem}.gz"


@dataclass(frozen=True, kw_only=True)
class FashionMNIST(_IdxImages):
    """By Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando, MIT licence)."""

    name = "fashion_mnist"
    classes = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
    mean, std = 72.9, 90.0
    home = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
    system_folder = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
    checksums: ClassVar = {
        "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    }


@dataclass(frozen=True, kw_only=True)
class MNIST(_IdxImages):
    """By Yann LeCun, Corinna Cortes and Christopher Burges."""

    name = "mnist"
    mean, std = 33.3, 78.6
    home = "https://storage.googleapis.com/cvdf-datasets/mnist"
    checksums: ClassVar = {
        "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    }
