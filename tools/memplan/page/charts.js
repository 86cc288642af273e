// The three charts.

const NAME_LETTERS = 16;
const NAMES_HEIGHT = 66;

const kindNames = Object.keys(report.kinds);

function describeOp(op) {
  return `${op.block} ${op.backward ? "backward" : "forward"}`.trim();
}

function kindLabel(kind, name = kindNames[kind]) {
  return element("span", "", element("span", `swatch kind-${kind}`), name);
}

// What the budget leaves for the arena; 0 if it would dwarf the plan.
function arenaLimit() {
  const limit = (report.budget_bytes ?? 0) - report.reserve_bytes;
  return limit > 0 && limit < 1.5 * report.arena_bytes ? limit : 0;
}

// Stretches of consecutive ops that `key` does not tell apart.
function runs(key) {
  const found = [];
  for (const op of report.ops) {
    const last = found.at(-1);
    if (last && key(last.op) === key(op)) last.end = op.index + 1;
    else found.push({ op, start: op.index, end: op.index + 1 });
  }
  return found;
}

// A chart of bytes against ops, with the blocks and the passes named along the bottom.
function scheduleFrame(id) {
  const memory = linearAxis(Math.max(report.arena_bytes, arenaLimit()), 2, size);
  const chart = frame(id, memory, NAMES_HEIGHT);
  const { svg, left, right, bottom } = chart;
  const x = (op) => left + (op / report.ops.length) * (right - left);
  const middle = ({ start, end }) => (x(start) + x(end)) / 2;
  // Names stand aslant, and one that would touch the one before is left to its tooltip.
  let free = 0;
  for (const run of runs(describeOp)) {
    const box = { x: x(run.start), y: bottom + 2, width: x(run.end) - x(run.start), height: 6 };
    const node = draw(svg, "rect", { class: "run", ...box });
    onHover(node, () => ({ title: describeOp(run.op), rows: [] }));
    if (middle(run) >= free) {
      const { block } = run.op;
      const name = block.length > NAME_LETTERS ? `…${block.slice(1 - NAME_LETTERS)}` : block;
      const transform = `translate(${middle(run) + 3},${bottom + 13}) rotate(-60)`;
      draw(svg, "text", { class: "name", transform, "text-anchor": "end" }, name);
      free = middle(run) + 12;
    }
  }
  const base = bottom + 31 + NAMES_HEIGHT;
  for (const run of runs((op) => op.backward)) {
    const place = { x: middle(run), y: base, "text-anchor": "middle" };
    draw(svg, "text", place, run.op.backward ? "backward" : "forward");
    const line = { x1: x(run.start), x2: x(run.start), y1: bottom, y2: base + 3 };
    if (run.start > 0) draw(svg, "line", { class: "turn", ...line });
  }
  return { ...chart, x };
}

// live[kind][op], in bytes.
function liveByKind() {
  const live = kindNames.map(() => new Float64Array(report.ops.length + 1));
  for (const buffer of report.buffers) {
    live[buffer.kind][buffer.first_op] += buffer.bytes;
    live[buffer.kind][buffer.last_op + 1] -= buffer.bytes;
  }
  for (const bytes of live) {
    for (let op = 1; op < bytes.length; op++) bytes[op] += bytes[op - 1];
  }
  return live;
}

function opTooltip(op, live) {
  const rows = live
    .map((bytes, kind) => bytes[op.index] > 0 && [kindLabel(kind), size(bytes[op.index])])
    .filter(Boolean)
    .reverse();
  rows.push(["alive", size(op.live_bytes)]);
  rows.push([`${count(Math.round(op.calls), "call")}, estimated`, time(op.seconds)]);
  if (report.measured) rows.push(["measured", time(op.measured_seconds)]);
  return { title: `${describeOp(op)}: ${op.name}`, rows };
}

