"""Which runs may be averaged or ranked together: what their configs leave unsaid about data, code and loss."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from mlrun.errors import InputError
from mlrun.experiment.comparable import VALIDATION_LIMIT, differences
from mlrun.files import read_regular
from mlrun.nn.metrics import METRICS
from mlrun.reporting.entries import Entry
from mlrun.sweep.plan import read_plan
from mlrun.tasks.kinds import Kind, recorded_kind

DATA, CODE, INIT, VERSION = "data_fingerprint", "code_fingerprint", "init_fingerprint", "mlrun_version"
CONFIRMING = "fresh_seeds"  # marks the trials of sweep.confirm
_DIGITS = 8

Goal = tuple[str, str]  # a score's name, and whether min or max is better
Hidden = dict[Path, dict[str, str]]  # by a run's folder


class Ranking(NamedTuple):
    """Runs whose scores are comparable."""

    entries: list[Entry]
    goal: Goal | None


def hidden_differences(entries: Sequence[Entry]) -> Hidden:
    """Stand-ins for config keys, where runs differ in their data, code, starting weights or mlrun's version."""
    begun = [entry for entry in entries if entry.config]
    versions = [f"{each.record.versions.get('mlrun')}, arithmetic {each.record.arithmetic}" for each in begun]
    found: Hidden = {entry.run.dir: {} for entry in entries}
    columns = {DATA: _data_versions(begun), CODE: _code_versions(begun), INIT: _init_versions(begun), VERSION: versions}
    for key, values in columns.items():
        if len(set(values)) > 1:
            for entry, value in zip(begun, values, strict=True):
                found[entry.run.dir] |= {key: value} if value else {}
    fresh = {folder: _fresh_seeds(folder) for folder in {entry.run.dir.parent for entry in begun}}
    for entry in begun:
        if entry.config.get("seed") in fresh[entry.run.dir.parent]:
            found[entry.run.dir][CONFIRMING] = "yes"
    return found


def _fresh_seeds(folder: Path) -> list[int]:
    try:
        return read_plan(folder).fresh_seeds
    except InputError:  # it is no sweep
        return []


def rankings(entries: Sequence[Entry], hidden: Hidden) -> list[Ranking]:
    """Runs on the same data are ranked by a score that means the same in all, or else apart by what they monitor."""
    splits: dict[str | None, Any] = {}  # by fingerprint, since other settings can give the very same rows

    def question(entry: Entry) -> str:
        config = _set_keys(entry)
        deciding = differences([config, {}])
        rows = {key: config[key] for key in deciding.rows if key in config and key != "data.root"}
        if "data.val_path" in rows:
            rows.pop("data.path", None)
        limit = {key: rows.pop(key) for key in VALIDATION_LIMIT if key in rows}
        rows = splits.setdefault(entry.record.fingerprint, rows) | limit
        targets = {key: config.get(key) for key in (*deciding.targets, "data.positive")}
        return json.dumps([entry.record.data, rows, targets, hidden[entry.run.dir].get(DATA)], sort_keys=True)

    found = []
    begun = [entry for entry in entries if entry.record.mode]
    for alike in _grouped(begun, question):
        by_measure = _grouped(alike, lambda entry: _measure(entry, hidden[entry.run.dir].get(CODE)))
        if by_measure[1:] and (shared := _shared_metric(alike)):
            found.append(Ranking(alike, shared))
        else:
            found += [Ranking(each, (each[0].monitor, str(each[0].record.mode))) for each in by_measure]
    waiting = [entry for entry in entries if not entry.record.mode]
    return [*found, Ranking(waiting, None)] if waiting else found


def direction(score: str) -> str | None:
    """Whether min or max is better, where the name tells."""
    name = score.rpartition("/")[2]
    if name in METRICS:
        return METRICS[name].mode
    return "min" if name == "loss" else None


def _kind(entry: Entry) -> Kind:
    return recorded_kind(entry.record.tier, entry.record.data)


def _set_keys(entry: Entry) -> dict[str, Any]:
    """Without the defaults that only some losses, and only newer runs, spell out."""
    config = {key: value for key, value in entry.config.items() if value is not None}
    if config.get("loss.ignore_index") == -100:
        del config["loss.ignore_index"]
    return config


