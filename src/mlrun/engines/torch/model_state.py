"""All that training changes on the torch engine, and its conversion to State and back."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from mlrun.engines.torch.arrays import live_entry
from mlrun.engines.torch.callback_state import CallbackState
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.packing import pack, unpack
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.settings import TorchSettings
from mlrun.engines.torch.trainer import make_callbacks
from mlrun.graph import State, UpdateProgram
from mlrun.runs.lazy import Shard
from mlrun.training.loop import ScoringInterrupted
from mlrun.training.loss_scale import LossScale


class ModelState:
    """One rank's live model, optimizer, loss scale and callbacks. It is the base of the Session that trains them."""

    optimizer: Optimizer

    def __init__(
        self,
        engine: TorchSettings,
        program: UpdateProgram,
        network: Network,
        state: State,
        device: torch.device,
        make_optimizer: Callable[..., Optimizer] = Optimizer,
    ) -> None:
        network.place(device, engine)
        self.engine, self._program, self.network, self.device = engine, program, network, device
        self._make_optimizer = make_optimizer
        self.callback_state = CallbackState(make_callbacks(engine), network.module, device)
        self.load(state)

    def state(self) -> State:
        """A copy of the State, with this rank's attributes and shards. It waits for no other rank."""
        return {name: _copied(each) for name, each in self._state([self.network.attributes.changes()], []).items()}

    def checkpoint(self) -> State:
        """The State as it is to be saved at once, with every rank's attributes and callbacks. All ranks call it.

        Rank 0 gets it. The other ranks of its group get their shards.
        """
        ranks = RANKS.get()
        self.optimizer.restore()  # on every rank, before rank 0 replaces the file that it would be read from
        changes = self.network.attributes.changes(), self.callback_state.changes()
        attributes, callback_states = zip(*ranks.gather(changes), strict=True)
        if not ranks.rank:
            self.callback_state.say_unsaved()
        elif self.engine.shards == 1:
            return {}
        state = self._state(list(attributes), list(callback_states))
        if not ranks.rank:
            return state
        return {
            name: each for name, each in state.items() if isinstance(each, Shard) and ranks.rank < self.engine.shards
        }

    def load(self, state: State) -> None:
        """The weights are written over, and the optimizer's state is read when it is first needed."""
        self.loaded: State | None = state  # until training has changed it
        if hasattr(self, "optimizer"):
            with self.optimizer.lock:
                del self.optimizer
        rank, part = RANKS.get().rank, functools.partial(unpack, state, device=self.device)
        attributes = part("attributes") or [None]
        self.network.attributes.restore(attributes[rank % len(attributes)], self.device)
        self.network.load(state)
        self.optimizer = self._make_optimizer(self._program, self.network, state)
        self._scale = LossScale(**part("loss_scale") or {}) if self.engine.precision == "16-mixed" else None
        self._load_state_dicts(state)
        if states := part("callback_states"):
            self.callback_state.loaded = states[rank % len(states)]

    @contextlib.contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        """Surrounds a validation. One that a signal ends is run again on resume, and so must leave no trace."""
        attributes, before = self.network.attributes.changes(), pack(self._state_dicts())
        try:
            yield
        except ScoringInterrupted:
            self.network.attributes.restore(attributes, self.device)
            self._load_state_dicts(before)
            raise

    @contextlib.contextmanager
    def attributes_kept(self) -> Iterator[None]:
        """Surrounds a pass through the model that is to leave no trace."""
        attributes = self.network.attributes.changes()
        yield
        self.network.attributes.restore(attributes, self.device)

    def _state(self, attributes: list[Any], callback_states: list[Any]) -> State:
        """Its tensors are read when it is saved. Both lists have an item for each rank."""
        parts = {
            "loss_scale": self._scale and dataclasses.asdict(self._scale),
            "own": self.optimizer.state_dict(),
            **self._state_dicts(),
            "attributes": attributes if any(attributes) else None,
            "callback_states": callback_states if any(callback_states) else None,
        }
        weights = {name: live_entry(tensor) for name, tensor in self.network.tensors().items()}
        return weights | self.optimizer.entries() | pack({name: part for name, part in parts.items() if part})

    def _state_dicts(self) -> dict[str, Any]:
        extra = {path: module.get_extra_state() for path, module in self._with_extra_state()}
        return {"callbacks": self.callback_state.state_dicts(), "extra": extra}

    def _load_state_dicts(self, state: State) -> None:
        self.callback_state.load_state_dicts(unpack(state, "callbacks", self.device) or {})
        extra = unpack(state, "extra", self.device) or {}
        for path, module in self._with_extra_state():
            if path in extra:
                module.set_extra_state(extra[path])

    def _with_extra_state(self) -> list[tuple[str, torch.nn.Module]]:
        stock, modules = torch.nn.Module.get_extra_state, self.network.module.named_modules()
        return [(path, each) for path, each in modules if type(each).get_extra_state is not stock]


def _copied(entry: Any) -> Any:
    if isinstance(entry, Shard):
        return dataclasses.replace(entry, local=_copied(entry.local))
    return np.array(entry, order="C")
