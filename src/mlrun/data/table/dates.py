"""Dates as seconds since 1970. One without a zone counts as UTC, so the machine's zone changes nothing.

A cell is cut into its day and its time. Few days are different even in a long table, so dateutil can read each.
"""

import contextlib
import datetime
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.table.chunk import VERSION, Cells, Chunk, factorize
from mlrun.data.table.numbers import present_text, read_numbers, to_floats

_SPREADSHEET_1970 = 25569
# In English, German, French and Spanish.
_MONTHS = {
    "jan": "january|januar|janv|janvier|ene|enero",
    "feb": "february|februar|févr?|février|febrero",
    "mar": "march|mär|mrz|märz|mars|marzo",
    "apr": "april|avr|avril|abr|abril",
    "may": "mai|mayo",
    "jun": "june|juni|juin|junio",
    "jul": "july|juli|juil|juillet|julio",
    "aug": "august|août|ago|agosto",
    "sep": "sept|september|septembre|septiembre",
    "oct": "october|okt|oktober|octobre|octubre",
    "nov": "november|novembre|noviembre",
    "dec": "december|dez|dezember|déc|décembre|dic|diciembre",
}
_ZONES = {"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "cet": 1, "cest": 2}
_ZONES |= {"bst": 1, "": 0, "z": 0, "utc": 0, "gmt": 0}
_TIME = (
    r"(?:(?:t|,? +|,? at )(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:\.[0-9]+)?))?"
    rf" ?(?P<half>am|pm)? ?(?P<zone>{'|'.join(filter(None, _ZONES))})?"
    r"(?:(?P<sign>[-+])(?P<zone_hour>[0-9]{1,2}):?(?P<zone_minute>[0-9]{2})?)?(?P<year> [0-9]{4})?)?"
)
_CELL = rf"(?s)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<day>.*?){_TIME}$"
_SPLIT = re.compile(_CELL)

_DAY, _YEAR, _LONG_YEAR = "[0-9]{1,2}", "(?:[0-9]{4}|[0-9]{2})", "(?:1[6-9]|2[01])[0-9]{2}"
_EITHER_ORDER = rf"(?P<first>{_DAY})[-/](?P<second>{_DAY})[-/]{_YEAR}"
_ENGLISH = rf"({'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_USUAL = re.compile(
    rf"[12][0-9]{{3}}[-/.]{_DAY}[-/.]{_DAY}|(?:19|20)[0-9]{{2}}-(?:0[1-9]|1[0-2])|{_EITHER_ORDER}"
    rf"|{_DAY}\. ?{_DAY}\. ?[0-9]{{4}}|(?:[0-9]{{2}}\.){{2}}[0-9]{{2}}"
    rf"|{_DAY}[ -]{_ENGLISH},?[ -]{_YEAR}|{_ENGLISH} {_DAY},? [0-9]{{4}}"
)
_MONTH = re.compile(r"(?<![^\W\d])(?:" + "|".join(f"({a}|{b})" for a, b in _MONTHS.items()) + r")(?![^\W\d])\.?")
# Day, month and year in any order, with the month's name put as @.
_NUMBER = "[0-9]{1,4}(?:st|nd|rd|th)?"
_NAMED = re.compile(rf"(?:{_NUMBER}[-/., ]{{0,2}}(?:of |de )?){{0,2}}@(?:[-/, ']{{0,2}}(?:de )?{_NUMBER}){{0,2}}")
_SHORT = re.compile(rf"(?:@[-/ ]?'?({_DAY})|({_DAY})[-/. ] ?@)")
_PERIODS = [
    re.compile(form.replace("Y", f"(?P<year>{_LONG_YEAR})"))
    for form in (
        r"Y[-/ :]?q(?P<quarter>[1-4])",
        r"q(?P<quarter>[1-4])[-/ ]?Y",
        r"(?P<quarter>[1-4])q[-/ ]?Y",
        r"Y-?w(?P<week>[0-9]{2})",
        r"Y(?:[-/]| ?m)(?P<month>0?[1-9]|1[0-2])",
        r"(?P<month>0?[1-9]|1[0-2])[-/]Y",
        r"Y[年년] ?(?P<month>[0-9]{1,2})[月월](?: ?(?P<day>[0-9]{1,2})[日일])?",
    )
]


