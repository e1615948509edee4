"""`mlrun eval`, `predict` and `export`."""

import contextlib
import csv
import enum
import io
import itertools
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from mlrun.cli.terminal import (
    Json,
    RunName,
    RunsDir,
    labelled,
    new_table,
    number,
    plain,
    print_json,
    print_table,
    reporting,
    results,
    say,
    say_facts,
    stdout_to_stderr,
)
from mlrun.errors import InputError
from mlrun.outputs.overwriting import require_safe_output
from mlrun.outputs.writing import format_of, writing

if TYPE_CHECKING:
    from mlrun.inference.saved import Saved
    from mlrun.runs.run import Run


class Which(enum.StrEnum):
    best = "best"
    last = "last"


Checkpoint = Annotated[Which, typer.Option("--checkpoint", help="Which weights to use.")]
FileAndSettings = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE key=value", help="New data, and keys to override.", show_default=False),
]
_PREVIEW_ROWS, _PREVIEW_COLUMNS = 20, 7


def evaluate(
    run: RunName,
    arguments: FileAndSettings = None,
    split: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="train, val or test. By default, val and test.")
    ] = None,
    checkpoint: Checkpoint = Which.best,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Score a trained model on its splits, or on a new file.

    For example: `mlrun eval latest new.csv engine=torch`
    """
    from mlrun.inference.evaluate import check_overrides, evaluate_file, evaluate_splits
    from mlrun.inference.saved import read_saved
    from mlrun.reporting.outcomes import keep_outcomes
    from mlrun.runs.run import summary

    with reporting(as_json) as notes, stdout_to_stderr():
        file, settings = _file_and_settings(arguments)
        if file and split:
            raise InputError("--split names a part of the run's own data, and a FILE is scored whole. Give one.")
        check_overrides(settings)
        reading = [each for each in settings if file and each.startswith("data")]
        saved = read_saved(_trained(run, runs_dir), checkpoint, [each for each in settings if each not in reading])
        found = evaluate_file(saved, file, reading) if file else evaluate_splits(saved, split or ())
        if not file and checkpoint is Which.best:
            keep_outcomes(saved.run, saved.checkpoint.step, found.outcomes)
    baseline = {"answer": found.answer, "metrics": found.baseline} if found.baseline else None
    facts = {"run": _weights(saved), "engine": str(found.engine)}
    if len(saved.classes) == 2 and any(key.endswith("/f1") for key in found.metrics):
        facts["f1"] = f"is of the class '{saved.classes[saved.described.get('positive', 1)]}'"
    say_facts(facts | ({"baseline": f"always {found.answer}"} if baseline else {}))
    if as_json:
        engine = {"engine": found.engine.name, "simulated": found.engine.simulated}
        scored = {"step": saved.checkpoint.step, "metrics": found.metrics, "baseline": baseline, "notes": notes}
        print_json(summary(saved.run) | engine | scored)
    else:
        _print_scores(found.metrics, found.baseline, file)


def _print_scores(metrics: dict[str, float], baseline: dict[str, float], file: Path | None) -> None:
    """A row for each split, with the baseline's below it."""
    splits = dict.fromkeys(key.partition("/")[0] for key in metrics)
    names = dict.fromkeys(key.partition("/")[2] for key in metrics)
    table = new_table("file" if file else "split", *names)
    for split in splits:
        for label, scores in ((file or split, metrics), ("  baseline", baseline)):
            if any(key.startswith(f"{split}/") for key in scores):
                table.add_row(plain(label), *(plain(number(scores.get(f"{split}/{name}"))) for name in names))
    print_table(table)


