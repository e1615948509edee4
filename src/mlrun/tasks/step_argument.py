"""The `step` argument of a loss, or of a model that computes its own: the number of finished updates."""

import functools
import inspect
from typing import Any

from mlrun.tasks.calling import Loss
from mlrun.training.noise import STEP


def takes_step(model: Any, loss: Loss | None) -> bool:
    """Not if the config has given the argument a value."""
    function = model if loss is None else loss
    if STEP in getattr(function, "keywords", ()):
        return False
    try:
        return STEP in inspect.signature(getattr(function, "forward", function)).parameters
    except (TypeError, ValueError):
        return False


def with_step(model: Any, loss: Loss | None, step: Any) -> tuple[Any, Loss | None]:
    """The two, with the step bound to whichever computes the loss. None is for one that does not take it."""
    if step is None:
        return model, loss
    bound = functools.partial(model if loss is None else loss, **{STEP: step})
    return (bound, None) if loss is None else (model, bound)


def loss_at_start(loss: Loss | None, zero: Any) -> Loss | None:
    """For checks that call a loss without its model."""
    return with_step(None, loss, zero)[1] if takes_step(None, loss) else loss
