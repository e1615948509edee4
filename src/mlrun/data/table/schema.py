"""The keys of the `data` section for a table, and their checks."""

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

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
    task: TargetKind | None = None
    weight: str | None = None
    ignore: Names = ()
    categorical: Names = ()
    text: Names = ()
    keep: Names = ()
    detect: tuple[Detection, ...] = ()  # all of them with model=tabular
    group_by: str | None = AUTO  # type: ignore[assignment]  # a table's may also be a column
    time_by: str | None = AUTO
    missing: Names = ()
    separator: str | None = None
    encoding: str | None = None
    decimal: Literal["point", "comma", ".", ","] | None = None
    header: Literal[False] | Count | None = None
    sheet: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)
        if not self.target:
            raise SettingError("target", "is empty. Name the column to predict.")
        mark = self.separator_mark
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
    def separator_mark(self) -> str | None:
        return self.separator and {**SEPARATORS, "\\t": "\t"}.get(self.separator, self.separator)
