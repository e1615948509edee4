"""A whole program: its graphs, its replication, and the tracing of Python functions into subgraphs."""

from __future__ import annotations

import inspect
import itertools
import os
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Iterable, List, Sequence, Tuple

from .errors import PopartError
from .graph import Graph
from .grouping import ReplicaGrouping
from .read_only import ReadOnly
from .sources import graph_input, graph_output
from .streams import DeviceToHostStream, HostToDeviceStream
from .tensor import Tensor, TensorByRef, TensorSpec

if TYPE_CHECKING:
    from .remote import RemoteBuffer

_IDS = itertools.count()
_BY_REF_SEQUENCES: Any = (List[TensorByRef], Tuple[TensorByRef])


class Module:
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("A popxl.Module must define build.")


class Ir(ReadOnly):
    id: int
    main_graph: Graph

    def __init__(self, replication: int = 1) -> None:
        self.id = next(_IDS)
        self._frozen = False
        self._transfers = 1
        self._subgraph_numbers = itertools.count()
        self.main_graph = Graph._create(self, "")
        self._buffers: list[RemoteBuffer] = []
        # Shards that stay on chip, each with the remote buffer that it passes through to reach the host.
        self._resident_shards: dict[Tensor, RemoteBuffer] = {}
        self._cache_folder = os.environ.get("POPXL_CACHE_DIR")
        # The private path by which programs reach the session options. Only this one is simulated.
        self._options = SimpleNamespace(aliasZeroCopy=True)
        self._pb_ir = SimpleNamespace(getSessionOptions=lambda: self._options)
        self.replication_factor = replication

    def _require_open(self) -> None:
        if self._frozen:
            raise PopartError("This Ir is frozen, because a Session has compiled it.")

    @property
    def replication_factor(self) -> int:
        return self._replicas

    @replication_factor.setter
    def replication_factor(self, value: int) -> None:
        if self._frozen:
            raise RuntimeError("The replication factor cannot change once a Session has compiled the Ir.")
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"The replication factor must be a positive int (popdist is not simulated): {value!r}.")
        self._replicas = value

    @property
    def instance_replication_factor(self) -> int:
        return self._replicas

    @property
    def num_host_transfers(self) -> int:
        return self._transfers

    @num_host_transfers.setter
    def num_host_transfers(self, value: int) -> None:
        self._require_open()
        if value < 1:
            raise PopartError(f"num_host_transfers must be at least 1, not {value}.")
        self._transfers = value

    def replica_grouping(self, stride: int = 1, group_size: int | None = None) -> ReplicaGrouping:
        return ReplicaGrouping._strided(self, stride, group_size)

    def replica_grouping_from_assignments(self, assignment: Sequence[int]) -> ReplicaGrouping:
        return ReplicaGrouping._assigned(self, assignment)

    def get_all_h2d_streams(self) -> set[HostToDeviceStream]:
        return self._used(HostToDeviceStream)

    def get_all_d2h_streams(self) -> set[DeviceToHostStream]:
        return self._used(DeviceToHostStream)

    def _used(self, kind: type) -> set[Any]:
        accesses = (op.access for graph in self.main_graph._reachable() for op in graph._ops)
        return {access.resource for access in accesses if access and isinstance(access.resource, kind)}

    def create_empty_graph(self, name: str | None = None) -> Graph:
        self._require_open()
        return Graph._create(self, f"{name or 'graph'}_subgraph({next(self._subgraph_numbers)})")

    def create_graph(self, fn: Any, *args: Any, **kwargs: Any) -> Graph:
        named, traced = (type(fn), fn.build) if isinstance(fn, Module) else (fn, fn)
        if not callable(traced) or not hasattr(named, "__qualname__"):
            raise TypeError(f"create_graph takes a function or a popxl.Module, not {type(fn).__name__}.")
        signature = inspect.signature(traced)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"The arguments do not match {named.__qualname__}{signature}: {error}") from error
        bound.apply_defaults()
        with self.create_empty_graph(named.__qualname__.replace(".<locals>", "")) as graph:
            for name, value in bound.arguments.items():
                bound.arguments[name] = _as_graph_inputs(value, signature.parameters[name])
            for output in _as_outputs(fn(*bound.args, **bound.kwargs)):
                graph_output(output)
        return graph

    def __eq__(self, value: object) -> bool:
        if not isinstance(value, Ir):
            raise TypeError(f"An Ir can be compared only with an Ir, not {type(value).__name__}.")
        return self is value

    def __hash__(self) -> int:
        return self.id

    def __repr__(self) -> str:
        return f"Ir[id={self.id}]"


def _as_graph_inputs(value: Any, parameter: inspect.Parameter) -> Any:
    """Annotations are matched by identity, so a postponed one, being a string, means by value."""

    def declare(name: str, like: Any, by_ref: bool) -> Tensor:
        return graph_input(like.shape, like.dtype, name, by_ref, like.meta_shape)

    by_ref = parameter.annotation is TensorByRef
    if isinstance(value, (Tensor, TensorSpec)):
        return declare(parameter.name, value, by_ref)
    if parameter.kind is parameter.VAR_KEYWORD:
        members = value
    elif isinstance(value, (list, tuple)):
        members = {f"{parameter.name}_{index}": member for index, member in enumerate(value)}
        if parameter.kind is not parameter.VAR_POSITIONAL:
            by_ref = any(parameter.annotation is annotation for annotation in _BY_REF_SEQUENCES)
    else:
        return value
    are_tensors = [isinstance(member, (Tensor, TensorSpec)) for member in members.values()]
    if not any(are_tensors):
        return value
    if not all(are_tensors):
        raise TypeError(f"The argument {parameter.name} mixes tensors with other values.")
    inputs = {name: declare(name, member, by_ref) for name, member in members.items()}
    return inputs if isinstance(value, dict) else list(inputs.values())


def _as_outputs(result: Any) -> Iterable[Tensor]:
    if result is None:
        return []
    if isinstance(result, Tensor):
        return [result]
    if isinstance(result, Iterable) and all(isinstance(member, Tensor) for member in result):
        # The check exhausts a generator, which then gives no outputs, as in the SDK.
        return result
    raise ValueError(f"A subgraph must return None, a Tensor or an iterable of Tensors, not {result!r}.")
