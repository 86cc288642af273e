"""The checks that look inside a step: cuDNN's algorithms, memory, each op's time and bandwidth."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from gpu import suites
from gpu.report import Lines, met, passed
from gpu.workplace import Row, Workplace, find_tool, gib, rows_of

TIGHT_BUDGET, TIGHT_BYTES = "4GiB", 4 << 30
BANDWIDTH_SHARE = 0.8
# Of a convolution, from operands that every precision holds exactly: a few roundings of the result,
# or in fp32 what a sum of millions of terms loses.
MOST_ERRORS = {"fp32": 2e-4, "fp16": 4e-3, "bf16": 3e-2}
FALLBACK_TESTS = "Gpu/Parity.TrainsAndInfers/mini_vgg16_*:Gpu/Parity.TrainsAndInfers/coarse_res*"


def doctor(place: Workplace) -> Lines:
    finished = place.runner.attempt([place.program("spikefit"), "doctor", "--json"])
    if not finished.output:
        finished.require_success()
    cuda = json.loads(finished.output)["cuda"]
    findings = f"{cuda.get('problem') or cuda['details']}; a tiny step: {cuda['tiny_step']}"
    yield passed(cuda["tiny_step"] == "ok", findings)
    # Not the emulated tests, also in a rehearsal: this one needs NVIDIA's libraries, but no card.
    output = place.runner.run([place.pack / "bin/tests", "--gtest_filter=*.TheLoader*"])
    yield passed(
        "[       OK ]" in output, "cuBLAS, cuDNN and NCCL have every function that is used"
    )


def judge_candidates(rows: Sequence[Row], precision: str) -> Lines:
    problems = defaultdict(list)
    for row in rows:
        problems[f"{row['pass']} of {row['shape']}"].append(row)
    ran = {name: [row for row in found if "error" in row] for name, found in problems.items()}
    chosen = {name: row for name, found in ran.items() for row in found if row["chosen"]}
    findings = f"{precision}: {len(rows)} candidates for {len(problems)} convolutions; "
    findings += f"cuDNN was chosen for {len(chosen)}"
    if not chosen:
        yield "FAILED", findings
        return
    worst = max(chosen, key=lambda name: chosen[name]["error"])
    error, most = chosen[worst]["error"], MOST_ERRORS[precision]
    yield passed(error <= most, f"{findings}; errors up to {error:.1e} ({most:.0e} is allowed)")
    if error > most:
        yield "FAILED", f"the worst is the {worst}"
    best = sum(min(row["seconds"] for row in ran[name]) for name in chosen)
    ratio = sum(row["seconds"] for row in chosen.values()) / best
    yield (
        "measured",
        f"{precision}: the choices take {ratio:.2f} times the fastest candidates' time",
    )


def algorithms(place: Workplace, precisions: Sequence[str]) -> Lines:
    for precision in precisions:
        command = [
            place.program("probe"),
            "algorithms",
            place.batch,
            f"{precision}:{place.roomy_budget}",
        ]
        finished = place.runner.attempt([*command, *place.installed_models()])
        rows = rows_of(finished.output)
        place.runner.write(f"algorithms-{precision}.jsonl", "".join(map(as_line, rows)))
        yield from judge_candidates(rows, precision)
        for line in finished.output.splitlines():
            if line.startswith("Refused: "):
                yield "FAILED", line
        finished.require_success()


def as_line(row: Row) -> str:
    return json.dumps(row) + "\n"


def run_steps(place: Workplace, run: str, count: int, **variables: str) -> tuple[list[Row], int]:
    """The probe's rows for the VGG-16, and the rise that nvidia-smi saw."""
    command = [place.program("probe"), "steps", place.batch, run, place.model("vgg16"), count]
    finished = place.runner.attempt(command, **variables)
    finished.require_success()
    return rows_of(finished.output), finished.card_bytes


def step_time(rows: Sequence[Row]) -> str:
    seconds = [row["seconds"] for row in rows if "step" in row]
    return f"{statistics.median(seconds[len(seconds) // 2 :]) * 1e3:.1f} ms a step"


def start_up(place: Workplace) -> Lines:
    rows, _ = run_steps(place, f"{place.halves[0]}:{TIGHT_BUDGET}", place.size(10, 3))
    stages = [f"{row['stage']} {row['bytes'] >> 20}" for row in rows if "stage" in row]
    yield "measured" if stages else "FAILED", f"MiB in use after: {', '.join(stages)}"
    yield "measured", f"{step_time(rows)} in {place.halves[0]} and {TIGHT_BUDGET}"


