"""A comparison as JSON, as cells to read, as Markdown and as CSV."""

import csv
import io
import re
from typing import Any

from mlrun.experiment.significance import Versus, as_document
from mlrun.outputs.writing import spreadsheet_text
from mlrun.reporting.comparison import Comparison, changes_text, short_names, shown_changes
from mlrun.reporting.entries import as_text, as_typed, is_number
from mlrun.reporting.versus import HEADINGS, is_tested, versus_cells

Cells = list[list[str]]  # the header first


def as_json(comparison: Comparison) -> dict[str, Any]:
    keys, metrics = comparison.keys, comparison.metrics
    rows = [
        {
            "runs": [entry.name for entry in group.entries],
            "status": group.first.run.status,
            "simulated": group.first.record.simulated,
            "tags": group.tags,
            "config": {key: group.shown[key] for key in keys if key in group.config},
            "changes": shown_changes(group.first),
            "ranked_by": group.ranked_by and group.ranked_by[0],
            "metrics": {name: dict(zip(("mean", "std", "count"), group.score(name), strict=True)) for name in metrics},
        }
        for group in comparison.groups
    ]
    for row, group in zip(rows, comparison.groups, strict=True):
        if group.baseline and (found := as_document(group.versus)):
            row["versus"] = found | {"metric": group.tested, "baseline": group.baseline.name}
    return {"keys": keys, "metrics": metrics, "rows": rows, "notes": comparison.notes}


def score_cells(comparison: Comparison) -> Cells:
    """Columns that say nothing are left out."""
    groups = comparison.groups
    columns = {
        "run": row_names(comparison),
        "status": [group.first.run.status for group in groups],
        **_engines(comparison),
        "tags": [", ".join(group.tags) for group in groups],
    }
    if set(columns["status"]) == {"completed"}:
        del columns["status"]
    if len(set(columns["tags"])) == 1:
        del columns["tags"]
    columns |= {as_typed(key): [group.setting(key) for group in groups] for key in comparison.keys}
    columns |= {"count": [str(len(group.entries)) for group in groups]} if comparison.grouped else {}
    columns |= {name: [str(group.score(name)) for group in groups] for name in comparison.metrics}
    columns |= _changes(comparison)
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def versus_tables(comparison: Comparison) -> dict[str, Cells]:
    """By title, one for each baseline."""
    names = dict(zip((group.first.name for group in comparison.groups), row_names(comparison), strict=True))
    tables: dict[str, Cells] = {}
    for group in comparison.groups:
        if group.versus and group.baseline:
            title = f"{group.tested} against {names[group.baseline.name]}, paired by seed and fold"
            cells = [names[group.first.name], *versus_cells(group.versus)]
            tables.setdefault(title, [["run", *HEADINGS]]).append(cells)
    return tables


def shows_versus(comparison: Comparison) -> bool:
    return comparison.named_baseline or is_tested(group.versus for group in comparison.groups)


def row_names(comparison: Comparison) -> list[str]:
    names = zip(short_names([group.first for group in comparison.groups]), comparison.groups, strict=True)
    return [f"{name} +{len(group.entries) - 1}" if group.entries[1:] else name for name, group in names]


def as_markdown(comparison: Comparison) -> str:
    parts = [_markdown_table(score_cells(comparison))]
    if shows_versus(comparison):
        for title, cells in versus_tables(comparison).items():
            parts += [f"{_markdown_text(title)}:\n", _markdown_table(cells)]
    return "\n".join([*parts, *(f"{_markdown_text(note)}\n" for note in comparison.notes)])


def as_csv(comparison: Comparison) -> str:
    """With every digit, and the spread in columns of its own."""
    keys, parts = comparison.keys, ["", " std"] if comparison.grouped else [""]
    rows: list[list[Any]] = [["run", "status", "tags", *keys, "count"]]
    rows[0] += [name + part for name in comparison.metrics for part in parts]
    for group in comparison.groups:
        names = " ".join(entry.name for entry in group.entries)
        settings = [group.shown.get(key, "") for key in keys]
        settings = [each if is_number(each) else as_text(each) for each in settings]
        scores = [value for name in comparison.metrics for value in group.score(name)[: len(parts)]]
        rows.append([names, group.first.run.status, ", ".join(group.tags), *settings, len(group.entries), *scores])
    more: dict[str, list[Any]] = {**_engines(comparison), **_changes(comparison)}
    if shows_versus(comparison):
        more |= {key: [getattr(group.versus, key, None) for group in comparison.groups] for key in Versus._fields}
    for name, cells in more.items():
        rows = [[*row, cell] for row, cell in zip(rows, [name, *cells], strict=True)]
    text = io.StringIO()
    csv.writer(text).writerows([spreadsheet_text(c) if isinstance(c, str) else c for c in row] for row in rows)
    return text.getvalue()


def _engines(comparison: Comparison) -> dict[str, list[str]]:
    """A column for when a device was simulated, which is never left unsaid."""
    records = [group.first.record for group in comparison.groups]
    return {"engine": [each.engine_label for each in records]} if any(each.simulated for each in records) else {}


def _changes(comparison: Comparison) -> dict[str, list[str]]:
    """A column for when a run was resumed with changes."""
    cells = [changes_text(group.first) for group in comparison.groups]
    return {"changed": cells} if any(cells) else {}


def _markdown_table(cells: Cells) -> str:
    header, *rows = ([_markdown_text(cell) for cell in row] for row in cells)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
