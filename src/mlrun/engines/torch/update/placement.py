"""Rewrites an update for one rank's rows of each sharded tensor, so that it gives the whole tensor's result."""

from collections.abc import Collection, Iterable

from mlrun.engines.torch.update.values import Value, in_order
from mlrun.graph.graph import ELEMENTWISE


class Placement:
    """Elementwise arithmetic and sums work on the rows. Every rank repeats any other op, on gathered operands."""

    def __init__(self, roots: Iterable[Value], sharded: Collection[str]) -> None:
        """`sharded` names the inputs of which this rank has only some rows."""
        self._in_rows: set[Value] = set()
        self._converted: dict[Value, Value] = {}
        for value in in_order(roots):
            if value.name in sharded:
                self._in_rows.add(value)
            elif not self._in_rows.isdisjoint(value.inputs):
                self._place(value)

    def as_rows(self, value: Value) -> Value:
        if value in self._in_rows:
            return value
        return self._converted.setdefault(value, value.through("own_rows"))

    def as_whole(self, value: Value) -> Value:
        if value not in self._in_rows:
            return value
        return self._converted.setdefault(value, value.through("gather_rows", rows=value.shape[0]))

    def _place(self, value: Value) -> None:
        def spans(operand: Value) -> bool:
            """Whether it has a row for each of the result's, and is not repeated along them."""
            return len(operand.shape) == len(value.shape) and operand.shape[0] == value.shape[0]

        if value.op in (*ELEMENTWISE, "sign", "fused"):
            value.inputs = tuple(self.as_rows(each) if spans(each) else self.as_whole(each) for each in value.inputs)
            if any(map(spans, value.inputs)):
                self._in_rows.add(value)
        elif value.op == "squared_norm" or (value.op == "sum" and 0 in value.options["axes"]):
            partial = Value(value.op, value.inputs, value.shape, value.dtype, value.options)
            value.op, value.inputs, value.options = "sum_of_ranks", (partial,), {}
        elif value.op == "sum":
            self._in_rows.add(value)
        else:
            value.inputs = tuple(map(self.as_whole, value.inputs))
