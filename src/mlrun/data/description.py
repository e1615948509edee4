"""A run's data.json, as `Dataset.document` writes it. Readers take its form for granted, so it is checked here."""

import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import numpy as np

from mlrun.errors import InputError
from mlrun.files import read_regular
from mlrun.settings import Count, Index, Positive, Range, conforms

_MAX_ROW_BYTES = 2**34


class _Array(TypedDict):
    shape: list[Index]
    dtype: str


class _Scaled(TypedDict):
    name: str
    kind: Literal["number", "boolean", "date"]
    mean: float
    std: Positive
    flag_missing: bool
    unit: NotRequired[str]
    day_first: NotRequired[bool | None]
    cycles: NotRequired[list[Literal["year", "week", "day"]]]


class _Categories(TypedDict):
    name: str
    kind: Literal["category"]
    categories: list[str]


class _Reading(TypedDict):
    decimal: Literal[".", ","] | None
    encoding: str | None
    missing: list[str]


class _Target(TypedDict):
    names: list[str]
    mean: NotRequired[list[float]]
    std: NotRequired[list[float]]


class _Table(TypedDict):
    reading: _Reading
    columns: list[_Scaled | _Categories]
    target: _Target


class _Images(TypedDict):
    shape: list[Annotated[int, Range(at_least=1, at_most=4096)]]
    mean: list[float]
    std: list[Positive]
    augment: list[str]


class _Text(TypedDict):
    unit: Literal["bytes", "chars"]
    context: Count
    vocabulary: NotRequired[str]


class _Standardise(TypedDict):
    mean: float
    std: Positive


class _Description(TypedDict):
    arrays: dict[str, _Array]
    task: Literal["classification", "regression", "rollouts"] | None
    classes: list[str | int | float | bool]
    preprocessing: dict[str, Any]


_PREPROCESSING = {"table": _Table, "images": _Images, "text": _Text, "standardise": _Standardise}


def read_description(path: Path) -> dict[str, Any]:
    """A Lightning run, or a stochastic program's, describes less or nothing."""
    blank: dict[str, Any] = {"arrays": {}, "task": None, "classes": [], "preprocessing": {}}
    try:
        described = blank | json.loads(read_regular(path))
        if conforms(described, _Description) and _holds_together(described):
            return described
    except (OSError, ValueError, TypeError, LookupError, SyntaxError, RecursionError):
        pass
    raise InputError(f"{path} is missing or damaged. Restore it from a copy.")


def _holds_together(described: dict[str, Any]) -> bool:
    arrays, preprocessing = described["arrays"], described["preprocessing"]
    if any(np.dtype(each["dtype"]).itemsize * math.prod(each["shape"]) > _MAX_ROW_BYTES for each in arrays.values()):
        return False
    if not preprocessing:
        return True
    kind = preprocessing["kind"]
    if not conforms(preprocessing, _PREPROCESSING[kind]) or not {"x", "y"} <= arrays.keys():
        return False
    shape = arrays["x"]["shape"]
    if kind == "table":
        json.dumps(described, ensure_ascii=False).encode()  # pyarrow takes no half of a surrogate pair
        target, outputs = preprocessing["target"], math.prod(arrays["y"]["shape"])
        scaled = [len(target[key]) for key in ("mean", "std") if key in target]
        return len(target["names"]) == outputs and scaled in ([], [outputs] * 2)
    if kind == "images":
        return preprocessing["shape"] == shape and {len(preprocessing[key]) for key in ("mean", "std")} <= {1, shape[0]}
    return kind != "text" or ("vocabulary" in preprocessing) == (preprocessing["unit"] == "chars")
