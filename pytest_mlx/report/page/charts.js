// Each chart is a function from data to Plotly's {data, layout}, or to null if there is nothing to draw.
"use strict";

const color = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads some HTML in its labels, and a test's name must stay text.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const short = (text, length = 24) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: value >= 1000 ? 4 : 3 });
const largest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

function axis(title, more = {}) {
  const lines = { gridcolor: color("line"), zeroline: false };
  return { title: { text: title, standoff: 8 }, automargin: true, fixedrange: true, ...lines, ...more };
}

function logAxis(title, values) {
  const dtick = largest(values) / Math.min(...values) > 100 ? 1 : "D2"; // decades, or 1, 2 and 5 of each
  return axis(title, { type: "log", dtick, minorloglabels: "complete", exponentformat: "none", separatethousands: true });
}

// Runs are evenly spaced and numbered from 1. A tick shows its run's commit and date instead of that number.
function runAxis(runs, more = {}) {
  const oneDay = runs[0].time?.slice(0, 10) === runs.at(-1).time?.slice(0, 10);
  const name = ({ commit, time }, index) =>
    [commit?.slice(0, 7), oneDay ? time?.slice(11, 16) : time?.slice(0, 10)].filter(Boolean).map(plain).join("<br>") || `run ${index + 1}`;
  const labelalias = Object.fromEntries([[0, " "], ...runs.map((run, index) => [index + 1, name(run, index)]), [runs.length + 1, " "]]);
  const limits = { minallowed: 0.5, maxallowed: runs.length + 0.5 };
  return axis("", { labelalias, tickformat: "d", nticks: 6, dtick: runs.length < 6 ? 1 : undefined, ...limits, ...more });
}

// Each label goes to the first side of its point where it covers no other. Left without one, it shows on hover.
function placeLabels(labels, x, y, [width, height]) {
  const boxes = x.map((_, index) => [x[index] * width - 5, y[index] * height - 5, 10, 10]);
  const apart = ([l, t, w, h], [L, T, W, H]) => l + w <= L || L + W <= l || t + h <= T || T + H <= t;
  return labels.map((label, index) => {
    const [left, middle, length] = [x[index] * width, y[index] * height, 6.2 * label.length];
    const sides = {
      "middle right": [left + 7, middle - 6, length, 12],
      "middle left": [left - 7 - length, middle - 6, length, 12],
      "top center": [left - length / 2, middle + 7, length, 12],
      "bottom center": [left - length / 2, middle - 19, length, 12],
    };
    const fits = (box) => box[0] >= 0 && box[0] + length <= width && boxes.every((other) => apart(box, other));
    const side = Object.keys(sides).find((name) => fits(sides[name]));
    if (side) boxes.push(sides[side]);
    return side;
  });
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
  const names = rows.map((row) => plain(short(row.name)));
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
  const x = sweep.map((point) => point.bytes);
  const measured = {
    name: "measured",
    x,
    y: sweep.map((point) => point.gbs),
    mode: "lines+markers",
    line: { color: color("accent") },
    cliponaxis: false,
    hoverinfo: "text",
    hovertext: sweep.map((point) => `${point.size}: ${number(point.gbs)} GB/s`),
  };
  const limit = peak ? [rule("peak", [x[0], x.at(-1)], [peak, peak], { dash: "dash" })] : [];
  return {
    data: [measured, ...limit],
    layout: {
      showlegend: Boolean(peak),
      xaxis: axis("size of each array", { type: "log", tickvals: x, ticktext: sweep.map((point) => point.size) }),
      yaxis: axis("GB/s", { rangemode: "tozero" }),
    },
  };
}

