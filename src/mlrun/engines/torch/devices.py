"""Which device a process trains on, and moving arrays to it and back."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np
import torch

from mlrun.data.keys import reseed_globals
from mlrun.engines.torch.patching import assigned
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.settings import TorchSettings
from mlrun.settings import SettingError
from mlrun.training.allocator import keep_freed_memory, return_freed_memory

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_MOST_VARIANTS = 64  # every Graph of a portable model is a variant of one function


def choose_accelerator(engine: TorchSettings) -> Literal["cpu", "cuda", "mps"]:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    asked = engine.accelerator
    if asked == "cpu" or (asked == "auto" and not any(counts.values())):
        return "cpu"
    kind: Literal["cuda", "mps"] = "mps" if asked == "mps" or (asked != "cuda" and counts["mps"]) else "cuda"
    if not counts[kind]:
        built = torch.backends.cuda.is_built() if kind == "cuda" else torch.backends.mps.is_built()
        cause = "finds no such device" if built else f"was built without {kind.upper()}"
        raise SettingError(
            "engine.accelerator", f"is {asked}, but torch {torch.__version__} {cause}. Set it to cpu, or auto."
        )
    if counts[kind] < engine.devices and not has_own_gpu():
        raise SettingError(
            "engine.devices",
            f"is {engine.devices}, but this machine has {counts[kind]} of kind {kind}. "
            "Lower it, or set engine.accelerator=cpu.",
        )
    return kind


def has_own_gpu() -> bool:
    """Whether Slurm has bound one GPU to this task, which then sees no other."""
    per_task = os.environ.get("SLURM_GPUS_PER_TASK") or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
    return bool(per_task) and os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and torch.cuda.device_count() == 1


@contextlib.contextmanager
def use_device(engine: TorchSettings) -> Iterator[torch.device]:
    """Gives this process's device. Torch's global switches are put back afterwards, for the next run in it."""
    kind = choose_accelerator(engine)
    device = CPU if kind == "cpu" else torch.device(kind, 0 if has_own_gpu() else RANKS.get().local_rank)
    if engine.shard:
        return_freed_memory()
    else:
        keep_freed_memory()
    with contextlib.ExitStack() as stack:
        strict = torch.are_deterministic_algorithms_enabled()
        stack.callback(_restore_determinism, strict, torch.is_deterministic_algorithms_warn_only_enabled())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.enter_context(_explaining_kernels(engine))
        torch.set_num_threads(engine.threads or torch.get_num_threads())
        # Exact resume needs repeatable convolutions, and parity needs float32 ones.
        cudnn: Any = torch.backends.cudnn
        stack.enter_context(assigned(cudnn, deterministic=True, benchmark=cudnn.benchmark))
        stack.enter_context(_allowing_tf32(cudnn, [cudnn.conv, cudnn.rnn], engine.tf32, default=True))
        if engine.tf32:
            matmul = torch.backends.cuda.matmul
            stack.enter_context(_allowing_tf32(matmul, [matmul], True, default=False))
        if kind == "cuda":
            torch.cuda.set_device(device)
        if kind == "cuda" and engine.deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        if engine.compile:
            # Dynamo stops compiling a function after a few variants, and counts those of earlier runs too.
            stack.enter_context(importlib.import_module("torch._dynamo").config.patch(recompile_limit=_MOST_VARIANTS))
            stack.callback(torch.compiler.reset)
        yield device


def _restore_determinism(strict: bool, warns: bool) -> None:
    if torch.are_deterministic_algorithms_enabled() != strict:  # since setting it imports the compiler
        torch.use_deterministic_algorithms(strict, warn_only=warns)


@contextlib.contextmanager
def _allowing_tf32(backend: Any, kernels: Sequence[Any], allowed: bool, default: bool) -> Iterator[None]:
    """Torch has two sets of names for this. Setting `allow_tf32` keeps both readable, but it may itself not be."""
    precisions = [each.fp32_precision for each in kernels]
    with contextlib.suppress(RuntimeError):  # the user's code has set an `fp32_precision`
        default = backend.allow_tf32
    backend.allow_tf32 = allowed
    try:
        yield
    finally:
        backend.allow_tf32 = default
        for each, precision in zip(kernels, precisions, strict=True):
            each.fp32_precision = "none"  # which inherits
            if each.fp32_precision != precision:
                each.fp32_precision = precision


@contextlib.contextmanager
def _explaining_kernels(engine: TorchSettings) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        kernel, found, _ = str(error).partition(" does not have a deterministic implementation")
        if found and engine.deterministic:
            raise SettingError(
                "engine.deterministic",
                f"is true, but torch's {kernel} gives other bytes each time. Set it to false: the run then resumes "
                "only to within rounding.",
            ) from error
        raise


def apply_trainer_switches(engine: TorchSettings) -> contextlib.AbstractContextManager[Any]:
    """Sets torch's switches as a Trainer would for `trainer_args`. Leaving the result and `use_device` undoes that."""
    deterministic, benchmark = engine.trainer_args.get("deterministic"), engine.trainer_args.get("benchmark")
    if deterministic is not None:
        torch.use_deterministic_algorithms(bool(deterministic), warn_only=deterministic == "warn")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic or benchmark is not None:
        torch.backends.cudnn.benchmark = bool(benchmark)
    detects = engine.trainer_args.get("detect_anomaly")
    return torch.autograd.set_detect_anomaly(True) if detects else contextlib.nullcontext()


def autocast(engine: TorchSettings, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, _AUTOCAST[engine.precision]) if engine.precision else contextlib.nullcontext()


def reseed(device: torch.device, seed: int, *names: int | str) -> None:
    reseed_globals(seed, *names)
    if device.type != "cpu":
        getattr(torch, device.type).manual_seed(torch.initial_seed())


def to_tensor(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """May share the array's memory."""
    shareable = isinstance(array, np.ndarray) and array.flags.writeable and array.flags.c_contiguous
    tensor = torch.from_numpy(array if shareable else np.array(array, order="C"))
    if device == CPU:
        return tensor
    # A plain copy would wait for all the work that the GPU has queued.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def wide(tensor: torch.Tensor) -> torch.Tensor:
    """Half precision as float32, in which sums and exponentials keep their digits."""
    return tensor.float() if tensor.dtype in HALVES else tensor


def fetch(tensor: torch.Tensor) -> np.ndarray:
    """A copy of the tensor as it is now. Its values may be read only after `wait`."""
    if tensor.is_cpu:
        return wide(tensor).numpy(force=True).copy("K")
    return wide(tensor.detach()).to("cpu", non_blocking=tensor.is_cuda, copy=True).numpy()


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def snapshot(tensor: torch.Tensor) -> np.ndarray:
    return np.array(wide(tensor).numpy(force=True), order="C")
