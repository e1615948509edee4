"""Kernels that compute one op for many tensors at once. Each operand is a list, with an item for each result."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlrun.engines.torch.arrays import as_real
from mlrun.engines.torch.devices import CPU, to_tensor, wide
from mlrun.engines.torch.lowering import KERNELS
from mlrun.engines.torch.shard_group import ShardGroup
from mlrun.engines.torch.update.values import Value

Kernel = Callable[..., Sequence[Any]]
BINARY = ("add", "sub", "mul", "div", "maximum")
COMMUTATIVE = ("add", "mul", "maximum")
FOREACH = (*BINARY, "neg", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "abs", "sign")
_DOT_LENGTH = 2**16  # a longer dot product loses digits in float32
_FLAGS = torch.tensor(False, device=CPU), torch.tensor(True, device=CPU)


def is_foreach(value: Value) -> bool:
    floats = value.dtype.startswith("float") and all(each.dtype == value.dtype for each in value.inputs)
    return value.op in FOREACH and floats and not value.on_host


def kernel_for(values: Sequence[Value], in_place: bool, device: torch.device, group: ShardGroup | None) -> Kernel:
    """`values` have one op. `in_place` allows the results to overwrite the first operands."""
    first = values[0]
    if first.op == "sqrt" and device.type == "cpu" and not first.on_host:
        return lambda tensors: [_exact_root(each) for each in tensors]
    if is_foreach(first):
        return _foreach(values, in_place)
    if first.op == "squared_norm":
        return _squared_norms
    if first.op == "sum_of_ranks" and group:
        return group.add_up
    each = [_single(value, device, group) for value in values]
    return lambda *operands: [kernel(*given) for kernel, *given in zip(each, *operands, strict=True)]


def commit(targets: list[Tensor], values: list[Tensor], flag: Tensor | None) -> None:
    """Copies the values into the targets where `flag` is true, without reading it from a GPU."""
    targets, values = list(map(as_real, targets)), list(map(as_real, values))
    if flag is not None and not (flag.is_cpu and flag.all()):
        if flag.ndim or len(targets) == 1:  # a stack has a flag for each trial
            values = [torch.where(flag, new, old) for new, old in zip(values, targets, strict=True)]
        else:  # there is no `where` for lists
            new, old = (torch.cat([each.reshape(-1) for each in tensors]) for tensors in (values, targets))
            parts = torch.where(flag, new, old).split([each.numel() for each in targets])
            values = [part.view(each.shape) for part, each in zip(parts, targets, strict=True)]
    torch._foreach_copy_(targets, values)


def on_host(value: Any) -> Tensor:
    """The host works in float64, and a number is rounded only where the device uses it."""
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _foreach(values: Sequence[Value], in_place: bool) -> Kernel:
    op, second = values[0].op, values[0].inputs[-1]
    function = getattr(torch, f"_foreach_{op}_" if in_place else f"_foreach_{op}")
    shared = op in ("mul", "div") and not second.shape and all(each.inputs[-1] is second for each in values)

    def kernel(first: list[Tensor], *rest: Any) -> Sequence[Tensor]:
        if second.on_host:
            rest = ([float(each) for each in rest[0]],)
        elif shared:
            rest = (rest[0][0],)
        result = function(first, *rest)
        return first if in_place else result

    return kernel


def _single(value: Value, device: torch.device, group: ShardGroup | None) -> Callable[..., Any]:
    if value.op == "upload":
        return lambda host: to_tensor(np.array(on_host(host).numpy(), value.dtype), device)
    if group and value.op in ("own_rows", "gather_rows"):
        return functools.partial(getattr(group, value.op), **value.options)
    kernel = functools.partial(_OWN.get(value.op) or KERNELS[value.op], **value.options)
    return (lambda *operands: kernel(*map(on_host, operands))) if value.on_host else kernel


def _exact_root(x: Tensor) -> Tensor:
    """Torch's square root is often one bit off, which RMSprop's momentum magnifies. NumPy's is no slower."""
    with np.errstate(invalid="ignore"):
        return torch.from_numpy(np.asarray(np.sqrt(x.detach().numpy())))


def _is_finite(x: Tensor) -> Tensor:
    """Torch's takes four kernels, which shows in the step of a small model."""
    return _FLAGS[math.isfinite(x)] if x.is_cpu and not x.ndim else x.abs() < math.inf


def _squared_norms(tensors: list[Tensor]) -> Sequence[Tensor]:
    if not tensors[0].is_cpu:
        norms = torch._foreach_norm(tensors)
        return torch._foreach_mul(norms, norms)
    return [_squared_norm(each.flatten()) for each in tensors]


def _squared_norm(flat: Tensor) -> Tensor:
    if flat.numel() <= _DOT_LENGTH:
        return flat.dot(flat)
    return torch.stack([part.dot(part) for part in flat.split(_DOT_LENGTH)]).sum()


_OWN: dict[str, Callable[..., Tensor]] = {
    "working": lambda x: as_real(wide(x)),  # as the update Graph sees it
    "isfinite": _is_finite,
    "clone": torch.clone,
    "total": lambda *parts: torch.stack(parts).sum(),
}
