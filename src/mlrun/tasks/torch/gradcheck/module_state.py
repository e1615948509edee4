"""What a torch module's forward pass changes in the module, so that every pass of a check can start alike."""

from collections.abc import Mapping
from typing import Any

import torch

from mlrun.data.listing import some
from mlrun.engines.torch.attributes import Attributes
from mlrun.engines.torch.callback_state import is_trainers


class ModuleState:
    """Made before the first pass. `roots` are the module, as `model`, and whatever else the loss runs."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._module = roots["model"]
        self._attributes = Attributes(roots, lambda owner, name, value: name == "training" or is_trainers(value))
        self._before = {name: each.detach().clone() for name, each in self._untrained().items()}
        self._changed: list[str] | None = None

    def reset(self) -> None:
        """Call it after each pass. The first shows what there is to put back."""
        tensors = self._untrained() if self._before else {}
        if self._changed is None:
            self._before = {name: old for name, old in self._before.items() if not _equal(old, tensors.get(name, old))}
            self._changed = self._attributes.changed()
        for name, old in self._before.items():
            tensors[name].data = old.clone()
        if self._changed:
            self._attributes.restore(None, next(self._module.parameters(), torch.empty(0)).device)

    def notes(self) -> list[str]:
        statistics = ("running_mean", "running_var", "num_batches_tracked")
        names = [*(self._changed or ()), *(f"model.{name}" for name in self._before if not name.endswith(statistics))]
        note = f"The model keeps state in {some(names, 3)}. Each pass started from its first value."
        return [note] if names else []

    def _untrained(self) -> dict[str, torch.Tensor]:
        named = self._module.state_dict(keep_vars=True).items()
        return {name: each for name, each in named if torch.is_tensor(each) and not each.requires_grad}


def _equal(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool((one == other).logical_or(one != one).all())
