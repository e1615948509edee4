"""Which settings make two runs' scores measure different things. Each config is a flat map of dotted keys."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# These decide what is predicted and how much each row counts, in the metrics as well as in the loss.
_TARGETS = ("data.target", "data.task", "data.weight", "data.unit", "loss.ignore_index")
_ROWS = (
    "data.name", "data._target_", "data.path", "data.root", "data.sheet", "data.val_path", "data.group_by",
    "data.time_by", "data.rules", "data.val_fraction", "data.folds",
)  # fmt: skip
# With the first set, their product is how many validation rows are scored.
VALIDATION_LIMIT = ("trainer.max_val_batches", "trainer.batch_size")
_TRAINING_ROWS = ("data.path", "data.root")
# Where a model computes its own loss: its class, and the usual names of the arguments that shape that loss.
_LOSS_ARGUMENT = re.compile(
    r"loss|criterion|smoothing|focal|penalty|(class|pos|aux|reg)_?(weight|coef)"
    r"|[._](kl|kld|l1|l2|lambda)([._]|$)|^model\.(_target_|beta|delta|margin|temperature)$"
)


class Differences(NamedTuple):
    """The keys that differ, by what they change."""

    loss: list[str]  # the loss alone, so the metrics still compare
    own_loss: list[str]  # by their names, the loss that the model computes
    targets: list[str]  # every score
    rows: list[str]  # which rows are scored


def differences(configs: Sequence[Mapping[str, Any]], model_has_loss: bool = False) -> Differences:
    keys = dict.fromkeys(key for config in configs for key in config)
    varied = [key for key in keys if len({repr(config.get(key)) for config in configs}) > 1]
    varied = list(dict.fromkeys(re.sub(r"\.\d+(?=\.|$)", "", key) for key in varied))  # a list's items
    if "loss.name" in varied or "loss._target_" in varied:  # whose other keys come and go with it
        varied = [key for key in varied if not key.startswith("loss.") or _conflicts(key, configs)]
    loss = [key for key in varied if key.startswith("loss.") and key not in _TARGETS]
    rows = [key for key in varied if key in _ROWS]
    if all(config.get("data.val_path") for config in configs):
        # The rows are the same, but a table's loss is in units of its training targets' spread.
        tables = any(config.get("data.name") == "table" for config in configs)
        loss += [key for key in rows if key in _TRAINING_ROWS and tables]
        rows = [key for key in rows if key not in (*_TRAINING_ROWS, "data.val_fraction")]
    if any(config.get("trainer.max_val_batches") for config in configs):
        rows += [key for key in varied if key in VALIDATION_LIMIT]
    own_loss = [key for key in varied if model_has_loss and key.startswith("model.") and _LOSS_ARGUMENT.search(key)]
    return Differences(loss, own_loss, [key for key in varied if key in _TARGETS], rows)


def _conflicts(key: str, configs: Sequence[Mapping[str, Any]]) -> bool:
    return key in ("loss.name", "loss._target_") or len({repr(each[key]) for each in configs if key in each}) > 1
