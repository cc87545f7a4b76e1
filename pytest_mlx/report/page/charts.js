// Each chart is a function from data to Plotly's {data, layout}, or to null if there is nothing to draw.
"use strict";

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels, and a test's name must stay text.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const unplain = (text) => text.replace(/&lt;/g, "<").replace(/&gt;/g, ">").replace(/&amp;/g, "&");
const short = (text, length = 24) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: value >= 1000 ? 4 : 3 });
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const listItem = (textContent, className = "") => Object.assign(document.createElement("li"), { textContent, className });

function axis(title, more = {}) {
  const lines = { gridcolor: color("line"), zeroline: false };
  return { title: { text: title, standoff: 8 }, automargin: true, fixedrange: true, ...lines, ...more };
}

function logAxis(title, values) {
  const dtick = largest(values) / Math.min(...values) > 100 ? 1 : "D2"; // decades, or 1, 2 and 5 of each
  return axis(title, { type: "log", dtick, minorloglabels: "complete", exponentformat: "none", separatethousands: true });
}

function bars(rows) {
  if (!rows.length) return null;
  const y = rows.map((_, index) => index);
  const common = { type: "bar", orientation: "h", y, hoverinfo: "text", textposition: "none" };
  const labels = rows.map((row) => number(row.gbs) + (row.share ? ` (${row.share})` : ""));
  const peaks = [...new Set(rows.map((row) => row.peak))];
  const known = peaks.some(Boolean);
  const peak = {
    ...common,
    name: known && peaks.length === 1 ? `peak, ${number(peaks[0])} GB/s` : "peak",
    x: rows.map((row) => row.peak),
    hovertext: rows.map((row) => row.peak && `peak ${number(row.peak)} GB/s`),
    marker: { color: color("line") },
  };
  const measured = {
    ...common,
    name: "measured",
    x: rows.map((row) => row.gbs),
    text: labels,
    textposition: "auto",
    textangle: 0,
    insidetextfont: { color: color("card") },
    outsidetextfont: { color: color("text") },
    hovertext: rows.map((row, index) => `${plain(row.name)}: ${labels[index]}`),
    marker: { color: color("accent") },
  };
  const names = rows.map((row) => plain(row.name.replace(/(.{1,18})( |$)/g, "$1\n").trim()).replaceAll("\n", "<br>"));
  return {
    data: known ? [peak, measured] : [measured],
    layout: {
      barmode: "overlay",
      showlegend: known,
      xaxis: axis("GB/s", { rangemode: "tozero" }),
      yaxis: axis("", { tickvals: y, ticktext: names, ticklabelstandoff: 6, autorange: "reversed", showgrid: false }),
    },
  };
}

function kernelsChart(machine) {
  return bars(machine.kernels.map((kernel) => ({ ...kernel, peak: machine.peak })));
}

function fleetChart(machines) {
  const measured = machines.filter((machine) => machine.best);
  const rows = measured.map((machine) => ({ ...machine.best, name: machine.label, peak: machine.peak }));
  return bars(rows.sort((a, b) => b.gbs - a.gbs));
}

function rule(name, x, y, line) {
  return { name, x, y, mode: "lines", hoverinfo: "name+y", line: { width: 1.5, color: color("muted"), ...line } };
}

function sweepChart({ sweep, peak }) {
  if (!sweep.length) return null;
  const x = sweep.map(([bytes]) => bytes);
  const measured = {
    name: "measured",
    x,
    y: sweep.map(([, , gbs]) => gbs),
    mode: "lines+markers",
    line: { color: color("accent") },
    cliponaxis: false,
    hoverinfo: "text",
    hovertext: sweep.map(([, size, gbs]) => `${size}: ${number(gbs)} GB/s`),
  };
  const limit = peak ? [rule("peak", [x[0], x.at(-1)], [peak, peak], { dash: "dash" })] : [];
  return {
    data: [measured, ...limit],
    layout: {
      showlegend: Boolean(peak),
      xaxis: axis("size of each array", { type: "log", tickvals: x, ticktext: sweep.map(([, size]) => size) }),
      yaxis: axis("GB/s", { rangemode: "tozero" }),
    },
  };
}
