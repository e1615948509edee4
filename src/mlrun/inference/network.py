"""A run's model, built again without its data, as a function from inputs to outputs."""

import math
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.config.schema import Target
from mlrun.data.dataset import nest
from mlrun.data.keys import Key
from mlrun.data.source import Microbatch
from mlrun.errors import InputError, users_code
from mlrun.graph import Arrays, State
from mlrun.inference.saved import Saved
from mlrun.optim.update import scored_weights
from mlrun.tasks.building import build_model
from mlrun.tasks.portable.forward import Forward
from mlrun.training.losses import FromModel
from mlrun.training.scores import main_output


class Network:
    """Make and call it within `saved.own_code()`."""

    def __init__(self, saved: Saved) -> None:
        saved.require_inputs("predict from")
        config, self.saved = saved.config, saved
        known: dict[str, Any] = {"run:dir": str(saved.run.dir)}
        if saved.described["arrays"]:
            data = saved.dataset()
            outputs = data.num_outputs if isinstance(config.loss, Target) else config.loss.num_outputs(data)
            known |= {"data:input_shape": data.input_shape, "data:num_outputs": outputs}
        self.module = build_model(config, known)
        self.weights = scored_weights(saved.checkpoint.arrays)
        self.takes_targets = isinstance(config.loss, FromModel)
        self.forward: Forward | None = None
        if isinstance(self.module, nn.Module):
            self.forward = Forward(self.module, None if self.takes_targets else _no_loss, config.dtype)
            require_fit(self.forward.weights(), self.weights, saved)
            self.weights = {name: self.weights[name].astype(own.dtype) for name, own in self.forward.weights().items()}
        else:
            from mlrun.inference.torch_network import TorchNetwork

            self.torch = TorchNetwork(self.module, self.weights, saved)
            require_fit(self.torch.shapes(), self.weights, saved)
        self._unchecked = self.takes_targets

    @property
    def rows_at_once(self) -> int:
        """As many as training took, or more where rows are small."""
        usual, example = self.saved.config.trainer.microbatch_size or 32, self.saved.zeros("x", 1)
        if not example or any(array.dtype.kind != "f" for array in example.values()):
            return usual  # a token number stands for a whole vector
        return max(usual, min(2048, 2**16 // max(1, sum(math.prod(array.shape) for array in example.values()))))

    def batch(self, x: Arrays, targets: int = 0) -> Microbatch:
        """A model that computes its own loss is given made-up targets."""
        rows = len(next(iter(x.values())))
        y = self.saved.zeros("y", rows) if self.takes_targets else {}
        filled = {name: np.full_like(array, targets) for name, array in y.items()}
        weight = np.ones(rows, self.saved.config.dtype)
        return Microbatch({**x, **filled, "weight": weight}, rows, Key(self.saved.config.seed, "test", 0, 0))

    def outputs(self, x: Arrays, first_row: int = 0) -> Arrays:
        """`prediction`, or `prediction/<key>` for each of several."""
        outputs = self._run(self.batch(x), first_row)
        if not outputs:
            raise InputError(f"The model of {self.saved.run.id} returns no array with a row for each input.")
        if self._unchecked:
            others = self._run(self.batch(x, targets=1), first_row)
            if not all(np.allclose(outputs[name], others[name], equal_nan=True) for name in outputs):
                raise InputError("This model's outputs depend on the targets, so it cannot predict. Use `mlrun eval`.")
            self._unchecked = False
        return outputs

    def __call__(self, x: Arrays, first_row: int = 0) -> np.ndarray:
        """The output that the loss and the metrics read."""
        output = main_output(nest("prediction", self.outputs(x, first_row)))
        if output.dtype.kind == "f" and np.isnan(output).any():
            row = first_row + int(np.argwhere(np.isnan(output))[0][0])
            raise InputError(f"The model's output for row {row} (counting from 0) is not a number. Check that input.")
        return output

    def _run(self, batch: Microbatch, first_row: int) -> Arrays:
        batch = batch._replace(key=batch.key._replace(row=first_row))
        with users_code("The model cannot run on these inputs"), np.errstate(all="ignore"):
            if self.forward is None:
                return self.torch.run(batch)
            return self.forward.run("predict", self.weights, batch)[0]


def require_fit(own: State, stored: State, saved: Saved) -> None:
    for name, array in own.items():
        if name not in stored or stored[name].shape != array.shape:
            raise InputError(
                f"The weights of {saved.run.id} do not fit its model at {name.removeprefix('model/')}. "
                "Restore its config.yaml and code/ as they were."
            )


def _no_loss(output: Any, y: Any) -> None:
    """Predicting never calls it."""
