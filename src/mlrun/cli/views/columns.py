"""Tables. Long ones are aligned here, since Rich's Table takes most of a second to lay out a thousand rows."""

import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from mlrun.cli.terminal import plain, results, status_text

Rows = Sequence[Sequence[str]]
_GAP, _NARROWEST = 2, 8
_WIDEST = 24


def new_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    """A cell that is not a Text already is shown as plain text."""
    table = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 1))
    for heading in headings:
        table.add_column(plain(heading), no_wrap=heading in ("id", "trial", "status"), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return table


def print_table(table: Table, console: Console = results) -> None:
    """Prints a table, folding its cells only on a terminal."""
    width = console.width
    console.width = width if console.is_terminal else 10_000
    console.print(table, crop=False)
    console.width = width


def natural_width(rows: Rows) -> int:
    return sum(width + _GAP for width in _widths(rows)) - _GAP


def print_columns(rows: Rows, optional: Sequence[str] = ()) -> None:
    """The header first. To fit a terminal, `optional` columns go in turn, then the widest are cut; never the first."""
    rows = [[cell if cell.isprintable() else " ".join(plain(cell).plain.split()) for cell in row] for row in rows]
    header, widths = rows[0], dict(enumerate(_widths(rows)))

    def excess() -> int:
        return sum(width + _GAP for width in widths.values()) - _GAP - results.width if results.is_terminal else 0

    for name in optional:
        if excess() > 0 and name in header:
            del widths[header.index(name)]
    while excess() > 0 and widths[widest := max([*widths][1:] or [0], key=widths.__getitem__)] > _NARROWEST:
        widths[widest] -= 1
    segments, bold = [], Style(bold=True)
    for row in rows:
        for column, width in widths.items():
            cell, style = row[column], bold if row is header else None
            if header[column] == "status" and row is not header and results.is_terminal:
                style = Style.parse(str(status_text(cell).style) or "none")
            cell = cell if cell_len(cell) <= width else set_cell_size(cell, width - 1) + "…"
            segments.append(Segment(cell + " " * (width + _GAP - cell_len(cell)), style))
        segments[-1] = Segment(segments[-1].text.rstrip(), segments[-1].style)
        segments.append(Segment.line())
    if results.is_terminal:
        results.print(Segments(segments), crop=False)
    else:
        sys.stdout.write("".join(segment.text for segment in segments))


def _widths(rows: Rows) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows, strict=True)]


def print_fitting(cells: list[list[str]]) -> None:
    """A row for each run if that fits. Otherwise a column for each, in as many blocks as it takes."""
    if results.is_terminal and natural_width(cells) > results.width:
        # The first column also tells the count, and one long path should not cost a block.
        header = cells[0]
        kept = [place for place, name in enumerate(header) if name != "count"]
        cells = [
            [row[n] if len(row[n]) <= _WIDEST or not n else f"…{row[n][1 - _WIDEST :]}" for n in kept]
            for row in cells[1:]
        ]
        cells.insert(0, [name for name in header if name != "count"])
    if not results.is_terminal or natural_width(cells) <= results.width:
        print_columns(cells)
        return
    names, *rows = cells
    if len(rows) > 6:  # many runs read better as rows, so the columns go into blocks instead
        names, *rows = map(list, zip(*cells, strict=True))
    while rows:
        count = 1
        while count < len(rows) and natural_width([*zip(names, *rows[: count + 1], strict=True)]) <= results.width:
            count += 1
        print_columns([*zip(names, *rows[:count], strict=True)])
        rows = rows[count:]
        results.line(bool(rows))