function rooflineChart({ roofline: { gbs, roofs, points } }) {
  if (!points.length && !(gbs && roofs.length)) return null;
  const ridges = gbs ? roofs.map((roof) => roof.gflops / gbs) : [];
  const intensities = [...ridges, ...points.map((point) => point.intensity)];
  const [left, right] = [Math.min(...intensities, 1) / 4, largest(intensities) * 4];
  const data = roofs.map((roof, index) =>
    rule(plain(roof.name), [ridges[index] ?? left, right], [roof.gflops, roof.gflops], {
      dash: ["solid", "dash", "dot"][index % 3],
    }),
  );
  if (gbs) {
    const end = largest(ridges) || right;
    data.unshift(rule("memory", [left, end], [left * gbs, end * gbs], { color: color("accent"), width: 2 }));
  }
  const heights = [...data.flatMap((trace) => trace.y), ...points.map((point) => point.gflops)];
  const [bottom, top] = [Math.min(...heights) / 1.6, largest(heights) * 1.6];
  const share = (value, low, high) => Math.log(value / low) / Math.log(high / low);
  const labels = points.map((point) => short(point.name, 28));
  const sides = placeLabels(
    labels,
    points.map((point) => share(point.intensity, left, right)),
    points.map((point) => share(point.gflops, bottom, top)),
    [Math.min(innerWidth - 120, 420), 200],
  );
  data.push({
    name: "yours",
    x: points.map((point) => point.intensity),
    y: points.map((point) => point.gflops),
    mode: "markers+text",
    text: labels.map((label, index) => (sides[index] ? plain(label) : "")),
    textposition: sides.map((side) => side ?? "middle right"),
    textfont: { color: color("text"), size: 11 },
    marker: {
      color: color("own"),
      size: 10,
      symbol: points.map((point) => (point.estimated ? "circle-open" : "circle")),
      line: { color: color("card"), width: points.map((point) => (point.estimated ? 2 : 1)) },
    },
    hoverinfo: "text",
    hovertext: points.map((point) => {
      const bound = point.bound ? `, bound by ${plain(point.bound)}` : "";
      const source = point.estimated ? "<br>estimated from the counted work" : "";
      return `${plain(point.id)}<br>${number(point.gflops)} GFLOP/s${bound}${source}`;
    }),
  });
  const spanning = (title, ends) => ({ ...logAxis(title, ends), range: ends.map(Math.log10) });
  return { data, layout: { xaxis: spanning("FLOP per byte", [left, right]), yaxis: spanning("GFLOP/s", [bottom, top]) } };
}

function trendChart({ runs }, trend) {
  if (!trend) return null;
  const top = largest(trend.seconds);
  const [unit, scale] = top >= 1 ? ["s", 1] : top >= 1e-3 ? ["ms", 1e3] : ["µs", 1e6];
  const place = (index) => trend.runs[index] + 1;
  const describe = (index) => {
    const { time, commit, mlx } = runs[trend.runs[index]];
    const figure = `${number(trend.seconds[index] * scale)} ${unit} ${trend.flags[index] ?? ""}`;
    return [figure, commit && `commit ${commit}`, time, mlx && `MLX ${mlx}`].filter(Boolean).map(plain).join("<br>");
  };
  const dots = (name, indices, marker) => ({
    name,
    x: indices.map(place),
    y: indices.map((index) => trend.seconds[index] * scale),
    mode: "markers",
    marker,
    hoverinfo: "text",
    hovertext: indices.map(describe),
  });

  // A null ends one level's outline and starts the next.
  const band = { name: "noise", x: [], y: [], fill: "toself", fillcolor: color("band"), mode: "none", hoverinfo: "skip" };
  const level = { ...rule("level", [], [], { color: color("accent") }), hoverinfo: "skip" };
  for (const [start, stop, seconds, noise] of trend.levels) {
    const [from, to, y] = [place(start) - 0.5, place(stop - 1) + 0.5, seconds * scale];
    const [low, high] = [y * Math.max(0, 1 - noise), y * (1 + noise)];
    band.x.push(from, to, to, from, null);
    band.y.push(low, low, high, high, null);
    level.x.push(from, to, null);
    level.y.push(y, y, null);
  }
  const steps = trend.levels.slice(1).map(([start]) => place(start) - 0.5);
  const stepLine = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: color("own"), width: 1, dash: "dot" } };
  const indices = [...trend.seconds.keys()];
  const flagged = indices.filter((index) => trend.flags[index]);
  const unsure = flagged.filter((index) => trend.flags[index] === "inconclusive");
  // At least 5% either way, or a steady benchmark's noise would fill the chart and look like change.
  const last = trend.seconds.at(-1) * scale;
  return {
    data: [
      band,
      level,
      dots("runs", indices.filter((index) => !trend.flags[index]), { color: color("accent"), size: indices.length > 100 ? 3 : 7 }),
      dots("slower or failed", flagged.filter((index) => !unsure.includes(index)), { color: color("bad"), size: 9, symbol: "x" }),
      dots("inconclusive", unsure, { color: color("muted"), size: 8, symbol: "circle-open" }),
    ],
    layout: {
      shapes: steps.map((x) => ({ ...stepLine, x0: x, x1: x })),
      xaxis: runAxis(runs, { fixedrange: matchMedia("(pointer: coarse)").matches }),
      yaxis: axis(`${unit} per call`, { autorangeoptions: { include: [last * 0.95, last * 1.05] } }),
    },
  };
}
