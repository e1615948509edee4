"""popxl's element types, and the conversion of host data to them."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .read_only import ReadOnly


class dtype(ReadOnly):
    name: str
    is_floating_point: bool
    is_int: bool
    is_signed: bool
    is_complex: bool
    _numpy: np.dtype

    def __init__(self) -> None:
        raise TypeError("A popxl.dtype cannot be constructed. Use one such as popxl.float32.")

    @classmethod
    def as_dtype(cls, type_value: Any) -> dtype:
        if isinstance(type_value, dtype):
            return type_value
        name = type_value
        if isinstance(type_value, (np.ndarray, np.generic)):
            name = type_value.dtype.name
        elif type_value is float:
            name = "float32"
        elif type_value is int:
            name = "int32"
        elif isinstance(type_value, (type, np.dtype)):
            name = np.dtype(type_value).name
        elif type(type_value).__module__ == "torch":
            name = str(getattr(type_value, "dtype", type_value)).rpartition(".")[2]
        return cls.from_name(name)

    @classmethod
    def from_name(cls, name: str) -> dtype:
        if not isinstance(name, str) or name not in BY_NAME:
            raise ValueError(f"No popxl dtype corresponds to {name!r}.")
        return BY_NAME[name]

    def as_numpy(self) -> Any:
        return self._numpy.type

    def __repr__(self) -> str:
        return f"popxl.dtypes.{self.name}"


def _define(name: str) -> dtype:
    defined, kind = object.__new__(dtype), np.dtype(name).kind
    defined.name, defined._numpy = name, np.dtype(name)
    defined.is_floating_point, defined.is_complex = kind == "f", kind == "c"
    defined.is_int, defined.is_signed = kind in "iu", kind in "ifc"
    return defined


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
BY_NAME = {name: _define(name) for name in ("bool", *_INTEGERS, "float16", "float32", "float64")}
BY_NAME.update(half=BY_NAME["float16"], float=BY_NAME["float32"], double=BY_NAME["float64"])

boolean, int32, uint32, float16, float32 = (BY_NAME[name] for name in ("bool", "int32", "uint32", "float16", "float32"))

_DOWNCASTS = {np.dtype(f"{kind}64"): np.dtype(f"{kind}32") for kind in ("float", "int", "uint")}


def to_numpy(data: Any, to: dtype | None = None, downcast: bool = True) -> np.ndarray:
    """Without an explicit type, 64-bit data becomes 32-bit. The result may share memory with `data`."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(data, torch.Tensor):
        data = data.detach().numpy()
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"Cannot make a tensor from {type(data).__name__} data of type {array.dtype}.")
    if to is not None:
        return array.astype(to.as_numpy(), copy=False)
    return array.astype(_DOWNCASTS.get(array.dtype, array.dtype), copy=False) if downcast else array


def garbage(shape: tuple[int, ...], numpy_type: Any) -> np.ndarray:
    """Stands for uninitialised memory, with values that no test mistakes for a result."""
    kind = np.dtype(numpy_type).kind
    value = np.nan if kind == "f" else True if kind == "b" else np.iinfo(numpy_type).max - 2
    return np.full(shape, value, numpy_type)
