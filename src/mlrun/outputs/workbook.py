"""Writing a table as an Excel workbook, whose numbers read alike in every country, as those of a CSV file do not."""

import tempfile
from collections.abc import Sequence
from typing import IO, Any

import pyarrow as pa
from xlsxwriter import Workbook

from mlrun.errors import InputError


class WorkbookWriter:
    def __init__(self, file: IO[bytes], schema: pa.Schema) -> None:
        self._scratch = tempfile.TemporaryDirectory()  # for the rows so far; it goes even if this is never closed
        self._book = Workbook(file, {"constant_memory": True, "tmpdir": self._scratch.name, "nan_inf_to_errors": True})
        self._sheet, self._rows = self._book.add_worksheet(), 0
        self._write_row(schema.names)

    def write_table(self, table: pa.Table) -> None:
        for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
            self._write_row(row)

    def close(self) -> None:
        with self._scratch:
            self._book.close()

    def _write_row(self, cells: Sequence[Any]) -> None:
        for column, cell in enumerate(cells):
            # `write` would take some text for a formula or a link.
            write = self._sheet.write if cell is None or isinstance(cell, int | float) else self._write_text
            if write(self._rows, column, cell):
                raise InputError(
                    "--out: a workbook holds 1,048,576 rows, 16,384 columns and 32,767 characters in a cell, and this "
                    "table has more. Write a .csv or .parquet file."
                )
        self._rows += 1

    def _write_text(self, row: int, column: int, cell: Any) -> int:
        return self._sheet.write_string(row, column, str(cell))
