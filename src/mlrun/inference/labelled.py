"""A new file with its targets, as a split to score."""

import logging
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlrun.data.array_files import read_npy_set
from mlrun.data.arrays import checked_weights, require_finite
from mlrun.data.dataset import ArraySplit, Split, slabs
from mlrun.data.images.pixels import Pixels
from mlrun.data.keys import Key
from mlrun.data.listing import shown, some
from mlrun.data.text import Windows, read_text, tokens
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.inference.input_check import InputCheck
from mlrun.inference.inputs import array_inputs, image_files, pick, prepared, refuse_table_options, stored_arrays
from mlrun.tasks.saved_run import SavedRun

log = logging.getLogger(__name__)


def read_labelled(saved: SavedRun, path: Path, settings: Sequence[str]) -> Split:
    if saved.data_kind == "table":
        from mlrun.inference.tables import labelled_table

        return labelled_table(saved, path, settings)
    refuse_table_options(saved, settings)
    if saved.data_kind == "text":
        context = saved.preprocessing["context"]
        windows = Windows.over([tokens(read_text(path).decode(), saved.preprocessing)], context)
        if not len(windows):
            raise InputError(f"{path} is shorter than one window of {context + 1}. Give more text.")
        return windows
    return _images(saved, path) if saved.data_kind == "images" else _arrays(saved, path)


def _images(saved: SavedRun, path: Path) -> Split:
    files, places = image_files(path), {name: place for place, name in enumerate(saved.classes)}
    folders = [unicodedata.normalize("NFC", (file.relative_to(path).parts or [""])[0]) for file in files]
    for file, folder in zip(files, folders, strict=True):
        if folder not in places:
            raise InputError(
                f"{file} is not in a class's folder. Name the folder that has one for each of: {some(places, 20)}."
            )
    pixels = Pixels(saved.preprocessing, saved.config.dtype)

    def decode(batch: Arrays, key: Key) -> Arrays:
        return batch | {"x": pixels.inputs([files[number] for number in batch["x"]])}

    arrays = {"x": np.arange(len(files)), "y": np.array([places[folder] for folder in folders])}
    return ArraySplit(arrays, saved.config.dtype, transform=decode)


def _arrays(saved: SavedRun, path: Path) -> Split:
    stored = read_npy_set(path) if path.suffix.lower() == ".npy" else stored_arrays(saved, path)
    arrays = x = array_inputs(saved, stored, path)
    rows = len(next(iter(x.values())))
    for key, like in saved.zeros("y", 0).items():
        name = pick(stored, key)
        if name is None:
            raise InputError(f"{path} has no targets, '{key}'. Add them, or use `mlrun predict`.")
        y = stored[name]
        if saved.classes:
            one_hot = y.shape[1:] == (len(saved.classes),) and like.ndim == 1
            y = y.argmax(1) if one_hot else _numbered(saved, y, path)
        if y.shape[:1] != (rows,) or y.size != rows * np.prod(like.shape[1:]) or y.dtype.kind not in "fiub":
            raise InputError(f"{path}: {name} must hold numbers of shape {(rows, *like.shape[1:])}, not {y.shape}.")
        require_finite(y, saved.config.dtype, f"{path}: {name}")
        arrays = arrays | {key: y.reshape(rows, *like.shape[1:]).astype(like.dtype, copy=False)}
    if "w" in saved.described["arrays"]:
        if name := pick(stored, "w"):
            arrays = arrays | {"w": checked_weights(stored[name], rows, saved.config.dtype, f"{path}: {name}")}
        else:
            log.warning("%s has no weights, 'w', as training had, so its rows count alike.", path)
    check = InputCheck(saved)
    for name, array in x.items():
        for start, slab in slabs(array):
            check.add(prepared(saved, {name: slab}, path, start))
    check.warn(path)

    def transform(batch: Arrays, key: Key) -> Arrays:
        return batch | prepared(saved, {name: batch[name] for name in x}, path)

    return ArraySplit(arrays, saved.config.dtype, transform=transform)


def _numbered(saved: SavedRun, y: np.ndarray, path: Path) -> np.ndarray:
    places = {label: place for place, label in enumerate(saved.classes)}
    if saved.data_kind == "standardise" or saved.described.get("numbered"):  # named classes, which files number
        places |= {place: place for place in range(len(saved.classes))}
    if (ignored := saved.ignore_index) is not None:
        places.setdefault(ignored, ignored)
    distinct, which = np.unique(y, return_inverse=True)
    labels = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in distinct.tolist()]
    for label in labels:
        if label not in places:
            raise InputError(f"{path}: {shown(label)} is none of the model's classes: {some(saved.classes, 20)}.")
    return np.array([places[label] for label in labels])[which].reshape(y.shape)
