"""The arguments and options that several commands share."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from mlrun.cli import completion
from mlrun.errors import InputError

if TYPE_CHECKING:
    from mlrun.inference.ensemble import Ensemble
    from mlrun.reporting.entries import Entry

_DATA_KINDS = {
    **dict.fromkeys((".csv", ".tsv", ".parquet", ".jsonl", ".xlsx"), "table"),
    **dict.fromkeys((".npz", ".npy"), "arrays"),
}


def flag(*names: str, help: str) -> Any:
    """An option that takes no value. Typer would otherwise show `<bool>` beside it."""
    return typer.Option(*names, help=help, metavar="")


Json = Annotated[bool, flag("--json", help="Print one JSON document on stdout.")]
Detach = Annotated[bool, flag("--detach", help="Return at once, and let it go on in the background.")]
RunsDir = Annotated[Path, typer.Option("--runs-dir", help="The folder that holds the runs.")]
RunName = Annotated[
    str,
    typer.Argument(
        metavar="RUN", help="A folder, an id, the start of one, or `latest`.", autocompletion=completion.run_names
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="conf=NAME_OR_FILE key=value",
        help="A config, and keys to override.",
        show_default=False,
        autocompletion=completion.settings,
    ),
]
Changes = Annotated[list[str] | None, typer.Argument(metavar="key=value", help="Keys to override.")]
CurrentCode = Annotated[bool, flag("--current-code", help="Use your modules as they are now, not the run's copy.")]
Runs = Annotated[
    list[str] | None,
    typer.Argument(metavar="RUN", help="Runs or sweeps. By default, all.", autocompletion=completion.run_names),
]
Status = Annotated[
    list[str] | None, typer.Option("--status", metavar="STATUS", help="Only these, such as `failed,lost`.")
]
Tag = Annotated[list[str] | None, typer.Option("--tag", metavar="TAG", help="Only runs with this tag.")]
Where = Annotated[
    list[str] | None, typer.Option("--where", metavar="KEY=VALUE", help="Such as `model=mlp` or `'val/loss<0.1'`.")
]
Sort = Annotated[
    str | None, typer.Option("--sort", metavar="KEY", help="A key or metric; `-KEY` puts the largest first.")
]


Checkpoint = Annotated[
    Literal["best", "last"], typer.Option("--checkpoint", help="The checkpoint whose weights are used.")
]
Ensembled = Annotated[
    bool | None,
    flag("--ensemble/--no-ensemble", help="Average a sweep's best setting over its seeds and folds. On with folds."),
]
Threshold = Annotated[
    float | None, typer.Option(metavar="P", help="Predict the positive class from this probability on.")
]
FileAndSettings = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE key=value", help="New data, and keys to override.", show_default=False),
]


def split_conf(arguments: Sequence[str] | None) -> tuple[str | None, list[str]]:
    """Takes `conf=` out before Hydra's grammar sees it, so that any path is taken literally."""
    arguments = list(arguments or ())
    end = arguments.index("--") if "--" in arguments else len(arguments)  # a script's command may follow
    confs = [each.removeprefix("conf=") for each in arguments[:end] if each.startswith("conf=")]
    rest = [each for each in arguments[:end] if not each.startswith("conf=")]
    if script := next((each for each in rest if "=" not in each and each.endswith((".py", ".sh"))), None):
        command = shlex.join(["python" if script.endswith(".py") else "sh", script])
        raise InputError(f"'{script}' is not a setting. A script's command goes after --, as in: -- {command}")
    if len(confs) > 1:
        raise InputError("conf is given twice. Give one; a file can build on another through its defaults list.")
    if not confs and rest and "=" not in rest[0] and not rest[0].startswith("~"):
        raise InputError(f"'{rest[0]}' is not a setting. Did you mean {shlex.join(_settings_for(rest[0]))}?")
    return confs[0] if confs else None, [*rest, *arguments[end:]]


def _settings_for(word: str) -> list[str]:
    """What a bare name or file on the command line most likely stands for."""
    kind = "images" if os.path.isdir(word) else _DATA_KINDS.get(Path(word.lower().removesuffix(".gz")).suffix)
    if kind is None:
        return [f"conf={word}"]
    settings = [f"data={kind}", f"data.path={word}"]
    return [*settings, "data.target=COLUMN"] if kind == "table" else settings


def file_and_settings(arguments: list[str] | None) -> tuple[Path | None, list[str]]:
    """Tells the file from the overrides. A path that exists is the file, even with `=` in its name."""
    from mlrun.inference.inputs import existing

    files = [each for each in arguments or () if os.path.lexists(each) or "=" not in each.partition("/")[0]]
    if len(files) > 1:
        raise InputError(f"Give one file or folder, not both {files[0]} and {files[1]}.")
    return existing(files[0]) if files else None, [each for each in arguments or () if each not in files]


def trained_model(
    reference: str, runs_dir: Path, checkpoint: str, ensemble: bool | None, overrides: Sequence[str] = ()
) -> "Ensemble":
    from mlrun.inference.ensemble import read_ensemble
    from mlrun.launchers.queue import find_run_or_sweep

    try:
        found = find_run_or_sweep(reference, runs_dir)
    except InputError:
        if os.path.isfile(reference):
            raise InputError(f"{reference} is a file. Name the run before it, such as `latest`.") from None
        raise
    return read_ensemble(found, checkpoint, ensemble, overrides)


def chosen_runs(runs: Runs, runs_dir: Path, status: Status, tag: Tag, where: Where) -> list["Entry"]:
    from mlrun.reporting.entries import gather
    from mlrun.reporting.query import Query

    query, entries = Query.parse(status or (), tag or (), where or (), None, None), gather(runs or (), runs_dir)
    chosen = query.checked(entries).apply(entries)
    if not chosen:
        raise InputError("No run meets these conditions. `mlrun ls --trials` lists them all.")
    return chosen
