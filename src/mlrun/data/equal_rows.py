"""Finding rows that are copies of one another."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

log = logging.getLogger(__name__)

# For some rows, by their numbers: a number for each, which is the same where their cells are.
Column = Callable[[np.ndarray], np.ndarray]

_NARROW = 32  # values in a row; wider rows are not equal by chance
_SAMPLE = 4_000
_SLAB = 2**13  # rows


def find_copies(rows: np.ndarray, columns: Sequence[Column], by_chance: bool = True) -> np.ndarray | None:
    """For each of `rows`, the place of the first that it is a copy of, or its own. None if there are no copies.

    Rows may also be equal `by_chance`, as in a table of a few yes-or-no columns. Those are no copies: new rows will
    equal training rows just as often, and keeping them on one side would make the score too low.
    """
    places, hashes = np.arange(len(rows)), np.zeros(len(rows), np.uint64)
    for done, column in enumerate(columns, 1):
        hashes ^= _bits(column(rows if len(places) == len(rows) else rows[places]))
        _mixed(hashes)
        if done in (4, 16, len(columns)) or not by_chance:  # most rows differ early, and need not be read further
            ordered = np.sort(hashes)
            # By sorting, since NumPy 2.0's table of values overflows on such large ones.
            repeated = np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]], kind="sort")
            places, hashes = places[repeated], hashes[repeated]
            if not len(places):
                return None
    _, first, member, sizes = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    copied = sizes <= max(20, len(rows) // 50)  # a larger set is a common kind of row, such as all zeros
    if by_chance:
        # A copy must be well above chance, which is higher than expected where columns are related.
        expected = _expected_equals(rows, rows[places[first]], columns)
        share = (sizes - 1)[copied & (expected < 0.5)].sum() / len(rows)
        copied &= expected < (1e-6 if share and _are_crowded(rows, columns) else share / 4)
    if not copied.any():
        return None
    originals = np.arange(len(rows))
    originals[places] = np.where(copied[member], places[first][member], places)
    return originals


def copies_in_arrays(x: np.ndarray, y: np.ndarray | None, count: int) -> np.ndarray | None:
    """As `find_copies`, for the first `count` rows. A mapped array is never copied whole."""
    width = math.prod(x.shape[1:])
    if width > _NARROW:
        probes = np.unravel_index((np.arange(_NARROW) * 0.6180339887498949 % 1 * width).astype(int), x.shape[1:])
        return find_copies(np.arange(count), [partial(_hash_of_some, x, probes), partial(_hash_of_all, x)], False)
    columns = [x[(slice(None), *index)] for index in np.ndindex(x.shape[1:])]
    columns += [y] if y is not None and y.ndim == 1 else []
    return find_copies(np.arange(count), [column.__getitem__ for column in columns])


def warn_of_shared_rows(copies: np.ndarray | None, training: int, files: Mapping[str, np.ndarray]) -> None:
    """Warns of rows in validation or test files that are also training rows.

    `files` has the places of the rows of each file that the user set aside. The first `training` places are not.
    """
    for path, places in files.items():
        if copies is not None and (count := np.count_nonzero(copies[places] < training)):
            message = "%s: %s of its %s rows are also training rows, so its score will be too good. Remove them."
            log.warning(message, path, f"{count:,}", f"{len(places):,}")


def _expected_equals(rows: np.ndarray, asked: np.ndarray, columns: Sequence[Column]) -> np.ndarray:
    """How many of `rows` would equal each of `asked`, if the columns were independent."""
    sample = rows[np.random.default_rng(0).permutation(len(rows))[:_SAMPLE]]
    expected = np.full(len(asked), float(len(rows)))
    for column in columns:
        cells = _bits(column(np.concatenate([sample, asked])))
        known, cells = np.sort(cells[: len(sample)]), cells[len(sample) :]
        count = np.searchsorted(known, cells, "right") - np.searchsorted(known, cells)
        expected *= np.maximum(count / len(sample), 1 / len(rows))
        if expected.max() < 1e-8:
            break
    return expected


def _are_crowded(rows: np.ndarray, columns: Sequence[Column]) -> bool:
    """Whether many rows differ in one column only, as they do where rows are equal by chance."""
    if not 2 < len(columns) <= _NARROW:
        return False
    sample = rows[np.random.default_rng(0).permutation(len(rows))[: 5 * _SAMPLE]]
    salts = _mixed(np.arange(1, len(columns) + 1, dtype=np.uint64))
    hashes = np.stack([_mixed(_bits(column(sample)) ^ salt) for column, salt in zip(columns, salts, strict=True)])
    whole = hashes.sum(0)
    distinct = len(np.unique(whole))
    # The second most, since one column of measurements may be all that tells rows apart.
    neighbours = sorted(distinct - len(np.unique(whole - each)) for each in hashes)[-2]
    return neighbours >= max(5, (len(sample) - distinct) / 4)


def _hash_of_some(x: np.ndarray, probes: tuple[np.ndarray, ...], rows: np.ndarray) -> np.ndarray:
    salts = _mixed(np.arange(1, _NARROW + 1, dtype=np.uint64))
    parts = (x[(rows[start : start + _SLAB, None], *probes)] for start in range(0, len(rows), _SLAB))
    return np.concatenate([_mixed(_bits(part) ^ salts).sum(1) for part in parts])


def _hash_of_all(x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.array([hash(x[row].tobytes()) for row in rows], np.int64)


def _bits(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.uint64)
    return np.add(values, 0.0, dtype=np.float64).view(np.uint64)  # adding 0 makes -0.0 the same as 0.0


def _mixed(words: np.ndarray) -> np.ndarray:
    """Scrambles in place, by MurmurHash3's finalizer."""
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        words ^= words >> np.uint64(33)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(33)
    return words