def predict(
    run: RunName,
    arguments: FileAndSettings = None,
    out: Annotated[Path | None, typer.Option(help="A .csv, .parquet or .json file. By default, CSV on stdout.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="Input columns to copy, such as `id,name`.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="For a text model: the text to continue.")] = None,
    length: Annotated[int | None, typer.Option(help="How many tokens to add.", show_default="200")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest.", show_default="0.8")] = None,
    seed: Annotated[int | None, typer.Option(help="For the choice of tokens.", show_default="0")] = None,
    checkpoint: Checkpoint = Which.best,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Predict for each row or image of a file, or continue a prompt.

    For example: `mlrun predict latest new.csv --keep id --out predictions.csv`
    """
    from mlrun.inference.predict import FORMATS, write_predictions
    from mlrun.inference.saved import read_saved

    sampling = {"length": length, "temperature": temperature, "seed": seed}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    with reporting(as_json) as notes, tempfile.TemporaryFile() as spool:
        with stdout_to_stderr():
            file, settings = _file_and_settings(arguments)
            saved = read_saved(_trained(run, runs_dir), checkpoint)
            saved.require_inputs("predict from")
        if out:
            require_safe_output(out, [file] if file else [], [saved.run], runs_dir)
        if saved.kind == "text":
            if keep or settings or (file is None) == (prompt is None):
                raise InputError("A text model continues either --prompt or a FILE, and takes no --keep or key=value.")
            _continue(saved, file, prompt, sampling, out, as_json)
            return
        if prompt is not None or sampling:
            raise InputError(f"--{next(iter(sampling), 'prompt')} is for a text model, which {saved.run.id} is not.")
        if file is None:
            raise InputError(f"Name the file to predict for, as in `mlrun predict {run} FILE --out predictions.csv`.")
        form = format_of(out, FORMATS) if out else ".json" if as_json else ".csv"
        with stdout_to_stderr(), writing(out) if out else contextlib.nullcontext(spool) as target:
            rows = write_predictions(saved, file, target, form, _names(keep or []), settings)
        if out is None:
            _print_rows(spool, rows, as_json)
            return
    say(f"Wrote {rows:,} prediction{'s' * (rows != 1)} to {out}, by {_weights(saved)}.", "green")
    if as_json:
        written = {"rows": rows, "out": str(out.absolute()), "notes": notes}
        print_json({"id": saved.run.id, "step": saved.checkpoint.step, **written})


def export(
    run: RunName,
    out: Annotated[Path, typer.Option(help="A .safetensors or .onnx file.", show_default=False)],
    checkpoint: Checkpoint = Which.best,
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Write a model's weights, or the whole model as ONNX.

    A JSON file beside it describes the preprocessing.
    """
    from mlrun.inference.export import description_path, export
    from mlrun.inference.saved import read_saved

    with reporting(as_json), stdout_to_stderr():
        saved = read_saved(_trained(run, runs_dir), checkpoint)
        for path in (out, description_path(out)):
            require_safe_output(path, [], [saved.run], runs_dir)
        written = export(saved, out)
    if written["difference"] is not None:
        say(f"onnxruntime agrees with mlrun to {written['difference']:.1g} of the largest output.")
    say(f"Wrote {out} and {out}.json, from {_weights(saved)}.", "green")
    if as_json:
        print_json(written)


def _trained(reference: str, runs_dir: Path) -> "Run":
    from mlrun.inference.saved import find_trained

    try:
        return find_trained(reference, runs_dir)
    except InputError:
        if os.path.isfile(reference):
            raise InputError(f"{reference} is a file. Name the run before it, such as `latest`.") from None
        raise


def _weights(saved: "Saved") -> str:
    return f"{saved.run.id} at step {saved.checkpoint.step:,} ({saved.which})"


def _file_and_settings(arguments: list[str] | None) -> tuple[Path | None, list[str]]:
    """What exists is a file, whatever is in its name."""
    from mlrun.inference.inputs import existing

    files = [each for each in arguments or () if os.path.lexists(each) or "=" not in each.partition("/")[0]]
    if len(files) > 1:
        raise InputError(f"Give one file or folder, not both {files[0]} and {files[1]}.")
    return existing(files[0]) if files else None, [each for each in arguments or () if each not in files]


def _names(options: list[str]) -> list[str]:
    """Commas part names, unless a name is in double quotes as in CSV."""
    parted = (name.strip() for each in options for row in csv.reader(io.StringIO(each)) for name in row)
    return list(dict.fromkeys(filter(None, parted)))


def _continue(
    saved: "Saved", file: Path | None, prompt: str | None, sampling: dict[str, Any], out: Path | None, as_json: bool
) -> None:
    from mlrun.data.text import read_text
    from mlrun.inference.model import TrainedModel

    prompt = read_text(file).decode().removesuffix("\n") if file else prompt or ""
    with stdout_to_stderr():
        continuation = TrainedModel(saved).generate(prompt, **sampling)
    if out:
        with writing(out) as target:
            target.write((prompt + continuation).encode(errors="replace"))
        say(f"Wrote the text to {out}.", "green")
    if as_json:
        print_json({"id": saved.run.id, "step": saved.checkpoint.step, "prompt": prompt, "prediction": continuation})
    elif not out:
        results.print(labelled(prompt, continuation), soft_wrap=True)


def _print_rows(spool: IO[bytes], rows: int, as_json: bool) -> None:
    spool.seek(0)
    if as_json or not results.is_terminal:
        shutil.copyfileobj(spool, sys.stdout.buffer)
        return
    header, *lines = itertools.islice(csv.reader(io.TextIOWrapper(spool, "utf-8", newline="")), _PREVIEW_ROWS + 1)
    table = new_table(*header[:_PREVIEW_COLUMNS])
    for line in lines:
        cells = zip(header[:_PREVIEW_COLUMNS], line, strict=False)
        table.add_row(
            *(plain(f"{float(cell):.3f}" if name[:2] == "p_" and _is_float(cell) else cell) for name, cell in cells)
        )
    print_table(table)
    if rows > _PREVIEW_ROWS or len(header) > _PREVIEW_COLUMNS:
        say(f"There are {rows:,} rows of {len(header):,} columns in all. Use --out or a pipe to get them.")


def _is_float(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
