// What every chart has. Charts are drawn in pixels, at the width that the page gives them.

function draw(parent, tag, attributes, text = "") {
  const node = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

// Multiples of a round step, up to `most`. Sizes are round in base 2.
function ticks(most, base) {
  const power = base ** Math.floor(Math.log(most / 4) / Math.log(base));
  const step = [1, 2, 5, 10].map((factor) => factor * power).find((unit) => most / unit <= 7);
  return Array.from({ length: Math.floor(most / step) + 1 }, (_, i) => i * step);
}

// A vertical axis: its ticks, their labels, and how far up the chart a value lies, from 0 to 1.
function linearAxis(most, base, format) {
  const label = (tick) => (tick === 0 ? "0" : format(tick));
  return { ticks: ticks(most, base), label, share: (value) => value / most };
}

// Empties the chart and draws its vertical axis.
function frame(id, axis, labelHeight = 0) {
  const svg = byId(id);
  svg.replaceChildren();
  const { width, height } = svg.getBoundingClientRect();
  const [left, right, top, bottom] = [58, width - 4, 16, height - 34 - labelHeight];
  const y = (value) => bottom - axis.share(value) * (bottom - top);
  for (const tick of axis.ticks) {
    draw(svg, "line", { class: "gridline", x1: left, x2: right, y1: y(tick), y2: y(tick) });
    draw(svg, "text", { x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, axis.label(tick));
  }
  return { svg, left, right, top, bottom, y };
}