def is_date(cell: str, version: int = VERSION) -> bool:
    """Whether a cell has the form of a date. 30 February does, and so is refused, not taken for a category."""
    day = _day_text(cell)
    if _USUAL.fullmatch(day):
        return version > 1 or cell.strip().lower().startswith(day)
    if version < 2 or not re.search("[0-9]", day):
        return False
    return bool(_NAMED.fullmatch(_MONTH.sub("@", day))) or any(form.fullmatch(day) for form in _PERIODS)


def is_day_number(cell: str) -> bool:
    """Whether a cell could be a date that has lost its format in a spreadsheet."""
    return bool(re.fullmatch("[2-5][0-9]{4}", cell))


def holds_dates(cells: Cells) -> bool:
    return bool(pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type))


def are_day_numbers(values: np.ndarray, version: int = VERSION) -> bool:
    """Whether numbers could be a spreadsheet's days since 1899, for 1954 to 2064, or dates such as 20240131."""
    known = values[~np.isnan(values)]
    if not len(known):
        return False
    months, days = known // 100 % 100, known % 100
    compact = ((known > 19e6) & (known < 21e6) & (months >= 1) & (months <= 12) & (days >= 1) & (days <= 31)).all()
    return 20_000 <= known.min() <= known.max() <= 60_000 or (version > 1 and bool(compact))


def date_style(cells: Iterable[str]) -> dict[str, Any]:
    """What only the whole column tells: whether the 12 of Sep-12 is a day, and the century of a two-digit year."""
    days = {_MONTH.sub("@", _day_text(cell)) for cell in cells}
    style: dict[str, Any] = {}
    numbers = [found[1] or found[2] for found in map(_SHORT.fullmatch, days) if found]
    if numbers and 2 * len(numbers) >= len(days):
        in_a_month = all(1 <= int(number) <= 31 for number in numbers)
        if in_a_month and any(len(number) == 1 or int(number) >= 30 for number in numbers):
            return {"lacks": "year"}
        style["lacks"] = "day"
    years = {int(found[0]) for found in map(_short_year, days) if found}
    return style | {"first_year": _first_year(years)} if years else style


def find_day_first(chunk: Chunk, name: str) -> bool | None:
    """Whether 01/02/2024 is in February, if the setting or another date of the column says."""
    if chunk.reading.day_first is not None or holds_dates(chunk.cells(name)):
        return chunk.reading.day_first
    text, form = chunk.text(name), rf"^\s*(?:\pL+\.?,? )?{_EITHER_ORDER}"
    parts = pc.extract_regex(text.filter(pc.match_substring_regex(text, form)).unique(), form)
    first, second = (np.count_nonzero(_part(parts, part) > 12) for part in ("first", "second"))
    return bool(first >= second) if first or second else None


def read_dates(chunk: Chunk, name: str, day_first: bool | None, column: Mapping[str, Any] | None = None) -> np.ndarray:
    """A column's dates as float64 seconds, with NaN for a missing value. `column` has the `date_style`."""
    cells = chunk.cells(name)
    if holds_dates(cells):
        stamps = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False)
        return to_floats(stamps.cast(pa.int64())) / 1e6
    text = present_text(chunk, name)
    with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601, in whole seconds and without a zone
        return to_floats(text.cast(pa.timestamp("s")).cast(pa.int64()))
    if pc.all(pc.match_substring_regex(text, r"^[2-6][0-9]{4}([.,][0-9]+)?$")).as_py():
        return np.round((read_numbers(chunk, name) - _SPREADSHEET_1970) * 86400, 3)
    distinct, which = factorize(text)
    parts = pc.extract_regex(pc.utf8_lower(distinct).fill_null(""), _CELL)
    days, which_day = factorize(pc.binary_join_element_wise(parts.field("day"), parts.field("year"), ""))
    numbers = []
    for index, day in enumerate(days.to_pylist()):
        either = re.fullmatch(_EITHER_ORDER, day)
        if either and day_first is None and int(either[1]) != int(either[2]):
            problem = "could have the day or the month first. Set data.day_first=true or false."
            chunk.refuse(name, which_day[which] == index, problem)
        try:
            numbers.append(float((_read_day(day, bool(day_first), column or {}) - datetime.date(1970, 1, 1)).days))
        except (ValueError, OverflowError):
            numbers.append(np.nan)
    values = _seconds(np.array(numbers)[which_day], parts)[which]
    problem = "is not a date like the others. Correct it, or add the column to data.categorical or data.ignore."
    chunk.refuse(name, np.isnan(values) & np.asarray(text.is_valid()), problem)
    return values