function drawTimeline() {
  const { svg, left, right, top, bottom, x, y } = scheduleFrame("timeline");
  const live = liveByKind();
  const height = report.ops.map(() => 0);
  const edge = () =>
    height.flatMap((bytes, op) => [`${x(op)},${y(bytes)}`, `${x(op + 1)},${y(bytes)}`]);
  live.forEach((bytes, kind) => {
    const below = edge().reverse();
    height.forEach((_, op) => (height[op] += bytes[op]));
    draw(svg, "polygon", { class: `area kind-${kind}`, points: edge().concat(below).join(" ") });
  });
  if (arenaLimit() > 0) {
    const at = y(arenaLimit());
    draw(svg, "line", { class: "limit", x1: left, x2: right, y1: at, y2: at });
    draw(svg, "text", { class: "limit-label", x: left + 2, y: at - 4 }, "budget, less the reserve");
  }
  const peak = `M${x(report.peak_op.index + 0.5)},${y(report.live_bytes) - 2}`;
  draw(svg, "path", { class: "peak-mark", d: `${peak}l-4,-7h8z` });
  for (const op of report.ops) {
    const box = { x: x(op.index), y: top, width: x(1) - x(0), height: bottom - top };
    onHover(draw(svg, "rect", { class: "column", ...box }), () => opTooltip(op, live));
  }
}

function bufferTooltip(buffer) {
  return {
    title: `${buffer.owner}: ${buffer.role}`,
    rows: [
      [kindLabel(buffer.kind), size(buffer.bytes)],
      ["at", size(buffer.offset)],
      ["from", describeOp(report.ops[buffer.first_op])],
      ["through", describeOp(report.ops[buffer.last_op])],
    ],
  };
}

function drawArena() {
  const { svg, x, y } = scheduleFrame("arena");
  for (const buffer of report.buffers) {
    const box = {
      x: x(buffer.first_op),
      y: y(buffer.offset + buffer.bytes),
      width: x(buffer.last_op + 1) - x(buffer.first_op),
      height: y(0) - y(buffer.bytes),
    };
    const outline = Math.min(box.width, box.height) > 2 ? "outlined" : "";
    const node = draw(svg, "rect", { class: `buffer kind-${buffer.kind} ${outline}`, ...box });
    onHover(node, () => bufferTooltip(buffer));
  }
}

// Memory is on a logarithmic axis: the smallest and the fastest plan can be a hundredfold apart.
function drawCurve() {
  const plans = [...report.curve, report].sort((a, b) => a.peak_bytes - b.peak_bytes);
  const slowest = Math.max(...plans.map((plan) => plan.seconds));
  const { svg, left, right, bottom, y } = frame("curve", linearAxis(1.1 * slowest, 10, time));
  const [least, most] = [plans[0].peak_bytes, plans.at(-1).peak_bytes];
  const share = (bytes) => (most > least ? Math.log(bytes / least) / Math.log(most / least) : 0.5);
  const x = (bytes) => left + 30 + share(bytes) * (right - left - 60);
  const centred = (at, height, text, className = "") =>
    draw(svg, "text", { class: className, x: at, y: height, "text-anchor": "middle" }, text);
  for (const bytes of new Set([least, Math.sqrt(least * most), most])) {
    centred(x(bytes), bottom + 14, size(bytes));
  }
  centred((left + right) / 2, bottom + 31, "peak memory, logarithmic");
  const points = plans.map((plan) => `${x(plan.peak_bytes)},${y(plan.seconds)}`).join(" ");
  draw(svg, "polyline", { class: "trend", points });
  for (const plan of [...report.curve, report]) {
    const place = { cx: x(plan.peak_bytes), cy: y(plan.seconds), r: plan === report ? 5 : 3.5 };
    const node = draw(svg, "circle", { class: "point", ...place });
    node.classList.toggle("chosen", plan === report);
    onHover(node, () => ({
      title: size(plan.peak_bytes),
      rows: [["step", time(plan.seconds)], ["forward passes", plan.forward_passes.toFixed(2)]],
    }));
  }
  centred(x(report.peak_bytes), y(report.seconds) + 20, "this plan", "strong");
}

function drawCharts() {
  drawTimeline();
  drawArena();
  drawCurve();
}
