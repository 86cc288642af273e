"""The checks that train as a user would, and those that compare with PyTorch and the peers."""

import filecmp
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from machine import steps_in

from gpu import ROOT
from gpu.measures import TIGHT_BUDGET, TIGHT_BYTES
from gpu.report import Lines, met, passed
from gpu.runner import CommandError, UnavailableError
from gpu.workplace import AMPERE, Row, Workplace, gib, rows_of

PICTURES = 32
SPIKINGJELLY_SPEED_UP = 1.3
SNNTORCH_SPEED_UPS = {"bf16": 2.0, "fp16": 2.0, "fp32": 1.0}


def pictures(place: Workplace, samples: int) -> Path:
    """A folder of a few JPEGs under many names, so that an epoch is long and the net can learn."""
    few, folder = place.scratch / "pictures", place.scratch / f"pictures-{samples}"
    if not few.exists():
        script = ROOT / "tools/peers/make_images.py"
        place.runner.run([place.python, script, few, f"--count={place.size(PICTURES, 4)}"])
    originals = sorted(few.glob("*/*.jpg"), key=lambda path: path.name)
    for index in range(samples):
        original = originals[index % len(originals)]
        (folder / original.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / original.parent.name / f"{index}.jpg").hardlink_to(original)
    return folder


def on_gpu(place: Workplace) -> list[str]:
    return ["--device=cuda", f"--precision={place.halves[0]}", f"--batch={place.batch}"]


