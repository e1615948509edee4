"""The bytes that a program's tensors take on one replica's chip.

Ops are taken in the order written. A tensor is live from the op that makes it to the last that uses it, and a call
shares its inputs and outputs with its caller, as it does at best under the SDK's aliasZeroCopy. Code, exchange buffers
and the scratch space of an op are left out, so a real IPU needs more.
"""

from __future__ import annotations

from collections import Counter
from typing import Iterable

from .graph import Graph
from .ir import Ir
from .tensor import Tensor


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(t.nelms * t.dtype._numpy.itemsize for t in tensors)


def peak_bytes(ir: Ir) -> int:
    """The constants, and the most that ops' results take at once. Variables come on top."""
    peaks: dict[Graph, int] = {}
    for graph in ir.main_graph._reachable():
        peaks[graph] = _peak(graph, peaks)
    return peaks[ir.main_graph] + sum(total_bytes(graph.constants) for graph in peaks)


def _peak(graph: Graph, callee_peaks: dict[Graph, int]) -> int:
    last_use = {t._root: step for step, op in enumerate(graph._ops) for t in (*op.inputs, *op.outputs)}
    last_use.update((t._root, len(graph._ops)) for t in graph.outputs)
    freed: Counter[int] = Counter()
    for t, step in last_use.items():
        if t._producer:
            freed[step] += total_bytes([t])
    live = peak = 0
    for step, op in enumerate(graph._ops):
        made = total_bytes(t for t in op.outputs if t._root is t)
        peak = max(peak, live + max([made, *(callee_peaks[callee] for callee in op.callees)]))
        live += made - freed[step]
    return peak
