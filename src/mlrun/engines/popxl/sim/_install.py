"""Serves the simulator under the name `popxl`, offering only names that the real package has."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import autodiff, context, dtypes, graph, grouping, ir, ops, remote, session, sources, streams, tensor
from .counters import COUNTERS, Counters
from .ops import collectives, randomness, var_updates


def install() -> Counters:
    """Make `import popxl` give the simulator in this process, and return its live counters."""
    loaded = sys.modules.get("popxl")
    if loaded is not None and not isinstance(getattr(loaded, "__loader__", None), _Importer):
        raise RuntimeError("Another popxl is already imported. Install the simulator before importing popxl.")
    if not any(isinstance(finder, _Importer) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Importer())
    return COUNTERS


def _names(module: ModuleType, names: str = "") -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split() or module.__all__}


_MODULES: dict[str, dict[str, Any]] = {
    "popxl": {
        **dtypes.BY_NAME,
        **_names(dtypes, "dtype"),
        **_names(context, "gcg gir gmg get_current_graph get_ir get_main_graph in_sequence ipu name_scope"),
        **_names(graph, "Graph"),
        **_names(grouping, "ReplicaGrouping"),
        **_names(ir, "Ir Module"),
        **_names(randomness, "create_seeds"),
        **_names(remote),
        **_names(session, "Session"),
        **_names(sources, "constant graph_input graph_output variable"),
        **_names(streams, "DeviceToHostStream HostToDeviceStream d2h_stream h2d_stream"),
        **_names(tensor, "Tensor TensorByRef TensorSpec"),
    },
    "popxl.dtypes": {**dtypes.BY_NAME, **_names(dtypes, "dtype")},
    "popxl.tensor": _names(tensor, "Constant Tensor TensorByRef TensorSpec Variable"),
    "popxl.transforms": _names(autodiff, "ExpectedConnection ExpectedConnectionType GradGraphInfo autodiff"),
    "popxl.ops": _names(ops),
    "popxl.ops.collectives": _names(collectives),
    "popxl.ops.var_updates": _names(var_updates),
}

# As in the SDK, `import popxl` does not bring popxl.ops with it.
_IMPORTED_WITH = {"popxl": ("dtypes", "tensor", "transforms"), "popxl.ops": ("collectives", "var_updates")}


class _Importer:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        return ModuleSpec(name, self, origin="simulated", is_package=name in _IMPORTED_WITH)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__])
        for child in _IMPORTED_WITH.get(module.__name__, ()):
            __import__(f"{module.__name__}.{child}")
