"""The keys of the `engine: torch` section. This module imports without torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from mlrun.settings import Range, SettingError
from mlrun.training.engine import Engine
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


@dataclass(frozen=True, kw_only=True)
class TorchSettings(Engine):
    name = "torch"
    hints: ClassVar = {
        **{name: f"Use {ours}." for name, ours in (LIGHTNING_KEYS | _OWNED).items()},
        "gpus": "Use engine.accelerator=cuda and engine.devices.",
        "num_workers": "Use data.num_workers.",
        "fsdp": "Use engine.shard=true.",
        "gradient_checkpointing": "Use engine.activation_checkpointing.",
    }

    accelerator: Literal["auto", "cpu", "cuda", "gpu", "mps"] = "auto"
    """`gpu` is `cuda` or `mps`, whichever is there. The choice is saved with the run."""
    devices: Processes = 1
    """Processes on each node."""
    num_nodes: Processes = 1
    """Machines that train together."""
    precision: Literal["bf16-mixed", "16-mixed"] | None = None
    """Mixed precision. The loss scale is in the checkpoint. Except for a LightningModule, a step that overflows is
    taken again at half the scale, not skipped."""
    compile: bool = False
    """`torch.compile` on the model. With `shard` or `activation_checkpointing` it is on each block, and for a
    LightningModule on each submodule with parameters that `__init__` makes."""
    deterministic: bool = True
    """On CUDA, uses only kernels that give the same bytes each time. A model that needs another is refused until this
    is false, and then resumes only to within rounding."""
    tf32: bool = False
    """TF32 matrix products and convolutions on CUDA, which are faster and have about three digits. While it is false,
    convolutions run in float32, and products as your code sets them."""
    shard: bool = False
    """Divides the weights, the gradients and the optimizer's state among the processes."""
    group_size: Processes | None = None
    """How many processes share one copy of a sharded model. By default, all of them."""
    activation_checkpointing: bool | str | tuple[str, ...] = False
    """True, or globs of module paths. These blocks keep only their inputs, and run again in the backward pass."""
    callbacks: tuple[dict[str, Any], ...] | dict[str, Any] = ()
    """Lightning callbacks, as a list or by name, each with a `_target_`. See docs/lightning.md."""
    trainer_args: dict[str, Any] = field(default_factory=dict)
    """Other arguments of Lightning's Trainer. A model that is not a LightningModule takes only `deterministic`,
    `benchmark`, `detect_anomaly`, `profiler` and `enable_model_summary`."""

    def __post_init__(self) -> None:
        if self.group_size and not self.shard:
            raise SettingError("group_size", "acts only with engine.shard=true. Set that, or set this to null.")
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
    def shards(self) -> int:
        """Into how many parts the State is divided."""
        return min(self.group_size or self.processes, self.processes) if self.shard else 1

    @property
    def uses_blocks(self) -> bool:
        return bool(self.shard or self.activation_checkpointing)

    @property
    def checkpointed(self) -> bool | tuple[str, ...]:
        setting = self.activation_checkpointing
        return (setting,) if isinstance(setting, str) else setting

    @property
    def needs_trainer(self) -> bool:
        """Whether there are callbacks, or a model summary or profiler, which Lightning runs in the same way."""
        return bool(self.callback_sections) or any(map(self.trainer_args.get, ("enable_model_summary", "profiler")))
