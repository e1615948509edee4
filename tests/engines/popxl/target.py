"""The device that these tests run on: the simulator under Python 3.8, or an SDK (see docs/popxl.md)."""

import os

import numpy as np
import pytest

from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.engines.popxl.engine import PopxlEngine

PYTHON38 = os.environ.get("MLRUN_TEST_PYTHON38")
SDK = os.environ.get("MLRUN_TEST_POPXL_SDK")
DEVICE = os.environ.get("MLRUN_TEST_POPXL_DEVICE", "ipu_hw" if SDK else "sim")
IPUS = int(os.environ.get("MLRUN_TEST_POPXL_IPUS", 8))
NUMPY = NumpyEngine(threads=1)


def python38():
    if not PYTHON38:
        pytest.skip("set MLRUN_TEST_PYTHON38 to a Python 3.8 with NumPy 1.22")
    return PYTHON38


def settings(**layout):
    if layout.get("replicas", 1) > IPUS:
        pytest.skip(f"needs more than the {IPUS} IPUs of MLRUN_TEST_POPXL_IPUS")
    return {"device": DEVICE, "python": python38(), **({"sdk": SDK} if SDK else {}), **layout}


def engine(**layout):
    return PopxlEngine(**settings(**layout)).resolved()


def overrides(**layout):
    return ["engine=popxl", *(f"engine.{key}={value}" for key, value in settings(**layout).items())]


def named(layout):
    return "-".join(f"{key}={value}" for key, value in layout.items()) if isinstance(layout, dict) else None


def distance(ours, theirs):
    """Relative L2, over all the arrays together."""
    assert {name: (a.shape, a.dtype) for name, a in ours.items()} == {n: (a.shape, a.dtype) for n, a in theirs.items()}
    first, second = (np.concatenate([side[name].ravel() for name in theirs]).astype(float) for side in (ours, theirs))
    return np.linalg.norm(first - second) / np.linalg.norm(second)