def train_vgg16(place: Workplace) -> Lines:
    """It is killed in its first epoch, before it would save 2 GiB."""
    steps, out = place.size(200, 4), place.scratch / "vgg16"
    data = pictures(place, place.batch * (steps + 50))
    command = [place.program("spikefit"), "train", place.model("vgg16"), "--data", data]
    command += ["--out", out, *on_gpu(place), f"--budget={TIGHT_BUDGET}"]
    finished = place.runner.attempt(command, lambda: len(steps_in(out)) >= steps)
    rows = steps_in(out)
    place.runner.write("train-vgg16.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    if len(rows) < steps:
        finished.require_success()
    losses = [math.nan if row["loss"] is None else row["loss"] for row in rows]
    seen = finished.card_bytes
    milliseconds = statistics.median(row["seconds"] for row in rows) * 1e3
    findings = f"{len(rows)} steps of {milliseconds:.1f} ms in {place.halves[0]}; "
    findings += f"{gib(seen)} by nvidia-smi, {TIGHT_BUDGET} allowed"
    sound = len(rows) >= steps and all(map(math.isfinite, losses))
    yield passed(sound and (place.rehearsal or 0 < seen <= TIGHT_BYTES), findings)
    first, last = statistics.mean(losses[: steps // 4]), statistics.mean(losses[-steps // 4 :])
    yield met(last < first, f"the loss is to fall: {first:.3f} at first, {last:.3f} at last")


def save_and_resume(place: Workplace) -> Lines:
    """With a narrowed copy, whose files are small."""
    command = [place.program("spikefit"), "train", place.narrowed_vgg16(), *on_gpu(place)]
    command += ["--data", pictures(place, 2 * place.batch), "--resume"]
    whole, halves = place.scratch / "whole", place.scratch / "halves"
    for out, epochs in [(whole, 2), (halves, 1), (halves, 2)]:
        place.runner.run([*command, "--out", out, f"--epochs={epochs}"])
    same = filecmp.cmp(whole / "model.safetensors", halves / "model.safetensors", shallow=False)
    yield passed(same, f"the weights are {'' if same else 'not '}those of an unbroken run")


def against_pytorch(place: Workplace, part: str, name: str) -> Lines:
    """`part` is "layers" or "steps"."""
    place.require_pytorch()
    budgets = ["any"] if part == "layers" else ["any", "min"]
    runs = [f"{precision}:{budget}" for precision in place.precisions for budget in budgets]
    command = [place.python, "-m", "gpu.compare", part, place.model(name), "--runs", *runs]
    command += ["--probe", place.program("probe")]
    finished = place.runner.attempt([*command, *["--rehearse"] * place.rehearsal])
    rows = rows_of(finished.output)
    for run in runs:
        if own := [row for row in rows if row.get("run") == run]:
            worst = max(own, key=lambda row: row["error"] / row["allowed"])
            judged, parts = (sum(row[key] for row in own) for key in ("judged", "parts"))
            findings = f"{run}, {len(own)} trials, {judged} of {parts} parts judged"
            yield passed(
                worst["error"] <= worst["allowed"], f"{findings}; worst: {describe(worst)}"
            )
    for row in rows:
        if "problem" in row:
            yield row["verdict"], f"{row['trial']}: {row['problem']}"
    finished.require_success()


def describe(row: Row) -> str:
    errors = f"error {row['error']:.1e}, PyTorch's {row['control']:.1e}"
    return f"{row['part']} in {row['trial']}: {errors}, {row['allowed']:.1e} allowed"


class Race:
    """Each peer is a check of its own, with spikefit timed beside it."""

    def __init__(self, place: Workplace) -> None:
        self.place = place
        self.spikingjelly: dict[str, float | None] = {}  # its time over ours; None: unfinished

    def _benchmark(self, peers: Sequence[str], precision: str, budget: str) -> list[Row]:
        place, report = self.place, self.place.scratch / "benchmark.json"
        command = [place.python, ROOT / "tools/peers/benchmark.py", "--device=cuda"]
        command += [
            "--scratch",
            place.scratch,
            "--build",
            place.program(""),
            "--model",
            place.model("vgg16"),
        ]
        command += [f"--precision={precision}", f"--batch={place.batch}", f"--budget={budget}"]
        if place.rehearsal:
            command += ["--peers-on-cpu", "--steps=1", "--warm-up=1", "--threads=1"]
        place.runner.run([*command, "--json", report, "--peers", *peers])
        results: list[Row] = json.loads(report.read_text())["results"]
        place.runner.write("speed.jsonl", json.dumps({precision: results}) + "\n")
        return results

    def tight(self) -> Lines:
        (ours,) = self._benchmark([], self.place.halves[0], TIGHT_BUDGET)
        yield "measured", figures(ours)

    def against(self, peer: str, precision: str | None = None) -> Lines:
        precision = precision or self.place.halves[0]
        if "triton" in peer and (self.place.rehearsal or self.place.capability < AMPERE):
            raise UnavailableError("Triton needs a card of compute capability 8.0 or later")
        self.place.require_pytorch()
        counts = peer.startswith("spikingjelly") and precision != "fp32"
        if counts:
            self.spikingjelly[peer] = None
        ours, theirs = self._benchmark([peer], precision, self.place.roomy_budget)
        ratio = sample_seconds(theirs) / sample_seconds(ours)
        findings = f"{ratio:.2f} times as fast in {precision}; {figures(ours)}; {figures(theirs)}"
        if counts:
            self.spikingjelly[peer] = ratio
        if peer == "snntorch":
            target = SNNTORCH_SPEED_UPS[precision]
            yield met(ratio >= target, f"{findings}; the target is {target:g}")
        else:
            yield "measured", f"{findings}; {theirs['notes']}"

    def verdict(self) -> Lines:
        ratios = {peer: ratio for peer, ratio in self.spikingjelly.items() if ratio}
        if not self.spikingjelly:
            raise UnavailableError("no form of SpikingJelly could be started")
        if not ratios:
            raise CommandError("no form of SpikingJelly was timed")
        fastest = min(ratios, key=lambda peer: ratios[peer])
        findings = f"{ratios[fastest]:.2f} times as fast as the fastest, {fastest}; "
        findings += f"the target is {SPIKINGJELLY_SPEED_UP}"
        if missing := [peer for peer in self.spikingjelly if peer not in ratios]:
            yield "INCOMPLETE", f"{findings}, but {' and '.join(missing)} gave no time"
        else:
            yield met(ratios[fastest] >= SPIKINGJELLY_SPEED_UP, findings)


def sample_seconds(result: Row) -> float:
    """As in tools/benchmark: a peer's best step, and spikefit's median."""
    seconds = min(result["seconds"]) if result["peer"] else statistics.median(result["seconds"])
    return float(seconds / result["batch"])


def figures(result: Row) -> str:
    step = f"{sample_seconds(result) * result['batch'] * 1e3:.1f} ms for {result['batch']} samples"
    return f"{result['name']}: {step}, {gib(result['card_bytes'])} by nvidia-smi"
