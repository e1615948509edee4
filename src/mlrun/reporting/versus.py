"""Paired differences in words, for `compare`, a sweep's summary and the report."""

from collections.abc import Iterable, Sequence

from mlrun.experiment.significance import MOST_SEEDS, Versus
from mlrun.wording import plural

HEADINGS = ("difference", "95% interval", "wins", "verdict")
_CORRECTED = (
    "An interval can exclude 0 while its verdict is unclear, since only verdicts allow for the number of comparisons."
)


def versus_cells(found: Versus) -> list[str]:
    interval = "-" if found.low is None else f"{found.low:+.3g} to {found.high:+.3g}"
    verdict: str = found.verdict
    if verdict == "unclear":
        verdict += f" ({_what_would_settle(found)})"
    return [f"{found.difference:+.3g}", interval, f"{found.wins}/{found.pairs}", verdict]


def _what_would_settle(found: Versus) -> str:
    if found.pairs < 2:
        return "needs shared seeds"
    if found.low == found.high == 0:
        return "the scores are equal"
    return f"about {plural(found.more_seeds, 'more seed')}" if found.more_seeds else f"over {MOST_SEEDS} more seeds"


def notes_on_verdicts(found: Iterable[Versus | None]) -> list[str]:
    unclear = (each for each in found if each and each.verdict == "unclear")
    return [_CORRECTED] if any((each.low or 0) > 0 or (each.high or 0) < 0 for each in unclear) else []


def is_tested(found: Iterable[Versus | None]) -> bool:
    return any(each and each.pairs > 1 for each in found)


def lead_of_best(others: Sequence[Versus]) -> str:
    """How far the best setting can be trusted. The runner-up comes first in `others`."""
    if not is_tested(others):
        return "untested, so it may be luck. Repeat each setting, as with seed=0,1,2"
    unclear = [each for each in others if each.verdict != "worse"]
    if not unclear:
        return "clear over " + ("the other setting" if len(others) == 1 else f"all {len(others):,} other settings")
    many = "any" if len(unclear) == len(others) else f"{len(unclear):,}"
    whom = "the other setting" if len(others) == 1 else f"{many} of the {len(others):,} other settings"
    return f"may be luck: {whom} could be as good ({_what_would_settle(unclear[0])})"
