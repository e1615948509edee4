// The predictions of the best setting's first run.
const GUIDE = { mode: "lines", line: { color: "#9aa4b2", width: 1, dash: "dot" }, hoverinfo: "skip", showlegend: false };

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
    { ...GUIDE, x: ends, y: ends },
    { x: actual, y: predicted, mode: "markers", marker: { size: 5, color: colour(0), opacity: 0.55 }, hovertemplate: "actual %{x:.5g}<br>predicted %{y:.5g}<extra></extra>" },
  ], { xaxis: { title: { text: "actual", standoff: 4 } }, yaxis: { title: { text: "predicted" } } });
}

// ROC, precision-recall and calibration: of the positive class, or of each class against the rest.
function classCurves(parent, split, { curves, drawn, rows }) {
  const alone = curves.length === 1;
  const of = `${alone ? ` of ${brief(String(curves[0].label), 30)}` : ""}: ${split}${drawn < rows ? `, a sample of ${drawn.toLocaleString("en")}` : ""}`;
  const draw = (title, [xTitle, yTitle], guide, area, points, range = [-0.02, 1.02]) => {
    const traces = curves.map((curve, index) => ({
      name: literal(brief(String(curve.label), 14)) + (area ? ` ${figure(curve[area])}` : ""),
      mode: "lines",
      line: { color: colour(index), width: 1.8 },
      ...points(curve),
    }));
    chart(parent, title + of + (alone && area ? `, area ${figure(curves[0][area])}` : ""), [...(guide ? [{ ...GUIDE, ...guide }] : []), ...traces], {
      showlegend: !alone,
      xaxis: { title: { text: xTitle, standoff: 4 }, range },
      yaxis: { title: { text: yTitle }, range },
    });
  };
  const diagonal = { x: [0, 1], y: [0, 1] };
  const hover = (x, y) => `from a probability of %{customdata:.4g}<br>${x} %{x:.3f}<br>${y} %{y:.3f}`;
  draw("ROC", ["false positive rate", "true positive rate"], diagonal, "auroc", ({ fallout, recall, threshold }) => ({
    x: [0, ...fallout], y: [0, ...recall], customdata: [1, ...threshold], hovertemplate: hover("false positive rate", "true positive rate"),
  }));
  const chance = alone && { x: [0, 1], y: [curves[0].share, curves[0].share] };
  draw("Precision-recall", ["recall", "precision"], chance, "average_precision", ({ recall, precision, threshold }) => ({
    x: recall, y: precision, customdata: threshold, hovertemplate: hover("recall", "precision"),
  }));
  const most = Math.max(0.01, ...curves.flatMap(({ stated, observed }) => [...stated, ...observed]));
  draw("Calibration", ["predicted probability", "observed share"], diagonal, null, ({ stated, observed, sizes }) => ({
    x: stated, y: observed, customdata: sizes, mode: "lines+markers", hovertemplate: "predicted %{x:.3f}<br>observed %{y:.3f}<br>%{customdata:,} rows",
  }), [-0.03 * most, 1.05 * most]);
}

function importance(parent, { columns, metric, mode, split, rows }) {
  const shown = columns.slice(0, 20);
  const places = [...shown.keys()];
  const some = shown.length < columns.length ? `, the first ${shown.length} of ${columns.length} columns` : "";
  chart(parent, `Permutation importance: ${split}, ${rows.toLocaleString("en")} rows${some}`, [{
    type: "bar",
    orientation: "h",
    x: shown.map((each) => each.importance),
    y: places,
    error_x: { array: shown.map((each) => each.std ?? 0), color: "#5b6675", thickness: 1, width: 2 },
    marker: { color: colour(0) },
    hovertext: shown.map(({ column, changes }) => [column, ...Object.entries(changes).map(([name, change]) => `${name} ${change > 0 ? "+" : ""}${figure(change)}`)].map(literal).join("<br>")),
    hoverinfo: "text",
  }], {
    height: Math.max(280, 17 * shown.length + 70),
    xaxis: { title: { text: literal(`${mode === "max" ? "fall" : "rise"} in ${metric} if shuffled`), standoff: 4 }, zeroline: true },
    yaxis: { tickvals: places, ticktext: shown.map(({ column }) => literal(brief(String(column), 30))), autorange: "reversed", showgrid: false },
  });
}

function predictions() {
  const { importance: shuffled, ...bySplit } = report.outcomes;
  const outcomes = Object.entries(bySplit);
  if (!outcomes.length && !shuffled && !report.outcomesNote) return;
  const small = outcomes.every(([, each]) => (each.labels?.length ?? 0) <= 12);
  const parent = section(runs.length > 1 ? `Predictions of ${runs[report.featured].name}, from the best setting` : "Predictions", small ? "grid" : "grid pairs");
  if (report.outcomesNote) add(parent, "p", { className: "wide" }, report.outcomesNote);
  for (const [split, each] of outcomes) if (each.curves?.length) classCurves(parent, split, each);
  for (const [split, each] of outcomes) (each.kind === "confusion" ? confusion : scatter)(parent, split, each);
  if (shuffled) importance(parent, shuffled);
}
