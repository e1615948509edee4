"""Curves in the terminal, in braille dots: two across and four down in each character."""

from collections.abc import Mapping

import numpy as np
from rich.text import Text

from mlrun.cli.terminal import number, plain
from mlrun.results.viewing.curves import Curve, thinned

_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_STYLES = {"train": "blue", "val": "yellow"}
_MARGIN = 10


def plot(
    title: str, curves: Mapping[str, Curve], width: int, last: float, height: int = 7, unicode: bool = True
) -> Text:
    """`curves` are by split, and end by step `last`. Validations are marked, so as to show without colour."""
    width = max(10, width - _MARGIN - 2)
    curves = {split: thinned(curve, 8 * width) for split, curve in curves.items()}
    values = np.concatenate([curve.values for curve in curves.values()])
    low, high = values.min(), values.max()
    logarithmic = bool(low > 0 and high > 20 * low)
    scale = np.log if logarithmic else lambda value: value / 2  # halved, so that no difference overflows
    cells = [[(" ", "")] * width for _ in range(height)]
    for split, curve in curves.items():
        x = curve.steps.clip(0) / (last or 1) * (2 * width - 1)
        y = (scale(high) - scale(curve.values)) / ((scale(high) - scale(low)) or 1) * (4 * height - 1)
        along = np.linspace(0, len(x) - 1, (len(x) - 1) * max(4 * height, 2 * width) + 1)
        across, down = (np.interp(along, np.arange(len(x)), each).round().astype(int) for each in (x, y))
        dots, style = np.zeros((height, width), int), _STYLES.get(split, "")
        np.bitwise_or.at(dots, (down // 4, across // 2), _DOTS[down % 4, across % 2])
        for row, column in np.argwhere(dots):
            cells[row][column] = chr(0x2800 + dots[row, column]) if unicode else ".", style
        for row, column in (
            zip(y.round() // 4, x.round() // 2, strict=True) if split == "val" and len(x) < width / 2 else ()
        ):
            cells[int(row)][int(column)] = "o", style
    text = plain(title, "bold") + plain(" (log scale)" * logarithmic)
    for split, curve in curves.items():
        mark = "o" if split == "val" and len(curve.steps) < width / 2 else "⠒" if unicode else "."
        text += plain(f"   {mark} {split} {number(curve.values[-1])}", _STYLES.get(split, ""))
    for row, line in enumerate(cells):
        label = {0: number(high), height - 1: number(low)}.get(row, "")
        text.append(f"\n{label:>{_MARGIN}} {'│' if unicode else '|'}", "dim")
        for character, style in line:
            text.append(character, style)
        text.rstrip()
    end = f"step {last:,.0f}"
    return text.append(f"\n{'':{_MARGIN + 2}}0{end:>{width - 1}}", "dim")
