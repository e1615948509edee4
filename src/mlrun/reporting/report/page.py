"""One HTML file that holds its data, its script and the plotting library, and may fetch nothing."""

import html
import importlib.util
import logging
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import mlrun
from mlrun.errors import InputError
from mlrun.experiment.significance import as_document
from mlrun.files import to_json
from mlrun.redaction import for_sharing
from mlrun.reporting.comparable import CONFIRMING
from mlrun.reporting.comparison import BOOKKEEPING, REPEATS, Comparison, Group, changes_text, compare, short_names
from mlrun.reporting.curves import Curve, band, newest_record, read_curves, thinned
from mlrun.reporting.entries import Entry, as_text, as_typed, is_number
from mlrun.reporting.importance import importance
from mlrun.reporting.notes import notes_of, notes_of_sweeps
from mlrun.reporting.report.predictions import outcomes_for
from mlrun.reporting.tables import row_names, score_cells, shows_versus
from mlrun.reporting.versus import HEADINGS, versus_cells

log = logging.getLogger(__name__)

MAX_RUNS = 5000
_POINTS_IN_ALL, _POINTS_IN_A_CURVE = 400_000, 4000
_SCRIPTS = ("widgets.js", "tables.js", "curves.js", "settings.js", "outcomes.js", "report.js")
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"


