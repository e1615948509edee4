// The best run's predictions.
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
