"""Setting rows aside for validation: a fraction of them or one fold; at random, by group or by time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal

import numpy as np

from mlrun.data.dataset import ArraySplit, DataRequest, Dataset, rarer_class
from mlrun.data.equal_rows import copies_in_arrays
from mlrun.data.keys import stream
from mlrun.data.listing import shown, some
from mlrun.settings import FilePath, Fraction, Index, Range, Seed, SettingError

log = logging.getLogger(__name__)

AUTO: Final = "auto"
RULES = 2  # by which data is read, split and scaled. A run keeps to those that it began with.
_MANY_GROUPS = 20_000  # above this, their sizes even out without being weighed one by one
Division = tuple[np.ndarray, np.ndarray]  # the numbers of the training rows, and of the validation rows


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The `data` section. The split follows from `split_seed` alone, so the model's seed does not move it."""

    name: ClassVar[str]
    default_val_fraction: ClassVar[float] = 0.0
    val_fraction: Fraction | None = None
    """The share of the training rows that is held out for validation, or 0 for none. By default 0.2, or 0.1 for `text`,
    `mnist` and `fashion_mnist`."""
    folds: Annotated[int, Range(at_least=2)] | None = None
    """Cuts the training rows into this many parts, and holds out one of them."""
    fold: Index = 0
    """Which of those parts, counting from 0. A sweep without it runs them all."""
    split_seed: Seed = 0
    """Chooses the validation rows. The run's `seed` never moves them."""
    positive: str | None = None
    """Of two classes, the one that `f1`, `precision`, `recall` and `average_precision` are about. By default, the
    rarer."""

    def __post_init__(self) -> None:
        if self.folds and self.val_fraction is not None:
            raise SettingError("folds", "and data.val_fraction both choose the validation rows. Set one to null.")
        if self.fold >= (self.folds or 1):
            raise SettingError("fold", f"is {self.fold}, which needs data.folds above that: folds count from 0.")

    def load(self, wanted: DataRequest) -> Dataset:
        raise NotImplementedError

    def positive_class(self, classes: Sequence[Any], y: np.ndarray | None = None) -> int | None:
        """Of two classes, the one that `positive` names, or else the rarer in `y`.

        `y` includes the rows that are held out, so that every fold has the same answer.
        """
        if self.positive is None:
            return rarer_class(y) if len(classes) == 2 and y is not None else None
        if len(classes) != 2:
            has = f"{len(classes):,}" if classes else "no"
            raise SettingError("data.positive", f"is for two classes, and this data has {has} classes. Remove it.")
        for spelling in (str, lambda label: str(label).casefold().removesuffix(".0")):
            labels = [spelling(label) for label in classes]
            if spelling(self.positive) in labels:
                return labels.index(spelling(self.positive))
        raise SettingError(
            "data.positive", f"is {shown(self.positive)}, which is none of the classes: {some(classes)}."
        )

    def hold_out(self, splits: dict[str, ArraySplit], stratify: bool) -> dict[str, ArraySplit]:
        """The splits, with validation rows taken from `train` unless the data has its own."""
        if not self.holds_out("val" in splits):
            return splits
        train = splits["train"]
        kept, held = self._divide_split(train, train.targets() if stratify else None)
        parts = {"train": train.subset(kept), "val": train.subset(held)}
        return parts | {name: split for name, split in splits.items() if name != "train"}

    def _divide_split(self, train: ArraySplit, classes: np.ndarray | None) -> Division:
        return self.divide(len(train), classes)

    @property
    def split_key(self) -> str:
        return "data.folds" if self.folds else "data.val_fraction"

    @property
    def fraction(self) -> float:
        return self.default_val_fraction if self.val_fraction is None else self.val_fraction

    def holds_out(self, has_own: bool) -> bool:
        if has_own and (self.folds or self.val_fraction is not None):
            raise SettingError(
                self.split_key, "does not apply, since the data has its own validation split. Remove it."
            )
        holds = not has_own and bool(self.folds or self.fraction)
        if self.split_seed and not holds:
            raise SettingError("data.split_seed", "does nothing, since no rows are held out. Remove it.")
        return holds

    def divide(self, count: int, classes: np.ndarray | None = None) -> Division:
        """Splits at random, giving each side its share of every class."""
        order = self._shuffled(count, classes)
        place, held = np.arange(count), np.zeros(count, bool)
        if self.folds:
            held[order] = place % self.folds == self.fold
        else:
            held[order] = np.floor((place + 1) * self.fraction + 0.5) > np.floor(place * self.fraction + 0.5)
        return self._division(~held, held, count, "rows")

    def divide_by_group(self, groups: np.ndarray, classes: np.ndarray | None = None) -> Division:
        """Splits with no group on both sides, and with about each side's share of the rows and of every class."""
        _, first, member, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
        kinds = np.zeros(len(sizes), int) if classes is None else classes[first]
        order = self._shuffled(len(sizes), kinds)
        shares = [1 / self.folds] * min(self.folds, len(sizes)) if self.folds else [self.fraction, 1 - self.fraction]
        filled, side = [0] * len(shares), np.zeros(len(sizes), int)
        for dealt, (group, size) in enumerate(zip(order.tolist(), sizes[order].tolist(), strict=True)):
            # The side that is furthest behind its share, unless the groups that are left must fill the empty ones.
            empty = [index for index, rows in enumerate(filled) if not rows]
            among = empty if len(empty) >= len(sizes) - dealt else range(len(shares))
            side[group] = chosen = min(among, key=lambda index: (filled[index] + size / 2) / shares[index])
            filled[chosen] += size
        held = side[member] == self.fold
        return self._division(~held, held, len(sizes), "groups")

    def divide_by_time(self, times: np.ndarray) -> Division:
        """Splits with validation later than training. Fold k trains on the first k + 1 of folds + 1 equal spans."""
        ordered, count = np.sort(times), len(times)
        if self.folds:
            start, stop = ((self.fold + side) * count // (self.folds + 1) for side in (1, 2))
        else:
            start, stop = min(count - round(count * self.fraction), count - 1), count
        # Rows of one moment stay together, and the first moment always trains.
        kept = (times < ordered[start]) | (times == ordered[0])
        held = ~kept & (times < ordered[stop] if stop < count else True)
        return self._division(kept, held, 1 + int(np.count_nonzero(np.diff(ordered))), "different times")

    def _shuffled(self, count: int, classes: np.ndarray | None) -> np.ndarray:
        """A random order, sorted by class, so that dealing evenly from it gives each side its share of every class."""
        order = stream(self.split_seed, "split").permutation(count)
        if classes is None:
            return order
        narrow = classes.astype(np.min_scalar_type(int(classes.max())))  # NumPy sorts small integers by radix
        return order[np.argsort(narrow[order], kind="stable")]

    def _division(self, kept: np.ndarray, held: np.ndarray, count: int, noun: str) -> Division:
        if not kept.any() or not held.any() or (self.folds or 0) > count:
            raise SettingError(self.split_key, f"leaves a split empty, as there are only {count} {noun}. Change it.")
        return np.flatnonzero(kept), np.flatnonzero(held)


@dataclass(frozen=True, kw_only=True)
class FileSettings(DataSettings):
    """Data in the user's files, where validation and test may each have their own."""

    path: FilePath
    """The file or folder to train on. See docs/data.md."""
    val_path: FilePath | None = None
    """A separate file or folder for validation."""
    test_path: FilePath | None = None
    """A separate file or folder, which is scored once, at the end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.holds_out(self.val_path is not None)

    @property
    def paths(self) -> dict[str, Path]:
        named = {"train": self.path, "val": self.val_path, "test": self.test_path}
        return {split: Path(path) for split, path in named.items() if path}


@dataclass(frozen=True, kw_only=True)
class RowSettings(FileSettings):
    """Tables, arrays and images, whose rows may be copies of one another."""

    default_val_fraction = 0.2
    group_by: Literal["auto"] | None = AUTO
    """`auto` keeps equal rows on one side of the split, and null does not."""
    rules: Annotated[int, Range(at_least=1, at_most=RULES)] = RULES
    """1 splits and reads data as version 0.1.0 did. See docs/splits.md."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("group_by", "time_by"):
            if self.rules == 1 and getattr(self, key, None) == AUTO:
                object.__setattr__(self, key, None)  # those rules choose nothing by themselves

    def positive_class(self, classes: Sequence[Any], y: np.ndarray | None = None) -> int | None:
        return super().positive_class(classes, y if self.rules > 1 else None)

    def divide_by_group(self, groups: np.ndarray, classes: np.ndarray | None = None) -> Division:
        if self.rules > 1 and np.count_nonzero(np.bincount(groups)) > _MANY_GROUPS:
            return self._deal(groups, classes)
        return super().divide_by_group(groups, classes)

    def divide_with_copies(
        self, count: int, classes: np.ndarray | None, copies: np.ndarray | None, source: object
    ) -> Division:
        """Splits at random, but with each row on the side of the one that `copies` names for it."""
        if copies is None:
            return self.divide(count, classes)
        copied = np.count_nonzero(copies != np.arange(count))
        log.warning(
            "%s: copies of earlier rows (%s of %s) stay on their side of the split, so that validation has only new "
            "rows. data.group_by=null undoes this.",
            source,
            f"{copied:,}",
            f"{count:,}",
        )
        if copied > count / 4 or count < 50:
            return self.divide_by_group(copies, classes)
        held = np.zeros(count, bool)  # a few copies need not move any other row
        held[self.divide(count, classes)[1]] = True
        return self._division(~held[copies], held[copies], count - int(copied), "different rows")

    def _divide_split(self, train: ArraySplit, classes: np.ndarray | None) -> Division:
        x, y = train.arrays["x"], train.arrays["y"]
        copies = copies_in_arrays(x, y, len(train)) if self.group_by else None
        return self.divide_with_copies(len(train), classes, copies, self.path)

    def _deal(self, groups: np.ndarray, classes: np.ndarray | None) -> Division:
        """Deals whole groups as `divide` deals rows."""
        _, first, member = np.unique(groups, return_index=True, return_inverse=True)
        held = np.zeros(len(first), bool)
        held[self.divide(len(first), None if classes is None else classes[first])[1]] = True
        return np.flatnonzero(~held[member]), np.flatnonzero(held[member])


def with_first_rules(tree: dict[str, Any]) -> dict[str, Any]:
    """Gives a stored config `data.rules=1` if it has no such key, since it was written under those rules."""
    data = tree.get("data")
    if isinstance(data, dict) and "_target_" not in data and data.get("name") in ("table", "arrays", "images"):
        return tree | {"data": data | {"rules": data.get("rules", 1)}}
    return tree
