"""A torch.nn.Module, open on the torch engine. Unlike a Graph, it keeps state outside its weights."""

from typing import Any

import torch

from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.session import TorchSession
from mlrun.graph import State
from mlrun.tasks.torch.module import UserModule
from mlrun.tasks.torch.optimizer import ModuleOptimizer
from mlrun.tasks.torch.torch_optimizer import TorchOptimizer


class ModuleSession(TorchSession):
    network: UserModule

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

    def _make_optimizer(self, state: State, state_dict: Any) -> Optimizer:
        self.network.place(self.device, self.engine.compile)  # first, since it may replace the parameters
        spec = self.network.optimizer_spec
        assert spec.update is not None
        if not (spec.optimizer or spec.scheduler):
            return ModuleOptimizer(self._program, self.network, state, self.device, spec.update)
        optimizer = TorchOptimizer(self._program, self.network, state, self.device, spec)
        if state_dict:
            optimizer.load_state_dict(state_dict)
        return optimizer

    def _with_extra_state(self) -> list[tuple[str, torch.nn.Module]]:
        stock, modules = torch.nn.Module.get_extra_state, self.network.module.named_modules()
        return [(path, each) for path, each in modules if type(each).get_extra_state is not stock]
