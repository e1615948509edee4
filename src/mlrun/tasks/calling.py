"""How mlrun calls a model and its loss. It serves mlrun's modules and torch's alike."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from mlrun.data.dataset import flatten
from mlrun.models.tabular.network import Ensemble
from mlrun.settings import SettingError
from mlrun.training.members import mean_loss
from mlrun.training.terms import apply_loss, split_own_loss

Loss = Callable[[Any, Any], Any]


def call_model(
    model: Any, loss: Loss | None, x: Any, y: Any, mode: str, around_loss: AbstractContextManager[Any]
) -> tuple[Any, Any]:
    """The loss terms and the output. Without a `loss`, the model is also given `y`, and computes the loss itself."""
    if loss is not None and mode == "train" and isinstance(model, Ensemble):
        outputs = model.by_member(x)
        with around_loss:
            return mean_loss(loss, outputs, y), model.mean(outputs)
    if loss is not None:
        output = model(**x) if isinstance(x, dict) else model(x)
        with around_loss:
            return {} if mode == "predict" else apply_loss(loss, output, y), output
    given = () if y is None else (y,)
    try:
        with around_loss:
            returned = model(*given, **x) if isinstance(x, dict) else model(x, *given)
    except TypeError as error:
        if given and isinstance(x, dict) and any(f"multiple values for argument '{name}'" in str(error) for name in x):
            raise SettingError(
                "loss",
                "is model, which gives y to the model as its first argument, but that is one of its inputs. For "
                "(x, y) samples, remove `loss: model`. Set it where each is one dict that holds its `labels`.",
            ) from error
        raise
    # A model whose labels are optional may return bare logits without them.
    return ({}, returned) if mode == "predict" and getattr(returned, "ndim", 0) > 1 else split_own_loss(returned)


def predictions(output: Any, tensor_type: type[Any], rows: int) -> dict[str, Any]:
    """The tensors in a model's output that have a row for each example, as `prediction` or `prediction/<key>`."""
    named = flatten("prediction", tuple(output) if isinstance(output, list) else output)
    return {name: each for name, each in named.items() if isinstance(each, tensor_type) and each.shape[:1] == (rows,)}
