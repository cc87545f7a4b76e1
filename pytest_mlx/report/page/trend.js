// One benchmark's time and work in every run. It follows the conventions of charts.js.
"use strict";

const TICK_PIXELS = 84; // what a label needs

// Runs are evenly spaced and numbered from 1.
function runAxis(runs) {
  const [minallowed, maxallowed] = [0.5, runs.length + 0.5];
  const labels = { tickangle: 0, ticklabeloverflow: "allow" };
  return axis("", { ...labels, minallowed, maxallowed, range: [minallowed, maxallowed], fixedrange: false });
}

// A function that chooses the ticks for a zoom, each with its run's commit and date. The runs at which a step
// begins come first, and no label is shown twice.
function runTicks(runs, trend) {
  const oneDay = runs[0].time?.slice(0, 10) === runs.at(-1).time?.slice(0, 10);
  const name = (place) => {
    const { commit, time } = runs[place - 1];
    const parts = [commit?.replace(/^(.{7})[^*]*/, "$1"), oneDay ? time?.slice(11, 16) : time?.slice(0, 10)];
    return parts.filter(Boolean).map(plain).join("<br>") || `run ${place}`;
  };
  const steps = trend.steps.toReversed().sort((a, b) => b[1] - a[1]).map(([index]) => trend.runs[index] + 1);
  return ([from, to], pixels) => {
    const room = (TICK_PIXELS * (to - from)) / pixels;
    const ticks = new Map();
    for (const place of [...steps, ...runs.map((_, index) => runs.length - index)]) {
      const isFree = [...ticks.values()].every((other) => Math.abs(other - place) >= room);
      if (from <= place && place <= to && isFree && !ticks.has(name(place))) ticks.set(name(place), place);
    }
    const ticktext = [...ticks].map(([text, place]) => (steps.includes(place) ? `<b>${text}</b>` : text));
    return { "xaxis.tickvals": [...ticks.values()], "xaxis.ticktext": ticktext };
  };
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
    ticks: runTicks(runs, trend),
  };
}

function workTrendChart({ runs }, trend) {
  const changes = trend?.costs ?? [];
  const first = changes.find(([, figure]) => figure)?.[1];
  if (!first) return null;
  const unit = `times the first run's ${trend.partial ? "known " : ""}cost`;
  const [x, y, hovertext] = [[], [], []];
  changes.forEach(([start, figure], at) => {
    for (const index of new Set([start, (changes[at + 1]?.[0] ?? trend.runs.length) - 1])) {
      x.push(trend.runs[index] + 1);
      y.push(figure && figure / first);
      hovertext.push(figure && describeRun(runs[trend.runs[index]], `${number(figure / first)} ${unit}`));
    }
  });
  const line = { color: color("accent"), shape: "hvh" };
  return {
    data: [{ name: "estimated cost", x, y, hovertext, hoverinfo: "text", mode: "lines+markers", line }],
    layout: { showlegend: false, xaxis: runAxis(runs), yaxis: axis(unit, { range: [0, 1.08 * largest(y)] }) },
    ticks: runTicks(runs, trend),
  };
}
