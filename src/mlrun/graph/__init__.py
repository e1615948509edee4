"""Internal: what an engine is given to run. Imports only the standard library and NumPy, and runs on Python 3.8."""

from mlrun.graph.graph import Constant, Graph, Node
from mlrun.graph.program import Arrays, Program, State

__all__ = ["Arrays", "Constant", "Graph", "Node", "Program", "State"]
