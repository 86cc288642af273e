"""The checks that run GoogleTest programs: alone, on several ranks, and under the sanitizers."""

import json
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpu.report import Lines, passed
from gpu.runner import OutOfTimeError, Runner
from gpu.workplace import Workplace, find_tool

MOST_PROCESSES = 6  # each has a CUDA context of its own
MOST_RANKS = 4
REHEARSED_TESTS = 4  # of each check
RANK_TESTS = "Exchanges.*:Stages.*:Overflow.*:Offload.*-*.Slowly*"
EVENT = re.compile(r"^\[ +(RUN|OK|SKIPPED|FAILED) +\] (\S+\.[^\s,]+)", re.MULTILINE)

Outcomes = dict[str, str]  # of each test: "OK", "SKIPPED", or what went wrong


def list_tests(runner: Runner, program: Sequence[object], pattern: str) -> list[str]:
    names, suite = [], ""
    listing = runner.run([*program, "--gtest_list_tests", f"--gtest_filter={pattern}"])
    for line in filter(str.strip, listing.splitlines()):
        if line.startswith("  "):
            names.append(suite + line.split()[0])
        else:
            suite = line.split()[0]
    return names


def run_tests(
    runner: Runner, command: Sequence[object], names: Sequence[str], **variables: str
) -> Outcomes:
    """After a failure or a crash the rest get a new process, since an illegal access spoils all
    later CUDA calls. A test that there was no time for gets no outcome."""
    outcomes: Outcomes = {}
    while left := [name for name in names if name not in outcomes]:
        options = ["--gtest_fail_fast", "--gtest_color=no", f"--gtest_filter={':'.join(left)}"]
        try:
            finished = runner.attempt([*command, *options], **variables)
        except OutOfTimeError:
            break
        events: Outcomes = {}
        for event, name in EVENT.findall(finished.output):
            events[name] = event
            if event == "FAILED":
                break
        outcomes |= {name: event for name, event in events.items() if event != "RUN"}
        if finished.late:
            break
        crashed = [name for name, event in events.items() if event == "RUN"]
        outcomes |= dict.fromkeys(crashed, finished.complaint())
        if not crashed and "FAILED" not in events.values():
            if finished.status != 0:  # at the start, at the end, or by a sanitizer's verdict
                outcomes[f"the process for {left[0]}"] = finished.complaint()
            break
    return outcomes


def judge(names: Sequence[str], outcomes: Outcomes, may_skip_bf16: bool) -> Lines:
    """Any other skip means that the GPU was not used."""
    counts = [sum(found == kind for found in outcomes.values()) for kind in ("OK", "SKIPPED")]
    bad = {
        name: found
        for name, found in outcomes.items()
        if found != "OK" and not (found == "SKIPPED" and may_skip_bf16 and name.endswith("bf16"))
    }
    missing = [name for name in names if name not in outcomes]
    summary = f"{counts[0]} of {len(names)} passed, {counts[1]} skipped"
    if missing and not bad:
        yield "OUT OF TIME", f"{summary}; {missing[0]} did not finish"
    else:
        yield passed(counts[0] > 0 and not bad, summary)
    for name in list(bad)[:10]:
        yield "FAILED", f"{name}: {bad[name]}"


def tests(
    place: Workplace,
    pattern: str,
    program: str = "tests",
    under: Sequence[object] = (),
    alone: bool = False,
    **variables: str,
) -> Lines:
    names = list_tests(place.runner, [place.program(program)], pattern)
    if place.rehearsal:
        names = names[:: max(len(names) // REHEARSED_TESTS, 1)][:REHEARSED_TESTS]
    count = 1 if alone else min(MOST_PROCESSES, len(os.sched_getaffinity(0)))
    command = [*under, place.program(program)]
    with ThreadPoolExecutor(count) as pool:
        parts = pool.map(
            lambda first: run_tests(place.runner, command, names[first::count], **variables),
            range(count),
        )
        outcomes = {name: found for part in parts for name, found in part.items()}
    yield from judge(names, outcomes, "bf16" not in place.halves)


def sanitized(place: Workplace, tool: str, pattern: str) -> Lines:
    sanitizer = find_tool("compute-sanitizer")
    if not sanitizer:
        yield "skipped", "compute-sanitizer is not on PATH or in CUDA_HOME; CUDA's toolkit has it"
        return
    # API errors are the back end's to report, and polling an event would count as one.
    under = [sanitizer, f"--tool={tool}", "--error-exitcode=99", "--report-api-errors=no"]
    trial = place.runner.attempt([*under, place.program("spikefit"), "doctor"])
    if "Device not supported" in trial.output + trial.errors:
        yield "skipped", "compute-sanitizer does not support this device or this sandbox"
        return
    yield from tests(place, pattern, under=under)


def on_ranks(place: Workplace, ranks: int, program: str) -> Lines:
    """With the pack's own Open MPI, on this machine alone."""
    variables = dict.fromkeys(["OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"], str(place.pack))
    variables |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,sm", "NCCL_DEBUG": "WARN"}
    variables |= {"OMPI_MCA_smsc": "^cma", "PRTE_MCA_plm_ssh_agent": ""}
    variables |= {"PMIX_MCA_pcompress_base_silence_warning": "1"}
    mpirun = [place.pack / "bin/mpirun", "--allow-run-as-root", "--bind-to", "none"]
    mpirun += ["--host", f"localhost:{ranks}", "--oversubscribe", "-n", str(ranks)]
    return tests(place, RANK_TESTS, program, mpirun, True, **variables)


def on_every_gpu(place: Workplace) -> Lines:
    doctor = json.loads(place.runner.run([place.program("spikefit"), "doctor", "--json"]))
    ranks = place.size(min(doctor["cuda"]["gpus"], MOST_RANKS), 2)
    if ranks == 1:
        yield "skipped", "only one GPU is visible"
        return
    for verdict, findings in on_ranks(place, ranks, "ranks_tests"):
        yield verdict, f"{findings}, on {ranks} GPUs"
