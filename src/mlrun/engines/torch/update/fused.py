"""Finds the parameters whose arithmetic is that of Adam, AdamW or SGD, and gives them to torch's fused kernels."""

import collections
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from mlrun.autograd import Tensor
from mlrun.autograd.tracing import Tracer, trace
from mlrun.engines.torch.update.values import Condition, Value, guarded, path_of, readers_of, values_of
from mlrun.optim.rules import SGD, Adam, AdamW
from mlrun.optim.update import EMA

_SGD = (SGD(), SGD(momentum=0.9), SGD(momentum=0.9, nesterov=True), SGD(momentum=0.9, dampening=0.1))
_ADAM = (Adam(), Adam(amsgrad=True), AdamW(), AdamW(amsgrad=True))


class Fusion(NamedTuple):
    """The options of a `fused` value. Its inputs are the weight, the gradient, the slots, and what is named here."""

    rule: Adam | SGD
    hyper: Mapping[str, Value]
    condition: Condition


def fuse(outputs: dict[str, Value], eligible: Collection[str]) -> None:
    """Rewrites the outputs of the `eligible` parameters, by State name, wherever a kernel computes the same."""
    readers = readers_of(outputs.values())
    written = collections.Counter(path_of(name) for name in outputs if not name.startswith(EMA))
    for name in eligible:
        for rule, pattern in _patterns():
            if written[path_of(name)] == len(pattern) and _fuse_one(name, outputs, readers, rule, pattern):
                break


def _fuse_one(
    name: str, outputs: dict[str, Value], readers: Mapping[Value, list[Value]], rule: Any, pattern: dict[str, Value]
) -> bool:
    entries = {"weight": name} | {slot: f"optimizer/{slot}/{name.removeprefix('model/')}" for slot in rule.slots}
    if not all(entry in outputs for entry in entries.values()):
        return False
    conditions, results = zip(*(guarded(entry, outputs[entry]) for entry in entries.values()), strict=True)
    bound: dict[Value, Value] = {}
    if len(set(conditions)) > 1 or not all(map(functools.partial(_match, bound), pattern.values(), results)):
        return False
    given = {each.name: value for each, value in bound.items() if each.name}
    hyper = {key: value for key, value in given.items() if key != "grad" and key not in entries}
    condition, weight, committed = conditions[0], results[0], [outputs[entry] for entry in entries.values()]
    # The kernel keeps neither the old values nor what lies between, so nothing else may read them.
    inner = {value for each, value in bound.items() if each.name != "grad" and not value.on_host} | set(committed)
    lost = {value for value in inner - {weight, committed[0]} if set(value.inputs) != {given["grad"]}}
    if (
        any(given[key].name != entry or given[key].shape != given["grad"].shape for key, entry in entries.items())
        or any(value.shape or not value.on_host for value in hyper.values())
        or condition.on_device is None
        or condition.on_device.shape
        or any(reader not in inner for value in lost for reader in readers[value])
    ):
        return False
    tensors = given["weight"], given["grad"], *(given[slot] for slot in rule.slots)
    weight.op, weight.options = "fused", {"fusion": Fusion(rule, hyper, condition)}
    weight.inputs = (*tensors, *hyper.values(), condition.on_device, *condition.on_host)
    committed[0].op, committed[0].inputs = "detach", (weight,)
    outputs.update(dict.fromkeys(entries.values(), weight))
    return True


def _match(bound: dict[Value, Value], pattern: Value, value: Value) -> bool:
    """Whether `value` is computed as `pattern` is, with anything in the place of the pattern's inputs."""
    if pattern in bound:
        return bound[pattern] is value
    bound[pattern] = value
    if pattern.op == "input":
        return True
    alike = (pattern.op, len(pattern.inputs)) == (value.op, len(value.inputs))
    if alike and pattern.op == "constant":
        return np.array_equal(pattern.options["value"].array, value.options["value"].array)
    return alike and all(map(functools.partial(_match, bound), pattern.inputs, value.inputs))


@functools.cache
def _patterns() -> list[tuple[Any, dict[str, Value]]]:
    """Each rule's own arithmetic. One with weight decay comes first, or the decay would pass for a gradient."""

    def record(rule: Any, decays: bool, tracer: Tracer) -> dict[str, Tensor]:
        names = ["weight", "grad", *rule.slots, "lr", *rule.scalars(0), *(["weight_decay"] if decays else [])]
        given = {name: tracer.declare(name, Tensor(np.ones((), np.float32))) for name in names}
        slots = {slot: given[slot] for slot in rule.slots}
        weight, slots = rule.apply(given["weight"], given["grad"], slots, {"weight_decay": None} | given)
        return {"weight": weight} | {slot: slots[slot] for slot in rule.slots}

    variants = [(rule, decays) for decays in (True, False) for rule in (*_ADAM, *_SGD)]
    return [(rule, values_of(trace(functools.partial(record, rule, decays)))) for rule, decays in variants]


def kernel_accepts(hyper: Mapping[str, float]) -> bool:
    """The kernels derive some of these from the others, which a subclass's own `scalars` need not do."""
    if "correction" not in hyper:
        return hyper.get("momentum", 1) > 0
    decaying = 0 < hyper["intake1"] <= 1 and 0 <= hyper["beta2"] < 1
    return decaying and hyper["correction"] > 0 and math.isclose(1 - hyper["beta2"], hyper["intake2"])


def run_kernel(
    rule: Adam | SGD, rows: Sequence[Sequence[torch.Tensor]], hyper: Mapping[str, float], flag: torch.Tensor
) -> None:
    """Each row is a weight, its gradient and its slots. Nothing changes unless `flag` is true."""
    if flag.is_cpu and not flag:
        return
    weights, grads, *slots = map(list, zip(*rows, strict=True))
    grads, decay = [grad.contiguous() for grad in grads], hyper.get("weight_decay", 0.0)
    common: dict[str, Any] = {"maximize": False, "found_inf": None if flag.is_cpu else (~flag).float()}
    if isinstance(rule, SGD):
        torch._fused_sgd_(
            weights,
            grads,
            slots[0] if slots else [],
            lr=hyper["lr"],
            momentum=hyper.get("momentum", 0.0),
            dampening=1 - hyper.get("intake", 1.0),
            weight_decay=decay,
            nesterov=rule.nesterov,
            is_first_step=False,
            **common,
        )
        return
    (torch._fused_adamw_ if rule.decoupled else torch._fused_adam_)(
        weights,
        grads,
        slots[0],
        slots[1],
        slots[2] if rule.amsgrad else [],
        [_endless_steps(flag.device)] * len(weights),
        lr=hyper["lr"] * hyper["correction"],
        beta1=1 - hyper["intake1"],
        beta2=hyper["beta2"],
        weight_decay=decay / hyper["correction"] if rule.decoupled else decay,
        eps=hyper["eps"],
        amsgrad=rule.amsgrad,
        **common,
    )


@functools.cache
def _endless_steps(device: torch.device) -> torch.Tensor:
    """The hyperparameters hold the bias corrections already, and after this many steps the kernel's own are 1."""
    return torch.full((), 1e30, dtype=torch.float32, device=device)
