"use strict";
// Users' text reaches the page only as text nodes, and Plotly only through `literal`.
const report = JSON.parse(document.getElementById("data").textContent);
const { runs } = report;
const main = document.querySelector("main");
const COLOURS = ["#2f6fdb", "#e8772e", "#2e9e63", "#d1434b", "#8a5cd0", "#1aa3b8", "#c9a21a", "#d562a8", "#7a5a48", "#6b7785"];
const colour = (index) => COLOURS[index % COLOURS.length];
const literal = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const brief = (text, most = 22) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const figure = (value) => (typeof value === "number" ? String(Number(value.toPrecision(4))) : "-");
const hidden = new Set();
const charts = [];

function add(parent, tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return parent.appendChild(element);
}

function section(title, className) {
  const heading = add(main, "h2", {}, title);
  return Object.assign(add(main, "div", { className }), { heading });
}

function chart(parent, title, traces, layout, className = "") {
  const card = add(parent, "div", { className: `card ${className}` });
  add(card, "h3", {}, title);
  const axis = { gridcolor: "#eef0f3", zeroline: false, automargin: true, exponentformat: "e" };
  const element = add(card, "div", { className: "chart" });
  element.style.height = `${layout.height ?? 280}px`;
  const whole = {
    margin: { l: 50, r: 16, t: 24, b: 36 },
    font: { family: "system-ui, sans-serif", size: 11, color: "#5b6675" },
    paper_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { namelength: -1 },
    ...layout,
    xaxis: { ...axis, ...layout.xaxis },
    yaxis: { ...axis, ...layout.yaxis },
  };
  charts.push({ element, traces, layout: whole });
  return element;
}

// A cell is {text, value, ...}. Those without a value sort last either way.
function table(parent, id, headings, rows) {
  const element = add(add(parent, "div", { className: "card scroll" }), "table", { id });
  const header = add(add(element, "thead"), "tr");
  const body = add(element, "tbody");
  const lines = rows.map((cells) => {
    const line = add(body, "tr");
    for (const { text, className = "", title = "", before } of cells) {
      add(line, "td", { className, title }, ...(before ? [before] : []), text);
    }
    return { line, cells };
  });
  headings.forEach((heading, column) => {
    const cell = add(header, "th", { scope: "col" });
    add(cell, "button", {}, heading);
    cell.onclick = () => {
      const sign = cell.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of header.children) other.removeAttribute("aria-sort");
      cell.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      lines.sort((one, other) => {
        const [a, b] = [one.cells[column].value, other.cells[column].value];
        if (a == null || b == null) return (a == null) - (b == null);
        const numbers = typeof a === "number" && typeof b === "number";
        return sign * (numbers ? a - b : String(a).localeCompare(String(b), "en", { numeric: true }));
      });
      for (const { line } of lines) body.append(line);
    };
  });
}

function showRuns(indices, shown) {
  for (const index of indices) {
    hidden[shown ? "delete" : "add"](index);
    document.getElementById(`show-${index}`).checked = shown;
  }
  for (const { element, traces } of charts) {
    const own = traces.flatMap((trace, place) => (trace.meta?.run === undefined ? [] : [place]));
    if (own.length) Plotly.restyle(element, { visible: own.map((place) => !hidden.has(traces[place].meta.run)) }, own);
  }
}

function toggle(parent, text, checked, change) {
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked });
  box.onchange = () => change(box.checked);
  add(parent, "label", {}, box, ` ${text}`);
}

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

