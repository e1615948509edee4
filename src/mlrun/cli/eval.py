"""`mlrun eval`."""

from pathlib import Path
from typing import Annotated

import typer

from mlrun.cli.arguments import Checkpoint, FileAndSettings, Json, RunName, RunsDir, file_and_settings, trained_run
from mlrun.cli.terminal import new_table, number, plain, print_json, print_table, reporting, say_facts, stdout_to_stderr
from mlrun.cli.views.run import describe_weights
from mlrun.errors import InputError


def eval(
    run: RunName,
    arguments: FileAndSettings = None,
    split: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="train, val or test. By default, val and test.")
    ] = None,
    checkpoint: Checkpoint = "best",
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Score a trained model on its splits, or on a new file.

    For example: `mlrun eval latest new.csv engine=torch`
    """
    from mlrun.inference.evaluate import check_overrides, evaluate_file, evaluate_splits
    from mlrun.reporting.outcomes import keep_outcomes
    from mlrun.runs.run import summary
    from mlrun.tasks.saved_run import read_saved

    with reporting(as_json) as notes, stdout_to_stderr():
        file, settings = file_and_settings(arguments)
        if file and split:
            raise InputError("--split names a part of the run's own data, and a FILE is scored whole. Give one.")
        check_overrides(settings)
        reading = [each for each in settings if file and each.startswith("data")]
        saved = read_saved(trained_run(run, runs_dir), checkpoint, [each for each in settings if each not in reading])
        found = evaluate_file(saved, file, reading) if file else evaluate_splits(saved, split or ())
        if not file and checkpoint == "best":
            keep_outcomes(saved.run, saved.checkpoint.step, found.outcomes)
    baseline = {"answer": found.answer, "metrics": found.baseline} if found.baseline else None
    facts = {"run": describe_weights(saved), "engine": str(found.engine)}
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
