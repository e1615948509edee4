"""`mlrun export`."""

from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Checkpoint, Ensembled, Json, RunName, RunsDir, Threshold, flag, trained_model
from mlrun.cli.terminal import print_json, reporting, say, stdout_to_stderr
from mlrun.outputs.earlier_results import is_export
from mlrun.outputs.overwriting import require_safe_output


def export(
    run: RunName,
    out: Annotated[Path, typer.Option(help="A .safetensors or .onnx file.", show_default=False)],
    raw: Annotated[bool, flag("--raw", help="ONNX that takes a table's own columns, and gives the answers.")] = False,
    threshold: Threshold = None,
    ensemble: Ensembled = None,
    checkpoint: Checkpoint = "best",
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Write a model's weights, or the whole model as ONNX.

    A JSON file beside it describes the preprocessing.
    """
    from mlrun.inference.export import description_path, export

    with reporting(as_json) as notes, stdout_to_stderr():
        model = trained_model(run, runs_dir, checkpoint, ensemble)
        for path in (out, description_path(out)):
            require_safe_output(path, [], [member.run for member in model.members], runs_dir, is_export)
        model, difference = export(model, out, raw, threshold)
    if difference is not None:
        say(f"onnxruntime agrees with mlrun to {difference:.1g} of the largest output.")
    say(f"Wrote {out} and {out}.json, from {model}.", "green")
    if as_json:
        files = {"out": str(out.absolute()), "description": str(description_path(out).absolute())}
        print_json(model.identity() | files | {"difference": difference, "notes": notes})
