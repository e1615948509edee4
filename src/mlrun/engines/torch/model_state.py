"""All that training changes on the torch engine, and its conversion to State and back."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from mlrun.engines.torch.arrays import load_weights, to_numpy
from mlrun.engines.torch.callback_state import CallbackState
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.engines.torch.packing import pack, unpack
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.settings import TorchSettings
from mlrun.engines.torch.trainer import make_callbacks
from mlrun.graph import State, UpdateProgram
from mlrun.training.loop import ScoringInterrupted
from mlrun.training.loss_scale import LossScale


class ModelState:
    """One rank's live model, optimizer, loss scale and callbacks. It is the base of the Session that trains them."""

    def __init__(
        self, engine: TorchSettings, program: UpdateProgram, network: Network, state: State, device: torch.device
    ) -> None:
        self.engine, self._program, self.network, self.device = engine, program, network, device
        self.callback_state = CallbackState(make_callbacks(engine), network.module, device)
        self.load(state)

    def state(self) -> State:
        """The State with this rank's attributes. It waits for no other rank."""
        return self._state([self._attributes()], [])

    def checkpoint(self) -> State:
        """The State with every rank's attributes and callbacks. All ranks call it, and only rank 0 gets it."""
        ranks = RANKS.get()
        attributes, callback_states = zip(
            *ranks.gather((self._attributes(), self.callback_state.changes())), strict=True
        )
        if ranks.rank:
            return {}
        self.callback_state.say_unsaved()
        return self._state(list(attributes), list(callback_states))

    def load(self, state: State) -> None:
        saved, rank = unpack(state), RANKS.get().rank
        attributes = saved.get("attributes", [None])
        self._restore_attributes(attributes[rank % len(attributes)])
        load_weights(self.network.tensors(), state, getattr(torch, self._program.dtype))
        self.optimizer = self._make_optimizer(state, saved.get("own"))
        self._scale = LossScale(**saved.get("loss_scale", {})) if self.engine.precision == "16-mixed" else None
        self._load_state_dicts(saved)
        if states := saved.get("callback_states"):
            self.callback_state.load(states[rank % len(states)])

    @contextlib.contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        """Surrounds a validation. One that a signal ends is run again on resume, and so must leave no trace."""
        attributes, before = self._attributes(), pack(self._state_dicts())
        try:
            yield
        except ScoringInterrupted:
            self._restore_attributes(attributes)
            self._load_state_dicts(unpack(before))
            raise

    def _state(self, attributes: list[Any], callback_states: list[Any]) -> State:
        """Both lists have an item for each rank."""
        parts = {
            "loss_scale": self._scale and dataclasses.asdict(self._scale),
            "own": self.optimizer.state_dict(),
            **self._state_dicts(),
            "attributes": attributes if any(attributes) else None,
            "callback_states": callback_states if any(callback_states) else None,
        }
        weights = {name: to_numpy(tensor) for name, tensor in self.network.tensors().items()}
        return weights | self.optimizer.arrays() | pack({name: part for name, part in parts.items() if part})

    def _state_dicts(self) -> dict[str, Any]:
        return {"callbacks": self.callback_state.state_dicts(), "extra": self._extra_state()}

    def _load_state_dicts(self, saved: dict[str, Any]) -> None:
        self.callback_state.load_state_dicts(saved.get("callbacks", {}))
        self._load_extra_state(saved.get("extra", {}))

    # A torch module overrides the rest, which a Graph has no use for.

    def _make_optimizer(self, state: State, state_dict: Any) -> Optimizer:
        return Optimizer(self._program, self.network, state, self.device)

    def _attributes(self) -> Any:
        """What the model has changed in its plain attributes, on this rank."""

    def _restore_attributes(self, changes: Any) -> None:
        pass

    def _extra_state(self) -> dict[str, Any]:
        return {}

    def _load_extra_state(self, saved: dict[str, Any]) -> None:
        pass
