"""What readers take for granted of run.json, checked once, so that one damaged folder cannot break a listing."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mlrun.errors import InputError

STATUSES = ("queued", "running", "completed", "interrupted", "failed", "pruned", "lost")

_REQUIRED: dict[str, Any] = {
    "status": str,
    "engine": str,
    "simulated": bool,
    "step": int,
    "metrics": dict,
    "best": dict | None,
    "created": int | float,
    "heartbeat": int | float,
    "host": str,
}


def _has(value: Any, **kinds: Any) -> bool:
    return isinstance(value, dict) and all(key in value and isinstance(value[key], kinds[key]) for key in kinds)


def _are_scores(value: Any) -> bool:
    return isinstance(value, dict) and all(
        each is None or isinstance(each, float) or (isinstance(each, int) and abs(each) < 1e308)
        for each in value.values()
    )


def _are_texts(values: Any, kind: type) -> bool:
    items = values.values() if isinstance(values, dict) else values
    return isinstance(values, kind) and all(isinstance(each, str) for each in items)


# Of each key that is there.
_SOUND: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("created", "heartbeat"), lambda value: 0 <= value < 1e11),
    **dict.fromkeys(
        ("kind", "model", "data", "tier", "mode", "fingerprint", "owner", "command", "settings", "statistics"),
        lambda value: isinstance(value, str),
    ),
    **dict.fromkeys(("error", "monitor", "source", "positive"), lambda value: isinstance(value, str | None)),
    "winner": lambda value: value is None or (isinstance(value, str) and value.isalnum()),
    **dict.fromkeys(("total_steps", "pid"), lambda value: isinstance(value, int)),
    "signal": lambda value: value is None or (isinstance(value, int) and 0 < value < 128),
    "status": lambda value: value in STATUSES,
    "metrics": _are_scores,
    "baseline": lambda value: _has(value, answer=str) and _are_scores(value.get("metrics")),
    "best": lambda value: value is None or (_has(value, step=int) and _are_scores(value.get("metrics"))),
    **dict.fromkeys(("tags", "stack", "notes"), lambda value: _are_texts(value, list)),
    "versions": lambda value: isinstance(value, dict),
    "git": lambda value: value is None or _has(value, commit=str, dirty=bool),
    "code": lambda value: _has(value) and _are_texts(value.get("roots"), list) and _are_texts(value.get("files"), dict),
    "changes": lambda value: (
        isinstance(value, list) and all(_has(each, key=str, new=object, step=int) for each in value)
    ),
}


def require_sound(record: Mapping[str, Any], path: Path) -> None:
    for key, kind in _REQUIRED.items():
        if key not in record or not isinstance(record[key], kind):
            raise InputError(f"{path} is damaged: its '{key}' is missing or wrong. Restore it from a copy.")
    for key, is_sound in _SOUND.items():
        if key in record and not is_sound(record[key]):
            raise InputError(f"{path} is damaged: its '{key}' is wrong. Restore it from a copy.")
