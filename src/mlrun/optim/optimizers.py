"""Optimizers and clipping for hand-written loops: thin objects over the rules that runs use."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from mlrun import settings
from mlrun.autograd import Tensor
from mlrun.optim import adafactor, muon, rules
from mlrun.optim.gradients import clip_by_norm, clip_by_value, squared_norm
from mlrun.optim.matrices import is_matrix


def _distinct(params: Iterable[Tensor] | Tensor) -> list[Tensor]:
    """Each parameter once. Iterating over a lone Tensor would give its rows, which never get a gradient."""
    listed = [params] if isinstance(params, Tensor) else list(params) if isinstance(params, Iterable) else [params]
    for each in listed:
        if not isinstance(each, Tensor):
            raise ValueError(f"expected a list of Tensors, such as model.parameters(), but got a {type(each).__name__}")
        if each._call is not None:
            raise ValueError("a Tensor computed from others never gets a .grad; pass the Tensors that it comes from")
    return list({id(each): each for each in listed}.values())


class Optimizer:
    """Takes the parameters, a rate, and torch.optim's other arguments by keyword."""

    _kind: ClassVar[type[rules.Rule]]

    def __init__(self, params: Iterable[Tensor], lr: float | None = None, **options: Any) -> None:
        if "groups" in options:
            raise ValueError("groups belong to a run's config; in a hand-written loop, use an optimizer for each")
        self._rule = settings.build(self._kind, options if lr is None else {"lr": lr, **options})
        self.lr = self._rule.lr
        self.params = _distinct(params)
        if not self.params:
            raise ValueError("an optimizer needs a list of Tensors, such as model.parameters()")
        self._steps = [0] * len(self.params)
        self._slots: list[dict[str, np.ndarray]] = [{} for _ in self.params]

    def step(self) -> None:
        """Updates each parameter that has a gradient."""
        for index, param in enumerate(self.params):
            if param.grad is None:
                continue
            rule = self._rule_of(param)
            lr = self.lr if rule.lr == self._rule.lr else self.lr * rule.lr / self._rule.lr
            slots = {name: Tensor(slot) for name, slot in (self._slots[index] or self._initial(param)).items()}
            hyper = {**rule.scalars(self._steps[index]), "lr": lr, "weight_decay": rule.weight_decay or None}
            weight, new = rule.apply(Tensor(param.data), Tensor(param.grad), slots, hyper)
            param.data = weight.data
            self._slots[index] = {name: slot.data for name, slot in new.items()}
            self._steps[index] += 1

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self.lr, "steps": list(self._steps), "slots": [dict(each) for each in self._slots]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if len(state["steps"]) != len(self.params):
            raise ValueError(f"the state is for {len(state['steps'])} parameters, not {len(self.params)}")
        for param, slots in zip(self.params, state["slots"], strict=True):
            shapes = {name: np.shape(slot) for name, slot in slots.items()}
            wanted = {name: slot.shape for name, slot in self._initial(param).items()}
            if shapes and shapes != wanted:
                raise ValueError(f"the state holds {shapes} where this optimizer keeps {wanted}")
        self.lr, self._steps, self._slots = state["lr"], list(state["steps"]), [dict(each) for each in state["slots"]]

    def _rule_of(self, param: Tensor) -> rules.Rule:
        return self._rule if is_matrix(param) else self._rule.fallback or self._rule

    def _initial(self, param: Tensor) -> dict[str, np.ndarray]:
        return {name: np.asarray(slot, param.dtype) for name, slot in self._rule_of(param).init(param.data).items()}


class SGD(Optimizer):
    _kind = rules.SGD


class Adam(Optimizer):
    _kind = rules.Adam


class AdamW(Optimizer):
    _kind = rules.AdamW


class RMSprop(Optimizer):
    _kind = rules.RMSprop


class LAMB(Optimizer):
    _kind = rules.LAMB


class Adagrad(Optimizer):
    _kind = rules.Adagrad


class Adafactor(Optimizer):
    _kind = adafactor.Adafactor


class Lion(Optimizer):
    _kind = rules.Lion


class Muon(Optimizer):
    """Every matrix that it is given counts as hidden, and the other parameters get AdamW."""

    _kind = muon.Muon


def clip_grad_norm_(params: Iterable[Tensor], max_norm: float) -> float:
    """Scales the gradients to a joint L2 norm of at most `max_norm`, and returns their norm before that."""
    settings.check(settings.Positive, min(max_norm, 1), "max_norm", {})  # infinity only measures
    grads = _clip(params, lambda grads: clip_by_norm(grads, max_norm))
    return float(squared_norm(grads).sqrt()) if grads else 0.0


def clip_grad_value_(params: Iterable[Tensor], clip_value: float) -> None:
    settings.check(settings.Positive, min(clip_value, 1), "clip_value", {})
    _clip(params, lambda grads: clip_by_value(grads, clip_value))


def _clip(params: Iterable[Tensor], clip: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
    owners = [param for param in _distinct(params) if param.grad is not None]
    grads = [Tensor(param.grad) for param in owners]
    for param, clipped in zip(owners, clip(grads) if grads else [], strict=True):
        param.grad = clipped.data
    return grads
