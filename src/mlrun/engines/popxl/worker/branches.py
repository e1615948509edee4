"""Each task as the two branches of a conditional: its Graph, and zeros for a replica that has other work.

Branches only compute. Replicas may take different ones, so they hold no transfer and no collective.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import popxl
import popxl.ops as ops

from mlrun.engines.popxl.rounds import Task
from mlrun.engines.popxl.worker.lowering import Lowering
from mlrun.engines.popxl.worker.tensors import Tensor, filled, label, stored_type
from mlrun.graph import Graph


class Branches:
    def __init__(self, ir: popxl.Ir, task: Task, trainable: Sequence[str]) -> None:
        self.task, graph, name = task, task.graph, f"{task.mode}_{task.rows}"
        path = graph.gradient_path("objective", trainable) if task.mode == "train" else set()
        # popxl refuses to differentiate by an input that no gradient reaches.
        self._reached = [each for each in trainable if graph.inputs.get(each) in path]
        self._busy = ir.create_empty_graph(name)
        with self._busy:
            lowering = Lowering(graph, _declare_inputs(graph).__getitem__, path)
            for _, index in graph.outputs:
                # A copy, since one tensor may be two outputs, or an input.
                popxl.graph_output(ops.identity(lowering.output(index)))
        if self._reached:
            self._busy = self._with_gradients(ir, self._busy, name)
        self._idle = ir.create_empty_graph(f"{name}_idle")
        with self._idle:
            for t in self._busy.outputs:
                popxl.graph_output(ops.init(t.shape, t.dtype, init_type="zero"))

    def call(self, chosen: Tensor, inputs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The Graph's outputs, and gradients by State name."""
        graph = self.task.graph
        results = ops.conditional(chosen, self._busy, self._idle, then_inputs=[inputs[name] for name in graph.inputs])
        outputs = {name: t for (name, _), t in zip(graph.outputs, results)}
        return outputs, dict(zip(self._reached, results[len(outputs) :]))

    def _with_gradients(self, ir: popxl.Ir, forward: popxl.Graph, name: str) -> popxl.Graph:
        graph = self.task.graph
        inputs = dict(zip(graph.inputs, forward.inputs))
        objective = dict(zip(self.task.outputs, forward.outputs))["objective"]
        required = [inputs[each] for each in self._reached]
        backward = popxl.transforms.autodiff(forward, grads_provided=[objective], grads_required=required)
        both = ir.create_empty_graph(f"{name}_with_gradients")
        with both:
            site = ops.call_with_info(forward, *_declare_inputs(graph).values())
            seed = filled(objective, 1, objective.shape)
            gradients = ops.call(backward.graph, seed, inputs_dict=backward.inputs_dict(site))
            # autodiff has appended activations to the forward graph's outputs.
            for t in (*site.outputs[: len(graph.outputs)], *gradients):
                popxl.graph_output(t)
        return both


def _declare_inputs(graph: Graph) -> dict[str, Tensor]:
    nodes = {name: graph.nodes[index] for name, index in graph.inputs.items()}
    return {name: popxl.graph_input(node.shape, stored_type(node.dtype), label(name)) for name, node in nodes.items()}
