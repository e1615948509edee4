"""Weights between torch and NumPy with their dtype kept, and converting a model to the run's dtype."""

from collections.abc import Mapping

import numpy as np
import torch


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy."""
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return to_numpy(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    return np.array(tensor.numpy(force=True), order="C")


def to_torch(array: np.ndarray) -> torch.Tensor:
    """A copy, on the CPU."""
    if array.dtype.name == "bfloat16":
        return to_torch(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(np.array(array, order="C"))


def convert_module(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """For a float64 run, widens float32 and complex64 tensors. Any other dtype is the model's own choice, and stays."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128} if dtype == torch.float64 else {}
    return module._apply(lambda tensor: tensor.to(wider[tensor.dtype]) if tensor.dtype in wider else tensor)


def input_dtype(module: torch.nn.Module, dtype: torch.dtype) -> torch.dtype:
    """That of the model's float parameters where they all agree, and else the run's."""
    dtypes = {each.dtype for each in module.parameters() if each.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else dtype


def load_weights(tensors: Mapping[str, torch.Tensor], stored: Mapping[str, np.ndarray], dtype: torch.dtype) -> None:
    """Copies into live tensors. Some checkpoints hold every float and complex weight as real numbers of `dtype`."""
    with torch.no_grad():
        for name, tensor in tensors.items():
            value = to_torch(stored[name]).to(tensor.device)
            if tensor.is_complex() and not value.is_complex() and torch.equal(tensor.real.to(dtype), value):
                continue  # as built, so the imaginary part is known
            if tensor.is_floating_point() and value.dtype == dtype != tensor.dtype:
                tensor.data = value  # as it was trained
            else:
                tensor.copy_(value)
