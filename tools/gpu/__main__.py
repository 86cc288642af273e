"""Checks spikefit on this machine's GPU, and leaves one archive of the results.

It runs the programs in .gpu-pack/, and has tools/gpu-pack build them if there are none. Every
SPIKEFIT_GPU_* variable is passed on, and SPIKEFIT_PYTHON names the Python that has PyTorch.
See docs/gpu-check.md.
"""

import argparse
import math
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu import ROOT, measures, preparation
from gpu.archive import Archive
from gpu.report import Check, Report, Stage
from gpu.runner import WAIT_VARIABLE, Runner
from gpu.stages import all_stages
from gpu.workplace import Workplace

WORK = ROOT / "build-gpu-check"
REHEARSAL_PATIENCE = 10


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def read_options(stages: dict[str, Stage]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help="default: all, in the order of --list")
    add("--list", action="store_true", help="print the stages and their limits")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        help="for the archive (default: $OUT, or build-gpu-check)",
    )
    add("--limit", type=positive, default=math.inf, metavar="S", help="stop after S seconds in all")
    add("--patience", type=positive, metavar="F", help="multiply each limit, for a slow card")
    add("--build", action="store_true", help="replace the pack with one for this card")
    add("--rehearse", action="store_true", help="run small copies of the checks, with no GPU")
    options = parser.parse_intermixed_args()
    for name in options.stages:
        if name not in stages:
            parser.error(f"there is no stage '{name}'; the stages are {', '.join(stages)}")
    try:
        positive(os.environ.get(WAIT_VARIABLE) or "1")
    except ValueError:
        parser.error(f"{WAIT_VARIABLE} must be a positive number of seconds")
    options.out = Path(options.out or os.environ.get("OUT") or WORK).resolve()
    options.patience = options.patience or (REHEARSAL_PATIENCE if options.rehearse else 1)
    return options


def check(place: Workplace, stages: dict[str, Stage], options: argparse.Namespace) -> int:
    end = time.monotonic() + options.limit
    if place.rehearsal:
        os.environ["PATH"] = f"{ROOT / 'tests/gpu_check/stand_ins'}:{os.environ['PATH']}"
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so CUDA counts as nvidia-smi does
    place.capability, driver = preparation.find_card()
    manifest = preparation.find_pack(place, driver, options.build)
    if any(stage.needs_pytorch for stage in stages.values()):
        place.python = preparation.find_python()
    python = preparation.install_pack(place, manifest)

    logs = place.scratch / "logs"
    logs.mkdir()
    place.runner = Runner(logs)
    private = {"sources": ROOT, "out": options.out, "python": python["prefix"]}
    private |= {"toolkit": manifest.toolkit, "toolchain": manifest.toolchain}
    archive = Archive(options.out, private)
    report = Report(place.runner, archive, place.rehearsal, options.patience, end)
    report.say("\n".join(preparation.describe(place, manifest, python)))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, place.runner.stop)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    setup = Stage("the libraries", [Check("doctor", 90, lambda: measures.doctor(place))])
    with place.runner.watching_card():
        return report.run({"setup": setup, **stages})


def main() -> int:
    place = Workplace()
    stages = all_stages(place)
    options = read_options(stages)
    chosen = {name: stages[name] for name in options.stages or stages}
    if options.list:
        for name, stage in chosen.items():
            limit = f"at most {stage.seconds * options.patience:.0f} s"
            print(f"{name:11} {limit:14} {stage.about}{' (needs PyTorch)' * stage.needs_pytorch}")
        return 0
    try:
        for folder in (WORK, options.out):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        with tempfile.TemporaryDirectory(
            dir=WORK, prefix="run-", ignore_cleanup_errors=True
        ) as run:
            place.rehearsal, place.pack, place.scratch = options.rehearse, WORK / "pack", Path(run)
            return check(place, chosen, options)
    except (OSError, subprocess.SubprocessError) as error:
        preparation.give_up(str(error))
    except KeyboardInterrupt:
        preparation.give_up("interrupted before the first check")


if __name__ == "__main__":
    sys.exit(main())
