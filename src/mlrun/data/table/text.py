"""Columns of free text, as weighted terms: hashes of their words, pairs of words and runs of characters."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mlrun.data.table.chunk import Chunk
from mlrun.data.table.kinds import ENOUGH_ROWS, infer_kind, sample_rows
from mlrun.data.table.numbers import holds_numbers, present_text

MAX_TERMS = 16_384  # of a column
MAX_ROW_TERMS = 1_024  # a cell with more keeps its rarest
MAX_CHARACTERS = 20_000  # of a cell; the rest is not read
_FITTED_ROWS, _ROWS_AT_ONCE = 20_000, 256
_RUN = 4  # characters
# Thai, Lao, Burmese, Khmer, Japanese and Chinese, which put no spaces between words.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_DIGITS, _WORD = re.compile(r"\d+"), re.compile(r"[^\W_]\S*")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SPACE = ord(" ")


class _Spelling(dict[int, str]):
    """For `str.translate`: each mark and each character of an unspaced script becomes a word."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        kind = unicodedata.category(character)[0]
        joins = kind in "LMN" and not _UNSPACED.match(character)
        self[code] = " " if kind in "ZC" else character if joins else f" {character} "
        return self[code]


_SPELLING = _Spelling()


def is_free_text(table: Chunk, name: str) -> bool:
    """Whether most cells differ, and have three words or more. Digits do not count, or "order no. 17" would."""
    if holds_numbers(table.cells(name)):
        return False
    present = present_text(table, name).drop_null()
    cells = [_DIGITS.sub("", cell[:200]) for cell in present.take(sample_rows(len(present))).to_pylist()]
    if len(cells) < ENOUGH_ROWS or len(set(cells)) <= len(cells) / 2:
        return False
    words = [max(len(_WORD.findall(cell)), len(_UNSPACED.findall(cell)) / 2) for cell in cells]
    return bool(np.mean(words) >= 3) and infer_kind(table, name)["kind"] == "category"


def fit_text(chunk: Chunk, name: str, rows: np.ndarray) -> dict[str, Any] | None:
    """The commonest terms of the training `rows`, rarest first. None if no term is in two of them."""
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _FITTED_ROWS), dtype=int)]
    found = list(_terms_by_part(present_text(chunk, name).take(rows)))
    terms, counts = np.unique(np.concatenate([terms for _, terms in found]), return_counts=True)
    kept = np.argsort(counts, kind="stable")[-MAX_TERMS:]
    kept = kept[counts[kept] > 1]
    if not len(kept):
        return None
    longest = max(int(np.bincount(cells).max(initial=0)) for cells, _ in found)
    sizes = {"rows": len(rows), "row_terms": min(2 * longest, MAX_ROW_TERMS, len(kept))}
    return {"name": name, "kind": "text", **sizes, "terms": terms[kept].tolist(), "counts": counts[kept].tolist()}


class Vocabulary:
    """A fitted column of text."""

    def __init__(self, column: Mapping[str, Any]) -> None:
        self.name, self.size, self.row_terms = column["name"], len(column["terms"]), column["row_terms"]
        terms = np.array(column["terms"], np.uint32)
        self._places = np.argsort(terms)
        self._sorted = terms[self._places]
        self._weights = np.append(np.log((1 + column["rows"]) / (1 + np.array(column["counts"]))) + 1, 0)

    def numbered(self, chunk: Chunk) -> np.ndarray:
        """The places of each row's known terms, followed by -1s."""
        numbers = np.full((chunk.rows, self.row_terms), -1, np.int16)
        for part, (cells, terms) in enumerate(_terms_by_part(present_text(chunk, self.name))):
            at = np.searchsorted(self._sorted, terms).clip(max=self.size - 1)
            known = self._sorted[at] == terms
            cells, places = np.divmod(np.sort(cells[known] * self.size + self._places[at[known]]), self.size)
            order = np.arange(len(cells)) - np.searchsorted(cells, cells)
            fits = order < self.row_terms
            numbers[part * _ROWS_AT_ONCE + cells[fits], order[fits]] = places[fits]
        return numbers

    def write(self, numbers: np.ndarray, x: np.ndarray) -> None:
        """Puts each term's inverse document frequency into the zeros `x`, scaled so that a row has length 1."""
        weights = self._weights[numbers]
        lengths = np.sqrt(np.square(weights).sum(1))
        rows, slots = np.nonzero(numbers >= 0)
        x[rows, numbers[rows, slots]] = weights[rows, slots] / lengths[rows]


def _terms_by_part(cells: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for start in range(0, len(cells), _ROWS_AT_ONCE):
        yield _terms(cells[start : start + _ROWS_AT_ONCE].to_pylist())


def _terms(cells: list[str | None]) -> tuple[np.ndarray, np.ndarray]:
    """Each different term of each cell: the cell's number, and the term's 32-bit hash."""
    folded = (unicodedata.normalize("NFKC", (cell or "")[:MAX_CHARACTERS]).casefold() for cell in cells)
    texts = [f" {' '.join(text.translate(_SPELLING).split())} " for text in folded]
    codes = np.frombuffer("".join(texts).encode("utf-32-le"), "<u4").astype(np.uint64)
    owners = np.repeat(np.arange(len(texts), dtype=np.uint64), [len(text) for text in texts])

    letters = np.flatnonzero(codes != _SPACE)
    begins = codes[letters - 1] == _SPACE
    firsts = np.flatnonzero(begins)
    places = np.arange(len(letters)) - firsts[np.cumsum(begins) - 1]
    words = np.add.reduceat(_mixed(codes[letters] + (places.astype(np.uint64) << 32)), firsts)
    sequences = [(words, owners[letters[firsts]], length) for length in (1, 2)]
    pairs = np.sort(np.concatenate([_runs(*sequence) for sequence in (*sequences, (codes, owners, _RUN))]))
    pairs = pairs[np.diff(pairs, prepend=~pairs[:1]) != 0]
    return (pairs >> 32).astype(np.int64), pairs.astype(np.uint32)


def _runs(items: np.ndarray, owners: np.ndarray, length: int) -> np.ndarray:
    """For each run of `length` items within one cell, the cell's number above a hash of the run."""
    count = max(len(items) - length + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = _mixed(hashes + items[offset : offset + count])
    whole = owners[:count] == owners[length - 1 : length - 1 + count]
    return (owners[:count] << 32 | hashes >> 32)[whole]


def _mixed(values: np.ndarray) -> np.ndarray:
    """Spreads each bit over the others. Stored runs depend on this arithmetic."""
    values = values * _MULTIPLIER
    return (values ^ values >> 32) * _MULTIPLIER
