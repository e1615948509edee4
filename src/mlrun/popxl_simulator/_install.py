"""Serves the simulator under the name `popxl`, offering only names that the real package has."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import autodiff, context, dtypes, graph, grouping, ir, remote, session, sources, streams, tensor
from .counters import COUNTERS, Counters
from .ops import (
    arithmetic,
    calls,
    collectives,
    control,
    functions,
    indexing,
    layers,
    logic,
    pools,
    printing,
    products,
    randomness,
    reductions,
    shapes,
    transfers,
    var_updates,
)


def install() -> Counters:
    """Make `import popxl` give the simulator in this process, and return its live counters."""
    loaded = sys.modules.get("popxl")
    if loaded is not None and not isinstance(getattr(loaded, "__loader__", None), _Importer):
        raise RuntimeError("Another popxl is already imported. Install the simulator before importing popxl.")
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())
    return COUNTERS


def _names(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _defined_in(*modules: ModuleType, but: str = "") -> dict[str, Any]:
    """Their public functions and classes, without those that they import."""
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if name[0] != "_" and name not in but.split() and getattr(value, "__module__", None) == module.__name__
    }


OPS = {
    **_defined_in(arithmetic, functions, indexing, layers, logic, pools, printing, products, reductions, shapes),
    **_defined_in(calls, control, randomness, transfers, but="bind_inputs create_seeds"),
    **_names(var_updates, "scaled_add scaled_add_"),
}
_AUTODIFF = _names(autodiff, "ExpectedConnection ExpectedConnectionType GradGraphInfo autodiff")
_EXPORTED_AT_TOP = {
    "popxl.context": _names(context, "gcg gir gmg get_current_graph get_ir get_main_graph in_sequence ipu name_scope"),
    "popxl.dtypes": {**dtypes.BY_NAME, "dtype": dtypes.dtype},
    "popxl.graph": _names(graph, "Graph"),
    "popxl.ir": _names(ir, "Ir"),
    "popxl.module": _names(ir, "Module"),
    "popxl.random_seed": _names(randomness, "create_seeds"),
    "popxl.remote_buffer": _names(remote, "RemoteBuffer remote_buffer"),
    "popxl.replica_grouping": _names(grouping, "ReplicaGrouping"),
    "popxl.session": _names(session, "Session"),
    "popxl.streams": _names(streams, "DeviceToHostStream HostToDeviceStream d2h_stream h2d_stream"),
    "popxl.tensor": {
        **_names(tensor, "Tensor TensorByRef TensorSpec"),
        **_names(sources, "constant graph_input graph_output variable"),
        **_names(remote, "remote_variable remote_replica_sharded_variable"),
        **_names(remote, "replica_sharded_buffer replica_sharded_variable"),
    },
}
_MODULES: dict[str, dict[str, Any]] = {
    **_EXPORTED_AT_TOP,
    "popxl": {name: value for members in _EXPORTED_AT_TOP.values() for name, value in members.items()},
    "popxl.tensor": {**_EXPORTED_AT_TOP["popxl.tensor"], **_names(tensor, "Constant Variable")},
    "popxl.transforms": _AUTODIFF,
    "popxl.transforms.autodiff": _AUTODIFF,
    "popxl.ops": OPS,
    "popxl.ops.call": _names(calls, "CallSiteInfo call call_with_info"),
    "popxl.ops.collectives": _defined_in(collectives),
    "popxl.ops.var_updates": _defined_in(var_updates, but="scaled_add scaled_add_"),
}


def _children(package: str) -> list[str]:
    return [name for name in _MODULES if name.rpartition(".")[0] == package]


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        return ModuleSpec(name, self, origin="simulated", is_package=bool(_children(name)))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Children come first, since a function such as ops.call hides the module of the same name.
        for child in _children(module.__name__):
            if child != "popxl.ops":  # as in the SDK, it needs an import of its own
                __import__(child)
        vars(module).update(_MODULES[module.__name__])
