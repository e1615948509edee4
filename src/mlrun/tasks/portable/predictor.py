"""A trained portable model, which predicts on NumPy."""

from typing import Any

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.errors import users_code
from mlrun.graph import Arrays
from mlrun.tasks.portable.forward import Forward
from mlrun.tasks.predictor import Predictor, require_fit
from mlrun.tasks.saved_run import SavedRun
from mlrun.training.noise import STEP


class PortablePredictor(Predictor):
    def __init__(self, saved: SavedRun) -> None:
        super().__init__(saved)
        self._forward = Forward(self._build_model(), self._loss, saved.config.dtype)
        built = self._forward.weights()
        require_fit(built, self.weights, saved)
        self.weights = {name: self.weights[name].astype(array.dtype) for name, array in built.items()}

    def forward(self, batch: Microbatch) -> Arrays:
        return self._forward.run("predict", self.weights, batch)[0]

    def to_onnx(self) -> Any:
        from mlrun.tasks.portable.free_batch import SIZES, generalise
        from mlrun.tasks.portable.onnx_graph import to_onnx

        with users_code("The model cannot be traced"):
            graphs = [self._forward.trace("predict", self.batch(self.random_inputs(rows))) for rows in SIZES]
        return to_onnx(
            generalise(graphs), graphs[0].outputs, self.weights | {STEP: np.array(self.saved.checkpoint.step)}
        )
