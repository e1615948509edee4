"""The `data` section for a folder of images."""

import logging
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from mlrun.data.dataset import ArraySplit, DataRequest, Dataset
from mlrun.data.equal_rows import copies_in_arrays, warn_of_shared_rows
from mlrun.data.holdout import RowSettings
from mlrun.data.images.folders import find_images
from mlrun.data.images.pixels import Pixels, fit_scaling
from mlrun.data.listing import natural, some
from mlrun.settings import Positive, Range, SettingError

log = logging.getLogger(__name__)

Side = Annotated[int, Range(at_least=1, at_most=4096)]
Level = Annotated[float, Range(at_least=0, at_most=1)]
Augmentation = Literal["crop", "flip"]


@dataclass(frozen=True, kw_only=True)
class ImageFolder(RowSettings):
    name = "images"
    size: Side | tuple[Side, Side] | None = None
    """One side, or `[height,width]`. Images are scaled to cover it and cut about the centre. By default it is the
    images' own, if they share one of up to 128, and else 64."""
    channels: Literal[1, 3] | None = None
    """By default 1 if all images are grey, and else 3. Three values in `mean` or `std` imply 3."""
    mean: Level | tuple[Level, ...] | None = None
    """One value, or one for each channel, where white is 1. By default, it is measured on the training images."""
    std: Positive | tuple[Positive, ...] | None = None
    """The standard deviation, given or measured as `mean` is."""
    augment: bool | Augmentation | tuple[Augmentation, ...] = False
    """`crop` shifts by up to an eighth of each side, and `flip` mirrors left to right. True does both."""
    task: Literal["classification"] | None = None
    """Images are always classified."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, values in self._scaling.items():
            if len(values) not in (1, self.channels or 3):
                raise SettingError(key, f"needs one value, or one for each of the {self.channels or 3} channels.")
            if max(values) > 1:
                raise SettingError(key, "is on a scale where white is 1. Divide it by 255.")

    @property
    def _scaling(self) -> dict[str, tuple[float, ...]]:
        given = {"mean": self.mean, "std": self.std}
        return {key: each if isinstance(each, tuple) else (each,) for key, each in given.items() if each is not None}

    @property
    def _augmentations(self) -> list[str]:
        if isinstance(self.augment, bool):
            return ["crop", "flip"] if self.augment else []
        return [self.augment] if isinstance(self.augment, str) else sorted(set(self.augment))

    def load(self, wanted: DataRequest) -> Dataset:
        from mlrun.data.images.cache import cached_images  # Pillow is slow to import

        found = find_images(self.paths)
        classes = sorted(found["train"], key=natural)
        groups = [
            (split, label, each.get(name, [])) for split, each in found.items() for label, name in enumerate(classes)
        ]
        sizes = [len(files) for _, _, files in groups]
        labels = np.repeat([label for _, label, _ in groups], sizes)
        owners = np.repeat([split for split, _, _ in groups], sizes)
        rows = {split: np.flatnonzero(owners == split) for split in found}
        training = len(rows["train"])
        holds_out = self.holds_out("val" in rows)

        # Three means are for a model that takes colour, even if these images have none.
        channels = self.channels or (3 if any(len(values) == 3 for values in self._scaling.values()) else None)
        size = (self.size, self.size) if isinstance(self.size, int) else self.size
        images = cached_images([file for _, _, files in groups for file in files], training, size, channels, self.rules)
        if others := {
            f"{self.paths.get(split, self.path)}, {split}": rows[split] for split in rows if split != "train"
        }:
            warn_of_shared_rows(copies_in_arrays(images, labels, len(images)), training, others)
        if holds_out:
            copies = copies_in_arrays(images, labels, training) if self.group_by else None
            kept, held = self.divide_with_copies(training, labels[:training], copies, self.path)
            rows = {"train": kept, "val": held} | {split: rows[split] for split in rows if split != "train"}
        scaling = fit_scaling(images, rows["train"], self._scaling, self.rules)
        preprocessing = {"kind": "images", "shape": list(images.shape[1:]), **scaling, "augment": self._augmentations}

        counted = some((f"{name} ({len(found['train'][name]):,})" for name in classes), 20)
        depth, height, width = images.shape[1:]
        form = f"{height}x{width} {'grey' if depth == 1 else 'colour'}"
        log.info("%s: %s images, as %s\n  %d classes: %s", self.path, f"{len(images):,}", form, len(classes), counted)
        whole = ArraySplit({"x": images, "y": labels}, wanted.dtype, transform=Pixels(preprocessing, wanted.dtype))
        splits = {split: whole.subset(numbers) for split, numbers in rows.items()}
        positive = self.positive_class(classes, labels[:training])
        return Dataset(splits, "classification", tuple(classes), preprocessing, positive=positive)
