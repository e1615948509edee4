"""`mlrun predict`."""

import contextlib
import csv
import io
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlrun.cli.arguments import (
    Checkpoint,
    Ensembled,
    FileAndSettings,
    Json,
    RunName,
    RunsDir,
    Threshold,
    file_and_settings,
    trained_model,
)
from mlrun.cli.terminal import labelled, print_json, reporting, results, say, stdout_to_stderr
from mlrun.cli.views.predictions import print_predictions
from mlrun.errors import InputError
from mlrun.outputs.earlier_results import head, is_predictions
from mlrun.outputs.overwriting import require_safe_output
from mlrun.outputs.writing import format_of, writing
from mlrun.wording import plural

if TYPE_CHECKING:
    from mlrun.inference.ensemble import Ensemble


def predict(
    run: RunName,
    arguments: FileAndSettings = None,
    out: Annotated[
        Path | None, typer.Option(help="A .csv, .xlsx, .parquet or .json file. By default, CSV on stdout.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMNS", help="Input columns to copy, such as `id,name`.")
    ] = None,
    threshold: Threshold = None,
    ensemble: Ensembled = None,
    prompt: Annotated[str | None, typer.Option(help="For a text model: the text to continue.")] = None,
    length: Annotated[int | None, typer.Option(help="How many tokens to add.", show_default="200")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 takes the likeliest.", show_default="0.8")] = None,
    seed: Annotated[int | None, typer.Option(help="For the choice of tokens.", show_default="0")] = None,
    checkpoint: Checkpoint = "best",
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Predict for each row or image of a file, or continue a prompt.

    For example: `mlrun predict latest new.csv --keep id --out predictions.csv`
    """
    from mlrun.data.text import read_text
    from mlrun.inference.generate import refuse_own_tokens
    from mlrun.inference.predict import FORMATS, write_predictions

    sampling = {"length": length, "temperature": temperature, "seed": seed}
    sampling = {name: value for name, value in sampling.items() if value is not None}
    with reporting(as_json) as notes, tempfile.TemporaryFile() as spool:
        with stdout_to_stderr():
            file, settings = file_and_settings(arguments)
            model = trained_model(run, runs_dir, checkpoint, ensemble)
            saved, runs = model.first, [member.run for member in model.members]
            model.check_threshold(threshold)
            saved.require_inputs("predict from")
        if saved.data_kind == "text":
            if keep or settings or (file is None) == (prompt is None):
                raise InputError("A text model continues either --prompt or a FILE, and takes no --keep or key=value.")
            text = read_text(file).decode().removesuffix("\n") if file else prompt or ""
            if out:  # an earlier continuation starts with its prompt
                inputs = [file] if file else []
                require_safe_output(out, inputs, runs, runs_dir, lambda path: head(path).startswith(text))
            _continue(model, text, sampling, out, as_json)
            return
        if prompt is not None or sampling:
            refuse_own_tokens(saved)
            option = next(iter(sampling), "prompt")
            raise InputError(f"--{option} is for a text model, trained on data=text, which {saved.run.id} is not.")
        if file is None:
            raise InputError(f"Name the file to predict for, as in `mlrun predict {run} FILE --out predictions.csv`.")
        form = format_of(out, FORMATS) if out else ".json" if as_json else ".csv"
        if out:
            require_safe_output(out, [file], runs, runs_dir, is_predictions)
        with stdout_to_stderr(), writing(out) if out else contextlib.nullcontext(spool) as target:
            rows = write_predictions(model, file, target, form, _names(keep or []), settings, threshold)
        if out is None:
            print_predictions(spool, rows, as_json)
            return
    say(f"Wrote {plural(rows, 'prediction')} to {out}, by {model}.", "green")
    if as_json:
        written = {"rows": rows, "out": str(out.absolute()), "notes": notes}
        print_json(model.identity() | written)


def _names(options: list[str]) -> list[str]:
    """Splits at commas, except inside double quotes, as in CSV."""
    parted = (name.strip() for each in options for row in csv.reader(io.StringIO(each)) for name in row)
    return list(dict.fromkeys(filter(None, parted)))


def _continue(model: "Ensemble", prompt: str, sampling: dict[str, Any], out: Path | None, as_json: bool) -> None:
    from mlrun.inference.model import TrainedModel

    with stdout_to_stderr():
        continuation = TrainedModel(model).generate(prompt, **sampling)
    if out:
        with writing(out) as target:
            target.write((prompt + continuation).encode(errors="replace"))
        say(f"Wrote the text to {out}.", "green")
    if as_json:
        print_json(model.identity() | {"prompt": prompt, "prediction": continuation})
    elif not out:
        results.print(labelled(prompt, continuation), soft_wrap=True)
