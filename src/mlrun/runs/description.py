"""data.json, whose checksum is in run.json: one wrong digit of a column's mean would spoil every prediction."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlrun.errors import InputError
from mlrun.files import read_regular, to_json, write_atomically
from mlrun.runs.record import checksum
from mlrun.runs.run import Run

NAME = "data.json"


def read_description(run: Run) -> dict[str, Any]:
    description, expected = _read(run.dir), run.record.description
    if description is None or expected not in (None, checksum(description)):
        raise InputError(f"{run.dir / NAME} is missing or damaged. Restore it from a copy.")
    return description


def restore_description(folder: Path, description: Mapping[str, Any]) -> None:
    if checksum(_read(folder) or {}) != checksum(description):
        write_atomically(folder / NAME, to_json(description, indent=2).encode())


def _read(folder: Path) -> dict[str, Any] | None:
    try:
        description = json.loads(read_regular(folder / NAME))
    except (OSError, ValueError, RecursionError):
        return None
    return description if isinstance(description, dict) else None
