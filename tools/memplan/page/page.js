// The page's text and tables.

function showHeader() {
  const budget = size(report.budget_bytes ?? report.peak_bytes);
  const verdict = `${report.fits ? "fits" : "does not fit"} in ${budget}`;
  document.title = `${report.model} ${verdict}`;
  byId("model").textContent = report.model;
  byId("verdict").textContent = verdict;
  byId("verdict").className = report.fits ? "good" : "bad";
  byId("step").textContent = [
    `batch ${report.batch}`,
    count(report.timesteps, "timestep"),
    report.precision,
    report.card ?? `CPU, ${count(report.threads, "thread")}`,
    report.ranks > 1 && `${count(report.ranks, "rank")} at stage ${report.zero}`,
    count(report.parameters, "trained parameter"),
    report.frozen_parameters > 0 && `${report.frozen_parameters.toLocaleString("en")} frozen`,
    report.accumulate > 1 && `${report.accumulate} batches to an update`,
    report.truncate && `truncated to windows of ${count(report.truncate, "timestep")}`,
    report.checkpoints > 0 &&
      `chunks of ${count(report.chunk_steps, "step")}, ${count(report.checkpoints, "checkpoint")}`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function showNotes() {
  byId("notes").textContent = [
    report.ranks > 1 &&
      `Every size is one rank's, with up to ${count(report.rank_batch, "sample")}.`,
    report.idle_ranks > 0 && `${count(report.idle_ranks, "rank")} would idle, with no sample.`,
    report.offload_is_fallback &&
      "Only offloading fits, so this plan is kept small; --offload would plan for speed.",
  ]
    .filter(Boolean)
    .join(" ");
}

function showFigures() {
  const pace = (seconds) => `about ${time(seconds)} a step`;
  addFigure("Planned peak", size(report.peak_bytes), `an arena of ${size(report.arena_bytes)}`);
  addFigure("Keeping everything", size(report.keep_peak_bytes), pace(report.keep_seconds));
  addFigure("Smallest budget", size(report.min_peak_bytes), "for this batch and length");
  const passes = `${report.forward_passes.toFixed(2)} and ${report.backward_passes.toFixed(2)}`;
  addFigure("Passes forward and back", passes, pace(report.seconds));
  if (report.offloaded_bytes > 0) {
    addFigure("Offloaded moments", size(report.offloaded_bytes), "of pinned host memory");
  }
  if ("max_batch" in report) addFigure("Largest batch", report.max_batch, "in this budget");
  if ("max_timesteps" in report) {
    addFigure("Most timesteps", report.max_timesteps, "in this budget");
  }
  if (report.measured) {
    const { device_bytes, resident_bytes, seconds } = report.measured;
    const bytes = report.card ? device_bytes : resident_bytes;
    addFigure("Measured", size(bytes), `${time(seconds)} a step`);
  }
}

function showRemedies() {
  byId("remedies-section").hidden = report.fits;
  const add = (remedy, verdict, passes = "", note = "") => {
    const cells = [element("code", "", remedy.flag), verdict, size(remedy.peak_bytes), passes];
    byId("remedies").append(row("llrrl", [...cells, element("span", "muted", note)]));
  };
  for (const remedy of report.remedies) {
    const passes = `${remedy.forward_passes.toFixed(2)} passes`;
    const results = remedy.changes_results ? "changes the results" : "same results";
    const note = [results, remedy.note].filter(Boolean).join("; ");
    add(remedy, element("span", "good", "fits"), passes, note);
  }
  for (const remedy of report.not_enough) add(remedy, element("span", "bad", "not enough"));
}

function showStages() {
  const { stages } = report;
  byId("stages-section").hidden = stages.length === 0;
  const verdict = ({ fits, chosen }) =>
    fits
      ? element("span", "good", chosen ? "fits, chosen" : "fits")
      : element("span", "bad", "does not fit");
  const smallest = report.card && report.offload === "auto" ? "smallest if offloading" : "smallest";
  const offloads = stages.some((stage) => stage.offloaded_bytes > 0);
  const columns = [
    ["stage", "l", (stage) => stage.zero],
    ["sharded", "l", (stage) => stage.sharded],
    ["peak", "r", (stage) => size(stage.peak_bytes)],
    [smallest, "r", (stage) => size(stage.min_peak_bytes)],
    offloads && ["offloaded", "r", (stage) => size(stage.offloaded_bytes)],
    ["passes", "r", (stage) => stage.forward_passes.toFixed(2)],
    ["step", "r", (stage) => time(stage.seconds)],
    ["exchanged", "r", (stage) => size(stage.exchanged_bytes)],
    ["", "r", verdict],
  ];
  fillTable("stages", columns, stages)[report.zero]?.classList.toggle("chosen", report.fits);
}

// Listed from the top of the timeline's stack down, since this is also its legend.
function showKinds() {
  byId("peak-op").textContent = describeOp(report.peak_op);
  const [own, link] = report.card ? ["CUDA context", "NCCL"] : ["code, loader", "MPI"];
  const reserve = report.ranks > 1 ? `${own}, ${link}` : own;
  const parts = [
    [kindLabel("none", reserve), report.reserve_bytes],
    [kindLabel("none", "gaps in the arena"), report.arena_bytes - report.live_bytes],
    ...kindNames.map((name, kind) => [kindLabel(kind), report.kinds[name]]).reverse(),
    ["total", report.peak_bytes],
  ];
  for (const [label, bytes] of parts) {
    const share = element("span", "muted", `${Math.round((100 * bytes) / report.peak_bytes)}%`);
    byId("kinds").append(row("lrr", [label, size(bytes), share]));
  }
}

function describeChoice({ choice, hoisted, tile_samples, chunk_steps, update_rows, run }) {
  return [
    choice,
    hoisted && "hoisted",
    tile_samples > 0 && tile_samples < report.rank_batch && `${tile_samples}-sample tiles`,
    chunk_steps > 0 && chunk_steps < report.timesteps && !hoisted && `${chunk_steps}-step chunks`,
    update_rows > 0 && `${update_rows}-row updates`,
    run !== null && `run from ${report.blocks[run].name}`,
  ]
    .filter(Boolean)
    .join(", ");
}

function showBlocks() {
  const parameters = (block) => block.layers.reduce((sum, layer) => sum + layer.parameters, 0);
  const shape = (dims) => dims.join("×");
  const typeOf = (layer) => layer.type + (layer.frozen_parameters > 0 ? "(frozen)" : "");
  const types = (block) => block.layers.map(typeOf).join(" ");
  const columns = [
    ["block", "l", (block) => block.name],
    ["layers", "l", (block) => element("span", "muted", types(block))],
    ["output", "l", (block) => shape(block.layers.at(-1)?.output ?? [])],
    ["trained", "r", (block) => parameters(block).toLocaleString("en")],
    ["kept", "r", (block) => size(block.kept_bytes)],
    ["peak", "r", (block) => size(block.peak_bytes)],
    ["forward", "r", (block) => block.forward_passes.toFixed(2)],
    ["backward", "r", (block) => block.backward_passes.toFixed(2)],
    ["estimate", "r", (block) => time(block.seconds)],
    report.measured && ["measured", "r", (block) => time(block.measured_seconds)],
    ["choice", "l", describeChoice],
  ];
  for (const [index, line] of fillTable("blocks", columns, report.blocks).entries()) {
    const block = report.blocks[index];
    line.classList.toggle("peak", block.name === report.peak_op.block);
    const rows = block.layers.map(({ name, type, output }) => [name, `${type} ${shape(output)}`]);
    onHover(line.children[1], () => ({ title: block.name, rows }));
  }
}

function showCommand() {
  const remedy = report.remedies[0];
  byId("command-note").textContent = remedy ? `with ${remedy.flag}` : "with this plan";
  byId("command").textContent = remedy?.command ?? report.command;
  for (const { flag, why } of report.assumed) {
    const cells = [element("code", "", flag), element("span", "muted", `assumed: ${why}`)];
    byId("assumed").append(row("ll", cells));
  }
}

showHeader();
showNotes();
showFigures();
showRemedies();
showStages();
showKinds();
showBlocks();
showCommand();
drawCharts();
addEventListener("resize", drawCharts);
