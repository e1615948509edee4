"""Columns that say which row or which individual it is, and nothing about it."""

import re
from typing import NamedTuple

import numpy as np

from mlrun.data.table.kinds import ENOUGH_ROWS
from mlrun.data.table.leaks.sample import HEAD, Column, Sample, correlation, numbered_cells
from mlrun.data.table.leaks.times import is_named_for_time

_WHO = (
    "customer|cust|client|user|patient|subject|subj|participant|respondent|person|individual|member|student|pupil|"
    "employee|worker|household|hh|family|account|acct|device|session|speaker|author|player|animal|firm|company|email"
)
_WHAT = "row|case|obs|observation|record|rec|order|invoice|transaction|ticket|sample|item|product|store|policy|loan"
# These match a name's words, joined by spaces.
_ID = re.compile(
    rf"(.* )?(id|uuid|guid|identifier|ssn|mrn)( ?([0-9]+|no|nr|num|number|code))?|id .*|"
    rf"({_WHO}|{_WHAT}|pat|fam|[pus])id|"
    rf"({_WHO}|{_WHAT}) ?(no|nr|num|number|code|key|ref)|row ?names?"
)
_INDIVIDUAL = re.compile(rf"({_WHO}|case|ref|reference|key|no|nr)( ?name)?")
_PERSON = re.compile(rf"({_WHO}) ?id|patient|participant")  # an id even where there are few
_SERIAL = re.compile(rf"(.* )?(idx|key|no|nr|number|ref|reference|serial|seq|code)|index|{_WHO}|{_WHAT}")
_CODE = re.compile(
    r"(.* )?(zip5?|zipcode|postcode|postalcode|postal|plz|fips|geoid|zcta5?|tract|naics|sic|mcc|icd[0-9]*|areacode)|"
    r"(?!.* of )(.* )?(code|codes)|fips .*"
)
# Quantities, and first names, which unrelated people share.
_DESCRIPTIVE = re.compile(
    r"(.* )?(age|score|size|count|dose|length|width|height|weight|depth|area|price|amount|temperature|hours|days|"
    r"months|years|population|(fi?rst|given|fore|middle|f) ?(name|nm))|x[0-9]+"
)
_FEW = 10  # values; an id with fewer names kinds of thing, as type_id does
_MANY = 30  # groups, for a column whose name does not say that it is an id
_SMALL = 20_000  # rows; in a larger table, reading every column of whole numbers in full would slow the start


class Id(NamedTuple):
    name: str
    groups: np.ndarray | None = None  # where it repeats: a number for each row of the table, or -1 for none
    similarity: float = 0.0  # of the targets within a group
    is_input: bool = False  # it tells the groups apart, but may also measure them, as the size of a school does


def is_code(column: Column) -> bool:
    """Whether a column holds numbers that name kinds, such as postcodes."""
    name = " ".join(column.words)
    return column.is_whole and column.distinct > 2 and bool(_CODE.fullmatch(name) or _ID.fullmatch(name))


def find_id(sample: Sample, column: Column, timed: bool) -> Id | None:
    """The column as an Id, if it is one. In a `timed` table, numbers may rise because the quantity grows."""
    name = " ".join(column.words)
    named, text = bool(_ID.fullmatch(name)), column.kind == "category"
    if (
        len(column.known) < ENOUGH_ROWS
        or column.distinct < (5 if _PERSON.fullmatch(name) else _FEW)
        or not (text or column.is_whole)
    ):
        return None
    if not named and _DESCRIPTIVE.fullmatch(name):
        return None
    if not named and (is_named_for_time(column) or (_CODE.fullmatch(name) and not _is_unique(column))):
        return None
    if not text and _is_unique(column) and _is_serial(sample, column, timed):
        return Id(column.name)
    individual = bool(_INDIVIDUAL.fullmatch(name))
    serial = _is_unique(column) and bool(_SERIAL.fullmatch(name))
    if not (named or individual or serial or _may_be_groups(sample, column)):
        return None
    groups = numbered_cells(sample.table, column.name)
    sizes = np.bincount(groups[sample.rows] + 1)[1:]
    sizes = sizes[sizes > 0]
    if sizes.max() == 1 or (len(sizes) > 0.9 * sizes.sum() and not named and not individual):
        return Id(column.name) if named or individual or serial or text else None
    one, other = _pairs(sample, groups[sample.rows])
    is_input = not (named or individual or text) and np.ptp(column.known) >= 1.5 * len(sizes)
    found = Id(column.name, groups, sample.similarity(one, other), bool(is_input))
    return (
        found if named or _are_individuals(sample, column, sizes, (one, other), individual, found.similarity) else None
    )


