"""`mlrun init`: a small project that trains as it is."""

import os
from pathlib import Path

from mlrun.errors import InputError
from mlrun.outputs.overwriting import owning_run

_CONFIG = """\
# Train:        mlrun train conf=config.yaml
# Change a key: mlrun train conf=config.yaml model.width=128 optimizer.lr=1e-3
# Every key:    mlrun config conf=config.yaml

data: digits  # comes with mlrun. For a table of your own:
# data: {name: table, path: my_data.csv, target: my_label}

model:
  _target_: model.Net  # the class Net in model.py; the keys below are its arguments
  input_shape: ${data:input_shape}
  num_outputs: ${data:num_outputs}
  width: 64
  dropout: 0.1

optimizer: {name: adamw, lr: 1e-2}
scheduler: cosine
trainer: {epochs: 10, batch_size: 32}
"""

_MODEL = '''\
"""Your model. An mlrun.nn.Module runs on every engine; a torch.nn.Module or a LightningModule works here too."""

import math

from mlrun import nn


class Net(nn.Module):
    def __init__(self, input_shape, num_outputs, width=64, dropout=0.1):
        super().__init__()
        self.hidden = nn.Linear(math.prod(input_shape), width)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(width, num_outputs)

    def forward(self, x):
        x = x.reshape(x.shape[0], -1)
        return self.head(self.dropout(self.hidden(x).relu()))
'''

FILES = {"config.yaml": _CONFIG, "model.py": _MODEL, ".gitignore": "runs/\n__pycache__/\nreport.html\n"}


def start_project(folder: Path) -> dict[str, list[str]]:
    """The names of the files that were `created`, and of those that were there and are `kept`."""
    if run := owning_run(Path(os.path.realpath(folder), "config.yaml")):
        raise InputError(f"{folder} holds files that {run.name} keeps. Name a new folder.")
    kept = [name for name in FILES if os.path.lexists(folder / name)]
    try:
        # The config and the model only work as a pair.
        for name in kept:
            if name != ".gitignore" and len(set(kept) - {".gitignore"}) == 1 and not _is_ours(folder / name):
                raise InputError(f"{folder / name} exists, and init overwrites nothing. Name a new folder.")
        folder.mkdir(parents=True, exist_ok=True)
        created = [name for name in FILES if name not in kept]
        for name in created:
            with (folder / name).open("x", encoding="utf-8") as file:
                file.write(FILES[name])
    except OSError as error:
        raise InputError(f"Cannot start a project in {folder}: {error.strerror}. Name another folder.") from error
    return {"created": created, "kept": kept}


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes() == FILES[path.name].encode()
