"""Internal: what an engine is given to run. Imports only the standard library and NumPy, and runs on Python 3.8."""

from mlrun.graph.graph import ELEMENTWISE, Constant, Graph, Node
from mlrun.graph.program import Arrays, Program, State, UpdateProgram

__all__ = ["ELEMENTWISE", "Arrays", "Constant", "Graph", "Node", "Program", "State", "UpdateProgram"]
