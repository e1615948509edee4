"""What a checkpoint keeps of the callbacks of a portable or torch model."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mlrun.engines.torch.attributes import Attributes, say_unsaved
from mlrun.engines.torch.callback_log import CallbackLog
from mlrun.engines.torch.trainer import PACKAGES, package_of
from mlrun.training.loop import ScoringInterrupted


def users_callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By name. Lightning's own keep what matters in their `state_dict`, and clock readings beside it."""
    named: dict[str, Any] = {}
    for callback in callbacks:
        if not type(callback).__module__.startswith((*PACKAGES, "mlrun.")):
            name = type(callback).__name__
            named[f"{name}#{len(named)}" if name in named else name] = callback
    return named


def defines_hook(instance: Any, hook: str) -> bool:
    return not getattr(type(instance), hook).__module__.startswith(PACKAGES)


def is_trainers(value: Any) -> bool:
    """Whether this is the Trainer or a part of it, which a resume makes anew."""
    homes = [base.__module__ for base in type(value).__mro__]
    parts = tuple(f"{package}.{part}" for package in PACKAGES for part in ("trainer", "loggers", "core.optimizer"))
    return homes[0].startswith("mlrun.") or any(home.startswith(parts) for home in homes)


class CallbackState:
    """One rank's callbacks, with their plain attributes and the sums of what they have logged in this epoch."""

    def __init__(self, callbacks: Sequence[Any], model: torch.nn.Module, device: torch.device) -> None:
        def skip(owner: Any, name: str, value: Any) -> bool:
            attached = name in ("log", "log_dict") and package_of(owner) is not None
            return owner is model or attached or is_trainers(value)

        self.callbacks, self.log = list(callbacks), CallbackLog()
        self.should_stop = False  # a callback's request to stop, while it waits for a validation
        self.loaded: dict[str, Any] | None = None  # a checkpoint's `changes`
        self._model, self._device = model, device
        watched = users_callbacks(callbacks)
        # The model is there so that a callback's references to its parts are known as such.
        self.attributes = Attributes({"model": model, **watched} if watched else {}, skip)
        hooks = ("on_validation_start", "on_validation_epoch_start")
        self._may_swap_weights = any(defines_hook(each, hook) for each in watched.values() for hook in hooks)
        self._named: set[str] = set()

    def state_dicts(self) -> dict[str, Any]:
        return {each.state_key: saved for each in self.callbacks if (saved := each.state_dict())}

    def load_state_dicts(self, state_dicts: dict[str, Any]) -> None:
        for callback in self.callbacks:
            if saved := state_dicts.get(callback.state_key):
                callback.load_state_dict(saved)

    def changes(self) -> dict[str, Any] | None:
        parts = {"attributes": self.attributes.changes(), "log": self.log.saved(), "should_stop": self.should_stop}
        return {name: part for name, part in parts.items() if part} or None

    def restore_loaded(self) -> None:
        """This must wait until the hooks that start a fit have built their objects."""
        if self.loaded:
            self._restore(self.loaded)
        self.loaded = None

    def say_unsaved(self) -> None:
        unsaved = set(self.attributes.unsaved()) - self._named
        say_unsaved(unsaved)
        self._named |= unsaved

    @contextlib.contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        """Around a validation, for which a callback may put an average in the place of the weights."""
        before, tensors = self.changes(), [*self._model.parameters(), *self._model.buffers()]
        weights = [(each, each.detach().clone()) for each in tensors if self._may_swap_weights]
        try:
            yield
        except ScoringInterrupted:
            for tensor, values in weights:
                tensor.data = values
            self._restore(before or {})
            raise

    def _restore(self, changes: dict[str, Any]) -> None:
        self.attributes.restore(changes.get("attributes"), self._device)
        self.log.restore(changes.get("log", {}))
        self.should_stop = changes.get("should_stop", False)
