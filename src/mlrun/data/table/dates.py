"""Dates and times as seconds since 1970. One without a zone counts as UTC, so the machine's zone changes nothing."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.table.chunk import Cells, Chunk
from mlrun.data.table.numbers import present_text, read_numbers, to_floats

_SPREADSHEET_1970 = 25569
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_YEAR = r"(?P<year>[0-9]{4}|[0-9]{2})"
_TIME = (
    r"(?:(?:t|,? +)(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})(?::(?P<second>[0-9]{2}(?:\.[0-9]+)?))? ?(?P<half>am|pm)?"
    r" ?(?:z|utc|gmt|(?P<sign>[-+])(?P<zone_hour>[0-9]{2}):?(?P<zone_minute>[0-9]{2})?)?)?"
)
_EITHER_ORDER = rf"^(?P<day>[0-9]{{1,2}})[-/](?P<month>[0-9]{{1,2}})[-/]{_YEAR}{_TIME}$"
_FORMS = (
    rf"^(?P<year>[12][0-9]{{3}})[-/.](?P<month>[0-9]{{1,2}})[-/.](?P<day>[0-9]{{1,2}}){_TIME}$",
    _EITHER_ORDER,
    rf"^(?P<day>[0-9]{{1,2}})\. ?(?P<month>[0-9]{{1,2}})\. ?(?P<year>[0-9]{{4}}){_TIME}$",
    rf"^(?P<day>[0-9]{{2}})\.(?P<month>[0-9]{{2}})\.(?P<year>[0-9]{{2}}){_TIME}$",
    rf"^(?P<day>[0-9]{{1,2}})[ -]{_MONTH},?[ -]{_YEAR}{_TIME}$",
    rf"^{_MONTH} (?P<day>[0-9]{{1,2}}),? (?P<year>[0-9]{{4}}){_TIME}$",
    r"^(?P<year>(?:19|20)[0-9]{2})-(?P<month>0[1-9]|1[0-2])$",
)
_COMPILED = [re.compile(form) for form in _FORMS]


def is_date(cell: str) -> bool:
    return any(form.match(cell.strip().lower()) for form in _COMPILED)


def holds_dates(cells: Cells) -> bool:
    return bool(pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type))


def are_day_numbers(values: np.ndarray) -> bool:
    """Whether they could be a spreadsheet's dates that have lost their format: days since 1899, for 1954 to 2064."""
    known = values[~np.isnan(values)]
    return bool(len(known)) and 20_000 <= known.min() <= known.max() <= 60_000


def find_day_first(chunk: Chunk, name: str) -> bool | None:
    """Whether 01/02/2024 is in February, if the setting or another date of the column says."""
    if chunk.reading.day_first is not None or holds_dates(chunk.cells(name)):
        return chunk.reading.day_first
    parts = pc.extract_regex(pc.utf8_lower(present_text(chunk, name).unique()), _EITHER_ORDER).drop_null()
    first, second = (np.count_nonzero(_part(parts, part) > 12) for part in ("day", "month"))
    return bool(first >= second) if first or second else None


def read_dates(chunk: Chunk, name: str, day_first: bool | None) -> np.ndarray:
    """As float64, with NaN for a missing value."""
    cells = chunk.cells(name)
    if holds_dates(cells):
        stamps = cells.cast(pa.timestamp("us", getattr(cells.type, "tz", None)), safe=False)
        return to_floats(stamps.cast(pa.int64())) / 1e6
    text = pc.utf8_lower(present_text(chunk, name))
    if pc.all(pc.match_substring_regex(text, r"^[2-6][0-9]{4}([.,][0-9]+)?$")).as_py():
        return np.round((read_numbers(chunk, name) - _SPREADSHEET_1970) * 86400, 3)
    distinct = text.unique()
    which, seconds = np.asarray(pc.index_in(text, distinct)), np.full(len(distinct), np.nan)
    unread = np.asarray(distinct.is_valid()).copy()
    for form in _FORMS:
        if not unread.any():
            break
        parts = pc.extract_regex(distinct, form)
        matched, parts = np.asarray(parts.is_valid()), parts.drop_null()
        month, day = _part(parts, "month"), _part(parts, "day", 1)
        if form == _EITHER_ORDER and day_first is None and (month != day).any():
            row = int(np.argmax(which == np.flatnonzero(matched)[np.argmax(month != day)]))
            raise chunk.fault(name, row, "could have the day or the month first. Set data.day_first=true or false.")
        if form == _EITHER_ORDER and not day_first:
            month, day = day, month
        seconds[matched] = _seconds(parts, month.astype(int), day)
        unread &= np.isnan(seconds)
    if unread.any():
        problem = "is not a date like the others. Correct it, or add the column to data.categorical or data.ignore."
        raise chunk.fault(name, int(unread[which].argmax()), problem)
    return seconds[which]


def _part(parts: Cells, name: str, absent: int = 0) -> np.ndarray:
    if parts.type.get_field_index(name) < 0:
        return np.full(len(parts), float(absent))
    text = parts.field(name)
    if name == "month":
        text = pc.coalesce(pc.add(pc.index_in(text, pa.array(_MONTHS)), 1).cast(pa.string()), text)
    elif name in ("half", "sign"):
        return to_floats(pc.index_in(text, pa.array(["", "am", "pm"] if name == "half" else ["", "+", "-"])))
    return to_floats(pc.if_else(pc.equal(text, ""), "0", text))


def _seconds(parts: Cells, month: np.ndarray, day: np.ndarray) -> np.ndarray:
    """NaN where there is no such day or time."""
    year, hour, minute, second, half = (_part(parts, name) for name in ("year", "hour", "minute", "second", "half"))
    year = year + np.select([year < 69, year < 100], [2000, 1900])  # as POSIX reads two digits
    months = ((year - 1970) * 12 + month - 1).astype(np.int64)
    start, end = ((months + n).astype("datetime64[M]").astype("datetime64[D]").astype(np.int64) for n in (0, 1))
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= end - start) & (hour <= 24) & (minute < 60)
    hour = np.where(half > 0, hour % 12 + 12 * (half - 1), hour)
    zone = (_part(parts, "zone_hour") * 60 + _part(parts, "zone_minute")) * np.where(_part(parts, "sign") == 2, -1, 1)
    return np.where(real & (second < 61), (start + day - 1) * 86400 + (hour * 60 + minute - zone) * 60 + second, np.nan)
