"""Where an executable is cached.

The SDK's own key leaves out the values of constants, so two models that differ only in a dropout rate would share an
executable. Each program therefore gets a folder of its own, named after everything that changes a number.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any, Iterable

from mlrun.graph import Graph
from mlrun.graph.wire import encode_graph

_ROOT = os.environ.get("POPXL_CACHE_DIR")


def use_folder_for(graphs: Iterable[Graph], *settings: Any) -> None:
    """Applies to the next Ir, which reads the variable when it is made."""
    os.environ.pop("POPART_CACHE_DIR", None)  # the SDK would fall back on it
    if _ROOT:
        described = json.dumps([[encode_graph(_placeless(graph)) for graph in graphs], settings, _sdk(), _lowering()])
        os.environ["POPXL_CACHE_DIR"] = os.path.join(_ROOT, hashlib.sha256(described.encode()).hexdigest()[:32])


def _placeless(graph: Graph) -> Graph:
    """Without the source lines, so that moving a model's file does not compile it again."""
    return Graph(tuple(dataclasses.replace(node, module="", line="") for node in graph.nodes), graph.outputs)


def _sdk() -> list[str]:
    popart = sys.modules.get("popart")  # popxl imports it; the simulator has none
    return [popart.versionString(), popart.packageHash()] if popart else []


def _lowering() -> list[str]:
    """This package makes constants of its own, which may differ from release to release."""
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(Path(__file__).parent.glob("*.py"))]
