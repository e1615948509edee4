// The tables, and choosing which settings the charts show.
const settingOf = new Map(settings.flatMap((setting, index) => setting.runs.map((run) => [run, index])));
const boxes = [];
const listed = { runs: [], settings: [] };
let matching = runs.map(() => true);

function showChosen() {
  const matches = settings.map((setting) => setting.runs.some((run) => matching[run]));
  listed.runs.forEach((row, index) => (row.hidden = !matching[index]));
  listed.settings.forEach((row, index) => (row.hidden = !matches[index]));
  for (const { element, traces } of charts) {
    const own = [...traces.keys()].filter((place) => traces[place].meta?.setting !== undefined);
    const visible = own.map((place) => traces[place].meta.setting).map((index) => matches[index] && boxes[index].checked);
    if (own.length) Plotly.restyle(element, { visible }, own);
  }
}

function box(index) {
  const element = Object.assign(document.createElement("input"), { type: "checkbox", checked: true, id: `show-${index}`, onchange: showChosen });
  element.setAttribute("aria-label", `Show ${settings[index].name}`);
  element.style.accentColor = colour(index);
  return (boxes[index] = element);
}

// A term is a condition on a key or a score, such as optimizer.lr<0.01, or else text to find.
function meets(run, term) {
  const fields = { ...Object.fromEntries(Object.entries(run.settings).map(([key, [, text]]) => [key, text])), ...run.scores, status: run.status };
  const [, key, operator, wanted] = /^(.+?)(<=|>=|!=|=|<|>)(.+)$/.exec(term) ?? [];
  if (!key) return [run.name, ...run.tags, ...Object.values(fields)].some((each) => typeof each === "string" && each.toLowerCase().includes(term.toLowerCase()));
  const value = fields[key] ?? fields[`${key}.name`];
  if (value == null) return false;
  const [a, b] = Number.isNaN(value - wanted) ? [String(value), wanted] : [Number(value), Number(wanted)];
  return { "=": a === b, "!=": a !== b, "<": a < b, "<=": a <= b, ">": a > b, ">=": a >= b }[operator];
}

function controls(heading) {
  toggle(heading, "show all", true, (shown) => {
    for (const each of boxes) each.checked = shown;
    showChosen();
  });
  const filter = add(heading, "input", { type: "search", id: "filter", placeholder: "filter: text, key=value or val/loss<0.5" });
  filter.setAttribute("aria-label", "Filter the runs");
  filter.oninput = () => {
    const terms = filter.value.split(/\s+/).filter(Boolean);
    matching = runs.map((run) => terms.every((term) => meets(run, term)));
    showChosen();
  };
}

function settingsTable() {
  const [headings, ...groups] = report.groups;
  const cell = (text) => ({ text, value: text === "-" ? null : /^[-+]?\d[\d.,e+-]*( ± .*| to .*|\/\d+)?$/.test(text) ? parseFloat(text.replaceAll(",", "")) : text });
  const rows = groups.map((row, index) => {
    const [name, ...cells] = [...row, ...report.versusHeadings.map((_, column) => settings[index].versusCells[column] ?? "-")].map(cell);
    return [{ ...name, before: box(index) }, ...cells];
  });
  const parent = section("Settings, with their mean and spread over seeds and folds", "");
  controls(parent.heading);
  listed.settings = table(parent, "groups", [...headings, ...report.versusHeadings], rows);
}

function runsTable() {
  const tagged = runs.some((run) => run.tags.length);
  const changed = runs.some((run) => run.changed);
  const measured = report.metrics.filter((name) => name.startsWith("val/") && runs.some((run) => run.baseline?.metrics[name] != null));
  const count = (value) => ({ text: value?.toLocaleString("en") ?? "-", value });
  const rows = runs.map((run, index) => [
    { text: run.name, value: run.name, before: report.groups ? null : box(settingOf.get(index)) },
    { text: run.status + (run.simulated ? " (simulated)" : "") + (run.changed ? " (changed)" : ""), value: run.status, className: run.status, title: run.error ?? run.changed },
    ...(tagged ? [{ text: run.tags.join(", "), value: run.tags.join(", ") }] : []),
    ...report.keys.map((key) => ({ text: run.settings[key]?.[1] ?? "-", value: run.settings[key]?.[0] })),
    ...report.metrics.flatMap((name) => {
      const [value, baseline] = [run.scores[name], run.baseline?.metrics[name]];
      const beside = { text: figure(baseline), value: baseline, className: "baseline", title: run.baseline ? `always ${run.baseline.answer}` : "" };
      return [{ text: figure(value), value }, ...(measured.includes(name) ? [beside] : [])];
    }),
    count(run.bestStep ?? run.step),
    count(run.step),
    { text: duration(run.seconds), value: run.seconds },
    ...(changed ? [{ text: run.changed, value: run.changed || null }] : []),
  ]);
  const parent = section("Runs, and the keys that differ", "");
  if (!report.groups) controls(parent.heading);
  const scores = report.metrics.flatMap((name) => (measured.includes(name) ? [name, "baseline"] : [name]));
  const headings = ["run", "status", ...(tagged ? ["tags"] : []), ...report.keys, ...scores, "at step", "of steps", "time", ...(changed ? ["changed"] : [])];
  listed.runs = table(parent, "runs", headings, rows);
}

function scoresTable() {
  const [{ scores, last, baseline }] = runs;
  const rows = Object.keys({ ...scores, ...last }).map((name) => [
    { text: name, value: name },
    ...[scores[name], name.startsWith("test/") ? null : last[name], ...(baseline ? [baseline.metrics[name]] : [])].map((value) => ({ text: figure(value), value })),
  ]);
  table(section("Scores", ""), "scores", ["metric", "at the best checkpoint", "last", ...(baseline ? ["baseline"] : [])], rows);
}
