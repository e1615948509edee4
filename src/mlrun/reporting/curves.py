"""A metric log as curves, and thinning them. Without NumPy unless the log is large, so that `show` is quick."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlrun.files import open_regular
from mlrun.reporting.entries import is_number
from mlrun.runs.metric_log import NAME, POSITION, read_records

_LARGE = 2**20  # bytes; below this, importing pyarrow costs more than it saves


class Curve(NamedTuple):
    steps: list[int]
    values: list[float]


def read_curves(folder: Path) -> dict[str, Curve]:
    """By names such as "val/loss". Values that are not finite are left out."""
    path = folder / NAME
    if not path.is_file():
        return {}
    curves = _read_quickly(path) if path.stat().st_size > _LARGE else None
    if curves is not None:
        return curves
    points: dict[str, list[tuple[int, float]]] = {}
    for record in read_records(folder):
        for name, value in record.items():
            if name not in POSITION and is_number(value) and max(abs(value), abs(record["step"])) < 1e308:
                points.setdefault(f"{record.get('split')}/{name}", []).append((record["step"], value))
    return {name: Curve([step for step, _ in pairs], [value for _, value in pairs]) for name, pairs in points.items()}


def _read_quickly(path: Path) -> dict[str, Curve] | None:
    """None if any line is torn or odd, since only the slow reader can pass over one."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow.json import read_json

    curves = {}
    try:
        table = read_json(path)
        if not pa.types.is_integer(table["step"].type) or table["step"].null_count:
            return None
        for split in table["split"].unique().to_pylist():
            rows = table.filter(pc.equal(table["split"], split))
            steps = rows["step"].to_numpy()
            for name in (name for name in rows.column_names if name not in POSITION):
                values = rows[name].cast(pa.float64()).to_numpy()
                if (finite := np.isfinite(values)).any():
                    curves[f"{split}/{name}"] = Curve(steps[finite].tolist(), values[finite].tolist())
    except (pa.ArrowException, KeyError):
        return None
    return curves


def thinned(curve: Curve, most: int) -> Curve:
    """At most `most` of its points: both ends, and the lowest and highest of each stretch, so no spike is lost."""
    count = len(curve.values)
    if count <= most:
        return curve
    length = -(-count // ((most - 2) // 2))
    kept = {0, count - 1}
    for start in range(0, count, length):
        stretch = curve.values[start : start + length]
        kept.update(start + stretch.index(extreme(stretch)) for extreme in (min, max))
    return Curve([curve.steps[n] for n in sorted(kept)], [curve.values[n] for n in sorted(kept)])


def band(curves: Sequence[Curve], most: int) -> list[list[Any]]:
    """Steps with the curves' mean, lowest and highest, thinned by the mean.

    A curve that ends early keeps its last value, or the mean would seem to improve as the weaker runs stop.
    """
    import numpy as np

    steps = np.unique(np.concatenate([curve.steps for curve in curves]))
    values = np.array([np.interp(steps, *curve, left=np.nan) for curve in curves])
    kept = thinned(Curve(list(range(len(steps))), np.nanmean(values, axis=0).tolist()), most)
    ends = [extreme(values[:, kept.steps], axis=0).tolist() for extreme in (np.nanmin, np.nanmax)]
    return [steps[kept.steps].tolist(), kept.values, *ends]


def newest_record(folder: Path) -> dict[str, Any]:
    """The last whole one, found without reading the log. Empty if there is none."""
    with contextlib.suppress(OSError), open_regular(folder / NAME) as file:
        file.seek(max(0, file.seek(0, 2) - _LARGE))
        for line in reversed(file.read().split(b"\n")):
            with contextlib.suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
                    return record
    return {}
