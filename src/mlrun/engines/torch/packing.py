"""Nested `state_dict`s as State arrays, so that they go into the checkpoint without pickle."""

import collections
import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch

from mlrun.engines.torch.arrays import to_torch
from mlrun.engines.torch.shard_group import local
from mlrun.errors import RunError
from mlrun.graph import State
from mlrun.training.engine import ENGINE_STATE

_TREE = f"{ENGINE_STATE}tree"
_SHARED_BYTES = 4096
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {
    "Counter": collections.Counter,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items: collections.defaultdict(dict, items),
}


class Packed(NamedTuple):
    """In a tree, a tensor that is a State entry already, or still. That need not be in memory."""

    entry: Any
    dtype: torch.dtype

    def read(self) -> torch.Tensor:
        return to_torch(self.entry).to(self.dtype)


def pack(tree: Mapping[str, Any], share: bool = False) -> State:
    """With `share`, an array that occurs several times, as on every rank, is stored once."""
    arrays: State = {}
    alike: dict[Any, str] = {}

    def store(array: np.ndarray) -> str:
        name, array = f"{ENGINE_STATE}{len(arrays)}", np.array(array, order="C")
        if share and array.nbytes > _SHARED_BYTES:
            raw = array.reshape(-1).view(np.uint8)
            earlier = alike.setdefault(
                (array.dtype, array.shape, array.reshape(-1)[:: 1 + array.size // 64].tobytes()), name
            )
            if earlier != name and np.array_equal(raw, arrays[earlier].reshape(-1).view(np.uint8)):
                return earlier
        arrays[name] = array
        return name

    def encode(value: Any, place: str) -> Any:
        if isinstance(value, Packed):
            arrays[name := f"{ENGINE_STATE}{len(arrays)}"] = value.entry
            return ["tensor", name, str(value.dtype).removeprefix("torch.")]
        if isinstance(value, torch.Tensor) and local(value) is value:
            dense = value.detach().to_dense()
            narrow = dense.is_floating_point() and dense.dtype not in (torch.float16, torch.float32, torch.float64)
            held = dense.float() if narrow else dense
            where = [] if value.is_cpu else ["device"]
            return ["tensor", store(held.numpy(force=True)), str(value.dtype).removeprefix("torch."), *where]
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubc":
            return ["array" if isinstance(value, np.ndarray) else "scalar", store(np.asarray(value))]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind == "U":
            return ["texts", value.tolist(), value.dtype.str]
        if isinstance(value, complex):
            return ["complex", [value.real, value.imag]]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, Mapping):
            items = [[encode(key, place), encode(item, f"{place}.{key}")] for key, item in value.items()]
            return ["mapping", items, type(value).__name__]
        for kind, container in _SEQUENCES.items():
            if isinstance(value, container):
                members = sorted(value, key=repr) if kind == "set" else value
                return [kind, [encode(item, f"{place}.{index}") for index, item in enumerate(members)]]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        raise RunError(
            f"The checkpoint cannot hold {place.lstrip('.')}, a {type(value).__name__}. Save it as tensors, arrays, "
            "numbers and text, in lists and dicts."
        )

    text = json.dumps(encode(tree, ""))
    return {_TREE: np.frombuffer(text.encode(), np.uint8), **arrays} if tree else {}


def unpack(state: State, only: str | None = None, device: torch.device | None = None, read: bool = True) -> Any:
    """The tree, or `only` one of its parts, which is None if there is none such.

    Tensors that were off the CPU go to `device`. Unless they are to be `read`, all tensors stay Packed.
    """

    def decode(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        kind, content, *detail = value
        if kind == "tensor":
            packed = Packed(state[content], getattr(torch, detail[0]))
            return packed.read().to(device if detail[1:] else None) if read else packed
        if kind in ("array", "scalar"):
            return np.array(state[content]) if kind == "array" else np.asarray(state[content])[()]
        if kind == "texts":
            return np.array(content, detail[0])
        if kind in ("complex", "bytes"):
            return complex(*content) if kind == "complex" else bytes.fromhex(content)
        if kind == "mapping":
            return _MAPPINGS.get(detail[0], dict)({decode(key): decode(item) for key, item in content})
        return Path(content) if kind == "path" else _SEQUENCES[kind](map(decode, content))

    tree: Any = json.loads(np.asarray(state[_TREE]).tobytes()) if _TREE in state else ["mapping", [], "dict"]
    return decode(tree if only is None else dict(tree[1]).get(only))
