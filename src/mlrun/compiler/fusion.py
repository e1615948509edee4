"""Decides which Values are stored. Every other is computed inside the loop that reads it, and never reaches memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mlrun.compiler.functions import FUNCTIONS
from mlrun.compiler.values import Value, fill

REDUCTIONS = ("sum", "max")
_FREE = ("array", "alias", "fill", "iota", "view")
_CHEAP = ("add", "sub", "mul", "neg", "abs", "cast", "where", "equal", "less", "less_equal", "not", "and", "or")
_MOST_READERS = 3  # that each compute a cheap Value again
_DEEPEST = 48  # a longer chain of ops is cut, which bounds the size of a kernel
_LONGEST_EPILOGUE = 6  # ops after a reduction in its kernel, where each is repeated for a whole tile

Assignments = Mapping[Value, Value]  # new contents for arrays of one shape


class Write(NamedTuple):
    target: Value  # in memory
    value: Value
    add: bool = False
    moved: tuple[Value, int] | None = None  # an index, and how many elements each of its steps moves the target on


@dataclass(eq=False)
class Loop:
    """One pass over a shape. It reads all that it needs of an element before it writes any."""

    writes: list[Write]
    reduction: Value | None = None  # the one that it may compute
    ops: int = 0


def fuse(groups: Sequence[Assignments]) -> tuple[list[Loop], set[Value]]:
    """The loops and the stored Values. The groups are assigned last, in order, from the arrays as they were before."""
    while True:
        final = [Loop([Write(*pair) for pair in group.items()]) for group in groups]
        loops, readers = _choose(final)
        late = _reading_overwritten(final, readers)
        if not late:
            return [*(loop for value in _in_order(loops) for loop in loops[value]), *final], set(loops)
        groups = [
            {target: value.copy(target.strides) for target, value in group.items()} if loop in late else group
            for loop, group in zip(final, groups, strict=True)
        ]


# A loop, and the views on the way from it.
_Reader = tuple[Loop, tuple[Value, ...]]


def _choose(final: list[Loop]) -> tuple[dict[Value, list[Loop]], dict[Value, set[_Reader]]]:
    """The loops of each stored Value, and who reads each Value. Readers are decided before what they read."""
    readers, depths = defaultdict[Value, set[_Reader]](set), defaultdict[Value, int](int)
    loops, forced = dict[Value, list[Loop]](), set[Value]()

    def read(values: Iterable[Value], by: set[_Reader], depth: int) -> None:
        for value in values:
            readers[value] |= by
            depths[value] = max(depths[value], depth)

    for loop in final:
        read((write.value for write in loop.writes), {(loop, ())}, 0)
    for value in reversed(_in_order(_reachable(list(readers)))):
        by = readers[value]
        if value.op == "placed":
            loops[value] = [Loop([write]) for write in _pieces(value)]
            for loop in loops[value]:
                (write,) = loop.writes
                read([write.value, write.moved[0]] if write.moved else [write.value], {(loop, ())}, 0)
            continue
        if value.op == "alias":
            forced.add(value.args[0])
        if value.op not in _FREE:
            if value in forced or depths[value] > _DEEPEST or not _inlines(value, by):
                loops[value] = [Loop([Write(value, value)])]
                by, depths[value] = {(loops[value][0], ())}, 0
            for loop, _ in by:
                loop.ops += _LONGEST_EPILOGUE + 1 if value.op in FUNCTIONS else 1
        if value.op in ("view", "alias", "lookup", *REDUCTIONS):
            by = {(loop, (*path, value)) for loop, path in by}
        read(value.args, by, depths[value] + 1)
    _fuse_reductions(loops, readers, forced)
    return loops, readers


def _inlines(value: Value, by: set[_Reader]) -> bool:
    """Whether it is better computed where it is read."""
    if value.op in REDUCTIONS or any(_repeats(view) for _, path in by for view in path):
        return False
    if len(by) == 1:
        return True
    # Computing it again then reads no more memory than its stored form would.
    return value.op in _CHEAP and len(by) <= _MOST_READERS and sum(not each.repeats for each in set(value.args)) <= 1


def _repeats(view: Value) -> bool:
    return view.op == "view" and (view.repeats or view.size > view.args[0].size)


def _fuse_reductions(loops: dict[Value, list[Loop]], readers: Mapping[Value, set[_Reader]], forced: set[Value]) -> None:
    """Moves a reduction into its one reader, as a product into the loop that adds the bias and applies ReLU."""
    owners = {each[0]: value for value, each in loops.items() if not value.in_memory}
    for value in _in_order(each for each in loops if each.op in REDUCTIONS):
        loops[value][0].reduction = value
        (loop, path), *others = readers[value]
        if others or value in forced or loop not in owners or loop.reduction or loop.ops > _LONGEST_EPILOGUE:
            continue
        if owners[loop].op not in REDUCTIONS and all(each.size == value.size and not _repeats(each) for each in path):
            loop.reduction = value
            del loops[value]


def _pieces(value: Value) -> Iterator[Write]:
    placing = value.attr
    if placing.background is not None:
        yield Write(value, fill(value.shape, value.dtype, placing.background))
    moved = None if placing.indexed is None else (value.args[1], value.strides[placing.indexed])
    for piece, place in zip(value.args, placing.places, strict=False):
        yield Write(value.view(piece.shape, place), piece, placing.add, moved)


def _reading_overwritten(final: list[Loop], readers: Mapping[Value, set[_Reader]]) -> set[Loop]:
    """The final loops that would read an element after its new value has been written."""
    places = {loop: place for place, loop in enumerate(final)}
    return {
        loop
        for writer in final
        for write in writer.writes
        for loop, path in readers.get(write.target, ())
        if places.get(loop, -1) > places[writer] or (loop is writer and path)
    }


def _reachable(roots: list[Value]) -> set[Value]:
    found = set(roots)
    while roots:
        fresh = set(roots.pop().args) - found
        found |= fresh
        roots += fresh
    return found


def _in_order(values: Iterable[Value]) -> list[Value]:
    return sorted(values, key=lambda value: value.serial)
