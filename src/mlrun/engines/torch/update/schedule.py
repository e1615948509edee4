"""The order in which an update's values are computed: a bucket of parameters at a time, with like ops together."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from mlrun.engines.torch.update.kernels import is_foreach
from mlrun.engines.torch.update.values import Condition, Value, in_order, path_of

_SEVERAL = ""  # the owner of a value that more than one parameter feeds, such as the whole gradient's norm


class Write(NamedTuple):
    name: str
    condition: Condition
    value: Value

    @property
    def needs(self) -> list[Value]:
        return [self.value, *filter(None, [self.condition.on_device]), *self.condition.on_host]


class Bucket(NamedTuple):
    batches: list[list[Value]]  # each is one kernel's
    writes: list[Write]  # which follow them


class Schedule:
    """What spans parameters comes first, since it may read any old value. Only the last buckets write."""

    def __init__(self, reports: Sequence[Value], writes: Sequence[Write], bucket_size: int) -> None:
        """`bucket_size` bounds the temporaries: it is how many elements a bucket's parameters may have."""
        values = in_order([*reports, *(value for write in writes for value in write.needs)])
        self.given = [value for value in values if not value.inputs]
        self.on_host = [value for value in values if value.on_host and value.inputs]
        self.buckets: list[Bucket] = []
        self._bucket_size, self._done = bucket_size, {*self.given, *self.on_host}
        self._kinds, owners = _kinds(values), _owners(values)
        for value in values:
            if owners.get(value) == _SEVERAL and value not in self._done:
                self._add(([operand], []) for operand in value.inputs)
                self._add([([value], [])])
        self._add(([report], []) for report in reports)
        by_path: dict[str | None, list[Write]] = {}
        for write in writes:
            by_path.setdefault(path_of(write.name), []).append(write)
        self._add(([value for write in own for value in write.needs], own) for own in by_path.values())

    def _add(self, tasks: Iterable[tuple[list[Value], list[Write]]]) -> None:
        roots, writes, filled = list[Value](), list[Write](), 0
        for own_roots, own_writes in tasks:
            size = max((each.size for each in in_order(own_roots, self._done) if each.op != "fused"), default=0)
            if filled and filled + size > self._bucket_size:
                self._close(roots, writes)
                roots, writes, filled = [], [], 0
            roots, writes, filled = roots + own_roots, writes + own_writes, filled + size
        self._close(roots, writes)

    def _close(self, roots: list[Value], writes: list[Write]) -> None:
        values, batches = in_order(roots, self._done), dict[int, list[Value]]()
        for value in values:
            batches.setdefault(self._kinds[value], []).append(value)
        self.buckets.append(Bucket([batches[kind] for kind in sorted(batches)], writes))
        # A large value that a later bucket needs too is computed again, or all of them would be held at once.
        self._done.update(roots, (each for each in values if each.size == 1 or each.op in ("fused", "upload")))


def _kinds(values: Sequence[Value]) -> dict[Value, int]:
    """Equal for values that one kernel can compute together, and greater than those of their operands."""
    kinds: dict[Value, int] = {}
    numbers: dict[Any, int] = {}
    for value in values:
        operands = tuple(kinds[each] for each in value.inputs)
        rule = value.options["fusion"].rule if value.op == "fused" else None
        key = value.op, operands, value.dtype, not value.shape, value.on_host, is_foreach(value), rule
        kinds[value] = numbers.setdefault(key, len(numbers))
    return kinds


def _owners(values: Sequence[Value]) -> dict[Value, str]:
    """The path of the parameter that each value belongs to. One that follows from hyperparameters has none."""
    owners: dict[Value, str] = {}
    for value in values:
        found = {owners[each] for each in value.inputs if each in owners}
        if value.name and not value.on_host:
            found = {path_of(value.name) or _SEVERAL}
        if found:
            paths = found - {_SEVERAL}
            owners[value] = paths.pop() if len(paths) == 1 else _SEVERAL
    return owners
