"""What a run folder keeps of a trained model: its config, its code, its weights and a description of its data."""

import contextlib
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.data.dataset import ArraySplit, Dataset, Split
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.run import Run
from mlrun.tasks.kinds import Kind, recorded_kind
from mlrun.tasks.task import Unsupported


@dataclass(frozen=True)
class Saved:
    run: Run
    config: Config
    described: dict[str, Any]  # data.json
    checkpoint: Checkpoint
    which: str  # best or last

    @property
    def preprocessing(self) -> dict[str, Any]:
        return self.described["preprocessing"]

    @property
    def kind(self) -> str:
        return self.preprocessing.get("kind", "arrays")

    @property
    def task_kind(self) -> Kind:
        return recorded_kind(self.run.record.tier, self.run.record.data)

    @property
    def classes(self) -> tuple[Any, ...]:
        return tuple(self.described["classes"])

    @property
    def statistics(self) -> dict[str, Any]:
        """Of the training data: the baseline's `answer`, `class_weights` and the ranges of the `inputs`, if known."""
        try:
            return dict(json.loads(self.run.record.statistics))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{self.run.dir / 'run.json'} is damaged. Restore it from a copy.") from error

    @property
    def ignore_index(self) -> int | None:
        """The target that counts in no score."""
        return getattr(self.config.loss, "ignore_index", None)

    def zeros(self, part: str, rows: int) -> Arrays:
        """A batch's arrays for `x` or `y`."""
        specs = {name: spec for name, spec in self.described["arrays"].items() if name.partition("/")[0] == part}
        return {name: np.zeros((rows, *spec["shape"]), spec["dtype"]) for name, spec in specs.items()}

    def dataset(self, split: Split | None = None) -> Dataset:
        """The run's data as far as the folder describes it, with `split` or else zeros as its training rows."""
        split = split or ArraySplit(self.zeros("x", 1) | self.zeros("y", 1), self.config.dtype)
        decode, task, positive = None, self.described["task"], self.described.get("positive")
        if "std" in self.preprocessing.get("target", ()):
            from mlrun.data.table.preprocessor import Preprocessor

            decode = Preprocessor(self.preprocessing).decode
        return Dataset({"train": split}, task, self.classes, self.preprocessing, decode, positive=positive)

    def require_inputs(self, doing: str) -> None:
        if reason := self.task_kind.cannot_predict:
            raise Unsupported(f"{self.run.id} {reason.format(doing=doing)}")

    @contextlib.contextmanager
    def importing_code(self, prefer_originals: bool = False) -> Iterator[None]:
        """Imports come from the run's code/, even where this process has loaded a module of the same name.

        Data modules often read what lies beside them, so those may prefer the originals while they are unchanged.
        """
        if not self.config.uses_user_code:
            yield
            return
        copy, code = self.run.dir / "code", self.run.record.code
        files, originals = code["files"], [Path(root) for root in code["roots"]]
        unchanged = prefer_originals and all(_same(copy / name, Path(path)) for name, path in files.items())
        packages = {Path(name).parts[0].removesuffix(".py") for name in files} - {"__main__"}
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
        try:
            with importing_from([*originals, copy] if unchanged else [copy, *originals]):
                yield
        finally:
            sys.modules.update(hidden)


def _same(one: Path, other: Path) -> bool:
    try:
        return one.read_bytes() == other.read_bytes()
    except OSError:
        return False
