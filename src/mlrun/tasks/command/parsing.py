"""Finding metrics in the lines that a script prints."""

import contextlib
import json
import math
import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlrun.tasks.command.phrases import respelt
from mlrun.tasks.metric_names import HIGHER_IS_BETTER, LOWER_IS_BETTER, SPLIT_WORDS, direction, filed_as, split_of

LONGEST_LINE = 20_000
MOST_NAMES = 200
_STEPS = ("step", "iter", "iteration", "global_step")
_SPLIT_KEYS = ("split", "phase", "stage", "mode")
_NUMBER = r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)\.?\d*|\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)"
# A number that runs on into a unit, a time, a date or a version is no value.
_PAIR = re.compile(
    rf"""(?<![\w/.@-])(?P<name>[^\W\d][\w/.@-]{{0,63}}+)['"]?(?P<sign>\s*+[:=|│]\s*+|\s++)(?:['"\[]|tensor\(|np\.\w+\()?
    (?P<number>(?>{_NUMBER}))(?:/\s*(?P<out_of>\d++))?+(?!\w|[.:-]\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_SPLIT_WORD = re.compile(rf"(?<![\w/.])({'|'.join(SPLIT_WORDS)})(?![\w/=]|\.\w)", re.IGNORECASE)
_LAST_WORD = re.compile(r"([^\W\d]\w*) $")
_TELLING_WORDS = ("epoch", "step", "iter", *LOWER_IS_BETTER, *HIGHER_IS_BETTER, *SPLIT_WORDS)
# As in "Test: [10/196]" and "val epoch 2 batch 7". The luckiest batch must not become a run's best score.
_ONE_BATCH = re.compile(
    rf"""(?<![\w/.])({"|".join(word for word, split in SPLIT_WORDS.items() if split != "train")})\b[\s:,|\]-]*+
    (?:epoch[\s:\[]*+\d[\d/]*+[\s:,|\]-]*+)?(?:\[\s*\d+\s*/\s*\d|batch[\s:=\[]*\d)""",
    re.IGNORECASE | re.VERBOSE,
)
_NEXT_ITEM = re.compile(r"\s*,?\s*[-+]?\.?\d")
_BEST = re.compile(r"(?<![^\W_])best (?:\w+ )?$", re.IGNORECASE)


class Report(NamedTuple):
    """What one line, call or row says."""

    values: dict[str, float]  # by names such as val/loss
    step: int | None = None
    epoch: int | None = None
    is_sure: bool = True  # False where its numbers may as well be settings that the script echoes


class _Printed(NamedTuple):
    value: float
    rounding: float  # how far it may be from the number that was printed

    def may_equal(self, other: "_Printed") -> bool:
        return abs(self.value - other.value) <= max(self.rounding, other.rounding)


class LineParser:
    def __init__(self, patterns: Sequence[str], monitor: str | None) -> None:
        self._patterns = list(map(re.compile, patterns))
        self._monitor = split_of(monitor)[1].lower() if monitor else None
        self._heading: str | None = None  # the split of a line such as "Test set:", which holds for the next
        self._batches: str | None = None  # the split of the last line, if that was about one batch
        self._extremes: dict[str, tuple[_Printed, _Printed]] = {}  # the lowest and highest of each usual metric

    def reports(self, text: str) -> Iterator[tuple[str, Report]]:
        """Those of some whole lines, each with its source: patterns, json or text."""
        if not self._patterns and not self._may_report(text.lower()):
            return
        for line in text.split("\n"):
            if not line or len(line) > LONGEST_LINE:
                continue
            if matches := [found for pattern in self._patterns for found in pattern.finditer(line)]:
                groups = {name: each for found in matches for name, each in found.groupdict().items() if each}
                yield "patterns", report_of({name: _number(each) for name, each in groups.items()})
            elif (document := _json_object(line)) is not None:
                report = report_of(document)
                yield "json", report._replace(is_sure=self._is_sure(report))
            elif found := self._from_text(respelt(line)):
                yield "text", found

    def _may_report(self, text: str) -> bool:
        """A quick look, which spares most of a flood of output the reading line by line."""
        has_sign = ":" in text or "=" in text
        has_number = any(digit in text for digit in string.digits) or "nan" in text or "inf" in text
        return has_sign or (has_number and any(word in text for word in (*_TELLING_WORDS, self._monitor or "loss")))

    def _from_text(self, line: str) -> Report | None:
        # A line such as " * Acc@1 70.1" sums up the batches before it.
        split = self._batches if self._batches and line.lstrip().startswith("*") else self._heading
        self._heading = self._batches = None
        if batch := _ONE_BATCH.search(line):
            self._batches = SPLIT_WORDS[batch[1].lower()]
            return None
        position: dict[str, Any] = {}
        found, end = [], 0  # each value's name, the word before that, and its split
        for pair in _PAIR.finditer(line):
            before, name, end = line[end : pair.start()], pair["name"], pair.end()
            if words := _SPLIT_WORD.findall(before):
                split = SPLIT_WORDS[words[-1].lower()]
            if name.lower() in ("epoch", *_STEPS):
                position.setdefault(name.lower(), _number(pair["number"]))
                continue
            word = last[1].lower() if (last := _LAST_WORD.search(before[-40:])) else ""
            value = self._value(name, pair, word in SPLIT_WORDS, bool(position))
            if value is not None and not self._recalls(filed_as(name, split), value, pair, before[-40:]):
                found.append((name, "" if word in SPLIT_WORDS else word, split, value))
        if not found and not position:
            if line.rstrip().endswith(":") and (words := _SPLIT_WORD.findall(line)):
                self._heading = SPLIT_WORDS[words[-1].lower()]
            return None
        counts, values = Counter(filed_as(name, split) for name, _, split, _ in found), dict[str, float]()
        for name, word, split, value in found:  # in "kl loss 3 total loss 5", the word before tells them apart
            told_apart = word and counts[filed_as(name, split)] > 1
            values.setdefault(filed_as(f"{word}_{name}" if told_apart else name, split), value)
        report = report_of(position)._replace(values=values)
        return report._replace(is_sure=self._is_sure(report) and "Namespace(" not in line)

    def _value(self, name: str, pair: re.Match[str], follows_split: bool, has_position: bool) -> float | None:
        """Almost any word may stand before a number, so without : or = a name must look like a metric's."""
        number, is_metric = _number(pair["number"]), self._is_metric(split_of(name)[1])
        if name.endswith(".py"):  # a logger's loss.py:42
            return None
        if "[" in pair[0] and _NEXT_ITEM.match(pair.string, pair.end()):  # the first of a list
            return None
        if pair["out_of"]:
            return number / int(pair["out_of"]) if is_metric and 0 < float(pair["out_of"]) < 1e15 else None
        is_whole = pair["number"].replace(",", "").lstrip("+-").isdecimal()
        if pair["sign"].strip() in (":", "="):
            is_value = is_metric or has_position or not is_whole
        elif is_whole:
            is_value = is_metric and (has_position or follows_split or bool(split_of(name)[0]))
        else:
            is_value = is_metric or follows_split or bool(split_of(name)[0]) or name.lower() == "lr"
        return number if is_value and name.lower() != "time" else None

    def _recalls(self, name: str, value: float, pair: re.Match[str], before: str) -> bool:
        """Whether it is an earlier value again, as in "Best val acc: 0.9", which belongs to no later step."""
        if not math.isfinite(value) or not self._is_metric(name.partition("/")[2]):
            return False
        digits, _, exponent = pair["number"].lower().partition("e")
        rounding = 0.0 if pair["out_of"] else float(f"0.{'0' * len(digits.partition('.')[2])}5e{exponent or 0}")
        printed, earlier = _Printed(value, rounding), self._extremes.get(name, ())
        if _BEST.search(before) and any(map(printed.may_equal, earlier)):
            return True
        if earlier or len(self._extremes) < MOST_NAMES:
            self._extremes[name] = min([printed, *earlier]), max([printed, *earlier])
        return False

    def _is_metric(self, name: str) -> bool:
        return direction(name) is not None or name.lower() == self._monitor

    def _is_sure(self, report: Report) -> bool:
        has_position = report.step is not None or report.epoch is not None
        return has_position or any(self._is_metric(name.partition("/")[2]) for name in report.values)


def report_of(document: Mapping[str, Any], split: str | None = None) -> Report:
    """From names and values. `step` and `epoch` are its position, and what is not a number is passed over."""
    words = (str(document.get(key)).lower() for key in _SPLIT_KEYS)
    split = next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), split)
    numbers = dict(_numbers(document))
    steps = [numbers.pop(name) for name in _STEPS if name in numbers]
    step, epoch = (_whole(each) for each in (steps[0] if steps else None, numbers.pop("epoch", None)))
    return Report({filed_as(name, split): value for name, value in numbers.items()}, step, epoch)


def _numbers(document: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in document.items():
        if isinstance(value, dict) and not prefix:
            yield from _numbers(value, "" if name == "metrics" and "metrics" not in value else f"{name}/")
        elif isinstance(value, int | float) and not isinstance(value, bool) and name and name.isprintable():
            with contextlib.suppress(OverflowError):
                yield f"{prefix}{name}"[:200], float(value)


def _whole(position: float | None) -> int | None:
    return math.ceil(position) if position is not None and 0 <= position < 1e15 else None


def _number(text: str) -> Any:
    """The text itself if it is no number, as a pattern's `split` group is."""
    try:
        return float(re.sub(r",(?=\d{3}(?!\d))", "", text).strip(" %,;").removesuffix("."))
    except ValueError:
        return text


def _json_object(line: str) -> dict[str, Any] | None:
    if line.rstrip().endswith("}") and (start := line.find("{")) >= 0:  # a logger may have put its prefix first
        with contextlib.suppress(ValueError, RecursionError):
            return None if _PAIR.search(line, 0, start) else json.loads(line[start:])
    return None
