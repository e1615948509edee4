"""Curves in the terminal, in braille dots: two across and four down in each character."""

import itertools
import math
from collections.abc import Mapping

from rich.text import Text

from mlrun.cli.terminal import labelled, number, plain
from mlrun.reporting.curves import Curve, thinned

_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_STYLES = {"train": "blue", "val": "yellow"}
_MARGIN, _HEIGHT = 10, 7


def plot(title: str, curves: Mapping[str, Curve], width: int, last: float, unicode: bool) -> Text:
    """`curves` are by split, and end by step `last`. Validations are marked, so as to show without colour."""
    width = max(10, width - _MARGIN - 2)
    curves = {split: thinned(curve, 8 * width) for split, curve in curves.items()}
    values = [value for curve in curves.values() for value in curve.values]
    low, high = min(values), max(values)
    logarithmic = low > 0 and high > 20 * low

    def scale(value: float) -> float:
        return math.log(value) if logarithmic else value / 2  # halved, so that no difference overflows

    span, cells = (scale(high) - scale(low)) or 1, [[(" ", "")] * width for _ in range(_HEIGHT)]
    for split, curve in curves.items():
        across = (round(max(step, 0) / max(last, 1) * (2 * width - 1)) for step in curve.steps)
        down = (round((scale(high) - scale(value)) / span * (4 * _HEIGHT - 1)) for value in curve.values)
        points, style = list(zip(across, down, strict=True)), _STYLES.get(split, "")
        for (row, column), dots in _line(points).items():
            cells[row][column] = chr(0x2800 + dots) if unicode else ".", style
        if split == "val" and len(points) < width / 2:
            for x, y in points:
                cells[y // 4][x // 2] = "o", style
    text = labelled(title, " (log scale)" if logarithmic else "")
    for split, curve in curves.items():
        mark = "o" if split == "val" and len(curve.steps) < width / 2 else "⠒" if unicode else "."
        text += plain(f"   {mark} {split} {number(curve.values[-1])}", _STYLES.get(split, ""))
    for row, line in enumerate(cells):
        label = {0: number(high), _HEIGHT - 1: number(low)}.get(row, "")
        text.append(f"\n{label:>{_MARGIN}} {'│' if unicode else '|'}", "dim")
        for character, style in line:
            text.append(character, style)
        text.rstrip()
    end = f"step {last:,.0f}"
    return text.append(f"\n{'':{_MARGIN + 2}}0{end:>{width - 1}}", "dim")


def _line(points: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
    """The dots of each character that the line through the points touches, by row and column."""
    dots: dict[tuple[int, int], int] = {}
    for (x0, y0), (x1, y1) in itertools.pairwise([points[0], *points]):
        count = max(abs(x1 - x0), abs(y1 - y0), 1)
        for n in range(count + 1):
            x, y = round(x0 + (x1 - x0) * n / count), round(y0 + (y1 - y0) * n / count)
            dots[y // 4, x // 2] = dots.get((y // 4, x // 2), 0) | _DOTS[y % 4][x % 2]
    return dots
