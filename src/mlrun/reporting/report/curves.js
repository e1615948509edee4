// Metrics against the step.
function line([x, y], name, color, extra = {}) {
  const mode = x.length < 30 ? "lines+markers" : "lines";
  const hovertemplate = "%{y:.5g} at step %{x:,}";
  return { x, y, name: literal(name), mode, line: { color, width: 1.6 }, marker: { size: 4 }, hovertemplate, ...extra };
}

// The range of a setting's seeds and folds, as one closed shape.
function band([x, , low, high], color, meta) {
  return { x: [...x, ...x.toReversed()], y: [...high, ...low.toReversed()], fill: "toself", fillcolor: `${color}26`, mode: "none", hoverinfo: "skip", meta };
}

// A moving average, corrected for its start at zero.
function smoothed(values, weight) {
  let mean = 0;
  return values.map((value, n) => (mean = weight * mean + (1 - weight) * value) / (1 - weight ** (n + 1)));
}

function smoothing(parent, elements) {
  const logged = elements.map((element) => charts.find((each) => each.element === element).traces.map(({ y, fill }) => ({ y, fill })));
  const slider = Object.assign(document.createElement("input"), { type: "range", id: "smoothing", min: 0, max: 0.99, step: 0.01, value: 0 });
  slider.onchange = () => {
    const smooth = (values) => smoothed(values, slider.valueAsNumber);
    const edges = (y) => [...smooth(y.slice(0, y.length / 2)), ...smooth(y.slice(y.length / 2).reverse()).reverse()];
    elements.forEach((element, n) => Plotly.restyle(element, { y: logged[n].map(({ y, fill }) => (fill ? edges(y) : smooth(y))) }));
  };
  add(parent, "label", {}, "smoothing ", slider);
}

// One run has a chart for each quantity, with a line for each split. Several have a line for each setting.
function curves() {
  const plots = new Map();
  settings.forEach((setting, index) => {
    for (const [key, points] of Object.entries(setting.curves)) {
      const [split, name, ...path] = key.split("/");
      const byLayer = name === "grad_norm" && path.length;
      const title = runs.length > 1 ? key : byLayer ? "grad_norm by parameter" : [name, ...path].join("/");
      if (!plots.has(title)) plots.set(title, []);
      const traces = plots.get(title);
      const meta = { setting: index };
      if (points.length > 2) traces.unshift(band(points, colour(index), meta));
      if (runs.length > 1) traces.push(line(points, setting.name, colour(index), { meta }));
      else if (byLayer) traces.push(line(points, path.join("/"), colour(traces.length)));
      else traces.push(line(points, split, colour(split === "train" ? 0 : 1)));
    }
  });
  if (!plots.size) return;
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
  smoothing(parent.heading, elements);
}