function runsTable() {
  const tagged = runs.some((run) => run.tags.length);
  const changed = runs.some((run) => run.changed);
  const measured = report.metrics.filter((name) => name.startsWith("val/") && runs.some((run) => run.baseline?.metrics[name] != null));
  const rows = runs.map((run, index) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox", checked: true, id: `show-${index}` });
    box.setAttribute("aria-label", `Show ${run.name}`);
    box.style.accentColor = colour(index);
    box.onchange = () => showRuns([index], box.checked);
    return [
      { text: run.name, value: run.name, before: box },
      { text: run.status + (run.simulated ? " (simulated)" : "") + (run.changed ? " (changed)" : ""), value: run.status, className: run.status, title: run.error ?? run.changed },
      ...(tagged ? [{ text: run.tags.join(", "), value: run.tags.join(", ") }] : []),
      ...report.keys.map((key) => ({ text: run.settings[key]?.[1] ?? "-", value: run.settings[key]?.[0] })),
      ...report.metrics.flatMap((name) => {
        const [value, baseline] = [run.scores[name], run.baseline?.metrics[name]];
        const beside = { text: figure(baseline), value: baseline, className: "baseline", title: run.baseline ? `always ${run.baseline.answer}` : "" };
        return [{ text: figure(value), value }, ...(measured.includes(name) ? [beside] : [])];
      }),
      { text: run.step.toLocaleString("en"), value: run.step },
      ...(changed ? [{ text: run.changed, value: run.changed || null }] : []),
    ];
  });
  const parent = section("Runs, and the keys that differ", "");
  toggle(parent.heading, "show all", true, (shown) => showRuns([...runs.keys()], shown));
  const scores = report.metrics.flatMap((name) => (measured.includes(name) ? [name, "baseline"] : [name]));
  table(parent, "runs", ["run", "status", ...(tagged ? ["tags"] : []), ...report.keys, ...scores, "step", ...(changed ? ["changed"] : [])], rows);
  if (!report.groups) return;
  const [headings, ...groups] = report.groups;
  const cell = (text) => ({ text, value: text === "-" ? null : /^-?\d[\d.e+-]*( ± .*)?$/.test(text) ? parseFloat(text) : text });
  table(section("Mean and spread over seeds and folds", ""), "groups", headings, groups.map((row) => row.map(cell)));
}

function scoresTable() {
  const [{ scores, last, baseline }] = runs;
  const rows = Object.keys({ ...scores, ...last }).map((name) => [
    { text: name, value: name },
    ...[scores[name], name.startsWith("test/") ? null : last[name], ...(baseline ? [baseline.metrics[name]] : [])].map((value) => ({ text: figure(value), value })),
  ]);
  table(section("Scores", ""), "scores", ["metric", "at the best checkpoint", "last", ...(baseline ? ["baseline"] : [])], rows);
}

function line([x, y], name, color, extra = {}) {
  const mode = x.length < 30 ? "lines+markers" : "lines";
  const hovertemplate = "%{y:.5g} at step %{x:,}";
  return { x, y, name: literal(name), mode, line: { color, width: 1.6 }, marker: { size: 4 }, hovertemplate, ...extra };
}

// One run has a chart for each quantity, with a line for each split. Several have a line for each run.
function curves() {
  const plots = new Map();
  runs.forEach((run, index) => {
    for (const [key, points] of Object.entries(run.curves)) {
      const [split, name, ...path] = key.split("/");
      const byLayer = name === "grad_norm" && path.length;
      const title = runs.length > 1 ? key : byLayer ? "grad_norm by parameter" : [name, ...path].join("/");
      if (!plots.has(title)) plots.set(title, []);
      const traces = plots.get(title);
      if (runs.length > 1) traces.push(line(points, run.name, colour(index), { meta: { run: index } }));
      else if (byLayer) traces.push(line(points, path.join("/"), colour(traces.length)));
      else traces.push(line(points, split, colour(split === "train" ? 0 : 1)));
    }
  });
  if (!plots.size) return null;
  const parent = section("Curves", "grid");
  const rank = (title) => 4 * /grad_norm/.test(title) + 2 * /(^|\/)lr$/.test(title) + !/loss$/.test(title);
  const elements = [...plots].sort(([a], [b]) => rank(a) - rank(b)).map(([title, traces]) => {
    const alone = runs.length === 1;
    const best = alone && runs[0].bestStep != null && traces.some((trace) => trace.name === "val");
    const mark = { type: "line", x0: runs[0].bestStep, x1: runs[0].bestStep, yref: "paper", y0: 0, y1: 1 };
    const label = { text: "best", textposition: "end", textangle: 0, xanchor: "right", font: { size: 10 } };
    return chart(parent, title.replace(/^lr$/, "learning rate").replace(/^grad_norm/, "gradient norm"), traces, {
      showlegend: alone && traces.length > 1 && traces.length < 4,
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      xaxis: { title: { text: "step", standoff: 4 }, exponentformat: "SI" },
      shapes: best ? [{ ...mark, label, line: { color: "#9aa4b2", width: 1, dash: "dot" } }] : [],
    });
  });
  toggle(parent.heading, "log scale", false, (log) => {
    for (const element of elements) Plotly.relayout(element, { "yaxis.type": log ? "log" : "linear", "yaxis.autorange": true });
  });
  return parent;
}

