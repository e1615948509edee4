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
from mlrun.optim.rules import Group, Hyper, Rule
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
    # Whether parameters may miss updates. The Graph then takes `used` and `each/<scalar>`, with a value for each.
    uneven: bool = False

    def initial_state(self, weights: State) -> State:
        """The weights, and every slot as it is before the first update."""
        state = dict(weights)
        for slot in self.rule.slots:
            state |= {
                f"optimizer/{slot}/{path}": np.zeros_like(_widened(weights[f"model/{path}"])) for path in self.trained
            }
        return state | {EMA + path: _widened(weights[f"model/{path}"]).copy() for path in self._averaged(weights)}

    def hyperparameters(self, step: int, lr: float, momentum: float | None = None) -> dict[str, float]:
        """The scalar inputs of the update that follows `step` finished ones."""
        values = self.rule_scalars(step, momentum) | {"lr": lr, "weight_decay": self.rule.weight_decay}
        # The average starts from the first update's result, as torch's AveragedModel does.
        intake = self.ema_decay and (1 - self.ema_decay if step else 1.0)
        optional = {"clip_norm": self.clip_norm, "clip_value": self.clip_value, "ema_intake": intake}
        values |= {name: value for name, value in optional.items() if value}
        return {f"hyper/{name}": value for name, value in values.items()}

    def rule_scalars(self, step: int, momentum: float | None = None) -> dict[str, float]:
        rule = self.rule if momentum is None else self.rule.with_momentum(momentum)
        if rule.slots != self.rule.slots:
            raise ValueError("a cycled momentum needs its slot: build the Update from rule.with_momentum(...)")
        return rule.scalars(step)

    def graph(self, state: State, dtype: str) -> Graph:
        # The rate is an input, so the trials of a sweep over rates and seeds have one Graph, which is traced once.
        settings = dataclasses.replace(self.rule, lr=0.0), tuple(self.trained.items()), tuple(self.written)
        arrays = tuple((name, *_working(array)) for name, array in state.items())
        options = self.clip_norm, self.clip_value, self.grad_norm, self.ema_decay, self.uneven
        return _traced(*settings, options, arrays, dtype)

    def _averaged(self, state: State) -> list[str]:
        changing = [*self.trained, *self.written] if self.ema_decay else []
        return [path for path in changing if state[f"model/{path}"].dtype.kind not in "iub"]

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

        commit = finite & declare("active", np.array(True))
        commits = [commit] * len(grads)
        hypers: list[Hyper] = [hyper] * len(grads)
        if self.uneven:
            used = declare("used", np.ones(len(grads), bool))
            each = {name: declare(f"each/{name}", np.ones(len(grads), dtype)) for name in self.rule_scalars(0)}
            commits = [commit & used[place] for place in range(len(grads))]
            hypers = [hyper | {name: row[place] for name, row in each.items()} for place in range(len(grads))]
        changes = self._descend(old, self._clipped(grads, hyper), hypers)
        new = {name: value for change in changes for name, value in change.items()}
        kept = {
            name: where(flag, value, old[name])
            for change, flag in zip(changes, commits, strict=True)
            for name, value in change.items()
        }
        rest = {f"model/{path}": declare(f"written/model/{path}", state[f"model/{path}"]) for path in self.written}
        # An average follows a parameter also in a step that leaves it alone.
        new = (kept if self.uneven else new) | rest
        for path in self._averaged(state):
            rest[EMA + path] = old[EMA + path] + (new[f"model/{path}"] - old[EMA + path]) * hyper["ema_intake"]
        return kept | {name: where(commit, value, old[name]) for name, value in rest.items()} | reports

    def _clipped(self, grads: list[Tensor], hyper: Hyper) -> list[Tensor]:
        if self.clip_norm:
            grads = clip_by_norm(grads, hyper["clip_norm"])
        return clip_by_value(grads, hyper["clip_value"]) if self.clip_value else grads

    def _descend(self, old: dict[str, Tensor], grads: list[Tensor], hypers: list[Hyper]) -> list[dict[str, Tensor]]:
        """The new weight and slots of each parameter."""
        changes = []
        for (path, group), grad, hyper in zip(self.trained.items(), grads, hypers, strict=True):
            shared_decay = hyper["weight_decay"] if self.rule.weight_decay else None
            own = {
                "lr": hyper["lr"] if group.lr_scale is None else hyper["lr"] * group.lr_scale,
                "weight_decay": shared_decay if group.weight_decay is None else group.weight_decay or None,
            }
            slots = {slot: old[f"optimizer/{slot}/{path}"] for slot in self.rule.slots}
            weight, slots = self.rule.apply(old[f"model/{path}"], grad, slots, {**hyper, **own})
            changes.append({f"model/{path}": weight} | {f"optimizer/{slot}/{path}": slots[slot] for slot in slots})
        return changes


def is_half(array: np.ndarray) -> bool:
    return array.itemsize == 2 and array.dtype.kind not in "iu"


def _widened(array: np.ndarray) -> np.ndarray:
    """Running means of a half-precision weight are kept in float32, where small changes are not rounded away."""
    return array.astype(np.float32) if is_half(array) else array


def _working(array: np.ndarray) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype in which the Graph sees an array: halves as float32, and complex numbers as pairs."""
    if array.dtype.kind == "c":
        return (*array.shape, 2), array.real.dtype
    return array.shape, np.dtype(np.float32) if is_half(array) else array.dtype


@functools.lru_cache(8)
def _traced(rule: Rule, trained: Any, written: Sequence[str], options: Any, arrays: Any, dtype: str) -> Graph:
    update, state = Update(rule, dict(trained), written, *options), {name: np.zeros(*like) for name, *like in arrays}
    return trace(lambda tracer: update._record(tracer, state, dtype))
