"""`mlrun eval`."""

from collections.abc import Iterator
from functools import partial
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
    flag,
    trained_model,
)
from mlrun.cli.terminal import number, print_json, reporting, say, say_facts, stdout_to_stderr
from mlrun.cli.views.columns import new_table, print_table

if TYPE_CHECKING:
    from mlrun.inference.ensemble import Ensemble
    from mlrun.inference.evaluate import Evaluation

_POOLED = {
    "train": "has each trial's own training rows, scored by that trial",
    "val": "is out of fold: each row is scored only by the trials that held it out",
    "test": "has each trial's own test rows, scored by that trial",
}


def eval(
    run: RunName,
    arguments: FileAndSettings = None,
    split: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="train, val or test. By default, val and test.")
    ] = None,
    importance: Annotated[bool, flag("--importance", help="Also score with each column shuffled.")] = False,
    threshold: Threshold = None,
    ensemble: Ensembled = None,
    checkpoint: Checkpoint = "best",
    runs_dir: RunsDir = Path("runs"),
    as_json: Json = False,
) -> None:
    """Score a trained model on its splits, or on a new file.

    For example: `mlrun eval latest new.csv engine=torch`
    """
    from mlrun.inference.evaluate import evaluate
    from mlrun.runs.run import summary

    with reporting(as_json) as notes, stdout_to_stderr():
        file, settings = file_and_settings(arguments)
        load = partial(trained_model, run, runs_dir, checkpoint, ensemble)
        model, found = evaluate(load, file, split or (), settings, threshold, importance)
    say_facts(_facts(model, found, threshold))
    if as_json:
        baseline = {"answer": found.answer, "metrics": found.baseline} if found.baseline else None
        engine = {"engine": found.engine.name, "simulated": found.engine.simulated}
        scored = {"metrics": found.metrics, "baseline": baseline, "notes": notes}
        scored |= {"importance": found.outcomes["importance"]["columns"]} if importance else {}
        print_json(summary(model.first.run) | engine | model.identity() | scored)
        return
    _print_scores(found.metrics, found.baseline, file)
    if importance:
        _print_importance(found.outcomes["importance"], file)


def _facts(model: "Ensemble", found: "Evaluation", threshold: float | None) -> dict[str, str]:
    from mlrun.nn.metrics import OF_POSITIVE

    facts, head = {"run": str(model), "engine": str(found.engine)}, model.heads[0]
    names = [name for name in OF_POSITIVE if any(key.endswith(f"/{name}") for key in found.metrics)]
    if len(model.first.classes) == 2 and names:
        others = f", like {', '.join(names[1:])}" if names[1:] else ""
        facts[names[0]] = f"is of the class '{head.classes[head.positive]}'{others}"
    if threshold is not None:
        facts["threshold"] = f"{threshold:g}, for accuracy, f1, precision and recall"
    facts |= {split: _POOLED[split] for split in found.pooled}
    return facts | ({"baseline": f"always {found.answer}"} if found.baseline else {})


def _print_importance(found: dict[str, Any], file: Path | None) -> None:
    rows = f"{found['rows']:,} rows of {file or found['split']}"
    say(f"How each score changes when a column is shuffled, {found['repeats']} times over {rows}:")

    def cells(column: dict[str, Any]) -> Iterator[str]:
        yield column["column"]
        for name, change in column["changes"].items():
            spread = f" ± {column['std']:.2g}" if name == found["metric"] else ""
            yield (f"{change:+.3g}" if abs(change) < 1000 else f"{change:+,.0f}") + spread

    print_table(new_table(["column", *found["columns"][0]["changes"]], map(cells, found["columns"])))


def _print_scores(metrics: dict[str, float], baseline: dict[str, float], file: Path | None) -> None:
    """A row for each split, with the baseline's below it."""
    splits = dict.fromkeys(key.partition("/")[0] for key in metrics)
    names = dict.fromkeys(key.partition("/")[2] for key in metrics)
    rows = (
        [label, *(number(scores.get(f"{split}/{name}")) for name in names)]
        for split in splits
        for label, scores in ((file or split, metrics), ("  baseline", baseline))
        if any(key.startswith(f"{split}/") for key in scores)
    )
    print_table(new_table(["file" if file else "split", *names], rows))
