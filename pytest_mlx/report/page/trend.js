// One benchmark's time and work in every run. It follows the conventions of charts.js.
"use strict";

// Runs are evenly spaced and numbered from 1. A tick shows its run's commit and date instead of that number.
function runAxis(runs) {
  const oneDay = runs[0].time?.slice(0, 10) === runs.at(-1).time?.slice(0, 10);
  const name = ({ commit, time }, index) =>
    [commit?.replace(/^(.{7})[^*]*/, "$1"), oneDay ? time?.slice(11, 16) : time?.slice(0, 10)].filter(Boolean).map(plain).join("<br>") || `run ${index + 1}`;
  const labelalias = Object.fromEntries([[0, " "], ...runs.map((run, index) => [index + 1, name(run, index)]), [runs.length + 1, " "]]);
  const [minallowed, maxallowed] = [0.5, runs.length + 0.5];
  const dtick = runs.length < 6 ? 1 : undefined;
  return axis("", { labelalias, tickformat: "d", nticks: 6, dtick, minallowed, maxallowed, range: [minallowed, maxallowed], fixedrange: false });
}

// A solid line marks a step that counts or a paired verdict prove; a dotted one, any other.
function stepLines(trend) {
  return trend.steps.map(([index, proven]) => {
    const x = trend.runs[index] + 0.5;
    const line = proven ? { color: color("own"), width: 1.5 } : { color: color("muted"), width: 1, dash: "dot" };
    return { type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line };
  });
}

function describeRun({ time, commit, mlx }, figure) {
  const source = commit?.endsWith("*") ? `uncommitted changes to ${commit.slice(0, -1)}` : commit && `commit ${commit}`;
  return [figure, source, time, mlx && `MLX ${mlx}`].filter(Boolean).map(plain).join("<br>");
}

function trendChart({ runs }, trend) {
  if (!trend?.levels.length) return null;
  const top = largest(trend.seconds);
  const [timeUnit, scale] = top >= 1 ? ["s", 1] : top >= 1e-3 ? ["ms", 1e3] : ["µs", 1e6];
  const unit = trend.rate ?? `${timeUnit} per call`;
  const shown = (seconds) => (trend.rate ? 1 / seconds : seconds * scale);
  const place = (index) => trend.runs[index] + 1;
  const dots = (name, indices, marker) => ({
    name,
    x: indices.map(place),
    y: indices.map((index) => shown(trend.seconds[index])),
    mode: "markers",
    marker,
    hoverinfo: "text",
    hovertext: indices.map((index) =>
      describeRun(runs[trend.runs[index]], [`${number(shown(trend.seconds[index]))} ${unit}`, trend.flags[index]].filter(Boolean).join(", ")),
    ),
  });

  // A null ends one level's outline and starts the next.
  const band = { name: "noise", x: [], y: [], fill: "toself", fillcolor: color("band"), mode: "none", hoverinfo: "skip" };
  const level = { ...rule("level", [], [], { color: color("accent") }), hoverinfo: "skip" };
  for (const [start, stop, seconds, noise] of trend.levels) {
    const [from, to, y] = [place(start) - 0.5, place(stop - 1) + 0.5, shown(seconds)];
    const [low, high] = [y * Math.max(0, 1 - noise), y * (1 + noise)];
    band.x.push(from, to, to, from, null);
    band.y.push(low, low, high, high, null);
    level.x.push(from, to, null);
    level.y.push(y, y, null);
  }
  const indices = [...trend.seconds.keys()].filter((index) => trend.seconds[index]);
  const flagged = indices.filter((index) => trend.flags[index]);
  const unsure = flagged.filter((index) => trend.flags[index] === "inconclusive");
  // At least 5% either way, or a steady benchmark's noise would fill the chart and look like change.
  const last = shown(trend.seconds[indices.at(-1)]);
  return {
    data: [
      band,
      level,
      dots("runs", indices.filter((index) => !trend.flags[index]), { color: color("accent"), size: indices.length > 100 ? 3 : 7 }),
      dots("slower or failed", flagged.filter((index) => !unsure.includes(index)), { color: color("bad"), size: 9, symbol: "x" }),
      dots("inconclusive", unsure, { color: color("muted"), size: 8, symbol: "circle-open" }),
    ],
    layout: {
      shapes: stepLines(trend),
      xaxis: runAxis(runs),
      yaxis: axis(plain(unit), { autorangeoptions: { include: [last * 0.95, last * 1.05] } }),
    },
  };
}

function workTrendChart({ runs }, trend) {
  const [name, changes] = trend?.work ?? ["", []];
  const first = changes.find(([, figure]) => figure)?.[1];
  if (!first) return null;
  const [scale, unit] = name === "operations" ? [1, name] : [first, "times the first run's cost"];
  const [x, y, hovertext] = [[], [], []];
  changes.forEach(([start, figure], at) => {
    for (const index of new Set([start, (changes[at + 1]?.[0] ?? trend.runs.length) - 1])) {
      x.push(trend.runs[index] + 1);
      y.push(figure && figure / scale);
      hovertext.push(figure && describeRun(runs[trend.runs[index]], `${number(figure / scale)} ${unit}`));
    }
  });
  const line = { color: color("accent"), shape: "hvh" };
  return {
    data: [{ name, x, y, hovertext, hoverinfo: "text", mode: "lines+markers", line }],
    layout: { showlegend: false, xaxis: runAxis(runs), yaxis: axis(unit, { range: [0, 1.08 * largest(y)] }) },
  };
}
