"""Finding a script sweep's results: its files, its trials, and its metrics by the script's own names."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from mlrun.cli.app import app
from mlrun.experiment.significance import versus
from mlrun.reporting.versus import lead_of_best, notes_on_verdicts

# It saves to each of its arguments. The pauses outlast a tick of the clock that dates files.
SAVE = 'sleep 0.02; for name; do mkdir -p "$(dirname "$name")"; echo > "$name"; done; sleep 0.02; echo val_loss=1'


def saving(*names):
    Path("save.sh").write_text(SAVE)
    return ["--", "sh", "save.sh", *names]


def said(*arguments):
    return " ".join(CliRunner().invoke(app, arguments, catch_exceptions=False).output.split())


@pytest.mark.parametrize(
    ("settings", "names", "shared"),
    [
        (["launcher.workers=1"], ["out/best.npz", "out/last.npz"], "out/best.npz, out/last.npz"),
        (["launcher.workers=2"], ["best.npz", "{v}.npz"], "best.npz"),
        (["launcher.workers=1"], ["epoch1.pt", "epoch2.pt"], "epoch1.pt, epoch2.pt"),
        (["launcher.workers=2"], ["model_{v}.pt", "out/{v}/best.pt", "train.log"], None),
        (["command.outputs=best.npz"], ["best.npz"], None),
    ],
)
def test_a_sweep_notes_a_file_that_its_trials_share(ask, settings, names, shared):
    Path("older.npz").touch()
    ask("sweep", "run_id=s", "v=adam,1e-5", *settings, *saving("{run_dir}/{v}", *names))
    notes = [note for note in ask("show", "s")["notes"] if "outside its folder" in note]
    assert [note.partition(", outside")[0] for note in notes] == (
        [f"Every trial seems to write {shared}"] if shared else []
    )


def test_the_winner_and_its_files_can_be_found(ask):
    summary = said("sweep", "run_id=s", "seed=0,1", "launcher.workers=1", *saving("{run_dir}/out/{seed}.npz"))
    assert "its folder runs/s/t0000 (the first of t0000-t0001)" in summary
    assert "saved out/1.npz last" in said("show", "s/t0001")
    assert "Did you mean 's/t0001'?" in ask("show", "t0001", status=2)["error"]
    assert "t0000, the first trial of its best setting" in said("export", "s", "--out", "m.onnx")


def test_a_metric_goes_by_the_name_that_the_script_prints(ask):
    words = ["--", "echo", "val_loss={v}", "val_acc=0.{seed}"]
    assert "its scores val/acc 0.3" in said("sweep", "run_id=s", "v=1,2", "seed=2,4", "launcher.workers=1", *words)
    found = ask("compare", "s", "--metric", "val_loss", "--sort", "-val_loss", "--where", "val_acc>0.3")
    assert [(row["runs"], row["metrics"]["val/loss"]["mean"]) for row in found["rows"]] == [
        (["s/t0003"], 2),
        (["s/t0001"], 1),
    ]
    assert [each["id"] for each in ask("ls", "s", "--where", "last/val_loss=1", "--sort", "-val_acc")] == [
        "t0001",
        "t0000",
    ]
    assert "val/acc" in said("ls", "s", "--column", "val_acc")
    assert "No run has 'val_los'" in ask("ls", "s", "--sort", "val_los", status=2)["error"]


def test_an_unclear_verdict_beside_an_interval_without_0_is_explained():
    best, close, far, noisy = (
        {(n, None): x for n, x in enumerate(row)} for row in ([0, 0, 0], [3, 4, 6], [9, 9, 9], [-1, 1, 2])
    )
    found = versus([close, far, noisy], best, "min", picked_by_score=True)
    assert found[0].low > 0 and found[0].verdict == "unclear"
    assert "number of comparisons" in notes_on_verdicts(found)[0]
    assert not notes_on_verdicts(found[1:])
    assert lead_of_best(found).startswith("may be luck: 2 of the 3 other settings could be as good")


def test_a_sweep_of_folds_suggests_predicting_with_them_all(project):
    Path("t.csv").write_text("x,y\n" + "".join(f"{n % 7 / 3},{'ab'[n % 2]}\n" for n in range(40)))
    data = ["data=table", "data.path=t.csv", "data.target=y", "data.folds=2"]
    summary = said("sweep", "run_id=s", *data, "trainer.epochs=1", "launcher.workers=1")
    assert "use it mlrun predict runs/s FILE" in summary and "best.yaml" not in summary
    assert "its scores val/accuracy" in summary
