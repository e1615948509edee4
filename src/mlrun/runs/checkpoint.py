"""One checkpoint file: safetensors, with the Loop's record and a digest of everything in its metadata."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.graph.digest import digest_arrays
from mlrun.runs.record import FORMAT
from mlrun.runs.tensor_file import arrays_to_bytes, read_arrays

# A single key, because safetensors writes several in a random order.
_KEY = "mlrun"


class DamagedCheckpoint(InputError):
    pass


@dataclass(frozen=True)
class Checkpoint:
    arrays: Arrays
    record: dict[str, Any]  # has `step`, and `best`, which is null or has a `step`

    @property
    def step(self) -> int:
        return self.record["step"]

    @property
    def best_step(self) -> int | None:
        return (self.record["best"] or {}).get("step")

    def encode(self) -> bytes:
        body = {"format": FORMAT, "record": self.record}
        return arrays_to_bytes(self.arrays, {_KEY: _canonical({**body, "digest": _digest(self.arrays, body)})})


def read_checkpoint(path: Path, header_only: bool = False) -> Checkpoint:
    """Reads and verifies a checkpoint. With `header_only` it has no arrays and is not verified."""
    arrays, metadata = read_safetensors(path, header_only)
    try:
        body = json.loads(metadata[_KEY])
        as_written = metadata[_KEY] == _canonical(body)  # a float's last digit can change and still read the same
        digest = body.pop("digest")
        checkpoint = Checkpoint(arrays, body["record"])
        intact = as_written and isinstance(checkpoint.step, int) and isinstance(checkpoint.best_step, int | None)
    except (KeyError, ValueError, TypeError, AttributeError):
        intact = False
    if not intact or (not header_only and digest != _digest(arrays, body)):
        raise DamagedCheckpoint(f"{path} is damaged: its content does not match its checksum.")
    return checkpoint


def read_weights(path: Path) -> Arrays:
    """The arrays of any safetensors file, verified if mlrun wrote it."""
    if _KEY in read_safetensors(path, header_only=True)[1]:
        return read_checkpoint(path).arrays
    return read_safetensors(path)[0]


def read_safetensors(path: Path, header_only: bool = False) -> tuple[Arrays, dict[str, str]]:
    try:
        return read_arrays(path, header_only)
    except FileNotFoundError as error:
        raise DamagedCheckpoint(f"{path} is missing.") from error
    except (OSError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged or unreadable ({error}).") from error


def _canonical(document: Any) -> str:
    return json.dumps(document, sort_keys=True, separators=(",", ":"))


def _digest(arrays: Arrays, body: dict[str, Any]) -> str:
    return hashlib.sha256(_canonical(body).encode() + digest_arrays(arrays)).hexdigest()
