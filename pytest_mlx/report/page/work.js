// The charts of counted work. They follow the conventions of charts.js.
"use strict";

const MAX_COST_BARS = 20;
const PART_COLORS = ["#3b74c4", "#c9631b", "#2d8a62", "#9a58b5", "#b8434f", "#1f8594", "#8a7a1e", "#6b6fd0"];

// The chosen benchmark is always among the bars.
function costChart({ costs }, chosen) {
  const first = costs.filter((bar) => bar.id === chosen);
  const bars = costs.length > MAX_COST_BARS ? [...new Set([...first, ...costs])].slice(0, MAX_COST_BARS) : costs;
  if (!bars.length) return null;
  const weight = (name) => (name === "other" ? -1 : bars.reduce((sum, bar) => sum + (bar.parts[name] ?? 0), 0));
  const names = [...new Set(bars.flatMap((bar) => Object.keys(bar.parts)))].sort((a, b) => weight(b) - weight(a));
  const y = bars.map((_, index) => index);
  const data = names.map((name, index) => ({
    type: "bar",
    orientation: "h",
    name: plain(name),
    y,
    x: bars.map((bar) => bar.parts[name] ?? 0),
    text: bars.map((bar) => (bar.parts[name] >= 0.12 ? plain(name) : "")),
    textposition: "inside",
    insidetextanchor: "middle",
    textangle: 0,
    insidetextfont: { color: name === "other" ? color("text") : "white" },
    marker: {
      color: name === "other" ? color("line") : PART_COLORS[index % PART_COLORS.length],
      line: { color: color("card"), width: 1 },
    },
    hoverinfo: "text",
    hovertext: bars.map((bar) => `${plain(name)}: ${number(100 * (bar.parts[name] ?? 0))}%<br>of ${plain(bar.total)}`),
  }));
  const ticktext = bars.map((bar) => plain(short(bar.name)));
  return {
    data,
    layout: {
      barmode: "stack",
      showlegend: false,
      xaxis: axis("share of the estimated cost", { range: [0, 1], tickformat: ".0%" }),
      yaxis: axis("", { tickvals: y, ticktext, ticklabelstandoff: 6, autorange: "reversed", showgrid: false }),
    },
  };
}

function workTrendChart({ runs }, trend) {
  const steps = trend?.costs ?? [];
  const first = steps.find(([, cost]) => cost)?.[1];
  if (!first) return null;
  const [x, y, hovertext] = [[], [], []];
  steps.forEach(([start, cost], step) => {
    const { time, commit } = runs[trend.runs[start]];
    const text = [cost && `${number(cost / first)} times the first count`, commit && `since commit ${commit}`, time];
    for (const index of new Set([start, (steps[step + 1]?.[0] ?? trend.runs.length) - 1])) {
      x.push(trend.runs[index] + 1);
      y.push(cost && cost / first);
      hovertext.push(text.filter(Boolean).map(plain).join("<br>"));
    }
  });
  const line = { color: color("accent"), shape: "hv" };
  return {
    data: [{ name: "cost", x, y, hovertext, hoverinfo: "text", mode: "lines+markers", line, cliponaxis: false }],
    layout: {
      showlegend: false,
      xaxis: runAxis(runs),
      yaxis: axis("times the first count", { rangemode: "tozero" }),
    },
  };
}
