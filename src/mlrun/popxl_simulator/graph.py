"""The intermediate representation: graphs, and the ops recorded in them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Sequence

from .context import CONTEXT
from .errors import PopartError
from .read_only import ReadOnly
from .tensor import Constant, Tensor, Variable

if TYPE_CHECKING:
    from .ir import Ir

OUTPUT = -1


class Vjp:
    """One input's gradient: `kernel(dy, *used)`, where `uses` indexes the op's inputs, or is OUTPUT."""

    def __init__(self, kernel: Callable[..., Any], *uses: int) -> None:
        self.kernel, self.uses = kernel, uses


class Access(NamedTuple):
    """A use of a stream or remote buffer. An `entry` of None may touch any part of it."""

    resource: Any
    writes: bool
    entry: int | None = None


@dataclass(eq=False)
class Op:
    """An op yields a value for each output that has storage of its own, then one for each input that it modifies.

    `kernel(*arrays)` gives the only such value on one replica. `run(device, *values)` gives them all, and each of its
    values is a list with an array per replica. An op with neither only makes a view.
    """

    name: str
    inputs: Sequence[Tensor]
    kernel: Callable[..., Any] | None = None
    run: Callable[..., Sequence[Any]] | None = None
    modifies: list[int] = field(default_factory=list)
    vjps: Sequence[Vjp | None] = ()
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    refuses_gradient: bool = False
    callees: tuple[Graph, ...] = ()
    access: Access | None = None
    compile_error: str | None = None
    outputs: list[Tensor] = field(default_factory=list)
    after: list[Op] = field(default_factory=list)
    ipu: int = 0


class Graph(ReadOnly):
    ir: Ir
    name: str
    id: str
    _ops: list[Op]
    _inputs: list[Tensor]
    _outputs: list[Tensor]
    _by_ref: list[Tensor]
    _tensors: dict[str, Tensor]
    _call_sites: list[tuple[Graph, Op]]

    def __init__(self) -> None:
        raise TypeError("A popxl.Graph cannot be constructed. Use ir.create_graph or ir.create_empty_graph.")

    @classmethod
    def _create(cls, ir: Ir, name: str) -> Graph:
        graph = object.__new__(cls)
        graph.ir, graph.name, graph.id, graph._tensors = ir, name, name, {}
        graph._ops, graph._inputs, graph._outputs, graph._by_ref, graph._call_sites = [], [], [], [], []
        return graph

    def _register(self, tensor: Tensor, name: str | None) -> None:
        self.ir._require_open()
        prefix, name = f"{self.name}/" if self.name else "", "/".join([*CONTEXT.scopes, name or "t"])
        while prefix + name in self._tensors:
            name += f"__t{len(self._tensors)}"
        tensor._graph, tensor.ir, tensor.scope = self, self.ir, self.name
        tensor.name, tensor.id = name, prefix + name
        self._tensors[tensor.id] = tensor

    def _reachable(self) -> list[Graph]:
        """This graph and all that it calls, callees first."""
        found: dict[Graph, None] = {}
        for callee in self.called_graphs:
            found.update(dict.fromkeys(callee._reachable()))
        return [*found, self]

    @property
    def main_graph(self) -> Graph:
        return self.ir.main_graph

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._inputs)

    @property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {t.name: t for t in self._inputs}

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(self._outputs)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(self._tensors.values())

    @property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Variable))

    @property
    def constants(self) -> tuple[Constant, ...]:
        return tuple(t for t in self._tensors.values() if isinstance(t, Constant))

    @property
    def called_graphs(self) -> tuple[Graph, ...]:
        return tuple(dict.fromkeys(callee for op in self._ops for callee in op.callees))

    def get_tensor(self, tensor_id: str) -> Tensor:
        if tensor_id not in self._tensors:
            raise PopartError(f"{self} has no tensor {tensor_id!r}.")
        return self._tensors[tensor_id]

    def __contains__(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            raise TypeError(f"Expected a popxl.Tensor, not {type(value).__name__}.")
        return value._graph is self

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Graph):
            raise TypeError(f"A Graph can be compared only with a Graph, not {type(value).__name__}.")
        return self is value

    def __hash__(self) -> int:
        return id(self)

    def __enter__(self) -> Graph:
        if CONTEXT.graphs and CONTEXT.graphs[0].ir is not self.ir:
            raise RuntimeError("A graph cannot be entered inside a graph of a different Ir.")
        CONTEXT.graphs.append(self)
        return self

    def __exit__(self, *exc: object) -> None:
        CONTEXT.graphs.pop()

    def __repr__(self) -> str:
        return f"Graph[{self.name or 'main'}]"
