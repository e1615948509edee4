"""The cache of executables in POPXL_CACHE_DIR.

The SDK finds an executable by the text of the Ir, which has the names, shapes and types of constants but not their
values. So a program that differs from a cached one only in a constant runs with the cached one's value.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

import numpy as np

from .ir import Ir
from .tensor import Constant


def compiled_constants(ir: Ir) -> dict[Constant, np.ndarray]:
    """The value with which each constant runs."""
    constants = [t for graph in ir.main_graph._reachable() for t in graph.constants]
    if ir._cache_folder:
        path = Path(ir._cache_folder, f"{_hash(ir)}.simulated")
        if path.exists():
            with np.load(path) as stored:
                return {t: stored[f"arr_{number}"] for number, t in enumerate(constants)}
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            np.savez(file, *(t._data for t in constants))
        os.replace(file.name, path)
    return {t: t._data for t in constants}


def _hash(ir: Ir) -> str:
    lines = [f"{ir.replication_factor} {ir.num_host_transfers}"]
    for graph in ir.main_graph._reachable():
        lines += [f"{t.id} {t.shape} {t.dtype}" for t in graph.tensors]
        lines += [f"{op.name} {[t.id for t in (*op.inputs, *op.outputs)]}" for op in graph._ops]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:32]