def build_report(entries: Sequence[Entry]) -> bytes:
    if len(entries) > MAX_RUNS:
        raise InputError(f"A report holds up to {MAX_RUNS:,} runs, not {len(entries):,}. Choose some, as with --where.")
    library, document, here = _plotly(), report_data(entries), Path(__file__).parent
    # No `<` is left in the data, so nothing in it can end its element.
    data = to_json(document).replace("<", "\\u003c")
    # As one module, in which a name that two files declare is an error.
    script = "\n".join((here / name).read_text("utf-8") for name in _SCRIPTS)
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><link rel="icon" href="data:,">
<title>{html.escape(document["title"])}</title><style>{(here / "report.css").read_text("utf-8")}</style></head>
<body><main></main><noscript>This report draws its charts with JavaScript.</noscript>
<script id="data" type="application/json">{data}</script>
<script>{library}</script>
<script type="module">{script}</script></body></html>
"""
    return page.encode(errors="replace")


def report_data(entries: Sequence[Entry]) -> dict[str, Any]:
    each_run, by_setting = compare(entries, group=False), compare(entries)
    entries = [group.first for group in each_run.groups]
    # The best setting's first run, as the luckiest of its seeds and folds would flatter it.
    names, featured = short_names(entries), min(by_setting.groups[0].entries, key=lambda entry: entry.name)
    sweeps = {entry.name.rpartition("/")[0] for entry in entries}
    title = featured.name if len(entries) == 1 else (len(sweeps) == 1 and sweeps.pop()) or f"{len(entries):,} runs"
    outcomes, note = outcomes_for(featured.run) if len(entries) == 1 or each_run.goal else ({}, None)
    shared = {key: value for key, value in featured.config.items() if _is_shared(key, value, entries)}
    places = {entry.run.dir: place for place, entry in enumerate(entries)}
    settings = [
        _setting(row, name, by_setting) | {"runs": [places[entry.run.dir] for entry in row.entries]}
        for row, name in zip(by_setting.groups, row_names(by_setting), strict=True)
    ]
    return {
        "title": title,
        "made": f"mlrun {mlrun.__version__}, {datetime.now():%Y-%m-%d %H:%M}",
        "keys": [*map(as_typed, each_run.keys)],
        "metrics": each_run.metrics,
        "goal": each_run.goal,
        "runs": [_run(row, name, each_run.keys) for row, name in zip(each_run.groups, names, strict=True)],
        "settings": settings,
        "importance": _importance(each_run),
        "groups": score_cells(by_setting) if by_setting.grouped else None,
        "versusHeadings": HEADINGS if shows_versus(by_setting) else (),
        "shared": {key: as_text(for_sharing(key, value)) for key, value in shared.items()},
        "facts": _facts(featured) if len(entries) == 1 else {},
        "notes": [*each_run.notes, *_notes(entries)],
        "featured": places[featured.run.dir],
        "outcomes": outcomes,
        "outcomesNote": note,
    }


def _notes(entries: Sequence[Entry]) -> list[str]:
    runs = dict(zip(short_names(entries), (entry.run for entry in entries), strict=True))
    return [*notes_of_sweeps(runs.values()), *notes_of(runs)]


def _is_shared(key: str, value: Any, entries: Sequence[Entry]) -> bool:
    if key.partition(".")[0] in BOOKKEEPING:
        return False
    return value not in (None, []) and all(each.config.get(key) == value for each in entries if each.config)


def _importance(each_run: Comparison) -> dict[str, float | None]:
    """For each key that is drawn as a setting. Seeds and folds are noise, and runs that were cut short are left out."""
    name = each_run.goal[0] if each_run.goal else ""
    rows = [row for row in each_run.groups if row.repeats(name)]
    scores = [row.first.value(name) for row in rows]
    keys = [key for key in each_run.keys if key not in (*REPEATS, CONFIRMING)]
    return {as_typed(key): importance([row.shown.get(key) for row in rows], scores) for key in keys}


def _setting(row: Group, name: str, comparison: Comparison) -> dict[str, Any]:
    """The runs that differ only in seed and fold, which are drawn as one."""
    alone, curves = len(comparison.groups) == 1 and not comparison.grouped, dict[str, list[Curve]]()
    for entry in row.entries:
        for key, curve in read_curves(entry.run.dir).items():
            if not key.startswith("test/") and (alone or "/grad_norm/" not in key):
                curves.setdefault(key, []).append(curve)
    most = max(8, min(_POINTS_IN_A_CURVE, _POINTS_IN_ALL // len(comparison.groups) // max(1, len(curves))))
    drawn = {}
    for key, each in curves.items():
        steps, *lines = band(each, max(8, most // 2)) if each[1:] else thinned(each[0], most)
        drawn[key] = [steps, *([float(f"{value:.5g}") for value in line] for line in lines)]
    return {
        "name": name,
        "score": row.score(comparison.goal[0]).mean if comparison.goal else None,
        "versus": as_document(row.versus),
        "versusCells": versus_cells(row.versus) if row.versus else [],
        "againstBest": row.baseline == comparison.groups[0].first,
        "curves": drawn,
    }


def _run(row: Group, name: str, keys: Sequence[str]) -> dict[str, Any]:
    entry = row.first
    seconds = newest_record(entry.run.dir).get("time")
    return {
        "name": name,
        "status": entry.run.status,
        "simulated": entry.run.simulated,
        "error": entry.run.error,
        "tags": entry.tags,
        "step": entry.run.step,
        "bestStep": entry.run.best and entry.run.best["step"],
        "settings": {as_typed(key): [row.shown[key], row.setting(key)] for key in keys if key in row.config},
        "changed": changes_text(entry),
        "scores": entry.scores,
        "baseline": entry.record.baseline,
        "last": entry.run.metrics,
        "seconds": seconds if is_number(seconds) else None,
    }


def _facts(entry: Entry) -> dict[str, str]:
    record, git = entry.record, entry.record.git
    facts = {
        "model": record.model and f"{record.model} on {record.data}",
        "engine": record.engine_label,
        "started": f"{datetime.fromtimestamp(record.created):%Y-%m-%d %H:%M}",
        "versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        "commit": git and git["commit"][:12] + (" with uncommitted changes" if git["dirty"] else ""),
        "tags": ", ".join(entry.tags),
        "positive": record.positive and f"the positive class is {record.positive}",
    }
    return {name: fact for name, fact in facts.items() if fact}


def _plotly() -> str:
    """The bundle that the plotly package ships. Importing the package itself would only cost time."""
    spec = importlib.util.find_spec("plotly")
    bundle = Path(spec.origin).parent / "package_data" / "plotly.min.js" if spec and spec.origin else None
    if bundle is None or not bundle.is_file():
        raise InputError("A report needs the plotly package. In mlrun's clone, run: pip install .")
    return bundle.read_text("utf-8").replace("</script", "<\\/script")
