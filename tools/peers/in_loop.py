"""Measures spikefit.compile on the VGG-16, written as an snnTorch class and trained by PyTorch.

Run it with a Python that has PyTorch and the peers, after tools/build:

    .cache/peers/bin/python tools/peers/in_loop.py

Each part runs in a process of its own: `loop` is the compiled module, `command` is `spikefit train`
on the installed model of the same network, and `peer` is that network in the fastest peer.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import machine
from benchmark_data import make_data
from contenders import PEER_NAMES, ContenderError, failure, measure_peer, measure_spikefit, say
from jobs import Job
from model_file import ROOT, find_model, read_model

BATCH, STEPS, BUDGET = 8, 10, "1.5GiB"
COMMAND_BUDGET = "3GiB"  # the same, and the weights and Adam's moments, which it holds itself
WIDTHS = (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512, 0)
MOST_GIB, MOST_COMPILING, MOST_OVER_COMMAND, LEAST_SPEED_UP = 4.5, 120, 1.1, 2


def vgg16() -> Any:
    import snntorch as snn
    import torch
    from snntorch import utils
    from torch import nn

    class VGG16(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            layers, channels = [], 3
            for width in WIDTHS:
                if width:
                    layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width)]
                    layers += [snn.Leaky(beta=0.5, init_hidden=True)]
                    channels = width
                else:
                    layers += [nn.MaxPool2d(2)]
            layers += [nn.Flatten()]
            for inputs, outputs in ((512 * 7 * 7, 4096), (4096, 4096), (4096, 2)):
                layers += [nn.Dropout(0.5), nn.Linear(inputs, outputs)]
                layers += [snn.Leaky(beta=0.5, init_hidden=True, output=outputs == 2)]
            self.layers = nn.Sequential(*layers)

        def forward(self, images: Any) -> Any:
            utils.reset(self.layers)
            spikes, membranes = zip(*(self.layers(images) for _ in range(STEPS)), strict=True)
            return torch.stack(spikes), torch.stack(membranes)

    return VGG16()


def train_in_loop(options: argparse.Namespace) -> None:
    """The child process. It prints a line of JSON."""
    import spikefit
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    images, labels = torch.randn(BATCH, 3, 224, 224), torch.arange(BATCH) % 2
    module = vgg16()
    start, start_cpu = time.perf_counter(), time.process_time()
    net = spikefit.compile(module, images, budget=BUDGET)
    figures: dict[str, Any] = {"ours": [], "whole": [], "compiling": time.perf_counter() - start}
    figures["compiling_cpu"] = time.process_time() - start_cpu
    optimizer = torch.optim.Adam(net.parameters(), lr=5e-4, fused=True)
    for _ in range(1 + options.steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(images)[1][-1], labels).backward()
        figures["ours"].append(time.perf_counter() - start)
        optimizer.step()
        figures["whole"].append(time.perf_counter() - start)
    print(json.dumps(figures))


def measure_loop(options: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, __file__, "--child", f"--threads={options.threads}"]
    sources = os.pathsep.join(str(ROOT / "tools" / folder) for folder in ("python", "convert"))
    environment = {"PYTHONPATH": sources, "SPIKEFIT_BUILD": str(options.build)}
    run = machine.run_watched([*command, f"--steps={options.steps}"], options.timeout, environment)
    if run.status != 0:
        raise failure(run)
    figures = json.loads(run.output.splitlines()[-1])
    medians = {key: statistics.median(figures[key][1:]) for key in ("ours", "whole")}
    return figures | medians | {"peak": run.resident_bytes / machine.GIB}


def show(what: str, value: float, bound: float, is_met: bool) -> None:
    print(f"{what:<58}{value:8.2f}   {'met' if is_met else 'MISSED'}: {bound:g}", flush=True)


def compare(options: argparse.Namespace) -> None:
    path = find_model("vgg16").resolve()
    data = make_data(read_model(path), BATCH * (1 + options.steps), "cpu", Path(options.scratch))
    job = Job(path, "fp32", BATCH, STEPS, 1, options.steps, data.path, data.images)
    print(f"Host: {machine.describe_cpu()}; {options.threads} thread(s)")
    loop = None
    if "loop" in options.parts:
        say("the compiled module")
        loop = measure_loop(options)
        show(
            "Peak of the process, compiling included, GiB",
            loop["peak"],
            MOST_GIB,
            loop["peak"] < MOST_GIB,
        )
        what, seconds = f"Compiling, s ({loop['compiling_cpu']:.0f} of CPU)", loop["compiling"]
        show(what, seconds, MOST_COMPILING, seconds < MOST_COMPILING)
        print(f"A step takes {loop['whole']:.2f} s, and {loop['ours']:.2f} s without the optimizer")
    if "command" in options.parts:
        say("spikefit train")
        seconds = measure_spikefit(options, job, COMMAND_BUDGET).time
        print(f"A step of spikefit train in {COMMAND_BUDGET} takes {seconds:.2f} s")
        if loop:
            ratio = loop["ours"] / seconds
            show(
                "Our part of a step over that", ratio, MOST_OVER_COMMAND, ratio <= MOST_OVER_COMMAND
            )
    if "peer" in options.parts:
        say(PEER_NAMES[options.peer])
        peer = measure_peer(options, job, options.peer)
        print(f"A step of {peer.name} at batch {peer.batch} takes {peer.time:.2f} s")
        if loop:
            ratio = (peer.time / peer.batch) / (loop["whole"] / BATCH)
            show("Our speed over its, for a sample", ratio, LEAST_SPEED_UP, ratio >= LEAST_SPEED_UP)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts, add = ["loop", "command", "peer"], parser.add_argument
    add("--parts", nargs="+", choices=parts, default=parts, help="default: all")
    add("--peer", choices=list(PEER_NAMES), default="spikingjelly-compiled")
    add("--peer-batch", type=int, metavar="N", help="the first batch that the peer tries")
    add("--steps", type=int, default=2, metavar="N", help="timed, after one more (default: 2)")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--timeout", type=int, default=3600, metavar="S", help="of each part (default: 3600)")
    add("--build", type=Path, default=ROOT / "build", metavar="DIR")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    if options.child:
        train_in_loop(options)
        return
    options.build, options.device = options.build.resolve(), "cpu"
    options.program = options.build / "tools/spikefit/spikefit"
    if not options.program.is_file():
        parser.error(f"{options.build} has no spikefit program; run tools/build, or give --build")
    # Not in /tmp, which may be memory: spikefit saves gigabytes when it stops.
    (ROOT / ".cache").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".cache", prefix="benchmark-") as options.scratch:
        try:
            compare(options)
        except ContenderError as error:
            raise SystemExit(f"in_loop: {error}") from None


if __name__ == "__main__":
    main()
