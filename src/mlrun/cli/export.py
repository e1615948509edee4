"""`mlrun export`."""

from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Checkpoint, Json, RunName, RunsDir, trained_run
from mlrun.cli.terminal import print_json, reporting, say, stdout_to_stderr
from mlrun.cli.views.run import describe_weights
from mlrun.outputs.earlier_results import is_export
from mlrun.outputs.overwriting import require_safe_output


def export(
    run: RunName,
    out: Annotated[Path, typer.Option(help="A .safetensors or .onnx file.", show_default=False)],
    checkpoint: Checkpoint = "best",
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Write a model's weights, or the whole model as ONNX.

    A JSON file beside it describes the preprocessing.
    """
    from mlrun.inference.export import description_path, export
    from mlrun.tasks.saved_run import read_saved

    with reporting(as_json), stdout_to_stderr():
        saved = read_saved(trained_run(run, runs_dir), checkpoint)
        for path in (out, description_path(out)):
            require_safe_output(path, [], [saved.run], runs_dir, is_export)
        written = export(saved, out)
    if written["difference"] is not None:
        say(f"onnxruntime agrees with mlrun to {written['difference']:.1g} of the largest output.")
    say(f"Wrote {out} and {out}.json, from {describe_weights(saved)}.", "green")
    if as_json:
        print_json(written)
