// Settings against the score that ranks them.
const AXIS_WIDTH = 150; // pixels that hold an axis's name and its labels

// Drops each label that would print over the one before.
function spaced(ticks) {
  let last = -1;
  return ticks.filter(([at]) => at - last > 0.08 && ((last = at), true));
}

// Places values from 0 to 1: numbers by size (by logarithm if they span a factor of 20), anything else in turn.
function scale(pairs) {
  const distinct = [...new Map(pairs.map(([value, text]) => [text, value]))];
  if (!distinct.every(([, value]) => typeof value === "number")) {
    const texts = distinct.map(([text]) => text).sort((a, b) => a - b || a.localeCompare(b, "en", { numeric: true }));
    const place = ([, text]) => (texts.length > 1 ? texts.indexOf(text) / (texts.length - 1) : 0.5);
    return { place, ticks: spaced(texts.map((text) => [place([null, text]), text])) };
  }
  const values = distinct.map(([, value]) => value);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const [to, from] = least > 0 && most / least >= 20 ? [Math.log, Math.exp] : [Number, Number];
  const place = ([value]) => (most > least ? (to(value) - to(least)) / (to(most) - to(least)) : 0.5);
  const even = [0, 0.25, 0.5, 0.75, 1].map((part) => from(to(least) + part * (to(most) - to(least))));
  const ticks = (values.length > 6 ? even : values).map((value) => [place([value]), String(Number(value.toPrecision(3)))]);
  return { place, ticks: spaced(ticks.sort(([a], [b]) => a - b)) };
}

function parallel(parent, axes, scored, mode, told) {
  const byScore = scored.toSorted((a, b) => (mode === "max" ? 1 : -1) * (settings[a].score - settings[b].score));
  const lines = byScore.map((index, rank) => {
    const merit = rank / (byScore.length - 1);
    return {
      x: [...axes.keys()],
      // Fanned out a little on the settings, or lines that share one would hide each other.
      y: axes.map(({ place, read }, n) => place(read(index)) + (n < axes.length - 1 ? 0.07 * (0.5 - merit) : 0)),
      mode: "lines+markers",
      marker: { size: 5 },
      line: { color: `hsl(217, ${20 + 60 * merit}%, ${84 - 50 * merit}%)`, width: merit === 1 ? 3 : 1.5 },
      text: told(index),
      hoverinfo: "text",
      meta: { setting: index },
    };
  });
  const tick = { showarrow: false, xanchor: "left", xshift: 5, bgcolor: "rgba(255,255,255,0.8)" };
  const heading = (name) => name.replace(/\.(?!.*\.)/, ".\n").split("\n").map((part) => literal(brief(part, 18))).join("<br>");
  const element = chart(parent, "Parallel coordinates: darker is better", lines, {
    height: 370,
    margin: { l: 70, r: 16, t: 66, b: 24 }, // room for the toolbar above the axes' names
    xaxis: { side: "top", tickangle: 0, tickvals: [...axes.keys()], ticktext: axes.map(({ name }) => heading(name)), gridcolor: "#9aa4b2", range: [-0.1, axes.length - 0.6] },
    yaxis: { visible: false, range: [-0.06, 1.06] },
    annotations: axes.flatMap(({ ticks }, x) => ticks.map(([y, text]) => ({ x, y, text: literal(brief(text, 16)), ...tick }))),
  }, "wide scroll-sideways");
  element.style.minWidth = `${AXIS_WIDTH * axes.length + 90}px`;
}

// Bars that go by place and not by name, since two names may be cut to the same text.
function rowAxis(names) {
  return { tickvals: [...names.keys()], ticktext: names.map((name) => literal(brief(name, 30))), range: [names.length - 0.5, -0.5], showgrid: false };
}

function keyImportance(parent, keys) {
  const known = keys.filter((key) => report.importance[key] != null);
  if (!known.length) return;
  const shares = known.map((key) => report.importance[key]);
  chart(parent, "Importance: how much of the ranking each key explains alone", [
    { type: "bar", orientation: "h", x: shares, y: [...known.keys()], width: 0.6, marker: { color: colour(0) }, hovertemplate: "%{x:.0%}<extra></extra>" },
  ], { xaxis: { range: [0, 1], tickformat: ".0%" }, yaxis: rowAxis(known) });
}

function intervals(parent, metric, told) {
  const tested = [...settings.keys()].filter((index) => settings[index].againstBest && settings[index].versus.low != null).slice(0, 15);
  if (!tested.length) return;
  const points = tested.map((index, place) => {
    const { difference, high, verdict } = settings[index].versus;
    return {
      x: [difference],
      y: [place],
      mode: "markers",
      marker: { size: 9, color: colour(index), symbol: verdict === "unclear" ? "circle-open" : "circle" },
      error_x: { array: [high - difference], color: colour(index), thickness: 1.5 },
      text: `${told(index)}<br>${literal(settings[index].versusCells.at(-1))}`,
      hoverinfo: "text",
      meta: { setting: index },
    };
  });
  chart(parent, "Difference from the best, with 95% intervals: hollow is unclear", points, {
    height: Math.max(280, 18 * tested.length + 70),
    xaxis: { title: { text: literal(metric), standoff: 4 }, zeroline: true, zerolinecolor: "#9aa4b2", rangemode: "tozero" },
    yaxis: rowAxis(tested.map((index) => settings[index].name)),
  });
}

function parameters() {
  if (!report.goal) return; // no score is comparable across these runs
  const [metric, mode] = report.goal;
  const scored = [...settings.keys()].filter((index) => settings[index].score != null);
  const keys = Object.keys(report.importance).sort((a, b) => report.importance[b] - report.importance[a]).slice(0, 12);
  if (runs.length < 3 || scored.length < 2 || !keys.length) return;
  const axes = [
    ...keys.map((key) => [key, (index) => runs[settings[index].runs[0]].settings[key] ?? [null, "-"]]),
    [metric, (index) => [settings[index].score, figure(settings[index].score)]],
  ].map(([name, read]) => ({ name, read, ...scale(scored.map(read)) }));
  const told = (index) => [settings[index].name, ...axes.map(({ name, read }) => `${name} = ${read(index)[1]}`)].map(literal).join("<br>");
  const parent = section(`Settings against ${metric}`, "grid");
  parallel(parent, axes, scored, mode, told);
  intervals(parent, metric, told);
  keyImportance(parent, keys);
  for (const { name, read, place, ticks } of axes.slice(0, -1)) {
    const points = scored.map((index) => ({
      x: settings[index].runs.map(() => place(read(index))),
      y: settings[index].runs.map((run) => runs[run].scores[metric]),
      mode: "markers",
      marker: { size: 9, color: colour(index), opacity: 0.85 },
      text: told(index),
      hoverinfo: "text",
      meta: { setting: index },
    }));
    const slanted = ticks.some(([at, text], n) => n && 3.5 * (brief(text).length + brief(ticks[n - 1][1]).length) + 6 > 240 * (at - ticks[n - 1][0]));
    chart(parent, name, points, {
      xaxis: { tickvals: ticks.map(([at]) => at), ticktext: ticks.map(([, text]) => literal(brief(text))), tickangle: slanted ? -90 : 0, range: [-0.1, 1.1] },
      yaxis: { title: { text: literal(metric) } },
    });
  }
}
