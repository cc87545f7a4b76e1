// Putting a chart on the page, and what every chart shares: its size, its zoom and its keys.
"use strict";

// A chart is drawn again when its size changes, as it does when the card beside it comes or goes.
const charts = new Map();
const resizing = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (contentRect.width && charts.get(target)) render(target, charts.get(target));
  }
});

// A chart with nothing to draw takes its card away.
function draw(parent, name, chart) {
  const element = parent.querySelector(`[data-chart="${name}"]`);
  if (!charts.has(element)) connectChart(element);
  element.closest("figure").hidden = !chart;
  charts.set(element, chart);
  resizing.unobserve(element);
  resizing.observe(element); // which reports once, before the next paint
}

async function render(element, chart) {
  const reset = element.closest("figure").querySelector(".reset");
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 8, r: chart.ticks ? 36 : 12, t: 8, b: 8 },
    paper_bgcolor: color("card"),
    plot_bgcolor: color("card"),
    font: { color: color("muted"), family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hoverlabel: { bgcolor: color("page"), bordercolor: color("line"), font: { color: color("text") }, namelength: -1 },
    hovermode: "closest",
    // While Plotly may drag, it keeps a finger from scrolling the page.
    dragmode: reset && !matchMedia("(pointer: coarse)").matches ? "zoom" : false,
    ...structuredClone(chart.layout), // Plotly writes a zoom into it
  };
  await Plotly.react(element, chart.data, layout, { displayModeBar: false, showTips: false });
  if (reset) {
    let labelled;
    const zoomed = () => {
      const { range } = element.layout.xaxis;
      if (`${range}` === labelled) return; // new ticks are a relayout too
      labelled = `${range}`;
      reset.hidden = labelled === `${chart.layout.xaxis.range}`;
      return Plotly.relayout(element, chart.ticks(range, element.querySelector(".nsewdrag").getBoundingClientRect().width));
    };
    element.removeAllListeners("plotly_relayout");
    element.on("plotly_relayout", zoomed);
    await zoomed();
  }
  await chart.finish?.(element);
}

// The points that have details, from left to right; bars, from top to bottom.
function pointsOf(element) {
  const points = element.data.flatMap((trace, curveNumber) =>
    (trace.hovertext ?? []).map((text, pointNumber) => {
      const place = (trace.type === "bar" ? trace.y : trace.x)[pointNumber];
      return { curveNumber, pointNumber, text, place };
    }),
  );
  const [from, to] = element.layout.dragmode ? element.layout.xaxis.range : [-Infinity, Infinity];
  return points.filter(({ text, place }) => text && from <= place && place <= to).sort((a, b) => a.place - b.place);
}

function connectChart(element) {
  const figure = element.closest("figure");
  const readout = figure.querySelector(".readout");
  let at = -1;
  figure.querySelector(".reset")?.addEventListener("click", () => {
    element.focus({ preventScroll: true });
    render(element, charts.get(element));
  });
  element.addEventListener("keydown", (event) => {
    const points = pointsOf(element);
    const next = { ArrowRight: at + 1, ArrowLeft: (at < 0 ? points.length : at) - 1, Home: 0, End: points.length - 1 }[event.key];
    if (next === undefined || !points.length || event.altKey || event.metaKey) return;
    event.preventDefault();
    at = Math.max(0, Math.min(points.length - 1, next));
    const { curveNumber, pointNumber, text } = points[at];
    Plotly.Fx.hover(element, [{ curveNumber, pointNumber }]);
    readout.textContent = unplain(text.replaceAll("<br>", ", "));
  });
  element.addEventListener("blur", () => {
    [at, readout.textContent] = [-1, ""];
    Plotly.Fx.unhover(element);
  });
}
