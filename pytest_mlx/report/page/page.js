// The page's controls. Only the machine on show is drawn, and one trend at a time, so a long history stays quick.
"use strict";

const machines = JSON.parse(document.getElementById("data").textContent);
const sections = [...document.querySelectorAll("section.machine")];
const chooser = document.getElementById("machine");
const controls = [...document.querySelectorAll("select, input")];
const idOf = (row) => JSON.parse(row.dataset.id);

function showTrend(section, machine) {
  const trend = machine.trends[section.querySelector(".benchmark").selectedIndex];
  section.querySelector(".trends").hidden = !trend;
  draw(section, "trend", trendChart(machine, trend));
  draw(section, "work", workTrendChart(machine, trend));
  const steps = (trend?.steps ?? []).map(([, proven, text]) => listItem(text, proven ? "proven" : ""));
  const list = section.querySelector(".steps");
  list.replaceChildren(...steps);
  list.nextElementSibling.textContent = list.scrollHeight > list.clientHeight ? "Scroll the list for the rest." : "";
}

function showScaling(sweep, scaling) {
  draw(sweep, "scaling", scaling && scalingChart(scaling, sweep.querySelector(".figure")?.selectedIndex ?? 0));
}

function filter(section) {
  const wanted = section.querySelector("input")?.value.trim().toLowerCase() ?? "";
  for (const row of section.querySelectorAll(".results tbody tr")) {
    row.hidden = !`${idOf(row)} ${row.textContent}`.toLowerCase().includes(wanted);
  }
  for (const part of section.querySelectorAll(".sweep, .scroll:has(.results)")) {
    part.hidden = !part.querySelector("tbody tr:not([hidden])");
  }
}

function show() {
  const [section, machine] = [sections[chooser.selectedIndex], machines[chooser.selectedIndex]];
  for (const other of sections) other.hidden = other !== section;
  filter(section);
  draw(section, "kernels", kernelsChart(machine));
  draw(section, "sweep", sweepChart(machine));
  draw(section, "roofline", rooflineChart(machine));
  showTrend(section, machine);
  section.querySelectorAll(".sweep").forEach((sweep, index) => showScaling(sweep, machine.scalings[index]));
  const fleet = document.getElementById("fleet");
  if (fleet) {
    fleet.querySelector(".chart").style.height = `${90 + 44 * machines.length}px`;
    draw(fleet, "fleet", fleetChart(machines));
  }
}

function connect(section, machine) {
  const benchmark = section.querySelector(".benchmark");
  const find = (button) => machine.trends.findLastIndex((trend) => trend.id === idOf(button.closest("tr")));
  benchmark.addEventListener("change", () => showTrend(section, machine));
  for (const button of section.querySelectorAll(".results button")) {
    button.addEventListener("click", () => {
      benchmark.selectedIndex = find(button);
      benchmark.dispatchEvent(new Event("change", { bubbles: true }));
      section.querySelector(".trends").scrollIntoView({ block: "nearest" });
    });
  }
  section.querySelector("input")?.addEventListener("input", () => filter(section));
  section.querySelectorAll(".sweep").forEach((sweep, index) => {
    sweep.querySelector(".figure")?.addEventListener("change", () => showScaling(sweep, machine.scalings[index]));
  });
  const first = section.querySelector(".results tr.bad button") ?? section.querySelector(".results button");
  if (first) benchmark.selectedIndex = Math.max(0, find(first));
}

// After Back, a browser would refill the controls and tell nobody. So they are autocomplete="off", and kept here.
function remember() {
  history.replaceState(controls.map((control) => control.value), "");
}

function restore() {
  controls.forEach((control, index) => {
    const value = history.state?.[index];
    const offered = !control.options || [...control.options].some((option) => option.value === value);
    if (value !== undefined && offered) control.value = value;
  });
  show();
}

sections.forEach((section, index) => connect(section, machines[index]));
document.querySelectorAll(".flame").forEach(connectFlame);
chooser.addEventListener("change", show);
document.addEventListener("change", remember);
addEventListener("hashchange", remember);
addEventListener("pageshow", restore);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", show);
