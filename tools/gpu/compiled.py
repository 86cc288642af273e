"""The check that runs the tests of spikefit.compile on the card."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

from gpu import ROOT
from gpu.report import Lines
from gpu.suites import MOST_PROCESSES, Outcomes, judge
from gpu.workplace import Workplace

TESTS = ROOT / "tests/python"
SOURCES = (ROOT / "tools/python", ROOT / "tools/convert", TESTS / "lib")
# Where the package looks in a build folder, and what the pack has for each.
AS_BUILT = {"src": "lib", "tools/spikefit": "bin", "tools/models": "models"}


def as_build_folder(pack: Path) -> Path:
    for built, packed in AS_BUILT.items():
        if not (pack / built).exists():
            (pack / built).parent.mkdir(exist_ok=True)
            (pack / built).symlink_to(pack / packed)
    return pack


def outcomes_in(report: Path) -> Outcomes:
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        failure = case.findtext("failure", "").strip().rpartition("\n")[2]
        ran = "SKIPPED" if case.get("result") == "skipped" else "OK"
        outcomes[f"{case.get('classname')}.{case.get('name')}"] = failure or ran
    return outcomes


def run_group(place: Workplace, word: str) -> Outcomes:
    report = place.scratch / f"{word}.xml"
    command = [place.python, TESTS / "lib/harness.py", TESTS / "torch", word]
    finished = place.runner.attempt(
        [*command, f"--gtest_output=xml:{report}"],
        SPIKEFIT_TEST_DEVICE="cpu" if place.rehearsal else "cuda",
        SPIKEFIT_BUILD=str(place.pack),
        SPIKEFIT=str(place.pack / "bin/spikefit"),
        # PyTorch would load the system's, which may be older than the pack's programs need.
        LD_PRELOAD=str(place.pack / "lib/libstdc++.so.6"),
        PYTHONPATH=":".join(map(str, [*SOURCES, place.pack / "python"])),
    )
    if not report.exists():
        return {word: "it was stopped at its limit" if finished.late else finished.complaint()}
    return outcomes_in(report)


def tests(place: Workplace, words: Sequence[str]) -> Lines:
    """The cases that have one of `words` in their name, in a process for each word."""
    place.require_pytorch()
    as_build_folder(place.pack)
    with ThreadPoolExecutor(MOST_PROCESSES) as pool:
        parts = list(pool.map(lambda word: run_group(place, word), words))
    outcomes = {name: found for part in parts for name, found in part.items()}
    yield from judge(list(outcomes), outcomes, may_skip_bf16=False)
