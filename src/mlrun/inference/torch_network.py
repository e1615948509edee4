"""A trained torch.nn.Module or LightningModule, called as training called it."""

from typing import Any

import numpy as np
import torch

from mlrun.data.dataset import flatten, nest
from mlrun.data.source import Microbatch
from mlrun.engines.torch.arrays import convert_module, input_dtype, load_weights, to_numpy, to_torch
from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.devices import reseed
from mlrun.engines.torch.packing import unpack
from mlrun.errors import users_code
from mlrun.graph import Arrays, State
from mlrun.inference.saved import Saved
from mlrun.training.losses import FromModel
from mlrun.training.terms import split_own_loss


class TorchNetwork(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, weights: State, saved: Saved) -> None:
        super().__init__()
        self.dtype: torch.dtype = getattr(torch, saved.config.dtype)
        self.module, self._own_loss = convert_module(module, self.dtype), isinstance(saved.config.loss, FromModel)
        kept = unpack(saved.checkpoint.arrays)
        tensors = {name.removeprefix("model/"): to_torch(array) for name, array in weights.items()}
        with users_code(f"The weights of {saved.run.id} do not fit its model"):
            if saved.run.record.tier == "lightning" and not module.state_dict():
                module.setup("predict")  # type: ignore[operator]
            if saved.run.record.tier == "torch" and "attributes" in kept:
                Attributes({"model": module, "loss": None}).restore(kept["attributes"][0])
            if saved.run.record.tier == "lightning" and "ranks" in kept:
                for changes in (kept["ranks"][0]["now"]["objects"], kept.get("ending")):
                    Attributes({"model": module}).restore(changes)
            live = module.state_dict(keep_vars=True)
            whole = {
                path: live[path] for path in tensors if path in live and _has_shape(live[path], tensors[path].shape)
            }
            load_weights(whole, {path: weights[f"model/{path}"] for path in whole}, self.dtype)
            # Not strictly, since a tied weight is stored under one of its names. `shapes` shows what is missing.
            module.load_state_dict(kept.get("checkpoint", {}).get("state_dict", {}) | tensors | whole, strict=False)
            for path, extra in kept.get("extra", {}).items():
                module.get_submodule(path).set_extra_state(extra)
        convert_module(self, self.dtype).eval()
        on_gpu = getattr(saved.config.engine, "accelerator", "") == "cuda" and torch.cuda.is_available()
        self.place(torch.device("cuda" if on_gpu else "cpu"))

    def place(self, device: torch.device) -> None:
        self.device = device
        self.module.to(device)

    def shapes(self) -> State:
        return {f"model/{path}": np.broadcast_to(0, each.shape) for path, each in self.module.named_parameters()}

    def forward(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        dtype = input_dtype(self.module, self.dtype)
        inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
        x, y = nest("x", inputs), nest("y", inputs)
        given = () if y is None else (y,)
        output: Any = self.module(*given, **x) if isinstance(x, dict) else self.module(x, *given)
        if self._own_loss and not (torch.is_tensor(output) and output.ndim > 1):
            output = split_own_loss(output)[1]
        rows = next(iter(inputs.values())).shape[0]
        flat = flatten("prediction", tuple(output) if isinstance(output, list) else output)
        return {name: each for name, each in flat.items() if torch.is_tensor(each) and each.shape[:1] == (rows,)}

    def _widened(self, output: torch.Tensor) -> torch.Tensor:
        """A model in half precision still predicts in the run's dtype."""
        return output.to(self.dtype) if output.is_floating_point() else output

    def run(self, batch: Microbatch) -> Arrays:
        inputs = {name: torch.from_numpy(np.array(array)).to(self.device) for name, array in batch.arrays.items()}
        default = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            reseed(self.device, *batch.key, "forward")
            with torch.no_grad():
                return {name: to_numpy(self._widened(each)) for name, each in self(inputs).items()}
        finally:
            torch.set_default_dtype(default)


def _has_shape(tensor: torch.Tensor, shape: torch.Size) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and tensor.shape == shape
