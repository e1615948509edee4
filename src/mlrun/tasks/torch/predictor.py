"""A trained torch.nn.Module, called as training called it."""

import contextlib
import logging
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from mlrun.checks.progress import quietly
from mlrun.data.source import Microbatch
from mlrun.engines.torch.arrays import convert_module, load_weights, to_numpy, to_torch
from mlrun.engines.torch.packing import unpack
from mlrun.errors import InputError, users_code
from mlrun.graph import Arrays
from mlrun.runs.sealed_file import checksum
from mlrun.runs.tensor_file import arrays_to_bytes
from mlrun.tasks.init_from import tied_names
from mlrun.tasks.predictor import Predictor, exported_weights, require_fit
from mlrun.tasks.saved_run import SavedRun
from mlrun.tasks.torch.module import UserModule

log = logging.getLogger(__name__)

_EXPORTED_ROWS = 7  # torch would take a size of 1 for a constant


class TorchPredictor(Predictor):
    onnx_needs = (*Predictor.onnx_needs, "onnxscript")

    def __init__(self, saved: SavedRun, when_built: Callable[[torch.nn.Module], None] | None = None) -> None:
        super().__init__(saved)
        model, kept = self._build_model(), unpack(saved.checkpoint.arrays)
        with users_code(f"The weights of {saved.run.id} do not fit its model"):
            self._module = UserModule(model, self._loss, saved.config.dtype, None)
            self._restore_attributes(kept)
            if when_built:
                when_built(model)
            self._load_weights(kept)
        shapes = {f"model/{path}": np.broadcast_to(0, each.shape) for path, each in model.named_parameters()}
        require_fit(shapes, self.weights, saved)
        convert_module(model, self._module.dtype).eval()
        on_gpu = getattr(saved.config.engine, "accelerator", "") == "cuda" and torch.cuda.is_available()
        self._module.place(torch.device("cuda" if on_gpu else "cpu"))

    @classmethod
    def weights_file(cls, saved: SavedRun) -> bytes:
        weights = exported_weights(saved)
        try:
            weights |= _rest_of_state_dict(cls(saved)._module.module, weights)
        except InputError as error:
            log.warning("The model cannot be built here, so a tied weight is written under one name only. %s", error)
        if any(array.dtype.name == "complex128" for array in weights.values()):
            log.warning("safetensors has no complex128, so such a tensor is NAME:complex128, as pairs of float64.")
        return arrays_to_bytes(weights, {"format": "pt"})

    @classmethod
    def tuned_module(cls, saved: SavedRun) -> tuple[torch.nn.Module, list[str]]:
        built: dict[str, str] = {}
        module = cls(saved, when_built=lambda model: built.update(_checksums(model))).module()
        return module, [name for name, each in _checksums(module).items() if each != built.get(name)]

    def forward(self, batch: Microbatch) -> Arrays:
        """A model in half precision still predicts in the run's dtype."""
        with torch.no_grad():
            outputs, dtype = self._module.run("predict", batch, {}), self._module.dtype
        return {name: to_numpy(each.to(dtype) if each.is_floating_point() else each) for name, each in outputs.items()}

    def module(self) -> torch.nn.Module:
        return self._module.module

    def to_onnx(self) -> Any:
        self._module.place(torch.device("cpu"))
        x, rows = self.random_inputs(_EXPORTED_ROWS), torch.export.Dim("batch")
        outputs = list(self.outputs(x))
        try:
            with warnings.catch_warnings(action="ignore"), quietly("torch.onnx"):
                program = torch.onnx.export(
                    _Exported(self._module, list(x), self.batch(x).arrays).eval(),
                    ([torch.from_numpy(array) for array in x.values()],),
                    input_names=list(x),
                    output_names=outputs,
                    dynamic_shapes=([{0: rows} for _ in x],),
                    dynamo=True,
                    verbose=False,
                )
        except Exception as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"torch cannot export this model as ONNX: {cause} Export its weights as .safetensors."
            ) from error
        assert program is not None
        return program.model_proto

    def _restore_attributes(self, kept: dict[str, Any]) -> None:
        if "attributes" in kept:
            self._module.attributes.restore(kept["attributes"][0], only="model")

    def _load_weights(self, kept: dict[str, Any]) -> None:
        model, stored = self._module.module, exported_weights(self.saved)
        live = {path: each for path, each in model.state_dict(keep_vars=True).items() if path in stored}
        built = {path: each for path, each in live.items() if not torch.nn.parameter.is_lazy(each)}
        fitting = {path: each for path, each in built.items() if each.shape == stored[path].shape}
        load_weights(fitting, stored, self._module.dtype)
        tensors = {path: fitting[path] if path in fitting else to_torch(array) for path, array in stored.items()}
        # Not strictly, since a tied weight is stored under one of its names. `require_fit` shows what is missing.
        model.load_state_dict(kept.get("checkpoint", {}).get("state_dict", {}) | tensors, strict=False)
        for path, extra in kept.get("extra", {}).items():
            model.get_submodule(path).set_extra_state(extra)


class _Exported(torch.nn.Module):
    """Takes the inputs of these `names` by position. The other arrays of `batch` are constants."""

    def __init__(self, module: UserModule, names: list[str], batch: Arrays) -> None:
        super().__init__()
        self.model, self._call, self._names = module.module, module.call, names
        others = {name: array for name, array in batch.items() if name not in names and array.ndim}
        self._constants = {name: torch.from_numpy(array[:1]) for name, array in others.items()}

    def forward(self, arrays: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        inputs = dict(zip(self._names, arrays, strict=True))
        inputs |= {name: each.expand(arrays[0].shape[0], *each.shape[1:]) for name, each in self._constants.items()}
        return tuple(self._call("predict", inputs, contextlib.nullcontext())[1].values())


def _checksums(model: torch.nn.Module) -> dict[str, str]:
    return {
        name: checksum(name, to_numpy(each))
        for name, each in model.state_dict(keep_vars=True).items()
        if isinstance(each, torch.Tensor) and not torch.nn.parameter.is_lazy(each)
    }


def _rest_of_state_dict(model: torch.nn.Module, weights: Arrays) -> Arrays:
    """What torch expects and a checkpoint's weights lack: the other names of tied tensors, and extra state."""
    rest: Arrays = {}
    for names in tied_names(model):
        if stored := next((name for name in names if name in weights), None):
            rest |= dict.fromkeys(names, weights[stored])
    for name, value in model.state_dict().items():
        if name in weights or name in rest:
            continue
        if isinstance(value, torch.Tensor):
            rest[name] = to_numpy(value)
        else:
            log.warning("%s is no tensor, so the file cannot hold it. Load the file with strict=False.", name)
    return rest
