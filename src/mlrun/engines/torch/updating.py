"""Applying a Program's update to live tensors: by its Graph, or by torch's fused kernel where that is the same."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from mlrun.engines.torch.devices import HALVES, to_tensor
from mlrun.engines.torch.lowering import Lowered, Tensors
from mlrun.graph import Graph, State, UpdateProgram
from mlrun.optim.rules import Adam, AdamW, Group
from mlrun.optim.update import Update
from mlrun.training.engine import Step


def _working(tensor: torch.Tensor) -> torch.Tensor:
    """As the update Graph sees it: halves as float32, and complex numbers as pairs."""
    if tensor.dtype in HALVES:
        return tensor.float()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _like(value: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(value.contiguous()) if tensor.is_complex() else value


class GraphUpdate:
    def __init__(self, graph: Graph, device: torch.device) -> None:
        self._device = device
        self._lowered = Lowered(graph, device, reuse=True)
        self._given = {
            name: graph.nodes[index]
            for name, index in graph.inputs.items()
            if name.startswith("hyper/") or name == "active"
        }

    def hyperparameters(self, steps: Sequence[Step]) -> list[Tensors]:
        """Those of each step, with `active`. Each one crosses to the device once, for all the steps."""
        columns = []
        for name, node in self._given.items():
            column = np.empty((len(steps), *node.shape), node.dtype)
            for row, step in enumerate(steps):
                column[row] = step.hyper.get(name, True) if name == "active" else step.hyper[name]
            columns.append(to_tensor(column, self._device).unbind())
        return [dict(zip(self._given, row, strict=True)) for row in zip(*columns, strict=True)]

    def apply(self, weights: Tensors, slots: Tensors, inputs: Tensors) -> Tensors:
        """Writes to the weights, replaces the slots, and returns the reports."""
        reports = {}
        given = {name: _working(tensor) for name, tensor in {**weights, **slots, **inputs}.items()}
        for name, value in self._lowered(given).items():
            if name in weights:
                weights[name].copy_(_like(value, weights[name]))
            elif name in slots:
                # In the order that a checkpoint restores, since the order of a sum follows memory.
                slots[name] = _like(value, slots[name]).contiguous()
            else:
                reports[name] = value
        return reports


class FusedAdam:
    """One pass over each tensor instead of a dozen. It has been proven equal to the Graph on a CPU only."""

    def __init__(self, update: Update, rule: Adam) -> None:
        self._rule, self._paths = rule, list(update.trained)
        self._written = [f"model/{path}" for path in update.written]
        self._kernel = torch._fused_adamw_ if rule.decoupled else torch._fused_adam_
        # The hyperparameters hold the bias corrections already, and after this many steps the kernel's own are 1.
        self._steps = [torch.tensor(1e30)] * len(self._paths)

    @classmethod
    def matching(cls, program: UpdateProgram, state: State, weights: Tensors) -> "FusedAdam | None":
        """If the update is the very Graph that plain Adam or AdamW gives: no groups, clipping, averaging or stack."""
        graph, paths = program.update, [name.removeprefix("model/") for name in program.trainable]
        dtype = getattr(torch, program.dtype)
        if not all(each.is_cpu and each.is_contiguous() and each.dtype == dtype for each in weights.values()):
            return None
        if "hyper/correction" not in graph.inputs or graph.nodes[graph.inputs["active"]].shape:
            return None
        written = [name.removeprefix("written/model/") for name in graph.inputs if name.startswith("written/")]
        amsgrad = f"optimizer/max_exp_avg_sq/{paths[0]}" in graph.inputs
        decay = float("hyper/weight_decay" in graph.inputs)
        # A Graph's nodes follow the order of the State that it was traced with, which a checkpoint does not keep.
        traced = {name: state[name] for name in graph.inputs if name in state}
        for kind in (Adam, AdamW) if decay else (Adam,):
            rule = kind(amsgrad=amsgrad, weight_decay=decay)
            update = Update(rule, dict.fromkeys(paths, Group(match="*")), written)
            if update.graph(traced, program.dtype) == graph:
                return cls(update, rule)
        return None

    def apply(
        self,
        weights: Tensors,
        slots: Tensors,
        inputs: Tensors,
        hypers: Sequence[Mapping[str, float] | None],
        active: bool,
    ) -> Tensors:
        """Writes to the weights and the slots, and returns the reports. `hypers` has None for an unused parameter."""
        alike: dict[int, tuple[Mapping[str, float], list[str]]] = {}
        for path, hyper in zip(self._paths, hypers, strict=True):
            if hyper is not None:
                alike.setdefault(id(hyper), (hyper, []))[1].append(path)
        grads = {path: inputs[f"grad/model/{path}"].contiguous() for _, paths in alike.values() for path in paths}
        squares = sum(torch.dot(flat := grad.view(-1), flat) for grad in grads.values())
        finite = math.isfinite(squares) and math.isfinite(inputs["objective"])
        if finite and active:
            for hyper, paths in alike.values():
                self._descend(weights, slots, {path: grads[path] for path in paths}, hyper)
            for name in self._written:
                weights[name].copy_(inputs[f"written/{name}"])
        return {"finite": torch.tensor(finite)}

    def _descend(self, weights: Tensors, slots: Tensors, grads: Tensors, hyper: Mapping[str, float]) -> None:
        rule, correction = self._rule, hyper["hyper/correction"]
        first, second, *largest = ([slots[f"optimizer/{slot}/{path}"] for path in grads] for slot in rule.slots)
        decay = hyper["hyper/weight_decay"] if rule.weight_decay else 0.0
        self._kernel(
            [weights[f"model/{path}"] for path in grads],
            list(grads.values()),
            first,
            second,
            largest[0] if largest else [],
            self._steps[: len(grads)],
            lr=hyper["hyper/lr"] * correction,
            beta1=1 - hyper["hyper/intake1"],
            beta2=hyper["hyper/beta2"],
            weight_decay=decay / correction if rule.decoupled else decay,
            eps=hyper["hyper/eps"],
            amsgrad=rule.amsgrad,
            maximize=False,
        )
