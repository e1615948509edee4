"""Predictions on stdout: a preview on a terminal, and all of them in a pipe."""

import csv
import io
import itertools
import shutil
import sys
from typing import IO

from mlrun.cli.terminal import results, say
from mlrun.cli.views.columns import new_table, print_table

_PREVIEW_ROWS, _PREVIEW_COLUMNS = 20, 7


def print_predictions(spool: IO[bytes], rows: int, as_json: bool) -> None:
    spool.seek(0)
    if as_json or not results.is_terminal:
        shutil.copyfileobj(spool, sys.stdout.buffer)
        return
    header, *lines = itertools.islice(csv.reader(io.TextIOWrapper(spool, "utf-8", newline="")), _PREVIEW_ROWS + 1)
    shown = header[:_PREVIEW_COLUMNS]
    print_table(new_table(shown, (map(_shortened, shown, line) for line in lines)))
    if rows > _PREVIEW_ROWS or len(header) > _PREVIEW_COLUMNS:
        say(f"There are {rows:,} rows of {len(header):,} columns in all. Use --out or a pipe to get them.")


def _shortened(column: str, cell: str) -> str:
    """A probability to three places. A column that was kept from the input may also start with p_."""
    try:
        return f"{float(cell):.3f}" if column.startswith("p_") else cell
    except ValueError:
        return cell
