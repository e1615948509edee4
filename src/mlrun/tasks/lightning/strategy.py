"""Lightning's own strategies, over the ranks and the process group that mlrun has set up."""

from typing import Any

import torch

from mlrun.engines.torch.devices import has_own_gpu
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.trainer import plain_environment, with_mixin
from mlrun.tasks.lightning.workers import KeepingWorkers


def strategy_for(pl: Any, engine: TorchEngine, device: torch.device, seed: int) -> dict[str, Any]:
    """Trainer arguments."""
    if RANKS.get().size == 1:
        return {"strategy": with_mixin(KeepingWorkers, pl.strategies.SingleDeviceStrategy)(device)}
    environment = with_mixin(_Launched, plain_environment(pl))()
    # To Lightning, a process that sees only its own GPU is a node of one device.
    environment.devices = devices = 1 if has_own_gpu() else engine.devices
    # Stock DDP fails on a parameter that a step leaves unused, as each half of a GAN does.
    kind = with_mixin(_Parallel, pl.strategies.DDPStrategy)
    strategy = kind(cluster_environment=environment, find_unused_parameters=True)
    strategy.seed = seed
    return {"strategy": strategy, "devices": devices, "num_nodes": engine.processes // devices}


class _Launched:
    devices: int
    creates_processes_externally = True

    def world_size(self) -> int:
        return RANKS.get().size

    def global_rank(self) -> int:
        return RANKS.get().rank

    def local_rank(self) -> int:
        return RANKS.get().rank % self.devices

    def node_rank(self) -> int:
        return RANKS.get().rank // self.devices

    def teardown(self) -> None:
        """The environment is not Lightning's to clear."""


class _Parallel(KeepingWorkers):
    lightning_module: Any
    model: Any
    seed: int

    def configure_ddp(self) -> None:
        super().configure_ddp()  # type: ignore[misc]
        self._averaged = self._trainable()

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        """DDP averages only the gradients that it saw at the start, so a part unfrozen later would drift apart."""
        trainable = self._trainable()
        if trainable and trainable != self._averaged:
            self.model._remove_autograd_hooks()
            self.model = self.lightning_module
            self.configure_ddp()
        return super().training_step(*arguments, **options)  # type: ignore[misc]

    def _trainable(self) -> list[int]:
        return [id(each) for each in self.lightning_module.parameters() if each.requires_grad]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        """Every rank validates on all rows. Lightning would repeat some to even the shares, and skew metrics."""
        ranks, trains = RANKS.get(), self.lightning_module.trainer.training
        return {"num_replicas": ranks.size if trains else 1, "rank": ranks.rank if trains else 0, "seed": self.seed}
