"""One whole update (clipping, the rule by parameter group, averaged weights, the finite guard) as a Graph."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from mlrun.autograd import Tensor, where
from mlrun.autograd.shapes import ShapeTracer, stand_in
from mlrun.autograd.tracing import Tracer, trace
from mlrun.graph import Graph, State
from mlrun.optim.checks import is_shipped
from mlrun.optim.dtypes import widened, working_form
from mlrun.optim.gradients import clip_by_norm, clip_by_value, p_norms, squared_norm
from mlrun.optim.rules import Group, Hyper, Rule, initial_slots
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

    @functools.cached_property
    def rules(self) -> dict[str, Rule]:
        """Each rule, by the prefix of its hyperparameters: none for the run's own, then `1.`, `2.` and so on."""
        distinct: list[Rule] = []
        for rule in (self.rule, *map(self.rule_of, self.trained)):
            distinct += [] if rule in distinct else [rule]
        return {f"{number}." if number else "": rule for number, rule in enumerate(distinct)}

    def rule_of(self, path: str) -> Rule:
        return self.trained[path].optimizer or self.rule

    def prefix_of(self, path: str) -> str:
        return next(prefix for prefix, rule in self.rules.items() if rule == self.rule_of(path))

    def initial_state(self, weights: State) -> State:
        """The weights, and every slot as it is before the first update. No array is copied without need."""
        by_slot: dict[str, State] = {}
        for path in self.trained:
            for slot, array in initial_slots(self.rule_of(path), weights[f"model/{path}"]).items():
                by_slot.setdefault(slot, {})[self._state_name(slot, path)] = array
        state = weights | {name: array for arrays in by_slot.values() for name, array in arrays.items()}
        return state | {EMA + path: widened(state[self._evaluated(path)]) for path in self._averaged(weights)}

    def hyperparameters(self, step: int, lr: float, momentum: float | None = None) -> dict[str, float]:
        """The scalar inputs of the update that follows `step` finished ones."""
        values = self.rule_scalars(step, momentum) | {"lr": lr}
        for prefix, rule in self.rules.items():
            values[f"{prefix}weight_decay"] = rule.weight_decay
            if prefix:  # a ratio, so that whatever sets the rate moves all the rules
                values[f"{prefix}lr_ratio"] = rule.lr / self.rule.lr if self.rule.lr else 1.0
        # The average starts from the first update's result, as torch's AveragedModel does.
        intake = self.ema_decay and (1 - self.ema_decay if step else 1.0)
        optional = {"clip_norm": self.clip_norm, "clip_value": self.clip_value, "ema_intake": intake}
        values |= {name: value for name, value in optional.items() if value}
        return {f"hyper/{name}": value for name, value in values.items()}

    def hyperparameters_over(self, steps: range, rates: Sequence[tuple[float, float | None]]) -> dict[str, np.ndarray]:
        """`hyperparameters` of each step, given its rate and momentum, as a vector of each."""
        if steps.start == 0 or rates[0][1] is not None:
            return _columns([self.hyperparameters(step, *rate) for step, rate in zip(steps, rates, strict=True)])
        # Nothing else changes after the first step, and a compiled step takes less time than all of them would.
        changing = {"hyper/lr": np.array([lr for lr, _ in rates])}
        for prefix, rule in self.rules.items():
            changing |= _columns([rule.scalars(step) for step in steps], f"hyper/{prefix}")
        values = self.hyperparameters(steps.start, rates[0][0]).items()
        return {name: changing[name] if name in changing else np.full(len(steps), value) for name, value in values}

    def rule_scalars(self, step: int, momentum: float | None = None) -> dict[str, float]:
        values: dict[str, float] = {}
        for prefix, given in self.rules.items():
            rule = given if momentum is None else given.with_momentum(momentum)
            if rule is not given and rule.slots != given.slots:
                raise ValueError("a cycled momentum needs its slot: build the Update from rule.with_momentum(...)")
            values |= {prefix + name: value for name, value in rule.scalars(step).items()}
        return values

    def graph(self, state: State, dtype: str) -> Graph:
        """It reads only the shapes and dtypes of the State."""
        # Rates are inputs, so the trials of a sweep over rates and seeds have one Graph, which is traced once.
        # Each rule's number stands in for its rate, since two may differ in nothing else. A user's may read its own.
        blank = {
            prefix: dataclasses.replace(rule, lr=float(number), groups=()) if is_shipped(rule) else rule
            for number, (prefix, rule) in enumerate(self.rules.items(), 1)
        }
        trained = tuple(
            (path, dataclasses.replace(group, optimizer=blank[self.prefix_of(path)]) if group.optimizer else group)
            for path, group in self.trained.items()
        )
        arrays = tuple((name, *working_form(array)) for name, array in state.items())
        options = self.clip_norm, self.clip_value, self.grad_norm, self.ema_decay, self.uneven
        return _traced(blank[""], trained, tuple(self.written), options, arrays, dtype)

    def _state_name(self, slot: str, path: str) -> str:
        """Whatever is scored goes by one name, so that a checkpoint can be used without its rule."""
        is_scored = slot == self.rule_of(path).evaluated and not self.ema_decay
        return EMA + path if is_scored else f"optimizer/{slot}/{path}"

    def _evaluated(self, path: str) -> str:
        """The State name of what would be scored if there were no `ema_decay`."""
        slot = self.rule_of(path).evaluated if path in self.trained else None
        return self._state_name(slot, path) if slot else f"model/{path}"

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
        new = old | (kept if self.uneven else new) | rest
        for path in self._averaged(state):
            rest[EMA + path] = old[EMA + path] + (new[self._evaluated(path)] - old[EMA + path]) * hyper["ema_intake"]
        return kept | {name: where(commit, value, old[name]) for name, value in rest.items()} | reports

    def _clipped(self, grads: list[Tensor], hyper: Hyper) -> list[Tensor]:
        if self.clip_norm:
            grads = clip_by_norm(grads, hyper["clip_norm"])
        return clip_by_value(grads, hyper["clip_value"]) if self.clip_value else grads

    def _descend(self, old: dict[str, Tensor], grads: list[Tensor], hypers: list[Hyper]) -> list[dict[str, Tensor]]:
        """The new weight and slots of each parameter."""
        names: dict[str, dict[str, str]] = {path: {} for path in self.trained}  # State names, by path and slot
        for name in (name for name in old if name.startswith("optimizer/")):
            _, slot, path = name.split("/", 2)
            if not name.startswith(EMA):
                names[path][slot] = name
        changes = []
        for path, grad, hyper in zip(self.trained, grads, hypers, strict=True):
            rule, own = self.rule_of(path), names[path]
            if rule.evaluated:
                own[rule.evaluated] = self._evaluated(path)
            slots = {slot: old[name] for slot, name in own.items()}
            weight, new = rule.apply(old[f"model/{path}"], grad, dict(slots), self._hyper_of(path, hyper))
            changed = {own[slot]: value for slot, value in new.items() if value is not slots[slot]}
            changes.append({f"model/{path}": weight} | changed)
        return changes

    def _hyper_of(self, path: str, hyper: Hyper) -> Hyper:
        """What one parameter's rule sees."""
        group, prefix = self.trained[path], self.prefix_of(path)
        own = {name.removeprefix(prefix): value for name, value in hyper.items() if name.startswith(prefix)}
        lr = hyper["lr"] * own["lr_ratio"] if prefix else hyper["lr"]
        shared_decay = own["weight_decay"] if self.rule_of(path).weight_decay else None
        return own | {
            "lr": lr if group.lr_scale is None else lr * group.lr_scale,
            "weight_decay": shared_decay if group.weight_decay is None else group.weight_decay or None,
        }


@functools.lru_cache(8)
def _traced(rule: Rule, trained: Any, written: Sequence[str], options: Any, arrays: Any, dtype: str) -> Graph:
    update, state = Update(rule, dict(trained), written, *options), {name: stand_in(*like) for name, *like in arrays}
    return trace(lambda tracer: update._record(tracer, state, dtype), ShapeTracer())


def _columns(rows: Sequence[Mapping[str, float]], prefix: str = "") -> dict[str, np.ndarray]:
    return {prefix + name: np.array([row[name] for row in rows], float) for name in rows[0]}
