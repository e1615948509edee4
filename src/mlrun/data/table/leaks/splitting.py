"""Choosing a table's validation rows: by a column of groups or of times, or else at random."""

import logging

import numpy as np

from mlrun.data.holdout import AUTO, Division
from mlrun.data.listing import shown
from mlrun.data.table.chunk import Chunk
from mlrun.data.table.kinds import infer_kind, read_values
from mlrun.data.table.labels import identity, numbered, read_labels
from mlrun.data.table.leaks.ids import Id
from mlrun.data.table.leaks.scan import Findings
from mlrun.data.table.leaks.times import Time, read_times
from mlrun.data.table.schema import TableSchema
from mlrun.settings import SettingError

log = logging.getLogger(__name__)

Choice = tuple[Division, dict[str, object]]  # and how it was made, for data.json


def choose_split(
    settings: TableSchema,
    table: Chunk,
    rows: np.ndarray,
    classes: np.ndarray | None,
    found: Findings | None,
    roles: dict[str, str],
) -> Choice:
    """Splits `rows` into training and validation. `roles` maps each column that a key names to that key."""
    # Whoever wants an id as an input expects new rows to share its values.
    asked = {name for name, key in roles.items() if key in ("data.keep", "data.categorical")}
    if name := settings.group_column:
        labels = read_labels(table, name)
        groups = numbered(labels, sorted(set(map(identity, labels.typed)) - {""}))[rows]
        _require_filled(table, name, rows, groups < 0)
        return settings.divide_by_group(groups, classes), {"by": "group", "columns": [table.require(name)]}
    if name := settings.time_column:
        column = infer_kind(table, name)
        column["kind"] = "number" if column["kind"] in ("category", "boolean") else column["kind"]
        times = read_values(table, column, "data.time_by needs dates or numbers.")[rows]
        _require_filled(table, name, rows, np.isnan(times))
        return settings.divide_by_time(times), {"by": "time", "columns": [table.require(name)]}
    if found and (choice := _by_what_was_found(settings, found, rows, classes, asked)):
        return choice
    copies = found.copies if found and settings.group_by == AUTO else None
    by = "rows" if copies is None else "equal rows"
    return settings.divide_with_copies(len(rows), classes, copies, table.path), {"by": by}


def _require_filled(table: Chunk, name: str, rows: np.ndarray, missing: np.ndarray) -> None:
    if missing.any():
        raise table.fault(name, int(rows[missing.argmax()]), "leaves the row's split unknown. Fill it in.")


def _by_what_was_found(
    settings: TableSchema, found: Findings, rows: np.ndarray, classes: np.ndarray | None, asked: set[str]
) -> Choice | None:
    """Splits by a repeated id or by time: whichever says more about the target, and so would leak more."""
    path, time = found.sample.table.path, found.time
    repeated = [each for each in found.ids.values() if _can_split(each, rows, classes)]
    for each in repeated:
        if each.name in asked and settings.group_by == AUTO:
            message = "%s: %s repeats, and is an input, so the score holds only for values that training has seen."
            log.warning(message, path, shown(each.name))
    repeated = [each for each in repeated if each.name not in asked]
    group = max(repeated, key=lambda each: (each.similarity, each.name), default=None)
    by_group = bool(group and (not time or group.similarity >= time.similarity))
    choice: Choice | None = None
    if group and by_group and settings.group_by == AUTO:
        choice = _by_group(settings, found, group, rows, classes)
    elif time and not by_group and settings.time_by == AUTO:
        choice = _by_time(settings, found, time, rows)
    if time and time.names and by_group and settings.time_by == AUTO:
        message = "%s: the rows also follow time. To score later rows instead, set data.time_by to %s."
        log.warning(message, path, shown(time.names[0]))
    if group and not by_group and settings.group_by == AUTO:
        message = "%s: %s repeats on both sides of the split. To score new ones instead, set data.group_by to it."
        log.warning(message, path, shown(group.name))
    return choice


def _can_split(found: Id, rows: np.ndarray, classes: np.ndarray | None) -> bool:
    """Whether an id can decide the split: no value fills the table, and no group is a whole class."""
    if found.groups is None:
        return False
    groups = found.groups[rows]
    sizes = np.bincount(groups + 1)[1:]
    if sizes.max() > len(rows) / 2:
        return False
    if classes is None or np.count_nonzero(sizes) >= 3 * (classes.max() + 1):
        return True
    return len(np.unique(groups * (classes.max() + 1) + classes)) > 1.5 * int(np.count_nonzero(sizes))


def _by_group(
    settings: TableSchema, found: Findings, group: Id, rows: np.ndarray, classes: np.ndarray | None
) -> Choice:
    assert group.groups is not None
    groups = group.groups[rows]
    log.warning(
        "%s: split by %s, whose %s values repeat, so that validation has only ones that training has not seen. "
        "data.group_by=null undoes this.%s",
        found.sample.table.path,
        shown(group.name),
        f"{np.count_nonzero(np.bincount(groups + 1)[1:]):,}",
        "" if group.is_input else " The column is no input unless it is in data.keep.",
    )
    alone = np.arange(len(rows)) if found.copies is None else found.copies
    groups = np.where(groups < 0, groups.max() + 1 + alone, groups)
    return settings.divide_by_group(groups, classes), {"by": "group", "columns": [group.name]}


def _by_time(settings: TableSchema, found: Findings, time: Time, rows: np.ndarray) -> Choice:
    path, names = found.sample.table.path, " and ".join(map(shown, time.names)) or "the order of the rows"
    times = np.nan_to_num(read_times(found.sample, time)[rows], nan=-1e300)  # a row without a time trains
    try:
        kept, held = settings.divide_by_time(times)
    except SettingError as error:
        raise SettingError(
            error.key, f"{error.problem} The split is by {names}; data.time_by=null undoes that."
        ) from None
    if settings.split_seed:
        problem = f"does nothing, since the split is by time, in {names}. Remove it, or set data.time_by=null."
        raise SettingError("data.split_seed", problem)
    message = "%s: split by time, in %s, so that validation rows are later than training rows. %s"
    log.warning(message, path, names, "data.time_by=null undoes this.")
    return (kept, held), {"by": "time", "columns": time.names}
