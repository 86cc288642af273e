// What `spikefit eval` last found for this run: its figures, the confusion matrix and the operations.

const { evaluation } = report;

// Such as "1.25 M", or "31.2 µJ".
function scaled(value, unit = "") {
  const prefixes = ["p", "n", "µ", "m", "", "k", "M", "G", "T"];
  const power = value > 0 ? Math.floor(Math.log10(value) / 3) : 0;
  const kept = Math.min(Math.max(power, unit ? -4 : 0), 4);
  return `${Number((value / 1000 ** kept).toPrecision(3))} ${prefixes[kept + 4]}${unit}`.trim();
}

function showEvaluationFigures() {
  const add = (label, value, format, note = "") => {
    if (typeof value !== "number") return;
    const text = element("dd", "", format(value), element("small", "", note));
    byId("evaluation-figures").append(element("div", "", element("dt", "", label), text));
  };
  add("Loss", evaluation.loss, figure);
  add("Accuracy", evaluation.accuracy, percent, "mean_iou" in evaluation ? "of the pixels" : "");
  add("Top-5 accuracy", evaluation.top5_accuracy, percent);
  add("Mean IoU", evaluation.mean_iou, percent);
  add("Synaptic operations", evaluation.synops, scaled, "for one sample");
  add("Multiply-accumulates", evaluation.macs, scaled, "for one sample");
  add("Energy", evaluation.energy_joules, (joules) => scaled(joules, "J"), "an estimate");
}

function confusionCell(truth, predicted, times) {
  const share = truth.total > 0 ? times / truth.total : 0;
  const cell = element("td", truth === predicted ? "right" : "wrong", times ? scaled(times) : "");
  cell.style.setProperty("--share", `${(75 * Math.sqrt(share)).toFixed(1)}%`);
  onHover(cell, () => ({
    title: `${times.toLocaleString("en")} (${percent(share)})`,
    rows: [
      ["true", truth.class],
      ["predicted", predicted.class],
    ],
  }));
  return cell;
}

function showConfusion() {
  const rows = evaluation.confusion ?? [];
  byId("confusion-section").hidden = rows.length === 0;
  const some = `; the ${rows.length} of ${evaluation.classes} classes with the most mistakes`;
  byId("confusion-note").append(rows.length < evaluation.classes ? some : "");
  const heading = (truth) => element("th", "", element("span", "", truth.class));
  byId("confusion").append(element("tr", "columns", element("th", ""), ...rows.map(heading)));
  for (const truth of rows) {
    const cells = truth.counts.map((times, i) => confusionCell(truth, rows[i], times));
    byId("confusion").append(element("tr", "", heading(truth), ...cells));
  }
}

function showOperations() {
  const weighted = Object.entries(evaluation.operations ?? {});
  byId("operations-section").hidden = weighted.length === 0;
  // A script lists keys that are numbers first, so the order comes from the model.
  const order = (report.settings.model_file?.layers ?? []).map((layer, i) => `${layer.name ?? i}`);
  weighted.sort(([a], [b]) => order.indexOf(a) - order.indexOf(b));
  const most = Math.max(...weighted.map(([, own]) => own.energy_joules));
  const bar = ([, own]) => {
    const node = element("div", own.macs > 0 ? "share multiplies" : "share");
    node.style.width = `${most > 0 ? (100 * own.energy_joules) / most : 0}%`;
    return node;
  };
  const columns = [
    ["layer", "l", ([name]) => element("bdi", "", name)],
    ["synaptic operations", "r", ([, own]) => (own.macs > 0 ? "" : scaled(own.synops))],
    ["multiply-accumulates", "r", ([, own]) => (own.macs > 0 ? scaled(own.macs) : "")],
    ["energy", "r", ([, own]) => scaled(own.energy_joules, "J")],
    ["", "l", bar],
  ];
  fillTable("operations", columns, weighted);
}

function showEvaluation() {
  const command = "spikefit eval DIR --data PATH";
  const hints = [];
  if (!evaluation) {
    hints.push(`For the confusion matrix and the operations by layer, run "${command} --activity"`);
    hints.push("and draw this page again.");
    byId("confusion-section").hidden = byId("operations-section").hidden = true;
  } else {
    const part = evaluation.split === "all" ? "" : ` (${evaluation.split})`;
    const samples = count(Number(evaluation.samples), "sample");
    byId("evaluation-note").append(`${evaluation.weights} on ${samples} of ${evaluation.data}${part}`);
    if (report.evaluation_is_stale) hints.push("The weights have been saved again since.");
    if (!evaluation.operations) hints.push("With --activity, eval also counts the operations.");
    if (evaluation.classes > 0 && !evaluation.confusion) {
      hints.push("With so many classes, only --confusion keeps the confusion matrix.");
    }
    showEvaluationFigures();
    showConfusion();
    showOperations();
  }
  byId("evaluation-hint").textContent = hints.join(" ");
}

showEvaluation();
