"""Recognising a file that a command wrote before, which is all that its `--out` may replace."""

import csv
import json
import re
from pathlib import Path


def is_predictions(path: Path) -> bool:
    """Their columns come last, so a table to which labels have been added is not one."""
    if path.suffix.lower() == ".parquet":
        from pyarrow.parquet import read_schema

        names = read_schema(path).names
    elif path.suffix.lower() == ".xlsx":
        names = _workbook_header(path)
    elif path.suffix.lower() == ".json":
        names = list(json.loads(head(path).split("\n")[1].removesuffix(",")))
    else:
        names = next(csv.reader([head(path).partition("\n")[0]]))
    return bool(re.search(r"(^|\0)prediction(_[^\0]*)?(\0[pq]_[^\0]*)*$", "\0".join(names)))


def _workbook_header(path: Path) -> list[str]:
    """Empty if it has other sheets, which would be lost."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with CalamineWorkbook.from_path(path) as book:
            (names,) = book.get_sheet_by_index(0, load_merged_cells=False).to_python(nrows=1) or [[]]
            return [] if book.sheet_names[1:] else list(map(str, names))
    except CalamineError:
        return []


def is_comparison(path: Path) -> bool:
    return head(path).startswith(("run,status,tags,", "| run |"))


def is_report(path: Path) -> bool:
    return bool(re.search(r'<script id="data" type="application/json">\{"title":.*?"made": ?"mlrun ', head(path)))


def is_export(path: Path) -> bool:
    """For a model's file, and for the description beside it."""
    description = path if path.suffix == ".json" else Path(f"{path}.json")
    return bool(re.match(r'\{\s*"mlrun": .*\s*"run": ', head(description)))


def head(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(2**22)
