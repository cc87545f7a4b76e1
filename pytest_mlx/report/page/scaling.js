// The plot of a sweep: time or rate over its numeric parameter. It follows the conventions of charts.js.
"use strict";

const LINE_COLORS = ["accent", "own", "third", "fourth", "muted"];
const LINE_DASHES = ["solid", "dash", "dot", "dashdot"];
const MAX_TICKS = 12;

const spansDecades = (values) => Math.min(...values) > 0 && largest(values) / Math.min(...values) >= 8;

// `figure` is an index into `units`, and into each line's `figures`.
function scalingChart({ parameter, units, lines }, figure) {
  const data = lines.map((line, index) => ({
    name: plain(short(line.name, 40)),
    x: line.x,
    y: line.figures[figure],
    mode: "lines+markers",
    line: {
      color: color(LINE_COLORS[index % LINE_COLORS.length]),
      dash: LINE_DASHES[Math.floor(index / LINE_COLORS.length) % LINE_DASHES.length],
    },
    cliponaxis: false,
    hoverinfo: "text",
    hovertext: line.figures[figure].map((value, at) =>
      value && [line.name, `${parameter} ${line.labels[at]}`, `${number(value)} ${units[figure]}`].filter(Boolean).map(plain).join("<br>"),
    ),
  }));
  const ticks = new Map(lines.flatMap((line) => line.x.map((x, at) => [x, plain(line.labels[at])])));
  const [x, y] = [[...ticks.keys()], data.flatMap((trace) => trace.y).filter(Boolean)];
  const labelled = ticks.size <= MAX_TICKS ? { tickvals: x, ticktext: [...ticks.values()] } : {};
  return {
    data,
    layout: {
      showlegend: lines.length > 1,
      xaxis: axis(plain(parameter), { type: spansDecades(x) ? "log" : "linear", ...labelled }),
      yaxis: spansDecades(y) ? logAxis(plain(units[figure]), y) : axis(plain(units[figure]), { rangemode: "tozero" }),
    },
  };
}