def _day_text(cell: str) -> str:
    found = _SPLIT.match(cell.strip().lower()) if len(cell) < 80 else None
    return found["day"] + (found["year"] or "") if found else ""


def _short_year(day: str) -> re.Match[str] | None:
    """Finds a two-digit year: the last number, unless there is one of four digits."""
    return None if re.search("[0-9]{4}", day) else re.search(r"(?<![0-9])[0-9]{1,2}(?=[^0-9]*$)", day)


def _first_year(years: set[int]) -> int:
    """The earliest two-digit year: 1930, as in spreadsheets, or later so as not to cut a run of years."""
    start = 30
    while start < 130:
        gap = min((start - 1 - year) % 100 for year in years)
        if gap >= 10 or (gap >= 3 and start % 100 in years):
            break
        start += 1
    return start + (1900 if start < 70 else 1800)


def _read_day(day: str, day_first: bool, column: Mapping[str, Any]) -> datetime.date:
    from dateutil import parser

    if re.fullmatch(r"[0-9]{4}(-?)[0-9]{2}\1[0-9]{2}", day):
        return datetime.date.fromisoformat(day)
    if is_day_number(day):
        return datetime.date(1970, 1, 1) + datetime.timedelta(int(day) - _SPREADSHEET_1970)
    if re.fullmatch(_LONG_YEAR, day):  # among dates that are better known
        return datetime.date(int(day), 1, 1)
    if not is_date(day):
        raise ValueError(day)
    for found in filter(None, (form.fullmatch(day) for form in _PERIODS)):
        part = {name: int(text or 1) for name, text in found.groupdict().items()}
        if "week" in part:
            return datetime.date.fromisocalendar(part["year"], part["week"], 1)
        return datetime.date(part["year"], part.get("month") or 3 * part["quarter"] - 2, part.get("day", 1))
    day = re.sub(_ENGLISH, r"\1", _MONTH.sub(lambda name: list(_MONTHS)[(name.lastindex or 1) - 1], day))
    year = _short_year(day)
    if year and len(re.findall("[0-9]+", day)) == 1 and "lacks" not in column:
        raise ValueError(day)
    if year and column.get("lacks") != "year":  # dateutil would choose the century by today's date
        first = column.get("first_year", 1969)
        day = f"{day[: year.start()]}{first + (int(year[0]) - first) % 100}{day[year.end() :]}"
    numbers = [int(number) for number in re.findall("[0-9]+", day)]
    day_first = numbers[0] < 100 and (day_first or "." in day)
    date = parser.parse(re.sub("'|de ", " ", day), default=datetime.datetime(2000, 1, 1), dayfirst=day_first).date()
    if len(numbers) == 3 and date.month != numbers[1 if day_first or numbers[0] >= 100 else 0]:
        raise ValueError(day)  # dateutil swaps a day and a month that do not fit
    return date


def _part(parts: Cells, name: str) -> np.ndarray:
    text = parts.field(name)
    return to_floats(pc.if_else(pc.equal(text, ""), "0", text))


def _seconds(days: np.ndarray, parts: Cells) -> np.ndarray:
    """Each day and time as seconds since 1970, with NaN where there is no such time."""
    hour, minute, second = (_part(parts, name) for name in ("hour", "minute", "second"))
    real = (hour <= 24) & (minute < 60) & (second < 61)
    half, sign, named = (
        np.asarray(pc.index_in(parts.field(name), pa.array(words)))
        for name, words in {"half": ["", "am", "pm"], "sign": ["-", "", "+"], "zone": list(_ZONES)}.items()
    )
    hour = np.where(half > 0, hour % 12 + 12 * (half - 1), hour)
    zone = (_part(parts, "zone_hour") * 60 + _part(parts, "zone_minute")) * (sign - 1)
    zone += 60 * np.array(list(_ZONES.values()))[named]
    return np.where(real, days * 86400 + (hour * 60 + minute - zone) * 60 + second, np.nan)
