// The page's controls. Only the machine on show is drawn, and one trend at a time, so a long history stays quick.
"use strict";

const machines = JSON.parse(document.getElementById("data").textContent);
const sections = [...document.querySelectorAll("section.machine")];
const chooser = document.getElementById("machine");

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
  element.closest("figure").hidden = !chart;
  charts.set(element, chart);
  resizing.unobserve(element);
  resizing.observe(element); // which reports once, before the next paint
}

function render(element, chart) {
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: color("card"),
    plot_bgcolor: color("card"),
    font: { color: color("muted"), family: "system-ui, sans-serif", size: 12 },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hoverlabel: { bgcolor: color("page"), bordercolor: color("line"), font: { color: color("text") }, namelength: -1 },
    hovermode: "closest",
    ...chart.layout,
  };
  Plotly.react(element, chart.data, layout, { displayModeBar: false });
}

function showTrend(section, machine) {
  const trend = machine.trends[section.querySelector(".benchmark").selectedIndex];
  draw(section, "trend", trendChart(machine, trend));
  draw(section, "costs", costChart(machine, trend?.id));
  draw(section, "work", workTrendChart(machine, trend));
  const steps = (trend?.steps ?? []).map(([, , text]) => {
    const item = document.createElement("li");
    item.textContent = text;
    return item;
  });
  section.querySelector(".steps").replaceChildren(...steps);
}

function showScaling(sweep, scaling) {
  draw(sweep, "scaling", scaling && scalingChart(scaling, sweep.querySelector(".figure")?.value ?? "time"));
}

function show() {
  const [section, machine] = [sections[chooser.selectedIndex], machines[chooser.selectedIndex]];
  for (const other of sections) other.hidden = other !== section;
  draw(section, "kernels", kernelsChart(machine));
  draw(section, "sweep", sweepChart(machine));
  draw(section, "roofline", rooflineChart(machine));
  showTrend(section, machine);
  section.querySelectorAll(".sweep").forEach((sweep, index) => showScaling(sweep, machine.scalings[index]));
  if (machines.length > 1) {
    const fleet = document.getElementById("fleet");
    fleet.querySelector(".chart").style.height = `${90 + 36 * machines.length}px`;
    draw(fleet, "fleet", fleetChart(machines));
  }
}

function connect(section, machine) {
  const benchmark = section.querySelector(".benchmark");
  const idOf = (row) => JSON.parse(row.dataset.id);
  const find = (button) => machine.trends.findLastIndex((trend) => trend.id === idOf(button.closest("tr")));
  benchmark.addEventListener("change", () => showTrend(section, machine));
  for (const button of section.querySelectorAll("button")) {
    button.addEventListener("click", () => {
      benchmark.selectedIndex = find(button);
      showTrend(section, machine);
      benchmark.closest("figure").scrollIntoView({ block: "nearest" });
    });
  }
  section.querySelector("input")?.addEventListener("input", ({ target }) => {
    for (const row of section.querySelectorAll(".results tbody tr")) {
      row.hidden = !`${idOf(row)} ${row.textContent}`.toLowerCase().includes(target.value.trim().toLowerCase());
    }
    for (const part of section.querySelectorAll(".sweep, .scroll")) part.hidden = !part.querySelector("tbody tr:not([hidden])");
  });
  section.querySelectorAll(".sweep").forEach((sweep, index) => {
    sweep.querySelector(".figure")?.addEventListener("change", () => showScaling(sweep, machine.scalings[index]));
  });
  const first = section.querySelector("tr.bad button") ?? section.querySelector("button");
  if (first) benchmark.selectedIndex = Math.max(0, find(first));
}

sections.forEach((section, index) => connect(section, machines[index]));
chooser.addEventListener("change", show);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
show();
