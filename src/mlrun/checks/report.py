"""What a check finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# A check that could not apply is skipped, and one that could not decide is inconclusive. Neither counts as passed.
Status = Literal["passed", "warning", "skipped", "inconclusive", "failed"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)  # figures, as JSON values


@dataclass(frozen=True)
class Report:
    checks: list[Check]
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not any(check.status in ("failed", "inconclusive") for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        """What went wrong, so that pytest shows it for `assert report`."""
        shown = [each for each in self.checks if each.status != "passed"]
        lines = [f"{each.status}: {each.name}: {each.detail}" for each in shown]
        return "\n".join([f"{len(self.checks) - len(shown)} of {len(self.checks)} checks passed", *lines])

    def to_dict(self) -> dict[str, Any]:
        checks = [{"name": c.name, "status": c.status, "detail": c.detail, **c.facts} for c in self.checks]
        return {"passed": self.passed, "checks": checks, "notes": self.notes}