def _is_unique(column: Column) -> bool:
    return column.distinct >= 0.99 * len(column.known)


def _is_serial(sample: Sample, column: Column, timed: bool) -> bool:
    """Whether numbers count the rows, or move steadily with them. Out of order they could also be ranks."""
    values, steps = column.known, np.diff(column.known)
    steady = max(np.mean(steps > 0), np.mean(steps < 0)) >= 0.99
    dense = column.distinct == len(values) and np.ptp(values) < 1.5 * len(sample.rows)
    if dense and (steady or column.name == next(iter(sample.table.columns))):
        return True
    return bool(steady and not timed and correlation(values[:HEAD], np.arange(len(values[:HEAD]))) > 0.99)


def _in_runs(column: Column) -> bool:
    """Whether the rows of each value lie together."""
    head = column.known[:HEAD]
    return int(np.count_nonzero(np.diff(head))) < 1.1 * len(np.unique(head)) < 0.9 * len(head)


def _may_be_groups(sample: Sample, column: Column) -> bool:
    if column.distinct < _MANY:
        return False
    small = len(sample.rows) <= _SMALL and len(sample.columns) <= 200
    return column.kind == "category" or small or _in_runs(column)


def _pairs(sample: Sample, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of sampled rows, and of another row in the group of each."""
    last = np.zeros(groups.max() + 2, int)
    np.maximum.at(last, groups, np.arange(len(groups)))
    one = sample.places[groups[sample.places] >= 0]
    one = one[last[groups[one]] != one]
    return one, last[groups[one]]


def _are_individuals(
    sample: Sample, column: Column, sizes: np.ndarray, pairs: tuple[np.ndarray, ...], named: bool, similarity: float
) -> bool:
    """Tells people or firms with several rows each from kinds of thing, such as towns, and from quantities."""
    balanced = np.bincount(sizes).max() >= 0.8 * len(sizes) and np.median(sizes) > 1
    even = sizes.max() <= 4 * sizes.mean() + 4  # towns and brands have a few that are far more common
    dense = np.ptp(column.known) < 1.5 * len(sizes)
    if named:
        return bool(
            balanced or len(sizes) >= 100 or (even if column.kind == "category" else _in_runs(column) and dense)
        )
    if not similarity or sizes.mean() > 50:
        return False
    if column.kind == "category":
        many = len(sizes) >= 100 and even and sizes.mean() <= 20
        return bool(many or balanced or (even and len(sizes) >= 50 and _fixed_columns(sample, column, *pairs) >= 2))
    if balanced or (_in_runs(column) and even and dense):
        panel = balanced and dense and _in_runs(column) and similarity >= 0.3
        return bool(panel or similarity > 0.99 or _fixed_columns(sample, column, *pairs) >= 1)
    return bool(even and len(sizes) >= 100 and sizes.mean() >= 2 and _fixed_columns(sample, column, *pairs) >= 2)


def _fixed_columns(sample: Sample, column: Column, one: np.ndarray, other: np.ndarray) -> int:
    """How many other columns vary between groups but not within one, as a person's sex and birthplace do."""
    rows, where = np.unique(sample.rows[np.concatenate([one, other])], return_inverse=True)
    names = [name for name in sorted(sample.columns) if name != column.name][:100]
    count = 0
    part = sample.table.take(rows, names)
    for name in names:
        cells = numbered_cells(part, name)[where]
        commonest = np.bincount(cells + 1).max() / len(cells)
        count += commonest < 0.92 and np.mean(cells[: len(one)] == cells[len(one) :]) >= 0.995
    return int(count)
