"""`mlrun export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mlrun.cli.arguments import Checkpoint, Ensembled, Json, RunName, RunsDir, Threshold, flag, trained_model
from mlrun.cli.terminal import print_json, reporting, say, stdout_to_stderr
from mlrun.errors import InputError
from mlrun.outputs.earlier_results import is_export
from mlrun.outputs.overwriting import require_safe_output


def export(
    run: RunName,
    out: Annotated[
        Path, typer.Option(help="A .safetensors or .onnx file, or a folder for --format.", show_default=False)
    ],
    form: Annotated[
        Literal["pretrained"] | None,
        typer.Option("--format", help="What `save_pretrained` writes: a transformers model, or a peft adapter."),
    ] = None,
    raw: Annotated[bool, flag("--raw", help="ONNX that takes a table's own columns, and gives the answers.")] = False,
    threshold: Threshold = None,
    ensemble: Ensembled = None,
    checkpoint: Checkpoint = "best",
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Write a model's weights, the whole model as ONNX, or a folder for `from_pretrained`.

    A JSON file beside it describes the preprocessing.
    """
    from mlrun.inference.export import description_path, export
    from mlrun.inference.pretrained import export_pretrained

    with reporting(as_json) as notes, stdout_to_stderr():
        if form and (raw or threshold is not None):
            raise InputError("--raw and --threshold are for ONNX, and do nothing with --format. Remove them.")
        model = trained_model(run, runs_dir, checkpoint, ensemble)
        if form:
            model = model.alone_unless_asked("A pretrained folder holds one model")
            description, difference = export_pretrained(model.first, out, runs_dir), None
        else:
            description = description_path(out)
            for path in (out, description):
                require_safe_output(path, [], [member.run for member in model.members], runs_dir, is_export)
            model, difference = export(model, out, raw, threshold)
    if difference is not None:
        say(f"onnxruntime agrees with mlrun to {difference:.1g} of the largest output.")
    say(f"Wrote {out}, from {model}." if form else f"Wrote {out} and {description}, from {model}.", "green")
    if as_json:
        files = {"out": str(out.absolute()), "description": str(description.absolute())}
        print_json(model.identity() | files | {"difference": difference, "notes": notes})
