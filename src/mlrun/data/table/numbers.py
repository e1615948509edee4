"""Numbers as people write them: with either decimal mark, with thousands marks, with a unit."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.listing import shown
from mlrun.data.table.amounts import NOTHING, PARTS, Notation, factor, notation, split_amount
from mlrun.data.table.chunk import VERSION, Cells, Chunk, Mark, factorize

# Excel writes TRUE and FALSE in the user's language.
TRUE = ("true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
FALSE = ("false", "no", "falsch", "faux", "falso", "onwaar")

_OTHER: dict[Mark, Mark] = {".": ",", ",": "."}
_PLAIN = {chr(0xFF00 + ord(plain) - 0x20): plain for plain in "0123456789+-.,%"}  # the full-width forms
_PLAIN |= {"\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2212": "-", "\u2019": "'"}
_TO_PLAIN = str.maketrans(_PLAIN)
_SHAPE = str.maketrans("456789", "111111")  # digits that no pattern tells apart


def _pattern(mark: Mark) -> str:
    point = re.escape(mark)
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{_OTHER[mark]} '][0-9]{{3}})+"
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if mark == "." else ""
    return rf"^[-+]?(?:(?:[0-9]+|{grouped}{lakhs})(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?$"


_NUMBER = {mark: re.compile(_pattern(mark)) for mark in _OTHER}
_UNIT = re.compile(r"^[-+]?([$€£¥₹₩₽]) ?[-+]?[0-9.,]|[0-9] ?([%$€£¥₹₩₽]|°?[^\W\d_][^\s\d]{0,7})$")


def plain(cell: str) -> str:
    return (cell if cell.isascii() else cell.translate(_TO_PLAIN)).strip()


def is_number(cell: str, unit: str | None = None) -> bool:
    cell = re.sub(_unit_pattern(unit), r"\1", plain(cell)) if unit else plain(cell)
    return len(cell) < 400 and any(pattern.match(cell) for pattern in _NUMBER.values())


def as_amount(cell: str) -> tuple[str, Notation] | None:
    """The digits of a number in any notation, and that notation."""
    found = split_amount(plain(cell))
    return found if found and any(pattern.match(found[0]) for pattern in _NUMBER.values()) else None


def common_unit(cells: Iterable[str]) -> str | None:
    """What most often stands beside a number among different cells, as in 5 kg, $5 or 5%."""
    units: Counter[str] = Counter()
    for cell in cells:
        found = _UNIT.search(plain(cell)[:100])
        if found and is_number(cell, found[1] or found[2]):
            units[found[1] or found[2]] += 1
    return next((unit for unit, count in units.most_common(1) if count > 1), None)


def find_decimal(cells: Iterable[str], likely: Mark, version: int = VERSION) -> Mark | None:
    """The decimal mark, by the cells that can be read in only one way. `likely` settles a file of only 1.234s."""
    votes: Counter[Mark] = Counter()
    doubtful: set[Mark] = set()
    marked = {plain(cell) for cell in cells if len(cell) < 40 and ("." in cell or "," in cell)}
    # Dollars and pounds have no third decimal after a comma.
    if version > 1 and any(re.fullmatch(r"[-(]?[$£] *[0-9]+,[0-9]{3}\)?", cell) for cell in marked):
        votes["."] += 1
    shapes = Counter(cell.translate(_SHAPE) for cell in {cell.strip("%$€£ ") for cell in marked})
    for cell, count in shapes.items():
        amount = split_amount(cell) if version > 1 else None
        fitting = [mark for mark, pattern in _NUMBER.items() if pattern.match(amount[0] if amount else cell)]
        if len(fitting) == 1:
            votes[fitting[0]] += count
        elif fitting and not (amount and (amount[1].unit or amount[1].inexact)):  # which may be just words
            doubtful.add("." if "." in cell else ",")
    if votes.total():
        return "," if votes[","] > votes["."] else "."
    return likely if doubtful == {likely} or (not doubtful and likely == ".") else None


def _unit_pattern(unit: str) -> str:
    literal = "".join(f"\\{each}" if each.isascii() and not each.isalnum() else each for each in unit)
    return rf"^([-+]?){literal} ?| ?{literal}$"


def present_text(chunk: Chunk, name: str) -> Cells:
    """The cells without padding, and null where one is empty or marks a missing value."""
    text = pc.utf8_trim(pc.utf8_trim_whitespace(chunk.text(name)), "\0")
    if not pc.all(pc.string_is_ascii(text)).as_py():
        for odd, usual in _PLAIN.items():
            text = pc.replace_substring(text, odd, usual)
    marks = pa.array([*chunk.reading.missing_marks, *(mark.strip().lower() for mark in chunk.reading.missing)])
    return pc.if_else(pc.is_in(pc.utf8_lower(text), marks), pa.scalar(None, pa.string()), text)


def holds_numbers(cells: Cells) -> bool:
    kind = cells.type
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind))


def to_floats(cells: Cells) -> np.ndarray:
    """The cells as float64, with NaN for null."""
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def read_numbers(chunk: Chunk, name: str, column: Mapping[str, Any] | None = None, fix: str = "") -> np.ndarray:
    """A column as float64, with NaN for a missing value. `column` has the `common_style` of its amounts."""
    cells = chunk.cells(name)
    if holds_numbers(cells):
        values = to_floats(cells.cast(pa.string()) if pa.types.is_decimal(cells.type) else cells)
    else:
        values = _parse(chunk, name, column or {}, fix)
    if codes := chunk.reading.missing_numbers:
        values = np.where(np.isin(values, codes), np.nan, values)
    if np.fmax.reduce(values, initial=0) > 1e150 or np.fmin.reduce(values, initial=0) < -1e150:
        chunk.refuse(name, np.abs(values) > 1e150, "is infinite, or too large to scale. Correct it, or empty the cell.")
    return values


def read_booleans(chunk: Chunk, name: str) -> np.ndarray:
    """A column as 1 and 0, with NaN for a missing value."""
    text = pc.utf8_lower(present_text(chunk, name))
    yes, no = (np.asarray(pc.is_in(text, pa.array(words))) for words in ((*TRUE, "1", "1.0"), (*FALSE, "0", "0.0")))
    chunk.refuse(name, np.asarray(text.is_valid()) & ~yes & ~no, "is neither true nor false. Correct it.")
    return np.where(yes | no, yes, np.nan)


def _parse(chunk: Chunk, name: str, column: Mapping[str, Any], fix: str) -> np.ndarray:
    text = cells = present_text(chunk, name)
    if unit := column.get("unit"):
        text = pc.replace_substring_regex(text, _unit_pattern(unit), r"\1")
    first, factors = chunk.decimal or ".", np.ones(1)
    wrong = _misfits(text, first)
    if amounts := wrong.any():
        text, factors = _split_amounts(chunk, name, pc.if_else(wrong, cells, text), column)
        wrong = _misfits(text, first)
    divisor = np.ones(1)
    if unit == "%" or amounts:  # as a workbook stores it
        percent = np.asarray(pc.match_substring(cells, "%").fill_null(False))
        divisor = np.where(percent | column.get("bare_percent", False), 100, 1)
    readings, faults = [], []
    for mark in [first] if chunk.reading.decimal else [first, _OTHER[first]]:
        wrong = wrong if mark == first else _misfits(text, mark)
        if wrong.any():
            faults.append(np.flatnonzero(wrong))
            continue
        digits = text
        for old, new in ((_OTHER[mark], ""), (" ", ""), ("'", ""), (mark, ".")):
            digits = pc.replace_substring(digits, old, new)
        readings.append(to_floats(digits) * factors / divisor)
        if chunk.decimal:
            break
    if not readings:
        row = int(min(faults, key=len)[0])
        if is_number(text[row].as_py()):
            raise chunk.fault(name, row, "has another decimal mark than the rest. Correct it, or set data.decimal.")
        raise chunk.fault(name, row, f"is not a number. {fix or 'Correct it.'}")
    problem = "could have a decimal mark or a thousands mark. Set data.decimal=point or data.decimal=comma."
    chunk.refuse(name, (readings[0] != readings[-1]) & ~np.isnan(readings[0]), problem)
    return readings[0]


def _misfits(text: Cells, mark: Mark) -> np.ndarray:
    return ~np.asarray(pc.match_substring_regex(text, _NUMBER[mark].pattern).fill_null(True))


def _split_amounts(chunk: Chunk, name: str, text: Cells, column: Mapping[str, Any]) -> tuple[Cells, np.ndarray]:
    """Each cell's digits, and what they are to be multiplied by. A cell that is no amount stays as it is."""
    parts = pc.extract_regex(pc.replace_substring_regex(text, NOTHING, "0"), PARTS)
    before, digits, after = (pc.struct_field(parts, part) for part in ("before", "digits", "after"))
    # However long the column, few cells differ in more than their digits.
    around = pc.binary_join_element_wise(before, after, "0").fill_null("?0")
    (distinct, which), factors, currencies = factorize(around), [], set[str]()
    for index, each in enumerate(distinct.to_pylist()):
        found = notation(*each.split("0", 1))
        size = found and factor(found, column)
        currencies |= {found.currency} - {""} if found else set()
        if found and (len(currencies) > 1 or (size is None and "unit" in column)):
            others = shown(column.get("unit") or min(currencies - {found.currency}))
            problem = f"is not in {others}, as the rest are. Convert it, or add the column to data.categorical."
            chunk.refuse(name, which == index, problem)
        factors.append(size or np.nan)
    sizes = np.array(factors)[which]
    return pc.if_else(np.isnan(sizes), text, digits), sizes
