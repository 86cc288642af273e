// What the browser test looks for in memplan's page.

const area = (node) => node.getBBox().width * node.getBBox().height;
const buffers = all("#arena .buffer");
const largest = buffers.reduce((a, b) => (area(a) > area(b) ? a : b));

conclude({
  buffers_drawn: buffers.filter((node) => area(node) > 0).length,
  buffers_planned: report.buffers.filter((buffer) => buffer.bytes > 0).length,
  areas_drawn: all("#timeline .area").filter((node) => area(node) > 0).length,
  points_drawn: all("#curve .point").length,
  buffer_tooltip: hover(largest),
  buffer_owner: report.buffers[buffers.indexOf(largest)].owner,
  op_tooltip: hover(all("#timeline .column")[report.peak_op.index]),
  point_tooltip: hover(document.querySelector("#curve .chosen")),
  first_block: document.querySelector("#blocks td").textContent,
  timeline_names: all("#timeline .name").map((node) => node.textContent),
  stages_shown: all("#stages td:first-child").filter((node) => node.offsetHeight > 0).length,
  stage_chosen: document.querySelector("#stages .chosen td").textContent,
});
