"""What in a model keeps its own behaviour while the rest trains. It serves mlrun's modules and torch's alike."""

from collections.abc import Iterable
from typing import Any

# Every microbatch of a step starts from the same value of these buffers, and the update takes the mean of what they
# write: BatchNorm's statistics, and the vectors of torch's spectral norms, which depend on the weights alone.
_AVERAGED = ("running_mean", "running_var", "num_batches_tracked", "weight_u", "weight_v", "_u", "_v")


def carried_buffers(written: Iterable[str]) -> tuple[str, ...]:
    """Those of the State names that pass from each microbatch to the next."""
    return tuple(name for name in written if name.removeprefix("model/").rpartition(".")[2] not in _AVERAGED)


def kept_in_eval(model: Any) -> list[Any]:
    """The modules that stay in eval mode: frozen parts and single layers that the model put there as it was built.

    A part in eval mode that has parameters to train is as `from_pretrained` left it, and trains as a whole.
    """
    kept, settled = [], set[int]()
    for _, module in model.named_modules():
        if module.training or id(module) in settled:
            continue
        parts = [part for _, part in module.named_modules()]
        settled.update(map(id, parts))
        if module is not model and (len(parts) == 1 or not any(each.requires_grad for each in module.parameters())):
            kept += [part for part in parts if not part.training]
    return kept


def set_mode(model: Any, training: bool, kept: Iterable[Any]) -> None:
    model.train(training)
    for module in kept:
        module.training = False
