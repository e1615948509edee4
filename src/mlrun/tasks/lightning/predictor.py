"""A trained LightningModule, whose `forward` is called without a Trainer."""

from typing import Any

import numpy as np

from mlrun.engines.torch.attributes import Attributes
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.tasks.lightning.checkpoints import stored_ending
from mlrun.tasks.torch.predictor import TorchPredictor


class LightningPredictor(TorchPredictor):
    def zeros(self, rows: int) -> Arrays:
        if described := super().zeros(rows):
            return described
        example: Any = getattr(self._module.module, "example_input_array", None)
        if not hasattr(example, "shape"):
            raise InputError("ONNX needs the input's shape. Set self.example_input_array to a tensor in the module.")
        return {"x": np.zeros((rows, *example.shape[1:]), example.cpu().numpy().dtype)}

    def _restore_attributes(self, kept: dict[str, Any]) -> None:
        model: Any = self._module.module
        if not model.state_dict():
            model.setup("predict")
        if "ranks" in kept:
            for changes in (
                kept["ranks"][0]["now"]["objects"],
                kept.get("ending") or stored_ending(self.saved.run.dir),
            ):
                Attributes({"model": model}).restore(changes)
