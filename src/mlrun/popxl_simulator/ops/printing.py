"""Printing a tensor, and its gradient, while the program runs."""

from __future__ import annotations

import sys

import numpy as np

from ..building import Kernel, add_output_like, record, require_in_graph
from ..graph import Op, Vjp
from ..tensor import Tensor


def print_tensor(
    t: Tensor,
    title: str | None = None,
    print_self: bool = True,
    print_gradient: bool = False,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 75,
    digits: int = 8,
    float_format: str = "auto",
    separator: str = " ",
    open_bracket: str = "[",
    close_bracket: str = "]",
) -> Tensor:
    """Numbers are formatted by NumPy, whatever `float_format` says."""
    require_in_graph("print_tensor", t)
    brackets = str.maketrans({"[": open_bracket, "]": close_bracket})
    threshold = summarise_threshold or sys.maxsize

    def printer(heading: str, enabled: bool) -> Kernel:
        def show(x: np.ndarray) -> np.ndarray:
            if enabled:
                text = np.array2string(
                    x,
                    max_line_width or sys.maxsize,
                    digits,
                    separator=separator,
                    threshold=threshold,
                    edgeitems=edge_items,
                )
                print(f"{heading}: {text.translate(brackets)}", file=sys.stderr)
            return x

        return show

    title = title or f"print_{t.name}"
    gradient = Vjp(printer(f"{title}_gradient", print_gradient))
    return add_output_like(record(Op("print_tensor", [t], printer(title, print_self), vjps=[gradient])), t)
