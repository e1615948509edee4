"""The torch Engine. This module imports without torch, since `engine: auto` checks keys against it."""

import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mlrun.config.schema import AutoEngine
from mlrun.engines.torch.settings import TorchSettings
from mlrun.errors import InputError
from mlrun.graph import Program, State
from mlrun.settings import SettingError
from mlrun.training.allocator import return_freed_memory
from mlrun.training.engine import Engine, Session
from mlrun.training.settings import LIGHTNING_KEYS
from mlrun.wording import plural

# Trainer arguments that only set one of torch's switches, and their values. Most others steer loaders, validation and
# optimizers, which only a LightningModule leaves to the Trainer.
_SWITCHES = {"deterministic": (True, False, "warn"), "benchmark": (True, False), "detect_anomaly": (True, False)}


@dataclass(frozen=True, kw_only=True)
class TorchEngine(TorchSettings):
    @property
    def stack_bytes(self) -> int:
        # Ranks, callbacks and a loss scale each belong to one run.
        if self.processes > 1 or self.precision or self.compile or self.callback_sections or self.uses_blocks:
            return 0
        return 0 if self.trainer_args.keys() - {"default_root_dir"} else 2**25 if self.accelerator == "cpu" else 2**29

    def in_folder(self, run: Path) -> Self:
        """What callbacks write under the Trainer's `default_root_dir` then stays with the run."""
        root = {"default_root_dir": run.absolute() / "lightning"}
        return dataclasses.replace(self, trainer_args=self.trainer_args | root)

    def with_float64(self) -> Self:
        """MPS has no float64, so `auto` then means the CPU."""
        on_mps = self.accelerator == "auto" and self.resolved().accelerator == "mps"
        return dataclasses.replace(self, accelerator="cpu") if on_mps else self

    def resolved(self) -> Self:
        require_torch()
        import torch

        from mlrun.engines.torch.devices import choose_accelerator

        threads = self.threads or max(1, torch.get_num_threads() // self.devices)
        return dataclasses.replace(self, threads=threads, accelerator=choose_accelerator(self))

    def microbatch_size(self, batch_size: int, asked: int | None) -> int:
        size = asked or math.ceil(batch_size / self.processes)
        if math.ceil(batch_size / size) < self.processes:
            raise SettingError(
                "trainer.microbatch_size",
                f"is {size}, which cuts a batch of {batch_size} into too few parts for {self.processes} devices. "
                "Lower it, raise trainer.batch_size, or use fewer devices.",
            )
        return size

    def check(self, program: Program) -> None:
        from mlrun.engines.torch.graph_network import blocks_of
        from mlrun.engines.torch.lowering import require_lowerable

        self.check_stepping(program.dtype)
        blocks_of(program, self)
        for graph in (*program.train.values(), *program.eval.values()):
            require_lowerable(graph)

    def check_dtype(self, dtype: str) -> None:
        if dtype == "float64" and self.precision:
            raise SettingError("engine.precision", "mixes with float32, but dtype is float64. Remove one of them.")
        if dtype == "float64" and self.accelerator == "mps":
            raise SettingError("dtype", "is float64, which MPS does not have. Set engine.accelerator=cpu.")

    def check_own_steps(self, dtype: str) -> None:
        """Refuses what cannot act on a LightningModule."""
        self.check_dtype(dtype)
        for name in ("shard", "activation_checkpointing"):
            if getattr(self, name):
                raise SettingError(
                    f"engine.{name}", "does not act on a LightningModule. Remove it, or use a torch.nn.Module."
                )

    def check_stepping(self, dtype: str) -> None:
        """Refuses what cannot act on a model whose steps mlrun takes itself."""
        from mlrun.engines.torch.trainer import check_trainer_settings

        self.check_dtype(dtype)
        if self.shard and self.processes > 1 and (self.shards == 1 or self.processes % self.shards):
            raise SettingError(
                "engine.group_size",
                f"is {self.group_size}, but must be at least 2, and divide the {self.processes} processes evenly.",
            )
        for name in self.trainer_args:
            if name not in (*_SWITCHES, "profiler", "enable_model_summary", "default_root_dir"):
                hint = f"Use {LIGHTNING_KEYS[name]}." if name in LIGHTNING_KEYS else "Remove it."
                raise SettingError(f"engine.trainer_args.{name}", f"acts only on a LightningModule. {hint}")
        for name, allowed in _SWITCHES.items():
            if self.trainer_args.get(name) not in (None, *allowed):
                choices = " or ".join(str(each).lower() for each in allowed)
                raise SettingError(f"engine.trainer_args.{name}", f"must be {choices}.")
        if self.needs_trainer:
            check_trainer_settings(self, stepped=True)

    @contextlib.contextmanager
    def open(self, program: Program, state: State) -> Iterator[Session]:
        from mlrun.engines.torch.devices import use_device
        from mlrun.engines.torch.graph_network import GraphNetwork
        from mlrun.engines.torch.session import TorchSession

        with use_device(self) as device:
            yield TorchSession(self, program, GraphNetwork(program, state, device, self), state, device)

    def __str__(self) -> str:
        each = plural(self.threads or 0, "thread")
        nodes = f" on {self.num_nodes} nodes" if self.num_nodes > 1 else ""
        layout = f"{self.processes} processes{nodes} of {each}" if self.processes > 1 else each
        extras = {
            f"sharded over {self.shards}": self.shards > 1,
            "activation checkpointing": self.activation_checkpointing,
            str(self.precision): self.precision,
            "TF32" if self.accelerator == "cuda" else "no TF32, which needs CUDA": self.tf32,
            "compiled": self.compile,
        }
        return ", ".join([f"torch on {self.accelerator}", layout, *(text for text, is_on in extras.items() if is_on)])


def building(engine: Engine | AutoEngine) -> contextlib.AbstractContextManager[Any]:
    """Surrounds the making of a model. One that torch is to shard need not fit in memory."""
    keys = engine.keys if isinstance(engine, AutoEngine) else vars(engine) if isinstance(engine, TorchEngine) else {}
    if not keys.get("shard"):
        return contextlib.nullcontext()
    require_torch()
    from mlrun.engines.torch.spilling import Spilling

    return_freed_memory()
    return Spilling()


def require_cuda_build(key: str) -> None:
    """For a job that `key` gives GPUs. The machine that submits it need not have any."""
    require_torch()
    import torch

    if not torch.backends.cuda.is_built():
        raise SettingError(
            key,
            f"asks for GPUs, but torch {torch.__version__} was built without CUDA, and would leave them idle. "
            "Install a CUDA build of torch, or remove it.",
        )


def require_torch() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "pytorch_lightning")):
        raise InputError("engine=torch needs PyTorch and Lightning. In mlrun's clone, run: pip install '.[torch]'")
