"""The keys of the `data` section for a table, and their checks."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, get_args

from mlrun.data.dataset import TargetKind
from mlrun.data.decoding import check_encoding
from mlrun.data.holdout import AUTO, RowSettings
from mlrun.settings import Count, SettingError

SEPARATORS = {"tab": "\t", "semicolon": ";", "pipe": "|", "comma": ",", "space": " "}
Names = tuple[str, ...] | str
# Free text, as an input; yes-or-no targets beside quantities, as classes; wild values, which must not set the scale.
Detection = Literal["text", "mixed_targets", "outliers"]
DETECTED = get_args(Detection)


def listed(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


@dataclass(frozen=True, kw_only=True)
class TableSchema(RowSettings):
    name = "table"
    hints: ClassVar = {
        **dict.fromkeys(("sep", "delimiter"), "Use data.separator."),
        **dict.fromkeys(("label", "y"), "Use data.target."),
        **dict.fromkeys(("drop", "exclude"), "Use data.ignore."),
        "target": "Set it to the name of the column to predict.",
        "na_values": "Use data.missing.",
        "skiprows": "Use data.header, the number of the line that has the names.",
    }

    target: Names
    """The column to predict, or a list of columns of any kinds."""
    task: TargetKind | None = None
    """By default, it follows from the target's values."""
    weight: str | None = None
    """A column of sample weights, each 0 or more. It is not an input."""
    ignore: Names = ()
    """Columns that are not inputs."""
    categorical: Names = ()
    """Columns that are categories whatever they look like, such as postcodes. Naming the target keeps marks such as
    `NA` as classes."""
    text: Names = ()
    """Columns of free text, where that is not found by itself."""
    keep: Names = ()
    """Columns to use although mlrun would leave them out or refuse them. See docs/splits.md."""
    detect: tuple[Detection, ...] = ()
    """What is found by itself: free text; that a yes-or-no target beside quantities is classes; and a few wild values,
    whose column is then scaled by its median and quartiles. With `model=tabular`, all three by default."""
    group_by: str | None = AUTO  # type: ignore[assignment]
    """Rows that share this column's value, such as a patient's id, stay on one side of the split. `auto` finds such a
    column, and equal rows; null does neither."""
    time_by: str | None = AUTO
    """Validation rows are later, by this column, than all training rows. `auto` finds such a column; null does not."""
    missing: Names = ()
    """More marks of a missing value, such as `[-999,unknown]`."""
    separator: str | None = None
    """One character, or `comma`, `semicolon`, `tab`, `pipe` or `space`. By default, it is found."""
    encoding: str | None = None
    """Any that Python knows, such as `cp1251` or `shift_jis`. UTF-8, UTF-16, UTF-32 and Windows-1252 are found."""
    decimal: Literal["point", "comma", ".", ","] | None = None
    """The decimal mark. By default, it is found."""
    header: Literal[False] | Count | None = None
    """The number of the line that has the names, counting from 1, or false for none. By default, it is found."""
    sheet: str | None = None
    """The name of a workbook's sheet. By default, the visible one that has the target."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February. By default, the column's other dates decide."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)
        if not self.target:
            raise SettingError("target", "is empty. Name the column to predict.")
        mark = self.reading["separator"]
        if mark is not None and (len(mark) != 1 or not (" " <= mark <= "~" or mark == "\t") or mark == '"'):
            raise SettingError("separator", f"must be one ASCII character, or one of {', '.join(SEPARATORS)}.")
        if self.keep and self.rules == 1:
            raise SettingError("keep", "does nothing under data.rules=1. Set data.rules=2.")
        if self.group_column and self.time_column:
            raise SettingError("time_by", "and data.group_by both choose the validation rows. Set one to null.")
        if (self.group_column or self.time_column) and not self.holds_out(self.val_path is not None):
            key = "group_by" if self.group_column else "time_by"
            raise SettingError(key, "does nothing, since no rows are held out. Put the column in data.ignore instead.")
        if self.time_column and self.split_seed:
            raise SettingError("split_seed", "does nothing, since data.time_by leaves nothing to chance. Remove it.")

    @property
    def group_column(self) -> str | None:
        return None if self.group_by == AUTO else self.group_by

    @property
    def time_column(self) -> str | None:
        return None if self.time_by == AUTO else self.time_by

    @property
    def reading(self) -> dict[str, Any]:
        """The keys that say how to read a file, as fields of Reading."""
        return {
            "separator": self.separator and {**SEPARATORS, "\\t": "\t"}.get(self.separator, self.separator),
            "encoding": self.encoding,
            "decimal": self.decimal and {"comma": ",", "point": "."}.get(self.decimal, self.decimal),
            "header": self.header,
            "sheet": self.sheet,
            "day_first": self.day_first,
            "missing": listed(self.missing),
        }
