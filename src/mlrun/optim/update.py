"""One whole update (clipping, the rule by parameter group, averaged weights, the finite guard) as a Graph."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from mlrun.autograd import Tensor, where
from mlrun.autograd.tracing import Tracer, trace
from mlrun.graph import Graph, State
from mlrun.optim.gradients import clip_by_norm, clip_by_value, p_norms, squared_norm
from mlrun.optim.rules import Group, Rule
from mlrun.settings import SettingError

EMA = "optimizer/ema/"


def assign_groups(groups: Sequence[Group], parameters: Mapping[str, int]) -> dict[str, Group]:
    """The settings of each parameter, given by path with its number of axes. A later group overrides an earlier."""
    assigned = dict.fromkeys(parameters, Group(match="*"))
    for number, group in enumerate(groups):
        paths = [
            path
            for path, ndim in parameters.items()
            if fnmatchcase(path, "*" if group.match is None else group.match) and group.ndim in (None, ndim)
        ]
        if not paths:
            listed = ", ".join(list(parameters)[:12]) + (", ..." if len(parameters) > 12 else "")
            raise SettingError(f"optimizer.groups.{number}", f"matches no parameter. The parameters are: {listed}.")
        given = {name: value for name, value in vars(group).items() if value is not None}
        assigned.update({path: dataclasses.replace(assigned[path], **given) for path in paths})
    return assigned


def scored_weights(state: State) -> State:
    """The `model/` entries that validation, test and prediction use: the averaged ones, where there are any."""
    return {
        name: state.get(EMA + name.removeprefix("model/"), value)
        for name, value in state.items()
        if name.startswith("model/")
    }


@dataclass(frozen=True)
class Update:
    rule: Rule
    trained: Mapping[str, Group]  # by parameter path
    written: Sequence[str] = ()  # paths of the buffers that training changes
    clip_norm: float | None = None
    clip_value: float | None = None
    grad_norm: float | None = None  # the p of the norms to report
    ema_decay: float | None = None

    def initial_state(self, weights: State) -> State:
        """The weights, and every slot as it is before the first update."""
        state = dict(weights)
        for slot in self.rule.slots:
            state |= {f"optimizer/{slot}/{path}": np.zeros_like(weights[f"model/{path}"]) for path in self.trained}
        return state | {EMA + path: weights[f"model/{path}"].copy() for path in self._averaged(weights)}

    def hyperparameters(self, step: int, lr: float, momentum: float | None = None) -> dict[str, float]:
        """The scalar inputs of the update that follows `step` finished ones."""
        rule = self.rule if momentum is None else self.rule.with_momentum(momentum)
        if rule.slots != self.rule.slots:
            raise ValueError("a cycled momentum needs its slot: build the Update from rule.with_momentum(...)")
        values = rule.scalars(step) | {"lr": lr, "weight_decay": rule.weight_decay}
        # The average starts from the first update's result, as torch's AveragedModel does.
        intake = self.ema_decay and (1 - self.ema_decay if step else 1.0)
        optional = {"clip_norm": self.clip_norm, "clip_value": self.clip_value, "ema_intake": intake}
        values |= {name: value for name, value in optional.items() if value}
        return {f"hyper/{name}": value for name, value in values.items()}

    def graph(self, state: State, dtype: str) -> Graph:
        # The rate is an input, so the trials of a sweep over rates and seeds have one Graph, which is traced once.
        settings = dataclasses.replace(self.rule, lr=0.0), tuple(self.trained.items()), tuple(self.written)
        arrays = tuple((name, array.shape, array.dtype) for name, array in state.items())
        return _traced(*settings, (self.clip_norm, self.clip_value, self.grad_norm, self.ema_decay), arrays, dtype)

    def _averaged(self, state: State) -> list[str]:
        changing = [*self.trained, *self.written] if self.ema_decay else []
        return [path for path in changing if state[f"model/{path}"].dtype.kind == "f"]

    def _record(self, tracer: Tracer, state: State, dtype: str) -> dict[str, Tensor]:
        def declare(name: str, like: np.ndarray) -> Tensor:
            return tracer.declare(name, Tensor(like))

        old = {name: declare(name, value) for name, value in state.items()}
        hyper = {
            name.removeprefix("hyper/"): declare(name, np.array(value, dtype))
            for name, value in self.hyperparameters(0, self.rule.lr).items()
        }
        grads = [declare(f"grad/model/{path}", state[f"model/{path}"]) for path in self.trained]
        # Squared, because a gradient whose square overflows would leave Adam stuck without a sign.
        finite = squared_norm(grads).isfinite() & declare("objective", np.zeros((), dtype)).isfinite()
        reports = {"finite": finite}
        if self.grad_norm:
            norms, reports["grad_norm"] = p_norms(grads, self.grad_norm)
            reports |= {f"grad_norm/{path}": each for path, each in zip(self.trained, norms, strict=True)}

        new = self._descend(old, grads, hyper)
        new |= {f"model/{path}": declare(f"written/model/{path}", state[f"model/{path}"]) for path in self.written}
        for path in self._averaged(state):
            new[EMA + path] = old[EMA + path] + (new[f"model/{path}"] - old[EMA + path]) * hyper["ema_intake"]
        commit = finite & declare("active", np.array(True))
        return {name: where(commit, value, old[name]) for name, value in new.items()} | reports

    def _descend(self, old: dict[str, Tensor], grads: list[Tensor], hyper: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.clip_norm:
            grads = clip_by_norm(grads, hyper["clip_norm"])
        if self.clip_value:
            grads = clip_by_value(grads, hyper["clip_value"])
        shared_decay = hyper["weight_decay"] if self.rule.weight_decay else None
        new = {}
        for (path, group), grad in zip(self.trained.items(), grads, strict=True):
            own = {
                "lr": hyper["lr"] if group.lr_scale is None else hyper["lr"] * group.lr_scale,
                "weight_decay": shared_decay if group.weight_decay is None else group.weight_decay or None,
            }
            slots = {slot: old[f"optimizer/{slot}/{path}"] for slot in self.rule.slots}
            new[f"model/{path}"], slots = self.rule.apply(old[f"model/{path}"], grad, slots, {**hyper, **own})
            new |= {f"optimizer/{slot}/{path}": value for slot, value in slots.items()}
        return new


@functools.lru_cache(8)
def _traced(rule: Rule, trained: Any, written: Sequence[str], options: Any, arrays: Any, dtype: str) -> Graph:
    update, state = Update(rule, dict(trained), written, *options), {name: np.zeros(*like) for name, *like in arrays}
    return trace(lambda tracer: update._record(tracer, state, dtype))
