// What a reader would see on the page, for the tests of both browsers. Each check returns its faults.
const all = (selector) => [...document.querySelectorAll(selector)].filter((element) => element.getClientRects().length);
const box = (element) => element.getBoundingClientRect();
const within = (inner, outer) => inner.left >= outer.left - 1 && inner.right <= outer.right + 1;

function luminance(color) {
  const full = color.startsWith("color(") ? 1 : 255; // a mixed colour is given in fractions
  const [red, green, blue] = color.match(/[\d.]+/g).map((part) => part / full);
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  return 0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue);
}

function background(element) {
  const color = getComputedStyle(element).backgroundColor;
  return color === "rgba(0, 0, 0, 0)" ? background(element.parentElement) : color;
}

return {
  sideways: document.documentElement.scrollWidth > document.documentElement.clientWidth ? ["the page"] : [],
  "too little contrast": all("body :not(svg, svg *, option)")
    .filter((element) => [...element.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim()))
    .filter((element) => {
      const pair = [getComputedStyle(element).color, background(element)].map(luminance);
      return (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05) < 4.5;
    })
    .map((element) => element.textContent),
  "too small": all("main code, main svg text").filter((text) => text.textContent.trim() && box(text).height < 6).map((text) => text.textContent),
  "clipped labels": all('[data-chart="roofline"] .textpoint text')
    .filter((label) => !within(box(label), box(label.closest(".chart").querySelector(".nsewdrag"))))
    .map((label) => label.textContent),
  "figures out of sight": all(innerWidth > 700 ? '#fleet td, td[data-heading="Verdict"], .profile td' : "td").filter((cell) => !within(box(cell), box(cell.closest(".scroll")))).map((cell) => cell.textContent),
  "hidden entries": all(".key").filter((key) => key.scrollHeight > key.clientHeight).map((key) => key.textContent),
  "ids for values": all("main :is(code, button, li, text)").map((element) => element.textContent).filter((text) => /dtype\d/.test(text)),
};
