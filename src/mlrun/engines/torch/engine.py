"""The `engine: torch` section. This module imports without torch, since `engine: auto` checks keys against it."""

import contextlib
import dataclasses
import importlib.util
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from mlrun.errors import InputError
from mlrun.graph import Program, State
from mlrun.settings import Range, SettingError
from mlrun.training.engine import Engine, Session
from mlrun.training.settings import LIGHTNING_KEYS

Processes = Annotated[int, Range(at_least=1, at_most=4096)]

# Trainer arguments that mlrun sets, and what to write instead.
_OWNED = {
    **{name: ours for name, ours in LIGHTNING_KEYS.items() if name != "accumulate_grad_batches"},
    **{name: f"engine.{name}" for name in ("accelerator", "devices", "num_nodes", "precision", "callbacks")},
    "max_steps": "trainer.max_steps",
    "logger": "trackers",
    "strategy": "engine.devices and engine.num_nodes",
    "plugins": "engine.precision",
    "max_time": "trainer.max_steps, or stop the run with a signal and resume it",
    "min_epochs": "trainer.early_stop_patience",
    "min_steps": "trainer.early_stop_patience",
    "enable_checkpointing": "trainer.checkpoint_every_steps",
    "enable_progress_bar": "mlrun's own progress display",
    "barebones": "mlrun's own progress display",
}
# The others steer loaders, validation and optimizers, which only a LightningModule leaves to the Trainer.
_FOR_EVERY_TIER = ("deterministic", "benchmark", "detect_anomaly", "profiler", "enable_model_summary")


@dataclass(frozen=True, kw_only=True)
class TorchEngine(Engine):
    name = "torch"
    hints: ClassVar = {
        **{name: f"Use {ours}." for name, ours in (LIGHTNING_KEYS | _OWNED).items()},
        "gpus": "Use engine.accelerator=cuda and engine.devices.",
        "num_workers": "Use data.num_workers.",
    }

    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    devices: Processes = 1  # on each node
    num_nodes: Processes = 1
    precision: Literal["bf16-mixed", "16-mixed"] | None = None
    compile: bool = False
    deterministic: bool = True
    callbacks: tuple[dict[str, Any], ...] | dict[str, Any] = ()
    trainer_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in self.trainer_args.items():
            if name in _OWNED and not isinstance(value, Path):  # which only `in_folder` can give
                raise SettingError(f"trainer_args.{name}", f"is set by mlrun. Use {_OWNED[name]}.")
        for name, keys in self.callback_sections.items():
            if not isinstance(keys, dict) or not isinstance(keys.get("_target_"), str):
                raise SettingError(f"callbacks.{name}", "needs a _target_ that names a Lightning Callback.")

    @property
    def callback_sections(self) -> dict[Any, Any]:
        """By position or name. As in Hydra projects, a named one is switched off with null."""
        listed = self.callbacks.items() if isinstance(self.callbacks, dict) else enumerate(self.callbacks)
        return {name: keys for name, keys in listed if keys is not None}

    @property
    def processes(self) -> int:
        return self.devices * self.num_nodes

    @property
    def needs_trainer(self) -> bool:
        """Without callbacks, Trainer arguments or ranks a Trainer has nothing to do, and takes seconds to import."""
        return bool(self.callback_sections or self.trainer_args.keys() - {"default_root_dir"}) or self.processes > 1

    @property
    def stack_bytes(self) -> int:
        # Ranks, callbacks and a loss scale each belong to one run.
        if self.processes > 1 or self.precision or self.compile or self.callback_sections:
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
        from mlrun.engines.torch.lowering import require_lowerable

        self.check_stepping(program.dtype)
        for graph in (*program.train.values(), *program.eval.values()):
            require_lowerable(graph)

    def check_dtype(self, dtype: str) -> None:
        if dtype == "float64" and self.precision:
            raise SettingError("engine.precision", "mixes with float32, but dtype is float64. Remove one of them.")
        if dtype == "float64" and self.accelerator == "mps":
            raise SettingError("dtype", "is float64, which MPS does not have. Set engine.accelerator=cpu.")

    def check_stepping(self, dtype: str) -> None:
        """Refuses what cannot act on a model whose steps mlrun takes itself."""
        from mlrun.engines.torch.trainer import check_extras

        self.check_dtype(dtype)
        for name in self.trainer_args:
            if name not in (*_FOR_EVERY_TIER, "default_root_dir"):
                hint = f"Use {LIGHTNING_KEYS[name]}." if name in LIGHTNING_KEYS else "Remove it."
                raise SettingError(f"engine.trainer_args.{name}", f"acts only on a LightningModule. {hint}")
        if self.needs_trainer:
            check_extras(self, stepped=True)

    @contextlib.contextmanager
    def open(self, program: Program, state: State) -> Iterator[Session]:
        from mlrun.engines.torch.devices import occupying
        from mlrun.engines.torch.networks import GraphNetwork
        from mlrun.engines.torch.session import TorchSession

        with occupying(self) as device:
            yield TorchSession(self, program, GraphNetwork(program, state, device, self.compile), state, device)

    def __str__(self) -> str:
        each = f"{self.threads} thread{'s' * (self.threads != 1)}"
        nodes = f" on {self.num_nodes} nodes" * (self.num_nodes > 1)
        layout = f"{self.processes} processes{nodes} of {each}" if self.processes > 1 else each
        extras = [*filter(None, [self.precision]), *["compiled"] * self.compile]
        return ", ".join([f"torch on {self.accelerator}", layout, *extras])


def require_torch() -> None:
    if not all(importlib.util.find_spec(name) for name in ("torch", "pytorch_lightning")):
        raise InputError("engine=torch needs PyTorch and Lightning. In mlrun's clone, run: pip install '.[torch]'")