// Places values from 0 to 1: numbers by size (by logarithm if they span a factor of 20), anything else in turn.
function scale(pairs) {
  const distinct = [...new Map(pairs.map(([value, text]) => [text, value]))];
  if (!distinct.every(([, value]) => typeof value === "number")) {
    const texts = distinct.map(([text]) => text).sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
    const place = ([, text]) => (texts.length > 1 ? texts.indexOf(text) / (texts.length - 1) : 0.5);
    return { place, ticks: texts.map((text) => [place([null, text]), text]) };
  }
  const values = distinct.map(([, value]) => value);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const [to, from] = least > 0 && most / least >= 20 ? [Math.log, Math.exp] : [Number, Number];
  const place = ([value]) => (most > least ? (to(value) - to(least)) / (to(most) - to(least)) : 0.5);
  const even = [0, 0.25, 0.5, 0.75, 1].map((part) => from(to(least) + part * (to(most) - to(least))));
  const ticks = (values.length > 6 ? even : values).map((value) => [place([value]), String(Number(value.toPrecision(3)))]);
  return { place, ticks: ticks.sort(([a], [b]) => a - b).filter(([at], n, all) => !n || at - all[n - 1][0] > 0.04) };
}

function parameters() {
  if (!report.goal) return; // no score is comparable across these runs
  const [metric, mode] = report.goal;
  const scored = [...runs.keys()].filter((index) => typeof runs[index].scores[metric] === "number");
  if (scored.length < 3 || !report.keys.length) return;
  const score = (index) => runs[index].scores[metric];
  const axes = [
    ...report.keys.slice(0, 12).map((key) => [key, (index) => runs[index].settings[key] ?? [null, "-"]]),
    [metric, (index) => [score(index), figure(score(index))]],
  ].map(([name, read]) => ({ name, read, ...scale(scored.map(read)) }));
  const told = (index) => [runs[index].name, ...axes.map(({ name, read }) => `${name} = ${read(index)[1]}`)].map(literal).join("<br>");
  const byScore = scored.toSorted((a, b) => (mode === "max" ? 1 : -1) * (score(a) - score(b)));
  const lines = byScore.map((index, rank) => {
    const merit = rank / (byScore.length - 1);
    return {
      x: [...axes.keys()],
      // Fanned out a little on the settings, or runs that share one would hide each other.
      y: axes.map(({ place, read }, n) => place(read(index)) + (n < axes.length - 1 ? 0.07 * (0.5 - merit) : 0)),
      mode: "lines+markers",
      marker: { size: 5 },
      line: { color: `hsl(217, ${20 + 60 * merit}%, ${84 - 50 * merit}%)`, width: merit === 1 ? 3 : 1.5 },
      text: told(index),
      hoverinfo: "text",
      meta: { run: index },
    };
  });
  const tick = { showarrow: false, xanchor: "left", xshift: 5, bgcolor: "rgba(255,255,255,0.8)" };
  const parent = section(`Settings against ${metric}`, "grid");
  chart(parent, "Parallel coordinates: darker is better", lines, {
    height: 350,
    margin: { l: 50, r: 16, t: 52, b: 24 }, // room for the toolbar above the axes' names
    xaxis: { side: "top", tickvals: [...axes.keys()], ticktext: axes.map(({ name }) => literal(brief(name, 30))), gridcolor: "#9aa4b2", range: [-0.1, axes.length - 0.8] },
    yaxis: { visible: false, range: [-0.06, 1.06] },
    annotations: axes.flatMap(({ ticks }, x) => ticks.slice(0, 20).map(([y, text]) => ({ x, y, text: literal(brief(text)), ...tick }))),
  }, "wide");
  for (const { name, read, place, ticks } of axes.slice(0, -1)) {
    const points = scored.map((index) => ({
      x: [place(read(index))],
      y: [score(index)],
      mode: "markers",
      marker: { size: 9, color: colour(index), opacity: 0.85 },
      text: told(index),
      hoverinfo: "text",
      meta: { run: index },
    }));
    chart(parent, name, points, {
      xaxis: { tickvals: ticks.map(([at]) => at), ticktext: ticks.map(([, text]) => literal(brief(text))), range: [-0.1, 1.1] },
      yaxis: { title: { text: literal(metric) } },
    });
  }
}

