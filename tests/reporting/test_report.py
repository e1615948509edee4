import json
from pathlib import Path

import numpy as np
import pandas
import pytest

import mlrun
from mlrun.reporting.curves import Curve, band, read_curves
from mlrun.reporting.entries import Entry
from mlrun.reporting.report.page import report_data

ODD = ("</script><script>alert(1)</script>", "<b>[red]</b>", "=1+1")


def test_the_report_sorts_toggles_zooms_and_keeps_text_as_text(plants, cli, browse):
    for name, lr in zip("abc", (0.01, 0.1, 0.002), strict=True):
        plants(f"run_id={name}", f"optimizer.lr={lr}", f"tags={list(ODD)}", labels=ODD)
    cli("report")
    page = browse()

    def names():
        return page.locator("#runs tbody td:first-child").all_inner_texts()

    assert names() == ["b", "a", "c"]
    for expected in (["c", "a", "b"], ["b", "a", "c"]):
        page.click("#runs th:has-text('optimizer.lr')")
        assert names() == expected
    assert ", ".join(ODD) in page.inner_text("#runs")
    ticks = page.locator(".card:has-text('Confusion matrix') .ytick text").all_text_contents()
    assert {"<b>[red]</b>", "=1+1"} <= set(ticks)
    assert page.locator(".card:has-text('Parallel coordinates') .trace").count() == 3

    chart = page.locator(".card:has(h3:text-is('val/loss')) .chart")
    page.uncheck("#show-0")
    assert chart.locator(".trace").count() == 2
    chart.scroll_into_view_if_needed()
    before, box = chart.evaluate("chart => chart.layout.xaxis.range"), chart.bounding_box()
    page.mouse.move(box["x"] + 120, box["y"] + 60)
    page.mouse.down()
    page.mouse.move(box["x"] + 220, box["y"] + 160, steps=4)
    page.mouse.up()
    page.wait_for_selector(".zoombox", state="detached")
    assert np.ptp(chart.evaluate("chart => chart.layout.xaxis.range")) < np.ptp(before) / 2

    plants("trainer.track_grad_norm=2", target="mass")
    cli("report", "latest")
    titles = browse().locator("h3").all_inner_texts()
    assert {"loss", "r2", "learning rate", "gradient norm", "Predicted against actual mass: val, 18 rows"} <= set(
        titles
    )


OVERPRINTED = """() => [...document.querySelectorAll(".chart")].flatMap((chart) => {
  const labels = [...chart.querySelectorAll(".xtick text, .ytick text, .annotation-text")];
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
  const boxes = labels.map((label) => label.getBoundingClientRect());
  return labels.filter((_, n) => boxes.slice(0, n).some((box) => meet(box, boxes[n]))).map((each) => each.textContent);
})"""


@pytest.mark.long
def test_labels_do_not_overprint(cli, browse):
    keys = [f"vars.a_setting_with_a_long_name_{n}" for n in range(6)]
    words = ",".join(f"a_long_value_of_the_setting_{n}" for n in range(30))
    swept = [*(f"{key}={words}" for key in keys), "optimizer.lr=interval(0.001,0.01)", "sweep.trials=24"]
    cli("sweep", "conf=digits_mlp", "trainer.max_steps=1", *swept)
    cli("report")
    page = browse()
    assert set(keys) <= set(page.locator("h3").all_inner_texts())
    assert page.evaluate(OVERPRINTED) == []