def _grouped(entries: Sequence[Entry], key: Callable[[Entry], Hashable]) -> list[list[Entry]]:
    parts: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        parts.setdefault(key(entry), []).append(entry)
    return list(parts.values())


def _measure(entry: Entry, code: str | None) -> Hashable:
    """A loss, or one of its terms, means the same only under the same settings and, if it is the user's, code."""
    name, config = entry.monitor.partition("/")[2], _set_keys(entry)
    definition: dict[str, Any] = {}
    if name not in METRICS:
        definition = {key: value for key, value in config.items() if key.startswith("loss.")}
        if config.get("loss.name") == "model" or _kind(entry).computes_loss:
            definition["model"] = entry.record.model
            definition |= {key: config.get(key) for key in differences([config, {}], model_has_loss=True).own_loss}
        if "model" in definition or "loss._target_" in definition:
            definition["code"] = code
        if "code" in definition or "loss.class_weights" in definition:
            definition["arithmetic"] = entry.record.arithmetic
    return entry.monitor, entry.record.mode, json.dumps(definition, sort_keys=True)


def _shared_metric(entries: Sequence[Entry]) -> Goal | None:
    scored = [entry.scores for entry in entries if entry.scores]
    for name in next(iter(scored), {}):
        metric = METRICS.get(name.removeprefix("val/"))
        if metric and metric.mode and all(name in scores for scores in scored):
            return name, metric.mode
    return None


def _data_versions(entries: Sequence[Entry]) -> list[str]:
    """Empty for a run whose data settings gave the same data each time."""

    def settings(entry: Entry) -> str:
        # All that is known of a model's own loaders is their length, which its other settings also decide.
        deciding = ("data.", "dtype", "model.", "engine.") if _kind(entry).has_loaders else ("data.", "dtype")
        keys = [key for key in entry.config if key.startswith(deciding)]
        return json.dumps({key: entry.config[key] for key in keys if key != "data.fold"}, sort_keys=True)

    found: dict[Path, str] = {}
    for cohort in _grouped(entries, settings):
        versions = _versions_in(cohort)
        if len(set(versions)) > 1 and _kind(cohort[0]).has_rows:
            found |= {entry.run.dir: version for entry, version in zip(cohort, versions, strict=True)}
    return [found.get(entry.run.dir, "") for entry in entries]


def _versions_in(cohort: Sequence[Entry]) -> list[str]:
    """Each fold has a fingerprint of its own, so folds go by the checksum of the files that they were cut from."""
    if not cohort[0].config.get("data.folds"):
        return [str(entry.record.fingerprint)[:_DIGITS] for entry in cohort]
    if all(entry.record.source for entry in cohort):
        return [str(entry.record.source)[:_DIGITS] for entry in cohort]
    seen: dict[str, dict[str | None, int]] = {}
    versions = []
    for entry in cohort:
        of_fold = seen.setdefault(str(entry.config.get("data.fold")), {})
        versions.append(f"version {of_fold.setdefault(entry.record.fingerprint, len(of_fold) + 1)}")
    return versions


def _init_versions(entries: Sequence[Entry]) -> list[str]:
    """Empty for a run whose trainer.init_from held the same weights each time."""
    starts = [(entry.config.get("trainer.init_from"), entry.record.init_fingerprint) for entry in entries]
    versions = Counter(path for path, checksum in set(starts) if checksum)
    return [checksum[:_DIGITS] if checksum and versions[path] > 1 else "" for path, checksum in starts]


def _code_versions(entries: Sequence[Entry]) -> list[str]:
    """Only a module that two runs have with different content counts: another model simply has other modules."""
    modules = [{name: _checksum(entry, name) for name in entry.record.code["files"]} for entry in entries]
    versions = Counter(name for name, _ in {module for each in modules for module in each.items()})
    edited = [[checksum for name, checksum in sorted(each.items()) if versions[name] > 1] for each in modules]
    return [hashlib.sha256("".join(each).encode()).hexdigest()[:_DIGITS] if each else "" for each in edited]


def _checksum(entry: Entry, name: str) -> str:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:  # the record may be a stranger's
        return ""
    try:
        return hashlib.sha256(read_regular(entry.source.dir / "code" / name)).hexdigest()
    except (OSError, ValueError):
        return ""