function confusion(parent, split, { labels, counts, rows }) {
  const places = [...labels.keys()];
  const shares = counts.map((row) => row.map((count) => count / (row.reduce((a, b) => a + b) || 1)));
  const axis = { tickvals: places, ticktext: labels.map((label) => literal(brief(String(label)))), showgrid: false };
  const told = (count, actual, predicted) => `actual: ${literal(labels[actual])}<br>predicted: ${literal(labels[predicted])}<br>${count}`;
  chart(parent, `Confusion matrix: ${split}, ${rows.toLocaleString("en")} predictions`, [{
    type: "heatmap",
    z: shares,
    zmin: 0,
    zmax: 1,
    xgap: 1,
    ygap: 1,
    showscale: false,
    colorscale: [[0, "#f7f9fc"], [0.1, "#d3e1f7"], [1, "#1f56b5"]],
    text: counts.map((row) => row.map((count) => (count ? String(count) : ""))),
    texttemplate: "%{text}",
    hovertext: counts.map((row, actual) => row.map((count, predicted) => told(count, actual, predicted))),
    hoverinfo: "text",
  }], {
    height: labels.length > 12 ? 20 * labels.length + 120 : 280,
    xaxis: { ...axis, title: { text: "predicted", standoff: 4 } },
    yaxis: { ...axis, title: { text: "actual" }, autorange: "reversed" },
  });
}

function scatter(parent, split, { actual, predicted, target, rows }) {
  const ends = [Math.min(...actual), Math.max(...actual)];
  const sample = actual.length < rows ? `${actual.length.toLocaleString("en")} of ` : "";
  chart(parent, `Predicted against actual ${target}: ${split}, ${sample}${rows.toLocaleString("en")} rows`, [
    { x: ends, y: ends, mode: "lines", line: { color: "#9aa4b2", width: 1, dash: "dot" }, hoverinfo: "skip" },
    { x: actual, y: predicted, mode: "markers", marker: { size: 5, color: colour(0), opacity: 0.55 }, hovertemplate: "actual %{x:.5g}<br>predicted %{y:.5g}<extra></extra>" },
  ], { xaxis: { title: { text: "actual", standoff: 4 } }, yaxis: { title: { text: "predicted" } } });
}

function predictions(curvesGrid) {
  const outcomes = Object.entries(report.outcomes);
  if (!outcomes.length && !report.outcomesNote) return;
  const small = runs.length === 1 && outcomes.length && outcomes.every(([, each]) => (each.labels?.length ?? 0) <= 12);
  const title = runs.length > 1 ? `Predictions of the best run, ${runs[0].name}` : "Predictions";
  const parent = (small && curvesGrid) || section(title, "grid pairs");
  if (report.outcomesNote) add(parent, "p", { className: "wide" }, report.outcomesNote);
  for (const [split, each] of outcomes) (each.kind === "confusion" ? confusion : scatter)(parent, split, each);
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
if (runs.length > 1) runsTable();
parameters();
predictions(curves());
if (runs.length === 1) scoresTable();
config();
add(main, "footer", {}, `Made by ${report.made}. Drag on a chart to zoom, and double-click to go back.`);
// Only now, so that each chart finds its final width.
const controls = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
Promise.all(charts.map(({ element, traces, layout }) => Plotly.newPlot(element, traces, layout, controls))).then(() => {
  document.body.dataset.ready = "true";
});
