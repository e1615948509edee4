// The page, from top to bottom.
function heading() {
  add(main, "h1", {}, report.title);
  const [run] = runs;
  if (runs.length > 1) {
    const counts = new Map();
    for (const { status } of runs) counts.set(status, (counts.get(status) ?? 0) + 1);
    const ranked = report.goal ? ` · ranked by ${report.goal.toReversed().join(" ")}` : "";
    add(main, "p", {}, [...counts].map(([status, count]) => `${count} ${status}`).join(", ") + ranked);
    return;
  }
  const line = add(main, "p");
  add(line, "b", { className: run.status }, run.status);
  line.append(` at step ${run.step.toLocaleString("en")}`);
  for (const [name, fact] of Object.entries(report.facts)) line.append(` · ${name === "tags" ? "tags: " : ""}${fact}`);
  if (run.changed) add(main, "p", {}, `Changed on the way: ${run.changed}. The config below is that of the best step.`);
  if (run.error) add(main, "pre", {}, run.error);
  const tiles = add(main, "div", { className: "tiles" });
  const facts = report.metrics.map((name) => [name, figure(run.scores[name]), run.baseline?.metrics[name]]);
  if (run.bestStep != null) facts.push(["best step", run.bestStep.toLocaleString("en")]);
  if (run.seconds != null) facts.push(["time", duration(run.seconds)]);
  for (const [name, value, baseline] of facts) {
    const tile = add(tiles, "div", { className: "tile" });
    add(tile, "span", {}, name);
    add(tile, "b", {}, value);
    if (baseline != null) add(tile, "span", {}, `baseline ${figure(baseline)}`);
  }
  if (run.baseline) add(main, "p", {}, `The baseline always answers ${run.baseline.answer}.`);
}

function notes() {
  if (!report.notes.length) return;
  const list = add(section("Notes", "card scroll"), "ul", { id: "notes" });
  for (const note of report.notes) add(list, "li", {}, note);
}

function config() {
  const list = add(section(runs.length > 1 ? "Config that all share" : "Config", "card"), "dl");
  for (const [key, value] of Object.entries(report.shared)) {
    const pair = add(list, "div");
    add(pair, "dt", {}, key);
    add(pair, "dd", {}, value);
  }
}

heading();
notes();
if (report.groups) settingsTable();
if (runs.length > 1) runsTable();
parameters();
curves();
predictions();
if (runs.length === 1) scoresTable();
config();
add(main, "footer", {}, `Made by ${report.made}. Drag on a chart to zoom, and double-click to go back.`);
// Only now, so that each chart finds its final width.
const plotOptions = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
Promise.all(charts.map(({ element, traces, layout }) => Plotly.newPlot(element, traces, layout, plotOptions))).then(() => {
  document.body.dataset.ready = "true";
});
