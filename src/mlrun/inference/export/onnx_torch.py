"""A torch model as ONNX, through torch's own exporter."""

import logging
import warnings
from collections.abc import Sequence

import onnx
import torch

from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.inference.torch_network import TorchNetwork


class _Positional(torch.nn.Module):
    def __init__(self, network: TorchNetwork, names: Sequence[str], targets: Arrays) -> None:
        super().__init__()
        self.network, self._names = network, names
        self._targets = {name: torch.from_numpy(array[:1]) for name, array in targets.items()}

    def forward(self, arrays: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        targets = {name: each.expand(arrays[0].shape[0], *each.shape[1:]) for name, each in self._targets.items()}
        return tuple(self.network(dict(zip(self._names, arrays, strict=True)) | targets).values())


def torch_to_onnx(network: TorchNetwork, x: Arrays, targets: Arrays, outputs: Sequence[str]) -> onnx.ModelProto:
    network.place(torch.device("cpu"))
    logger, batch = logging.getLogger("torch.onnx"), torch.export.Dim("batch")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                _Positional(network, list(x), targets).eval(),
                ([torch.from_numpy(array) for array in x.values()],),
                input_names=list(x),
                output_names=list(outputs),
                dynamic_shapes=([{0: batch} for _ in x],),
                dynamo=True,
                verbose=False,
            )
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            f"torch cannot export this model as ONNX: {cause} Export its weights as .safetensors."
        ) from error
    finally:
        logger.setLevel(level)
    assert program is not None
    return program.model_proto
