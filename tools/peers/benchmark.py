"""Trains the same network in the peers and in spikefit, and compares time and peak memory.

--cases runs the cases that have targets. Without it, --model and the flags beside it describe one.
The result is a Markdown table. docs/peers.md gives the method.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import machine
import tables
from benchmark_data import installed
from comparison import Comparison
from contenders import PEER_NAMES, peer_environment
from jobs import CASES, PLAIN_PEERS, Case
from model_file import LIBRARY_MODELS, ROOT, find_model

PROGRAM_PLACES = ("tools/spikefit", "tools/spikefit/spikefit", "bin/spikefit", "spikefit")
CPU_PEERS = ("snntorch", "spikingjelly", "spikingjelly-compiled", "memopt")
CARD_PEERS = ("snntorch", "spikingjelly-triton", "spikingjelly-triton-compiled", *PLAIN_PEERS)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_what_runs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what runs").add_argument
    names = ["all", *CASES]
    add("--cases", nargs="+", choices=names, metavar="CASE", help=", ".join(names))
    add(
        "--peers",
        nargs="*",
        choices=list(PEER_NAMES),
        metavar="PEER",
        help=f"none or more of {', '.join(PEER_NAMES)}; the last two are plain PyTorch (default: "
        f"{', '.join(CPU_PEERS)}; on a card {', '.join(CARD_PEERS)})",
    )
    add(
        "--sweep",
        nargs="*",
        metavar="WORD",
        help="in place of all else: single layers and two networks against PyTorch, on one thread; "
        "with words, those that have one in their name",
    )
    add("--data", type=Path, metavar="PATH", help="with --cases, for those that take images")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--fashion", type=Path, metavar="DIR", help="Fashion-MNIST (default: found or fetched)")

    add = parser.add_argument_group("one case, or changes to those chosen").add_argument
    add("--model", help="a file or a shipped model (default: vgg16)")
    add(
        "--budget",
        nargs="+",
        action="extend",
        metavar="SIZE",
        help="spikefit runs once for each (default: 12GiB on a CPU, all of a card)",
    )
    add("--batch", type=positive, metavar="N", help="default: 8")
    add("--timesteps", type=positive, metavar="T", help="default: the model's")
    add("--precision", choices=["fp32", "bf16", "fp16"], help="default: fp32")


def add_how_it_runs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how it runs").add_argument
    add("--steps", type=positive, metavar="N", help="timed steps (default: 3, on a card 20)")
    add("--warm-up", type=positive, metavar="N", help="discarded steps (default: 1, on a card 5)")
    add("--rounds", type=positive, default=1, metavar="N", help="turns for each (default: 1)")
    add("--peer-batch", type=positive, metavar="N", help="the first batch that a peer tries")
    cores = len(os.sched_getaffinity(0))
    add("--threads", type=positive, default=cores, metavar="N", help="default: every core")
    add("--timeout", type=positive, default=3600, metavar="S", help="of each run (default: 3600)")
    add("--build", type=Path, default=ROOT / "build", metavar="DIR", help="or an install prefix")
    add("--json", type=Path, metavar="FILE", help="also write the figures here, case by case")
    # Not in /tmp, which may be memory: spikefit saves gigabytes when it stops.
    add("--scratch", type=Path, default=ROOT / ".cache", metavar="DIR", help="for data and runs")
    add("--peers-on-cpu", action="store_true", help=argparse.SUPPRESS)  # to rehearse gpu-check
    add("--check-arguments", action="store_true", help=argparse.SUPPRESS)


def chosen_cases(options: argparse.Namespace) -> dict[str, Case]:
    given = {key: getattr(options, key) for key in ("model", "batch", "precision")}
    changes = {key: value for key, value in given.items() if value}
    if options.budget:
        changes |= {"budgets": tuple(options.budget), "peer_share": None}
    if not options.cases:
        case = Case("vgg16", budgets=(None if options.device == "cuda" else "12GiB",))
        return {Path(options.model or case.model).stem: dataclasses.replace(case, **changes)}
    if changes or options.timesteps:
        changes["speed_up"] = None  # the target is for the case as it stands
    names = CASES if "all" in options.cases else options.cases
    return {name: dataclasses.replace(CASES[name], **changes) for name in names}


def peers_for(case: Case, options: argparse.Namespace) -> tuple[str, ...]:
    """Those that were asked for, or the usual ones, less any that cannot run the model."""
    on_hand = [p for p in CARD_PEERS if p in PLAIN_PEERS or installed(p.partition("-")[0])]
    usual = case.peers or (on_hand if options.device == "cuda" else CPU_PEERS)
    peers = usual if options.peers is None else options.peers
    if Path(case.model).stem in LIBRARY_MODELS:
        return tuple(peer for peer in peers if peer not in ("snntorch", *PLAIN_PEERS))
    return tuple(peer for peer in peers if case.neuron is None or peer in PLAIN_PEERS)


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "tools/benchmark", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add_what_runs(parser)
    add_how_it_runs(parser)
    options = parser.parse_args()
    on_card = options.device == "cuda"
    options.steps = options.steps or (20 if on_card else 3)
    options.warm_up = options.warm_up or (5 if on_card else 1)
    options.chosen = {
        name: dataclasses.replace(case, peers=peers_for(case, options))
        for name, case in chosen_cases(options).items()
    }
    for case in options.chosen.values():
        find_model(case.model)
        if case.peer_share and not case.peers:
            parser.error(f"{case.model}'s budget comes from a peer; name one, or give --budget")
    places = [options.build.resolve() / place for place in PROGRAM_PLACES]
    options.program = next((place for place in places if place.is_file()), None)
    if options.program is None:
        parser.error(f"{options.build} has no spikefit program; run tools/build, or give --build")
    for flag, path in [("data", options.data), ("fashion", options.fashion)]:
        if path and not path.exists():
            parser.error(f"--{flag}: there is no {path}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def find_fashion() -> Path:
    script = 'source "$1/tools/lib/fashion.sh" && need_fashion >&2 && printf %s "$fashion"'
    return Path(subprocess.check_output(["bash", "-c", script, "benchmark", ROOT], text=True))


def describe(options: argparse.Namespace) -> list[str]:
    lines = [
        f"Host: {machine.describe_cpu()}; {options.threads} thread(s)",
        f"Time: spikefit's median and a peer's best, of {options.rounds} turn(s) of "
        f"{options.steps} step(s) after {options.warm_up} to warm up",
        "Speed, per sample and timestep, and Memory: times the fastest peer's, or for scaling the "
        "first row's",
    ]
    if options.device == "cpu":
        return [*lines, "Peak: the process's resident size"]
    peak = "Peak: on the card, with the context; without what PyTorch's allocator only caches"
    return [*lines, f"Card: {machine.describe_card()}", peak]


def write_json(path: Path, setting: list[str], comparisons: list[Comparison]) -> None:
    results = [{"case": c.name} | dataclasses.asdict(r) for c in comparisons for r in c.results]
    failures = [f"{c.name}: {who}: {why}" for c in comparisons for who, why in c.failures.items()]
    report = {"setting": setting, "results": results, "failures": failures}
    path.write_text(json.dumps(report, indent=2) + "\n")


def compare(options: argparse.Namespace) -> bool:
    """Whatever has been measured is printed, also after Ctrl-C."""
    if options.fashion is None and any(case.whole_epoch for case in options.chosen.values()):
        options.fashion = find_fashion()
    setting = describe(options)
    comparisons: list[Comparison] = []
    try:
        for name, case in options.chosen.items():
            comparisons.append(Comparison(name, case, options))
            for _ in range(options.rounds):
                comparisons[-1].run_round()
            if options.json:
                write_json(options.json, setting, comparisons)
    finally:
        print(tables.report(setting, comparisons), end="", flush=True)
    return not any(comparison.failures for comparison in comparisons)


def main() -> None:
    options = read_options()
    if options.check_arguments:
        return
    if options.sweep is not None:
        sweep = [sys.executable, str(Path(__file__).with_name("sweep.py")), *options.sweep]
        environment = os.environ | peer_environment(options)
        os.execve(sys.executable, [*sweep, f"--build={options.build}"], environment)
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so CUDA counts as nvidia-smi does
    try:
        options.scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=options.scratch, prefix="benchmark-") as scratch:
            options.scratch = scratch
            succeeded = compare(options)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        raise SystemExit(f"benchmark: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit("benchmark: interrupted") from None
    raise SystemExit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
