"""New inputs, a part at a time, prepared as training prepared its own."""

import itertools
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.data.array_files import read_npy, read_npy_set, read_npz
from mlrun.data.arrays import require_finite
from mlrun.data.builtin import Standardise
from mlrun.data.dataset import as_batch, flatten
from mlrun.data.idx import read_idx
from mlrun.data.images.folders import is_image
from mlrun.data.images.pixels import Pixels
from mlrun.data.keys import Key
from mlrun.data.listing import files_below, some
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.inference.input_check import InputCheck
from mlrun.tasks.saved_run import SavedRun
from mlrun.training.losses import FromModel

log = logging.getLogger(__name__)

Part = tuple[Arrays, Mapping[str, Any]]  # the inputs, and columns that go to the output as they are
_TOKENIZE = 'tokenizer(texts, padding=True, return_tensors="np")'


def read_inputs(
    saved: SavedRun, source: Any, rows: int, keep: Sequence[str] = (), settings: Sequence[str] = ()
) -> Iterator[Part]:
    """`source` is a path, or the same thing in memory. `settings` are `data.key=value`, for reading a table."""
    if isinstance(source, str | os.PathLike):
        source = existing(source)
    if saved.data_kind == "table":
        from mlrun.inference.tables import table_parts

        return table_parts(saved, source, rows, keep, settings)
    refuse_table_options(saved, settings)
    if saved.data_kind == "images":
        if set(keep) - {"file"}:
            raise InputError("--keep names a table's columns. Images have only `file`, which is always written.")
        return _image_parts(saved, source, rows)
    return _array_parts(saved, source, rows, keep)


def existing(path: str | os.PathLike[str]) -> Path:
    found = Path(path if os.path.lexists(path) else os.path.expanduser(path))
    if not os.path.exists(found):
        raise InputError(f"There is no file {found}. Check the path, which starts at {Path.cwd()}.")
    return found


def refuse_table_options(saved: SavedRun, settings: Sequence[str]) -> None:
    if settings:
        raise InputError(f"{settings[0]} says how to read a table, and {saved.run.id} was not trained on one.")


def image_files(path: Path) -> list[Path]:
    files = list(files_below(path)) if path.is_dir() else [path]
    if path.is_dir() and (strays := [file for file in files if not is_image(file)]):
        log.warning("Left out what is not an image: %s.", some(strays, 3))
        files = list(filter(is_image, files))
    if not files:
        raise InputError(f"{path} has no images. Name an image, or a folder of them.")
    return files


def _image_parts(saved: SavedRun, source: Any, rows: int) -> Iterator[Part]:
    sources = [source] if isinstance(source, Path) else source
    if not isinstance(sources, list | tuple) or not all(isinstance(each, str | os.PathLike) for each in sources):
        raise InputError("This model takes images. Give the path of one, of a folder, or a list of paths.")
    files = itertools.chain.from_iterable(image_files(existing(each)) for each in sources)
    pixels = Pixels(saved.preprocessing, saved.config.dtype)
    while part := list(itertools.islice(files, rows)):
        names = [os.fsencode(file).decode(errors="replace") for file in part]
        yield {"x": pixels.inputs(part)}, {"file": names}


def takes_tokens(saved: SavedRun) -> bool:
    """Whether the user's code tokenizes text for the model, as for one from transformers."""
    return "x/input_ids" in saved.described["arrays"]


def stored_arrays(saved: SavedRun, path: Path) -> Arrays:
    """By name. A file of one array calls it x."""
    if path.is_dir():
        return read_npy_set(path)
    if "idx" in path.name and path.suffix.lower() not in (".npy", ".npz"):
        return {"x": read_idx(path)}
    if path.suffix.lower() not in (".npy", ".npz"):
        fix = "arrays. Save them with np.save."
        if takes_tokens(saved):
            fix = f'tokens. Tokenize the text, and save it with np.savez("new.npz", **{_TOKENIZE}).'
        raise InputError(f"{path} is not an .npy or .npz file, and this model takes {fix}")
    return read_npz(path) if path.suffix.lower() == ".npz" else {"x": read_npy(path)}


def pick(stored: Arrays, name: str) -> str | None:
    """What a file calls the array that a batch calls `name`."""
    lowered = {each.lower(): each for each in stored}
    spellings = (name, name.partition("/")[2], name.replace("/", "_"), f"{name}_test")
    return next((lowered[each.lower()] for each in spellings if each.lower() in lowered), None)


