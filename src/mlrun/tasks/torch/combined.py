"""Several torch optimizers as one, each with its own parameters."""

import collections
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class Combined(Optimizer):
    """Its param groups and its state dict are as one optimizer's would be, so a scheduler or a callback can use it."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        self.parts, self.defaults = parts, parts[0].defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return collections.ChainMap(*(dict(part.state) for part in self.parts))

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for part in self.parts:
            part.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        state, groups = dict[Any, Any](), list[dict[str, Any]]()
        for part in self.parts:
            saved, first = part.state_dict(), sum(len(group["params"]) for group in groups)
            state |= {first + key if isinstance(key, int) else key: each for key, each in saved["state"].items()}
            groups += [group | {"params": [first + n for n in group["params"]]} for group in saved["param_groups"]]
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        remaining = iter(state_dict["param_groups"])
        for part in self.parts:
            groups = [next(remaining) for _ in part.param_groups]
            own = {number for group in groups for number in group["params"]}
            state = {key: each for key, each in state_dict["state"].items() if key in own or not isinstance(key, int)}
            part.load_state_dict({"state": state, "param_groups": groups})


def with_modes(optimizer: Optimizer) -> list[Any]:
    """The optimizer, or those of its parts, that have a train() and an eval(), as schedule-free ones do."""
    parts = optimizer.parts if isinstance(optimizer, Combined) else [optimizer]
    return [part for part in parts if all(callable(getattr(part, mode, None)) for mode in ("train", "eval"))]
