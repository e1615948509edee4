"""A run's model, built again without its data, as a function from inputs to outputs."""

import math
import pkgutil
from typing import Any, ClassVar

import numpy as np

from mlrun.data.dataset import nest
from mlrun.data.keys import Key
from mlrun.data.source import Microbatch
from mlrun.errors import InputError, users_code
from mlrun.graph import Arrays, State
from mlrun.optim.update import scored_weights
from mlrun.runs.tensor_file import arrays_to_bytes
from mlrun.tasks.building import build_model
from mlrun.tasks.calling import Loss
from mlrun.tasks.loading import data_values
from mlrun.tasks.saved_run import SavedRun
from mlrun.tasks.task import Unsupported
from mlrun.training.losses import FromModel
from mlrun.training.noise import at_step
from mlrun.training.scores import main_output


class Predictor:
    """Each kind of task has a subclass. Make and call it within `saved.importing_code()`."""

    onnx_needs: ClassVar[tuple[str, ...]] = ("onnx", "onnxruntime")

    def __init__(self, saved: SavedRun) -> None:
        self.saved, self.weights = saved, scored_weights(saved.checkpoint.arrays)
        self.takes_targets = self._unchecked = isinstance(saved.config.loss, FromModel)
        # Predicting never calls a loss. None says that the model computes its own, and so is given targets.
        self._loss: Loss | None = None if self.takes_targets else lambda output, y: None

    @classmethod
    def weights_file(cls, saved: SavedRun) -> bytes:
        """As safetensors, for the model's own `load_state_dict`."""
        return arrays_to_bytes(exported_weights(saved))

    @classmethod
    def tuned_module(cls, saved: SavedRun) -> tuple[Any, list[str]]:
        """`module`, and the names of its tensors that are not as building the model leaves them."""
        return cls(saved).module(), []

    def forward(self, batch: Microbatch) -> Arrays:
        """`prediction`, or `prediction/<key>` for each of several."""
        raise Unsupported(f"The model of {self.saved.run.id} cannot predict.")

    def to_onnx(self) -> Any:
        """An `onnx.ModelProto` that takes any number of rows."""
        raise Unsupported(f"The model of {self.saved.run.id} has no ONNX form. Export its weights as .safetensors.")

    def module(self) -> Any:
        """The `torch.nn.Module`, with its trained weights and in eval mode."""
        raise Unsupported(
            f"The model of {self.saved.run.id} is not a torch module. Export it as .safetensors or .onnx."
        )

    def program(self) -> Any:
        raise Unsupported(f"{self.saved.run.id} is not a stochastic program. Use predict.")

    def zeros(self, rows: int) -> Arrays:
        """Inputs of the shapes that the model takes."""
        return self.saved.zeros("x", rows)

    def random_inputs(self, rows: int) -> Arrays:
        generator, tokens = (
            np.random.default_rng(rows),
            len(self.saved.classes) if self.saved.data_kind == "text" else 2,
        )

        def like(x: np.ndarray) -> np.ndarray:
            return generator.normal(size=x.shape) if x.dtype.kind == "f" else generator.integers(tokens, size=x.shape)

        return {name: like(x).astype(x.dtype) for name, x in self.zeros(rows).items()}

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
        batch = Microbatch({**x, **filled, "weight": weight}, rows, Key(self.saved.config.seed, "test", 0, 0))
        return at_step(batch, self.saved.checkpoint.step)

    def outputs(self, x: Arrays, first_row: int = 0) -> Arrays:
        """As `forward` names them. The first call checks that they do not depend on the made-up targets."""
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
            return self.forward(batch)

    def _build_model(self) -> Any:
        saved = self.saved
        data = saved.dataset() if saved.described["arrays"] else None
        values = data_values(saved.config, data) if data else {}
        return build_model(saved.config, {"run:dir": str(saved.run.dir), **values}, data)


def predictor_class(saved: SavedRun) -> type[Predictor]:
    with users_code(f"The model of {saved.run.id} cannot be loaded here"):
        return pkgutil.resolve_name(saved.task_kind.predictor)


def predictor_for(saved: SavedRun) -> Predictor:
    return predictor_class(saved)(saved)


def exported_weights(saved: SavedRun) -> Arrays:
    return {name.removeprefix("model/"): array for name, array in scored_weights(saved.checkpoint.arrays).items()}


def require_fit(built: State, stored: State, saved: SavedRun) -> None:
    for name, array in built.items():
        if name not in stored or stored[name].shape != array.shape:
            raise InputError(
                f"The weights of {saved.run.id} do not fit its model at {name.removeprefix('model/')}. "
                "Restore its config.yaml and code/ as they were."
            )
