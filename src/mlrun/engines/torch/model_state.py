"""All that training changes on the torch engine, and its conversion to State and back."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from mlrun.engines.torch.arrays import Entry, copied_entry, live_entry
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
        self, engine: TorchSettings, program: UpdateProgram, network: Network, state: State, device: torch.device
    ) -> None:
        self.engine, self._program, self.network, self.device = engine, program, network, device
        self.callback_state = CallbackState(make_callbacks(engine), network.module, device)
        self.load(state)

    def state(self) -> State:
        """A copy of the State, with this rank's attributes and shards. It waits for no other rank."""
        return self._state([self._attributes()], [], copied_entry, copied_entry)

    def checkpoint(self) -> State:
        """The State as it is to be saved at once, with every rank's attributes and callbacks. All ranks call it.

        Rank 0 gets it. The other ranks of its group get their shards.
        """
        ranks = RANKS.get()
        self.optimizer.restore()  # on every rank, before rank 0 replaces the file that it would be read from
        attributes, callback_states = zip(
            *ranks.gather((self._attributes(), self.callback_state.changes())), strict=True
        )
        if not ranks.rank:
            self.callback_state.say_unsaved()
        elif self.engine.shards == 1:
            return {}
        slot_entry = functools.partial(live_entry, lock=self.optimizer.lock)
        state = self._state(list(attributes), list(callback_states), live_entry, slot_entry)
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
        self._restore_attributes(attributes[rank % len(attributes)])
        self.network.load(state)
        self.optimizer = self._make_optimizer(state)
        self._scale = LossScale(**part("loss_scale") or {}) if self.engine.precision == "16-mixed" else None
        self._load_state_dicts(state)
        if states := part("callback_states"):
            self.callback_state.load(states[rank % len(states)])

    @contextlib.contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        """Surrounds a validation. One that a signal ends is run again on resume, and so must leave no trace."""
        attributes, before = self._attributes(), pack(self._state_dicts())
        try:
            yield
        except ScoringInterrupted:
            self._restore_attributes(attributes)
            self._load_state_dicts(before)
            raise

    @contextlib.contextmanager
    def attributes_kept(self) -> Iterator[None]:
        """Surrounds a pass through the model that is to leave no trace."""
        attributes = self._attributes()
        yield
        self._restore_attributes(attributes)

    def _state(
        self, attributes: list[Any], callback_states: list[Any], weight_entry: Entry, slot_entry: Entry
    ) -> State:
        """Both lists have an item for each rank."""
        parts = {
            "loss_scale": self._scale and dataclasses.asdict(self._scale),
            "own": self.optimizer.state_dict(slot_entry),
            **self._state_dicts(),
            "attributes": attributes if any(attributes) else None,
            "callback_states": callback_states if any(callback_states) else None,
        }
        weights = {name: weight_entry(tensor) for name, tensor in self.network.tensors().items()}
        return weights | self.optimizer.entries(slot_entry) | pack({name: part for name, part in parts.items() if part})

    def _state_dicts(self) -> dict[str, Any]:
        return {"callbacks": self.callback_state.state_dicts(), "extra": self._extra_state()}

    def _load_state_dicts(self, state: State) -> None:
        self.callback_state.load_state_dicts(unpack(state, "callbacks", self.device) or {})
        self._load_extra_state(unpack(state, "extra", self.device) or {})

    # A torch module overrides the rest, which a Graph has no use for.

    def _make_optimizer(self, state: State) -> Optimizer:
        return Optimizer(self._program, self.network, state, self.device)

    def _attributes(self) -> Any:
        """What the model has changed in its plain attributes, on this rank."""

    def _restore_attributes(self, changes: Any) -> None:
        pass

    def _extra_state(self) -> dict[str, Any]:
        return {}

    def _load_extra_state(self, saved: dict[str, Any]) -> None:
        pass
