// A flame graph's controls. Its boxes are buttons, each after the one that it lies under.
"use strict";

function connectFlame(figure) {
  const graph = figure.querySelector(".boxes");
  const boxes = [...graph.children];
  const read = (box, name) => Number(box.style.getPropertyValue(`--${name}`));
  const lineage = [];
  const parents = new Map();
  for (const box of boxes) {
    lineage[read(box, "row")] = box;
    parents.set(box, lineage[read(box, "row") - 1]);
  }
  const isUnder = (box, other) => Boolean(box) && (box === other || isUnder(parents.get(box), other));
  let [chosen, zoomed] = [boxes[0], boxes[0]];

  function zoom(box) {
    zoomed = box;
    graph.style.setProperty("--from", read(box, "left"));
    graph.style.setProperty("--span", read(box, "width"));
    for (const other of boxes) {
      other.classList.toggle("above", isUnder(box, other));
      other.hidden = !isUnder(box, other) && !isUnder(other, box);
    }
  }

  // The graph is one stop for Tab, at the box that was chosen last.
  function choose(box) {
    if (box.hidden) zoom(boxes[0]);
    [chosen.tabIndex, box.tabIndex, chosen] = [-1, 0, box];
    figure.querySelector(".chosen").textContent = box.title;
    box.focus({ preventScroll: true }); // Safari gives a button no focus when it is pressed
  }

  graph.addEventListener("click", ({ target }) => {
    if (!parents.has(target)) return;
    zoom(target === zoomed ? boxes[0] : target);
    choose(target);
  });
  graph.addEventListener("focusin", ({ target }) => choose(target));
  graph.addEventListener("keydown", (event) => {
    const row = boxes.filter((box) => read(box, "row") === read(chosen, "row"));
    const moves = {
      ArrowLeft: row[row.indexOf(chosen) - 1],
      ArrowRight: row[row.indexOf(chosen) + 1],
      ArrowUp: parents.get(chosen),
      ArrowDown: boxes.find((box) => parents.get(box) === chosen),
    };
    if (!(event.key in moves) || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(moves[event.key] ?? chosen);
  });
}
