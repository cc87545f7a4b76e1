// The roofline, and the places of its labels. It follows the conventions of charts.js.
"use strict";

const LABEL_FONT = { family: "system-ui, sans-serif", size: 12 };

function textWidth(text) {
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = `${LABEL_FONT.size}px ${LABEL_FONT.family}`;
  return pen.measureText(text).width;
}

// For each label, the first side of its point where it stays in the plot and covers nothing; else undefined.
function freeSides(labels, places, { width, height }) {
  const boxes = places.map(([x, y]) => [x - 5, y - 5, 10, 10]);
  const apart = ([l, t, w, h], [L, T, W, H]) => l + w <= L || L + W <= l || t + h <= T || T + H <= t;
  const inside = ([l, t, w, h]) => l >= 0 && l + w <= width && t >= 0 && t + h <= height;
  return labels.map((label, index) => {
    if (!label) return "top center";
    const [[x, y], length] = [places[index], textWidth(label) + 2];
    const sides = {
      "middle right": [x + 7, y - 7, length, 14],
      "middle left": [x - 7 - length, y - 7, length, 14],
      "top center": [x - length / 2, y + 7, length, 14],
      "bottom center": [x - length / 2, y - 21, length, 14],
    };
    const side = Object.keys(sides).find((name) => inside(sides[name]) && boxes.every((other) => apart(sides[name], other)));
    if (side) boxes.push(sides[side]);
    return side;
  });
}

// The names, if all fit. Else numbers, which a key explains; points that lie too close for their own share one.
function labelPoints(names, places, area) {
  const sides = freeSides(names, places, area);
  if (sides.every(Boolean)) return { labels: names, sides, key: [] };
  const fromLeft = [...places.keys()].sort((a, b) => places[a][0] - places[b][0]);
  for (let reach = 4; ; reach *= 1.5) {
    const groups = [];
    for (const index of fromLeft) {
      const [x, y] = places[index];
      const near = groups.find(([first]) => Math.hypot(places[first][0] - x, places[first][1] - y) < reach);
      near ? near.push(index) : groups.push([index]);
    }
    const labels = names.map(() => "");
    groups.forEach(([first], at) => (labels[first] = `${at + 1}`));
    const free = freeSides(labels, places, area);
    if (free.every(Boolean) || groups.length === 1) {
      const key = groups.map((members) => members.map((index) => names[index]).join("; "));
      return { labels, sides: free.map((side) => side ?? "top center"), key };
    }
  }
}

function rooflineChart({ best, roofline: { roofs, points } }) {
  const gbs = best?.gbs;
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
  const [low, high] = [Math.min(...heights), largest(heights)];
  const room = Math.max(1.6, (high / low) ** 0.1);
  const [bottom, top] = [low / room, high * room];
  data.push({
    name: "yours",
    x: points.map((point) => point.intensity),
    y: points.map((point) => point.gflops),
    mode: "markers+text",
    textfont: { ...LABEL_FONT, color: color("text") },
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
      return `${plain(point.name)}<br>${number(point.gflops)} GFLOP/s${bound}${source}`;
    }),
  });

  // Only a drawn chart knows how much room its axes and legend leave.
  function addLabels(element) {
    const area = element.querySelector(".nsewdrag").getBoundingClientRect();
    const share = (value, from, to) => Math.log(value / from) / Math.log(to / from);
    const places = points.map((point) => [share(point.intensity, left, right) * area.width, share(point.gflops, bottom, top) * area.height]);
    const { labels, sides, key } = labelPoints(points.map((point) => point.name), places, area);
    element.closest("figure").querySelector(".key").replaceChildren(...key.map((names) => listItem(names)));
    return Plotly.restyle(element, { text: [labels.map(plain)], textposition: [sides] }, data.length - 1);
  }
  const spanning = (title, ends) => ({ ...logAxis(title, ends), range: ends.map(Math.log10) });
  const layout = { xaxis: spanning("FLOP per byte", [left, right]), yaxis: spanning("GFLOP/s", [bottom, top]) };
  return { data, layout, finish: addLabels };
}
