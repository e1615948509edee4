"""Graphs and Programs as JSON values, for an engine that runs under another interpreter."""

from __future__ import annotations

import base64
from typing import Any

from mlrun.graph.graph import Constant, Graph, Node
from mlrun.graph.program import Program

_MODES = ("train", "eval", "predict")


def encode_graph(graph: Graph) -> dict[str, Any]:
    return {"nodes": [_encode_node(node) for node in graph.nodes], "outputs": [list(pair) for pair in graph.outputs]}


def decode_graph(document: dict[str, Any]) -> Graph:
    return Graph(tuple(_decode_node(node) for node in document["nodes"]), _decode(document["outputs"]))


def encode_program(program: Program) -> dict[str, Any]:
    modes = {mode: [[rows, encode_graph(graph)] for rows, graph in getattr(program, mode).items()] for mode in _MODES}
    plain = {"dtype": program.dtype, "trainable": list(program.trainable)}
    return {**plain, **modes, "update": encode_graph(program.update)}


def decode_program(document: dict[str, Any]) -> Program:
    train, evaluate, predict = ({rows: decode_graph(graph) for rows, graph in document[mode]} for mode in _MODES)
    update = decode_graph(document["update"])
    return Program(document["dtype"], tuple(document["trainable"]), update, train=train, eval=evaluate, predict=predict)


def _encode_node(node: Node) -> dict[str, Any]:
    if node.custom is not None:
        raise ValueError(f"the custom op {node.options['name']} ({node.line}) cannot be serialised")
    return {name: _encode(value) for name, value in vars(node).items() if name != "custom"}


def _decode_node(document: dict[str, Any]) -> Node:
    return Node(**{name: _decode(value) for name, value in document.items()})


def _encode(value: Any) -> Any:
    if isinstance(value, Constant):
        return {"dtype": value.dtype, "shape": list(value.shape), "raw": base64.b64encode(value.raw).decode()}
    return [_encode(item) for item in value] if isinstance(value, tuple) else value


def _decode(value: Any) -> Any:
    if isinstance(value, dict):
        return Constant(value["dtype"], tuple(value["shape"]), base64.b64decode(value["raw"]))
    return tuple(_decode(item) for item in value) if isinstance(value, list) else value
