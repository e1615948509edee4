"""A torch.nn.Module, open on the torch engine. Unlike a Graph, it keeps state outside its weights."""

from typing import Any

import torch

from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.session import TorchSession
from mlrun.graph import State, UpdateProgram
from mlrun.tasks.torch.module import UserModule
from mlrun.tasks.torch.optimizer import ModuleOptimizer
from mlrun.tasks.torch.torch_optimizer import TorchOptimizer


class ModuleSession(TorchSession):
    network: UserModule

    def __init__(
        self, engine: TorchEngine, program: UpdateProgram, network: UserModule, state: State, device: torch.device
    ) -> None:
        network.place(device, engine)
        super().__init__(engine, program, network, state, device)

    def _attributes(self) -> Any:
        return self.network.attributes.changes()

    def _restore_attributes(self, changes: Any) -> None:
        self.network.attributes.restore(changes, self.device)

    def _extra_state(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self._with_extra_state()}

    def _load_extra_state(self, saved: dict[str, Any]) -> None:
        for path, module in self._with_extra_state():
            if path in saved:
                module.set_extra_state(saved[path])

    def _bring_to_device(self) -> None:
        if self.network.offloaded:
            assert self.loaded is not None
            self.network.offloaded = False
            self.network.place(self.device, self.engine)
            self.load(self.loaded)

    def _make_optimizer(self, state: State) -> Optimizer:
        spec = self.network.optimizer_spec
        assert spec.update is not None
        if not (spec.optimizer or spec.scheduler):
            return ModuleOptimizer(self._program, self.network, state, self.device, spec.update)
        return TorchOptimizer(self._program, self.network, state, self.device, spec)

    def _with_extra_state(self) -> list[tuple[str, torch.nn.Module]]:
        stock, modules = torch.nn.Module.get_extra_state, self.network.module.named_modules()
        return [(path, each) for path, each in modules if type(each).get_extra_state is not stock]
