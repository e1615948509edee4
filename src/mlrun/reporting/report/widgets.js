"use strict";
// Users' text reaches the page only as text nodes, and Plotly only through `literal`.
const report = JSON.parse(document.getElementById("data").textContent);
const { runs, settings } = report; // a setting is the runs that differ only in seed and fold
const main = document.querySelector("main");
const COLOURS = ["#2f6fdb", "#e8772e", "#2e9e63", "#d1434b", "#8a5cd0", "#1aa3b8", "#c9a21a", "#d562a8", "#7a5a48", "#6b7785"];
const colour = (index) => COLOURS[index % COLOURS.length];
const literal = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const brief = (text, most = 22) => (text.length > most ? text.slice(0, most - 1) + "…" : text);
const figure = (value) => (typeof value === "number" ? String(Number(value.toPrecision(4))) : "-");
const duration = (seconds) => (seconds == null ? "-" : seconds < 100 ? `${figure(Number(seconds.toPrecision(2)))} s` : seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`);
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

// Returns the rows' elements. A cell is {text, value, ...}, and those without a value sort last either way.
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
        return sign * (a - b || String(a).localeCompare(String(b), "en", { numeric: true }));
      });
      for (const { line } of lines) body.append(line);
    };
  });
  return lines.map(({ line }) => line);
}

function toggle(parent, text, checked, change) {
  const box = Object.assign(document.createElement("input"), { type: "checkbox", checked });
  box.onchange = () => change(box.checked);
  add(parent, "label", {}, box, ` ${text}`);
}
