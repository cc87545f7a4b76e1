// The plot of a sweep: time or rate over its numeric parameter. It follows the conventions of charts.js.
"use strict";

const LINE_COLORS = ["accent", "own", "third", "fourth", "muted"];
const LINE_DASHES = ["solid", "dash", "dot", "dashdot"];
const MAX_TICKS = 12;

const spansDecades = (values) => Math.min(...values) > 0 && largest(values) / Math.min(...values) >= 8;

// `figure` is an index into `figures`, each of which has a value for every row of the sweep.
function scalingChart({ parameter, figures, lines }, figure) {
  const [unit, values] = figures[figure];
  const data = lines.map(([name, points], index) => ({
    name: plain(short(name, 40)),
    x: points.map(([x]) => x),
    y: points.map(([, , row]) => values[row]),
    mode: "lines+markers",
    line: {
      color: color(LINE_COLORS[index % LINE_COLORS.length]),
      dash: LINE_DASHES[Math.floor(index / LINE_COLORS.length) % LINE_DASHES.length],
    },
    cliponaxis: false,
    hoverinfo: "text",
    hovertext: points.map(([, label, row]) =>
      values[row] && [name, `${parameter} ${label}`, `${unit}: ${number(values[row])}`].filter(Boolean).map(plain).join("<br>"),
    ),
  }));
  const ticks = new Map(lines.flatMap(([, points]) => points.map(([x, label]) => [x, plain(label)])));
  const [x, y] = [[...ticks.keys()], data.flatMap((trace) => trace.y).filter(Boolean)];
  const labelled = ticks.size <= MAX_TICKS ? { tickvals: x, ticktext: [...ticks.values()] } : {};
  return {
    data,
    layout: {
      showlegend: lines.length > 1,
      xaxis: axis(plain(parameter), { type: spansDecades(x) ? "log" : "linear", ...labelled }),
      yaxis: spansDecades(y) ? logAxis(plain(unit), y) : axis(plain(unit), { rangemode: "tozero" }),
    },
  };
}