@pytest.mark.long
def test_the_report_draws_seeds_as_one_line_with_a_band_and_filters_and_smooths(cli, browse):
    swept = ["optimizer.lr=0.001,0.0011,0.3", "seed=0,1,2", "trainer.epochs=3", "scheduler=constant"]
    sweep = cli("sweep", "conf=digits_mlp", *swept, "--json")
    cli("report")
    page = browse()
    titles = page.locator("h3").all_inner_texts()
    assert "optimizer.lr" in titles
    assert "seed" not in titles
    assert any(title.startswith("Importance") for title in titles)
    assert page.locator(".card:has-text('95% intervals') .errorbar").count() == 2

    rows = [row.split("\t") for row in page.locator("#runs tr").all_inner_texts()]
    steps = {row[0]: int(row[rows[0].index("at step")]) for row in rows[1:]}
    assert steps == {trial["id"]: trial["best"]["step"] for trial in sweep["trials"]}
    assert min(steps.values()) < sweep["trials"][0]["step"]
    assert all(row[rows[0].index("time")].endswith(" s") for row in rows[1:])

    page.fill("#filter", "optimizer.lr<=1e-3")
    assert page.locator("#runs tbody tr:visible").count() == 3
    chart = page.locator(".card:has(h3:text-is('val/loss')) .chart")
    drawn = "chart => chart.data.filter((trace) => trace.visible).map((trace) => trace.y)"
    logs = [read_curves(Path(trial["dir"]))["val/loss"].values for trial in sweep["trials"][:3]]
    spread, mean = chart.evaluate(drawn)
    assert mean == pytest.approx(np.mean(logs, axis=0), rel=1e-4)
    assert spread == pytest.approx([*np.max(logs, axis=0), *np.min(logs, axis=0)[::-1]], rel=1e-4)
    page.fill("#smoothing", "0.5")
    assert chart.evaluate(drawn)[1] == pytest.approx(pandas.Series(mean).ewm(alpha=0.5).mean().tolist())


def test_the_confusion_matrix_agrees_with_the_predictions(plants, project):
    run = plants("data.test_path=plants.csv", "optimizer.lr=1e-3")
    predicted, labels = mlrun.load(run).predict("plants.csv").tolist(), ["fern", "ivy", "moss"]
    drawn = report_data([Entry.of(run)])["outcomes"]["test"]
    assert drawn["counts"] == [[predicted[actual::3].count(label) for label in labels] for actual in range(3)]
    (project / "plants.csv").unlink()
    assert "plants.csv" in report_data([Entry.of(run)])["outcomesNote"]


def test_eval_leaves_predictions_for_a_run_with_code_of_its_own(cli):
    cli("init")
    run = mlrun.train("config.yaml", ["trainer.epochs=1"])
    assert not report_data([Entry.of(run)])["outcomes"]
    cli("eval", "latest")
    counts = np.array(report_data([Entry.of(run)])["outcomes"]["val"]["counts"])
    assert counts.trace() / counts.sum() == run.best["metrics"]["val/accuracy"]
    assert not report_data([Entry.of(mlrun.resume(run, ["trainer.epochs=3"]))])["outcomes"]


def test_a_long_curve_keeps_its_spike(plants):
    run = plants()
    lines = (json.dumps({"step": n, "split": "train", "loss": 50 if n == 12_345 else 1}) for n in range(50_000))
    (run.dir / "metrics.jsonl").write_text("\n".join(lines))
    steps, values = report_data([Entry.of(run)])["settings"][0]["curves"]["train/loss"]
    assert len(steps) <= 4000
    assert values[steps.index(12_345)] == 50


def test_what_is_passed_on_hides_a_credential_that_was_typed_in(plants, cli, project):
    harmless = ["vars.pad_token='<|endoftext|>'", "vars.key=attention_mask"]
    for name in ("Ab12", "Cd34"):
        plants(f"vars.api_key=k{name}Zq9x81Lm", "vars.url='https://me:Zq9x81Lm@db.invalid/x'", *harmless)
    cli("report")
    page = (project / "report.html").read_text()
    assert all(text in page for text in ("https://(hidden)@db.invalid/x", "|endoftext|", "attention_mask"))
    tables = [cli("compare", *form).stdout for form in ([], ["--format", "csv"])]
    for text in (page, *tables, json.dumps(cli("compare", "--json"))):
        assert "vars.api_key" in text
        assert "Zq9x81Lm" not in text


def test_a_repeat_that_stopped_early_keeps_its_last_value_in_the_mean():
    weak, strong = Curve([1, 2], [0.25, 0.5]), Curve([1, 2, 3], [0.75, 1.0, 1.0])
    assert band([weak, strong], 100) == [[1, 2, 3], [0.5, 0.75, 0.75], [0.25, 0.5, 0.5], [0.75, 1.0, 1.0]]