def promise(place: Workplace) -> Lines:
    """The back end's figure and nvidia-smi's, once graphs have been made and launched."""
    for precision in place.precisions:
        rows, seen = run_steps(place, f"{precision}:{TIGHT_BUDGET}", place.size(20, 6))
        planned = rows[0]["planned_bytes"]
        graphs = [row["graphs"] for row in rows if "step" in row][-1]
        used = max(row.get("bytes", 0) for row in rows)
        findings = f"{precision}: {gib(used)} used, {gib(seen)} by nvidia-smi, {gib(planned)} "
        findings += f"planned, {TIGHT_BUDGET} allowed; {graphs} graphs in the last step"
        within = max(used, seen) <= planned <= TIGHT_BYTES
        yield passed(within and used > 0 and (seen > 0 or place.rehearsal) and graphs > 0, findings)


def fallback(place: Workplace, switch: str) -> Lines:
    yield from suites.tests(place, FALLBACK_TESTS, "tests", (), False, **{switch: "0"})
    if switch.endswith("CUDNN"):
        return  # the plain convolution could take minutes for a step of the VGG-16
    run = f"{place.halves[0]}:{TIGHT_BUDGET}"
    yield "measured", step_time(run_steps(place, run, place.size(6, 1), **{switch: "0"})[0])


def memplan(place: Workplace, model: Path, precision: str) -> list[object]:
    command: list[object] = [place.program("memplan"), model, "--json", "--device=cuda"]
    return [
        *command,
        f"--batch={place.batch}",
        f"--precision={precision}",
        "--budget",
        place.roomy_budget,
    ]


def op_times(place: Workplace, name: str, precision: str) -> Lines:
    trace = place.runner.logs / f"trace-{name}-{precision}.json"
    output = place.runner.run([*memplan(place, place.model(name), precision), "--trace", trace])
    (place.runner.logs / f"ops-{name}-{precision}.json").write_text(output)
    plan = json.loads(output)
    times: Counter[str] = Counter()
    for op in plan["ops"]:
        times[op["name"]] += op["measured_seconds"]
    slowest = ", ".join(f"{kind} {seconds * 1e3:.1f}" for kind, seconds in times.most_common(7))
    total = f"{plan['measured']['seconds'] * 1e3:.1f} ms with a wait after each op"
    yield "measured", f"{name} in {precision}: {total}; {slowest}"


def bandwidth_command(place: Workplace) -> list[object]:
    return [place.program("bandwidth"), place.size(112, 2)]


def bandwidth(place: Workplace) -> Lines:
    for row in rows_of(place.runner.run(bandwidth_command(place))):
        share = row["speed"] / row["copy_speed"]
        findings = f"{row['kernel']}, {row['precision']}: {share:.0%} of a copy's "
        findings += f"{row['copy_speed'] / 1e9:.0f} GB/s; the target is {BANDWIDTH_SHARE:.0%}"
        yield met(share >= BANDWIDTH_SHARE, findings)


def counters(place: Workplace, name: str, options: Sequence[str]) -> Lines:
    """Nsight Compute on one step of the VGG-16, as text: its own format names the machine."""
    ncu = find_tool("ncu")
    if not ncu:
        yield "skipped", "ncu is not on PATH or in CUDA_HOME; Nsight Compute has it"
        return
    run = f"{place.halves[0]}:{TIGHT_BUDGET}"
    command = [ncu, "--csv", "--clock-control=none", *options, place.program("probe"), "steps"]
    finished = place.runner.attempt(
        [*command, place.batch, run, place.model("vgg16"), 1], SPIKEFIT_GPU_GRAPHS="0"
    )
    place.runner.write(name, finished.output)
    refusals = ("ERR_NVGPUCTRPERM", "Failed to initialize the profiler", "is not supported")
    if refusal := next((words for words in refusals if words in finished.output), None):
        yield "skipped", f"ncu cannot read this card's counters: {refusal}"
        return
    finished.require_success()
    count = sum(line.startswith('"') for line in finished.output.splitlines())
    yield "measured" if count or place.rehearsal else "FAILED", f"{count} rows in {name}"
