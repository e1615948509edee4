"""What stands around a number's digits: a sign, brackets, a currency, a multiple, a unit or a footnote's mark."""

import functools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

_CODES = "USD EUR GBP CHF JPY CNY INR CAD AUD NZD SEK NOK DKK PLN CZK HUF BRL MXN ZAR KRW RUB TRY SGD HKD"
CURRENCY = rf"(?:[A-Z]{{0,2}}[$€£¥₹₩₽₺₪₦₱฿]|{_CODES.replace(' ', '|')}|Rs\.?|kr\.?|zł)"
# For both `re` and pyarrow. A mark after the digits is dropped with its dash, since 12.- is a round price.
PARTS = (
    r"^(?P<before>[^0-9]*?(?:[A-Za-z]\.)?)"
    r"(?P<digits>[.,]?[0-9](?:[0-9.,' ]*[0-9])?(?:[eE][-+]?[0-9]+)?)(?:[.,][-\x{2013}]*)?(?P<after>.*)$"
).replace(r"\x{2013}", "\u2013")
# How the accounting format shows zero.
NOTHING = rf"^(?:{CURRENCY} *-+|-+ *{CURRENCY})$"

_MULTIPLES = {
    word: 10.0**power
    for power, words in {
        3: "k thousand tsd",
        6: "m mm mn mil mln mio million millions",
        9: "b bn bil bln mrd billion billions",
        12: "t tn trn trillion",
    }.items()
    for word in words.split()
}
_MEASURES: list[dict[str, float]] = [
    {"mg": 1e-3, "g": 1, "kg": 1e3, "t": 1e6, "oz": 28.349523125, "lb lbs": 453.59237},
    {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3, "in inch inches": 0.0254, "ft": 0.3048, "mi mile miles": 1609.344},
    {"ml": 1, "cl": 10, "dl": 100, "l": 1e3},
    {"kb": 1, "mb": 2**10, "gb": 2**20, "tb": 2**30},
    {"ms": 1e-3, "s sec secs second seconds": 1, "min mins minute minutes": 60, "h hr hrs hour hours": 3600}
    | {"day days": 86400, "week weeks": 604800, "month months": 2629800, "yr yrs year years": 31557600},
]
_SIZES = {
    name: (kind, size) for kind, each in enumerate(_MEASURES) for names, size in each.items() for name in names.split()
}

_PARTS, _NOTHING = re.compile(PARTS), re.compile(NOTHING)
_ASIDES = re.compile(r'^=?["\'](?=0)|(?<=0)"$|^[~≈] ?| ?(?:\*+|[†‡]|\[\w{1,3}\])$')
_BOUND = re.compile(r"^(?:[<>]=?|[≤≥]) ?|\+$|(?<=0)(?:st|nd|rd|th)$")
_BRACKETS = re.compile(r"([^(0]*)\( ?([^()]*?) ?\)([^()]*)")
_AMOUNT = re.compile(
    rf"(?P<sign>[-+\u2013]?) ?(?P<currency>{CURRENCY}?) ?(?P<inner>[-+\u2013]?)0(?P<outer>-?)(?P<space> ?)"
    r"(?P<unit>(?:[%‰°/]?[^\W\d_][^\s\d()]{0,9}(?:(?<=m)[23]| (?:ft|m|mi))?|[%‰°])?)"
    rf" ?(?P<last>{CURRENCY}?)(?P<rate>/[a-z]{{1,8}}|)"
)


class Notation(NamedTuple):
    """Everything in an amount but its digits."""

    negative: bool
    currency: str
    unit: str  # or a multiple: only the whole column tells 5 m from $5m
    rate: str  # such as /month
    inexact: bool  # a bound such as <5 or 3+, or a rank such as 1st
    code: bool  # has a letter directly after the digits, as 12A has


