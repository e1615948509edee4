"""Random ops. Each is a pure function of its seed, but does not draw the numbers that an IPU would."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .. import dtypes
from ..building import Kernel, compute, require_floats, require_in_graph
from ..errors import PopartError
from ..graph import Vjp
from ..tensor import Tensor


def create_seeds(
    seed: int, offset: int = 0, batches_per_step: int = 1, gradient_accumulation_factor: int = 1, replicas: int = 1
) -> np.ndarray:
    """Two uint32 words per seed. Every axis of size 1 is dropped."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    drawn = np.random.default_rng(seed + offset).integers(2**64, size=shape, dtype=np.uint64)
    return np.stack(np.divmod(drawn, np.uint64(2**32)), -1).astype(np.uint32).squeeze()


def _require_seed(name: str, seed: Tensor) -> None:
    require_in_graph(name, seed)
    if seed.shape != (2,) or seed.dtype is not dtypes.uint32:
        raise ValueError(f"{name} needs a uint32 seed of shape (2,), not {seed}.")


def _generator(seed: np.ndarray, *salt: int) -> np.random.Generator:
    # Salted, so that code which hopes to redraw a device's numbers on the host fails here too.
    return np.random.default_rng([*seed.tolist(), 0x1BD, *salt])


def split_random_seed(seed: Tensor, n: int = 2) -> tuple[Tensor, ...]:
    _require_seed("split_random_seed", seed)
    return tuple(
        compute("split_random_seed", lambda words, part=part: _generator(words, part).integers(2**32, size=2), [seed])
        for part in range(1, n + 1)
    )


def dropout(t: Tensor, seed_tensor: Tensor, p: float) -> Tensor:
    require_floats("dropout", t)
    _require_seed("dropout", seed_tensor)
    if not 0 <= p < 1:
        raise PopartError(f"dropout needs p in [0, 1), not {p}.")

    def drop(x: np.ndarray, seed: np.ndarray) -> np.ndarray:
        return x * (_generator(seed).random(t.shape) >= p) / (1 - p)

    return compute("dropout", drop, [t, seed_tensor], [Vjp(drop, 1)])


def _draw(name: str, sample: Kernel, seed: Tensor, dtype: dtypes.dtype) -> Tensor:
    _require_seed(name, seed)
    if not dtype.is_floating_point:
        raise PopartError(f"{name} draws only floating-point numbers, not {dtype}.")
    return compute(name, lambda words: sample(_generator(words)), [seed], dtype=dtype)


def random_uniform(
    seed_tensor: Tensor,
    shape: Sequence[int],
    low: float = 0.0,
    high: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _draw("random_uniform", lambda rng: rng.uniform(low, high, shape), seed_tensor, dtype)


def random_normal(
    seed_tensor: Tensor,
    shape: Sequence[int],
    mean: float = 0.0,
    std: float = 1.0,
    dtype: dtypes.dtype = dtypes.float32,
) -> Tensor:
    return _draw("random_normal", lambda rng: rng.normal(mean, std, shape), seed_tensor, dtype)
