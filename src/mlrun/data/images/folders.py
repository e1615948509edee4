"""Which images there are, and the class and split of each."""

import logging
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from mlrun.data.dataset import SPLITS
from mlrun.data.listing import entries, files_below, shown, some
from mlrun.errors import InputError

log = logging.getLogger(__name__)

# The last few are images that Pillow cannot read. They are listed so as to be refused rather than passed over.
_EXTENSIONS = "png jpg jpeg jpe jfif mpo bmp gif tif tiff webp avif jp2 ppm pgm pbm pnm tga heic heif jxl dng dcm"
_SUFFIXES = {f".{extension}" for extension in _EXTENSIONS.split()}
_SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

Classes = dict[str, list[Path]]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def find_images(paths: Mapping[str, Path]) -> dict[str, Classes]:
    """The files of each class of each split."""
    strays: list[Path] = []
    folders = _split_folders(paths["train"], strays)
    for split, path in paths.items():
        if split != "train" and folders.setdefault(split, path) != path:
            raise InputError(f"data.{split}_path is set, but there is {folders[split]} too. Remove one.")
    found = {split: _classes(folders[split], strays) for split in SPLITS if split in folders}
    if strays:
        log.warning("Left out what is not an image in a class's folder: %s.", some(strays, 3))
    if len(found["train"]) < 2:
        raise InputError(
            f"{folders['train']} has one class only, {shown(*found['train'])}. Name the folder that holds a folder "
            "of images for each class."
        )
    for split, classes in found.items():
        for name in sorted(classes.keys() - found["train"].keys()):
            raise InputError(
                f"{folders[split]} has the class {shown(name)}, but the training classes are "
                f"{some(found['train'], 20)}. Rename or remove it."
            )
    return found


def _split_folders(root: Path, strays: list[Path]) -> dict[str, Path]:
    inside = [Path(entry.path) for entry in entries(root)]
    named = [path for path in inside if path.name.lower() in _SPLIT_FOLDERS and path.is_dir()]
    folders = {_SPLIT_FOLDERS[path.name.lower()]: path for path in named}
    # Among cars, planes and ships, `train` is a class.
    if "train" not in folders or (len(folders) == 1 and not any(each.is_dir() for each in entries(folders["train"]))):
        return {"train": root}
    if len(named) > len(folders):
        raise InputError(f"{root} has two folders for one split among {some(each.name for each in named)}. Merge them.")
    strays += [path for path in inside if path not in named]
    return folders


def _classes(folder: Path, strays: list[Path]) -> Classes:
    classes: Classes = {}
    for entry in entries(folder):
        files = list(files_below(Path(entry.path))) if entry.is_dir() else []
        images = list(filter(is_image, files))
        if images:
            classes.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(images)
        strays += [file for file in files if not is_image(file)] if images else [Path(entry.path)]
    if not classes:
        raise InputError(
            f"{folder} has no folders of images. Put each class's images in a folder of its name, such as "
            f"{folder / 'cat' / '1.jpg'}."
        )
    return classes
