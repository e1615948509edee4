"""How a Kernel's loops are laid over a processor: which axis fills the vectors, and what is computed together.

A tile is a block of results that stay in registers while a reduction runs. In a product they share their loads,
which is what makes it fast. All of this follows from the Kernel and the processor, so results repeat.
"""

import math
from typing import NamedTuple

from mlrun.compiler.kernels import STORES, Kernel
from mlrun.compiler.values import largest_divisor

CACHED_ELEMENTS = 2**17  # of an operand that every tile reads again


class Vectors(NamedTuple):
    size: int  # in bytes
    registers: int


class Tiling(NamedTuple):
    axis: int | None  # along which vectors lie
    lanes: int
    tile: tuple[int, ...]  # how many elements along each of the result's axes
    order: tuple[int, ...]  # of the loops over those axes
    shared: int  # how many of these loops, the outermost, are dealt among threads
    passes: int  # of those loops together
    cycles: float  # roughly


def choose_tiling(kernel: Kernel, vectors: Vectors) -> Tiling:
    lanes = vectors.size // (8 if kernel.terms[-1].dtype in ("float64", "uint64") else 4)
    costs = {axis: _cycles(kernel, axis, lanes) for axis in (*reversed(range(len(kernel.sizes))), None)}
    axis = min(costs, key=costs.__getitem__)
    tile, order = _tile(kernel, axis, lanes, vectors.registers), list(range(kernel.kept))
    columns, rows = _product_axes(kernel, axis)
    if math.prod(kernel.sizes[each] for each in columns) * kernel.length > CACHED_ELEMENTS:
        order.sort(key=lambda each: each in rows)  # so that each panel of columns is used up while it is in the cache
    passes, shared = [-(-kernel.sizes[each] // tile[each]) for each in order], 0
    # Two indices may name one element, so such writes keep their order.
    if kernel.terms[-1].moved_by is None:
        shared = next((count for count in range(len(order)) if math.prod(passes[:count]) >= 16), len(order))
    cycles = costs[axis] / (5 if _is_product(kernel) else 2)
    return Tiling(axis, lanes, tile, tuple(order), shared, math.prod(passes[:shared]), cycles)


def _cycles(kernel: Kernel, axis: int | None, lanes: int) -> float:
    """With vectors along this axis. Memory that is not contiguous along it is read one lane at a time."""
    varies, inner = kernel.dependence(), kernel.reduced_terms
    share = 1 if axis is None else -(-kernel.sizes[axis] // lanes) / kernel.sizes[axis]
    across = axis is not None and axis >= kernel.kept
    total = math.log2(lanes) * 2 if across else 0
    for place, term in enumerate(kernel.terms):
        cost = 0 if term.op == "fill" else 8 if term.op in ("div", "sqrt") else 1
        if term.operand is not None and axis is not None:
            moved = term.moved_by is not None and axis in varies[term.moved_by]
            if moved and term.op in STORES:
                return math.inf
            if moved or term.strides[axis] not in (0, 1):
                cost = lanes * (2 if term.op in STORES else 1)
        total += cost * kernel.length * share if place in inner else cost * (1 if across else share)
    if axis is not None and not across and not kernel.terms[-1].strides[axis]:
        return math.inf
    return total * math.prod(kernel.sizes[: kernel.kept])


def _is_product(kernel: Kernel) -> bool:
    terms, reduction = kernel.terms, kernel.reduction
    if reduction is None or terms[reduction].op != "sum" or (product := terms[terms[reduction].args[0]]).op != "mul":
        return False
    return all(terms[each].op == "load" for each in product.args)


def _product_axes(kernel: Kernel, axis: int | None) -> tuple[list[int], list[int]]:
    """The result's axes along which only a product's operand of vectors varies, and those along which it does not."""
    if not _is_product(kernel) or axis not in range(kernel.kept):
        return [], []
    varies = kernel.dependence()
    operands = sorted((varies[each] for each in kernel.reduced_terms if kernel.terms[each].op == "load"), key=len)
    vectors = next((each for each in operands if axis in each), frozenset([axis]))
    others = frozenset().union(*(each for each in operands if each is not vectors))
    kept = range(kernel.kept)
    return [each for each in kept if each in vectors - others], [each for each in kept if each not in vectors]


def _tile(kernel: Kernel, axis: int | None, lanes: int, registers: int) -> tuple[int, ...]:
    tile, sizes = [1] * kernel.kept, kernel.sizes
    if axis is None or axis >= kernel.kept:
        if kernel.kept and kernel.length > 4 * lanes:  # several sums at once, since each must wait for its last step
            tile[-1] = largest_divisor(sizes[kernel.kept - 1], 4)
        return tuple(tile)
    across = -(-sizes[axis] // lanes)
    rows = _product_axes(kernel, axis)[1]
    columns = min(across, 2 if rows else 4 if 0 < len(kernel.reduced_terms) < 12 else 1)
    tile[axis], room = columns * lanes, min(14, (registers - 4) // columns)
    for each in reversed(rows):
        even = largest_divisor(sizes[each], room)
        tile[each] = even if 2 * even > min(room, sizes[each]) or math.prod(tile) > tile[axis] else room
        room //= tile[each]
    return tuple(tile)
