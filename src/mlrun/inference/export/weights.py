"""A model's weights as a safetensors file that its own `load_state_dict` takes, each with its dtype."""

import logging

from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.inference.network import Network
from mlrun.inference.saved import Saved
from mlrun.optim.update import scored_weights
from mlrun.runs.tensor_file import arrays_to_bytes
from mlrun.tasks.tied_weights import tied_names

log = logging.getLogger(__name__)


def weights_file(saved: Saved) -> bytes:
    weights = {name.removeprefix("model/"): array for name, array in scored_weights(saved.checkpoint.arrays).items()}
    if saved.run.record.tier not in ("torch", "lightning"):
        return arrays_to_bytes(weights)
    try:
        with saved.own_code():
            weights |= _rest_of_state_dict(saved, weights)
    except InputError as error:
        log.warning("The model cannot be built here, so a tied weight is written under one name only. %s", error)
    if any(array.dtype.name == "complex128" for array in weights.values()):
        log.warning("safetensors has no complex128, so such a tensor is NAME:complex128, as pairs of float64.")
    return arrays_to_bytes(weights, {"format": "pt"})


def _rest_of_state_dict(saved: Saved, weights: Arrays) -> Arrays:
    """What torch expects and a checkpoint's weights lack: the other names of tied tensors, and extra state."""
    import torch

    from mlrun.engines.torch.arrays import to_numpy

    module = Network(saved).module
    rest: Arrays = {}
    for names in tied_names(module):
        if stored := next((name for name in names if name in weights), None):
            rest |= dict.fromkeys(names, weights[stored])
    for name, value in module.state_dict().items():
        if name in weights or name in rest:
            continue
        if isinstance(value, torch.Tensor):
            rest[name] = to_numpy(value)
        else:
            log.warning("%s is no tensor, so the file cannot hold it. Load the file with strict=False.", name)
    return rest
