"""`mlrun predict`: a row of output for each row of input, written as it is made."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlrun.errors import InputError
from mlrun.files import to_json
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.heads import Answers, Head, warn_if_uncalibrated
from mlrun.outputs.writing import FORMULA, NUMBER

FORMATS = (".csv", ".xlsx", ".parquet", ".json")
MAX_COLUMNS = 50_000
_WRITTEN_AT_ONCE = 2**22  # bytes


def write_predictions(
    model: Ensemble,
    source: Path,
    file: IO[bytes],
    form: str,
    keep: Sequence[str] = (),
    settings: Sequence[str] = (),
    threshold: float | None = None,
) -> int:
    """Returns the number of rows."""
    rows, writer = 0, None
    warn_if_uncalibrated(model.first)
    with model.first.importing_code():
        tables = _tables(model, source, keep, settings, threshold)
        for table in _gathered(tables) if form == ".parquet" else tables:
            table = _as_text_in_spreadsheets(table) if form == ".csv" else table
            writer = writer or _writer(form, file, table.schema)
            writer.write_table(table)
            rows += len(table)
    assert writer  # every reader refuses a file without rows
    writer.close()
    return rows


def _tables(
    model: Ensemble, source: Path, keep: Sequence[str], settings: Sequence[str], threshold: float | None
) -> Iterator[pa.Table]:
    for output, kept in model.outputs(source, keep, settings):
        predicted = _columns(model.heads, model.answers(output, threshold))
        if name := next((name for name in kept if name in predicted), None):
            raise InputError(f"--keep: the output has its own column '{name}'. Rename it in {source}, or leave it out.")
        yield pa.table({**kept, **predicted})


def _columns(heads: Sequence[Head], answers: Sequence[Answers]) -> dict[str, np.ndarray]:
    """`prediction`, then any `p_<class>` or `q_<level>`. With several targets, each has the target's name in it."""
    predictions, others = dict[str, np.ndarray](), dict[str, np.ndarray]()
    for head, found in zip(heads, answers, strict=True):
        values = head.labelled(found).reshape(len(found.values), -1)
        if (width := values.shape[1] * (1 + len(head.quantiles))) > MAX_COLUMNS:
            raise InputError(f"The model gives {width:,} values a row, too many for a table. Use mlrun.load.")
        names = head.names if len(head.names) == values.shape[1] else range(values.shape[1])
        suffixes = [f"_{name}" if len(names) > 1 or len(heads) > 1 else "" for name in names]
        predictions |= {f"prediction{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)}
        if found.probabilities is not None and found.probabilities.ndim == 2:
            labels = [f"{suffixes[0]}_{label}" for label in head.classes] or [f"_{name}" for name in names]
            others |= {f"p{label}": column for label, column in zip(labels, found.probabilities.T, strict=True)}
        if found.quantiles is not None:
            by_target = found.quantiles.reshape(len(values), len(head.quantiles), -1).T
            for suffix, by_level in zip(suffixes, by_target, strict=True):
                others |= {f"q{suffix}_{level}": each for level, each in zip(head.quantiles, by_level, strict=True)}
    return predictions | others


def _gathered(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Parquet keeps a little memory for each group of rows that it has written, so these are made large."""
    waiting, size = [], 0
    for table in tables:
        waiting.append(table)
        size += table.nbytes
        if size >= _WRITTEN_AT_ONCE:
            yield pa.concat_tables(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.concat_tables(waiting)


def _as_text_in_spreadsheets(table: pa.Table) -> pa.Table:
    def defused(cells: Any) -> Any:
        if not pa.types.is_string(cells.type):
            return cells
        runs = pc.and_not(pc.match_substring_regex(cells, FORMULA), pc.match_substring_regex(cells, NUMBER))
        return pc.if_else(runs, pc.binary_join_element_wise("'", cells, ""), cells)

    return pa.table(list(map(defused, table.columns)), defused(pa.array(table.column_names)).to_pylist())


def _writer(form: str, file: IO[bytes], schema: pa.Schema) -> Any:
    if form == ".json":
        return _JsonWriter(file)
    if form == ".xlsx":
        from mlrun.outputs.workbook import WorkbookWriter

        return WorkbookWriter(file, schema)
    if form == ".csv":
        from pyarrow.csv import CSVWriter

        return CSVWriter(file, schema)
    from pyarrow.parquet import ParquetWriter

    return ParquetWriter(file, schema)


class _JsonWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._before = file, "[\n"

    def write_table(self, table: pa.Table) -> None:
        for batch in table.to_batches():
            for row in batch.to_pylist():
                self._file.write((self._before + to_json(row)).encode())
                self._before = ",\n"

    def close(self) -> None:
        self._file.write(b"\n]\n")