def array_inputs(saved: SavedRun, stored: Arrays, source: object) -> Arrays:
    """The model's inputs among `stored`, in their shapes but not yet read or converted."""
    wanted, lone = saved.zeros("x", 0), next(iter(stored)) if len(stored) == 1 else None
    if takes_tokens(saved) and not pick(stored, "x/input_ids") and any(a.dtype.kind in "USO" for a in stored.values()):
        raise InputError(f"{source} is not tokens, which this model takes. Tokenize the text first: {_TOKENIZE}.")
    if not wanted:  # the model has loaders of its own, which mlrun never saw
        name = pick(stored, "x") or lone
        found = {"x": stored[name]} if name else {f"x/{key.removeprefix('x/')}": stored[key] for key in stored}
    else:
        # A model that computes its own loss has its targets among its inputs, and predicts without them.
        own_loss = isinstance(saved.config.loss, FromModel)
        inputs = [key for key in wanted if not (own_loss and key == "x/labels")]
        names = {key: pick(stored, key) or (lone if inputs == [key] else None) for key in wanted}
        found = {}
        for key, name in names.items():
            if name:
                if name.lower() == "x_test":
                    log.info("%s: taking %s.", source, name)
                found[key] = _shaped(saved, stored[name], wanted[key], f"{source}: {name}")
            elif not (own_loss and any(names.values())):
                short = key.removeprefix("x/")
                has = "Give its inputs by name" if lone == "x" else f"It has: {some(stored) or 'none'}"
                raise InputError(f"{source} has no array '{short}' for the model. {has}.")
    counts = {len(array) if array.ndim else 0 for array in found.values()}
    if len(counts) != 1 or 0 in counts:
        raise InputError(f"{source} needs the same number of rows, at least one, in each of the model's inputs.")
    for name, array in found.items():
        if array.dtype.kind not in "fiub":
            raise InputError(f"{source}: {name} holds {array.dtype}, not numbers. Convert it first.")
    return found


def _shaped(saved: SavedRun, array: np.ndarray, like: np.ndarray, source: str) -> np.ndarray:
    """Axes of size 1 may be left out, and a picture that mlrun knows by name may be flat."""
    shape, given = like.shape[1:], array.shape[1:]
    flat = saved.data_kind == "standardise" and given == (np.prod(shape),)
    if array.ndim and (flat or [size for size in given if size != 1] == [size for size in shape if size != 1]):
        return array.reshape(len(array), *shape)
    # As after a collate function that pads each batch to its own length.
    if saved.task_kind.takes_any_length and len(given) == len(shape) and like.dtype.kind != "f":
        return array
    needed = ", ".join(["rows", *map(str, shape)])
    hint = "Give one row as x[None]." if array.size == np.prod(shape) else "Save it as the training data was."
    raise InputError(f"{source} has shape {array.shape}, and the model takes ({needed}). {hint}")


def prepared(saved: SavedRun, x: Arrays, source: object, first_row: int = 0) -> Arrays:
    dtype, wanted = saved.config.dtype, saved.zeros("x", 0)
    for name, array in x.items():
        require_finite(array, dtype, f"{source}: {name}", first_row)
        if name in wanted and wanted[name].dtype.kind != "f" and (array != array.astype(wanted[name].dtype)).any():
            raise InputError(f"{source}: {name} must hold {wanted[name].dtype} values, as the training data did.")
    if saved.data_kind == "standardise":
        return Standardise(saved.preprocessing["mean"], saved.preprocessing["std"], dtype)(x, Key(0, "test", 0, 0))
    return as_batch({name: np.asarray(x[name], wanted.get(name, x[name]).dtype) for name in x}, dtype)


def _array_parts(saved: SavedRun, source: Any, rows: int, keep: Sequence[str]) -> Iterator[Part]:
    if isinstance(source, Path):
        stored = stored_arrays(saved, source)
    else:
        try:
            stored, source = {name: np.asarray(each) for name, each in flatten("x", source).items()}, "The input"
        except ValueError as error:
            raise InputError(f"The input is not an array: {error}") from error
    x = array_inputs(saved, stored, source)
    count = len(next(iter(x.values())))
    for name in keep:
        if name not in stored or stored[name].shape != (count,):
            raise InputError(f"--keep: {source} has no array '{name}' of one value a row. It has: {some(stored)}.")
    check = InputCheck(saved)
    for start in range(0, count, rows):
        part = slice(start, start + rows)
        inputs = prepared(saved, {name: array[part] for name, array in x.items()}, source, start)
        check.add(inputs)
        kept = {name: stored[name][part] for name in keep}
        yield inputs, {name: each if each.dtype.kind in "fiub" else each.astype(str) for name, each in kept.items()}
    check.warn(source)