@functools.lru_cache(maxsize=4096)
def notation(before: str, after: str) -> Notation | None:
    text, inexact = _BOUND.subn("", _ASIDES.sub("", " ".join(f"{before}0{after}".split())))
    if brackets := _BRACKETS.fullmatch(text):
        text = "".join(brackets.groups())
    found = _AMOUNT.fullmatch(text)
    if not found:
        return None
    currency, unit = found["currency"] or found["last"], found["unit"]
    if re.fullmatch(CURRENCY, unit):
        currency, unit = unit, ""
    signs = found["sign"] + found["inner"] + found["outer"] + ("-" if brackets else "")
    code = unit.isalpha() and not found["space"] and not currency
    return (
        Notation(signs not in ("", "+"), currency, unit, found["rate"], bool(inexact), code) if len(signs) < 2 else None
    )


def split_amount(cell: str) -> tuple[str, Notation] | None:
    """A cell's digits with their marks, and its Notation; None if it is no amount."""
    parts = _PARTS.match("0" if _NOTHING.match(cell) else cell) if len(cell) < 60 else None
    found = parts and notation(parts["before"], parts["after"])
    return (parts["digits"], found) if parts and found else None


def common_style(notations: Counter[Notation]) -> dict[str, Any]:
    """What a column must remember to read its amounts alike in any file."""
    style: dict[str, Any] = {}
    units = {each.unit for each in notations}
    if sides := {unit.upper() for unit in units} & {"CR", "DR"}:
        style["minus"] = min(sides)  # credits, as in a bank statement, unless only debits are marked
    lowered = {unit.lower().rstrip(".") for unit in units}
    # Letters alone are multiples only where several sizes are mixed: all of 5M might be molar, and 9B a seat.
    telling = bool({"k", "K", "M"} & units) or any(len(unit) > 1 and unit != "mm" for unit in lowered)
    mixed = len(lowered) > 1 and telling and lowered - {""} <= _MULTIPLES.keys()
    if mixed or any(each.currency and _multiple(each) for each in notations):
        style["multiples"] = True
    counts: Counter[str] = Counter()
    for each, count in notations.items():
        counts[_sized(each, style)[1]] += count
    del counts[""]
    return style | {"unit": counts.most_common(1)[0][0]} if counts else style


def factor(found: Notation, column: Mapping[str, Any]) -> float | None:
    """The multiplier that turns an amount's digits into the column's unit; None if there is none."""
    (size, unit), wanted = _sized(found, column), column.get("unit", "")
    if unit in ("", wanted) or _singular(unit) == _singular(wanted):
        return size
    if not wanted:  # a workbook stores the bare number, and its export as CSV shows the sign
        return size if unit in ("%", found.currency) else None
    (kind, one), (wanted_kind, other) = _SIZES.get(unit.lower(), (-1, 1)), _SIZES.get(wanted.lower(), (-2, 1))
    return size * one / other if kind == wanted_kind else None


def is_measure(unit: str) -> bool:
    """Whether `unit` is a well-known unit. A capital alone, as in 4G, more often belongs to a name."""
    return unit.lower() in _SIZES and (len(unit) > 1 or unit.islower() or unit == "L")


def _multiple(found: Notation) -> float | None:
    return _MULTIPLES.get(found.unit.lower().rstrip("."))


def _sized(found: Notation, column: Mapping[str, Any]) -> tuple[float, str]:
    """The sign and the multiple as one number, and the unit that is left."""
    size, unit = -1.0 if found.negative else 1.0, found.unit
    if "minus" in column and unit.upper() in ("CR", "DR"):
        size, unit = -size if unit.upper() == column["minus"] else size, ""
    elif (multiple := _multiple(found)) and (found.currency or column.get("multiples")):
        size, unit = size * multiple, ""
    return size, found.currency + unit + found.rate


def _singular(unit: str) -> str:
    unit = unit.rstrip(".").casefold()
    return unit.removesuffix("s") if len(unit) > 3 else unit
