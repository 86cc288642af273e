"""Times single layers and two networks on one thread, against PyTorch's better layout.

`tools/benchmark --sweep` runs this. A layer's time is that of its forward and backward passes, and
a network's that of a training step. The contenders take turns, and each counts its least CPU time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from contenders import peer_environment
from model_file import ROOT, Spec, batch_shape, is_sequence, read_model, static_layers
from network import Network
from plain import plain_neuron
from rivals import channels_last
from sweep_cases import LAYER_TARGET, LAYERS, NETWORK_TARGET, NETWORKS, Layer
from time_peer import keep_freed_pages, uses_jemalloc
from torch import Tensor, nn
from training import loss_of, make_optimizer

LAYOUTS = (torch.contiguous_format, torch.channels_last)
FIRING_RATE = 0.15  # as in layer_timer.c
HEADING = ("Case", "Input", "Forward", "Input gradient", "Weight gradient", "spikefit", "PyTorch")

Contender = Callable[[], list[float]]  # runs once, and returns the seconds of its parts


def timed(work: Callable[[], object]) -> Contender:
    def contender() -> list[float]:
        start = time.process_time()
        work()
        return [time.process_time() - start]

    return contender


def race(ours: Contender, theirs: list[Contender], turns: int) -> tuple[list[float], float]:
    """The first turn warms up."""
    results = [[run() for run in (ours, *theirs)] for _ in range(1 + turns)][1:]
    best = min((turn[0] for turn in results), key=sum)
    return best, min(sum(parts) for turn in results for parts in turn[1:])


def torch_layer(layer: Layer, kind: str, layout: torch.memory_format) -> Contender:
    window = (layer.size, layer.stride, layer.padding)
    module: nn.Module = nn.MaxPool2d(*window)
    if layer.kind != "max_pool":
        product = nn.ConvTranspose2d if layer.kind == "transposed" else nn.Conv2d
        module = product(*layer.channels, *window, groups=layer.groups, bias=False)
    module.to(memory_format=layout)
    x = torch.rand(layer.frames, layer.channels[0], layer.side, layer.side)
    x = (x if kind == "floats" else (x < FIRING_RATE).float()).contiguous(memory_format=layout)
    x.requires_grad_(layer.kind != "first")
    wanted = [tensor for tensor in (x, *module.parameters()) if tensor.requires_grad]
    gradient = torch.rand_like(module(x))
    return timed(lambda: torch.autograd.grad(module(x), wanted, gradient))


def time_layer(layer: Layer, kind: str, options: argparse.Namespace) -> tuple[list[float], float]:
    numbers = [layer.frames, layer.side, layer.side, *layer.channels]
    numbers += [layer.size, layer.stride, layer.padding, layer.groups]
    command = [options.build / "tools" / "layer_timer", layer.kind, kind, *map(str, numbers)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:

        def ours() -> list[float]:
            assert run.stdin and run.stdout
            print(file=run.stdin, flush=True)
            if not (line := run.stdout.readline()):
                raise SystemExit(f"sweep: layer_timer ended with status {run.wait()}")
            return [float(word) for word in line.split()]

        return race(ours, [torch_layer(layer, kind, layout) for layout in LAYOUTS], options.turns)


def torch_step(model: Spec, batch: dict[str, Tensor], layout: torch.memory_format) -> Contender:
    network = Network(model, plain_neuron).to(memory_format=layout)
    network.hoisted = static_layers(model)
    optimizer = make_optimizer(model, network, fused=True)
    inputs = batch["inputs"]
    inputs = channels_last(inputs, is_sequence(model)) if layout == torch.channels_last else inputs

    def step() -> None:
        loss_of(model, network(inputs), batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return timed(step)


def time_network(name: str, options: argparse.Namespace) -> tuple[list[float], float]:
    import spikefit  # which looks for the build as it is imported

    describe, samples = NETWORKS[name]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(describe()), file=file, flush=True)
        model = read_model(Path(file.name))
        plan = spikefit.Plan(spikefit.Model(file.name), budget="3GiB", batch=samples, threads=1)
    batch = {"inputs": torch.randn(batch_shape(model, samples))}
    if model["loss"]["type"] == "mse":
        batch["targets"] = torch.rand(samples, *Network(model, plain_neuron).output_shape)
    else:
        batch["labels"] = torch.arange(samples)
    arrays = {key: tensor.numpy() for key, tensor in batch.items()}
    with spikefit.Net(plan) as net:
        theirs = [torch_step(model, batch, layout) for layout in LAYOUTS]
        return race(timed(lambda: net.train(**arrays)), theirs, min(options.turns, 2))


def row(name: str, kind: str, times: tuple[list[float], float], target: float) -> list[str]:
    parts, theirs = times
    shown = [*(parts if len(parts) > 1 else [0.0] * 3), sum(parts), theirs]
    speed = theirs / sum(parts)
    figures = [f"{1000 * seconds:.1f}" if seconds else "" for seconds in shown]
    return [
        name,
        kind,
        *figures,
        f"{speed:.2f}",
        f"{target:g}: {'met' if speed >= target else 'MISSED'}",
    ]


def rows(names: list[str], options: argparse.Namespace) -> Iterator[list[str]]:
    for name in names:
        if name in NETWORKS:
            yield row(name, "", time_network(name, options), NETWORK_TARGET)
            continue
        for kind in LAYERS[name].inputs:
            yield row(name, kind, time_layer(LAYERS[name], kind, options), LAYER_TARGET)


def restart_with_jemalloc() -> None:
    """An allocator has to be there when the process starts."""
    wanted = peer_environment(argparse.Namespace(device="cpu"))
    if "LD_PRELOAD" in wanted and os.environ.get("MALLOC_CONF") != wanted["MALLOC_CONF"]:
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | wanted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only the cases with one of these in their name")
    parser.add_argument("--build", type=Path, default=ROOT / "build", metavar="DIR")
    parser.add_argument("--turns", type=int, default=5, metavar="N", help="for each layer")
    options = parser.parse_args()
    every = [*LAYERS, *NETWORKS]
    names = [name for name in every if any(word in name for word in options.words or [""])]
    if not names:
        parser.error(f"no case has such a name; the cases are {', '.join(every)}")
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    if not (options.build / "tools" / "layer_timer").is_file():
        parser.error(f"{options.build} is not a build folder; run tools/build, or give --build")
    restart_with_jemalloc()
    os.environ["SPIKEFIT_BUILD"] = str(options.build)
    sys.path.insert(0, str(ROOT / "tools" / "python"))
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    if uses_jemalloc():
        keep_freed_pages()
    print(f"| {' | '.join(HEADING)} | Speed | Target |\n|---|---|{'--:|' * 6}---|")
    for cells in rows(names, options):
        print(f"| {' | '.join(cells)} |", flush=True)
    allocator = "jemalloc" if uses_jemalloc() else "WITHOUT jemalloc, so slowed"
    print(f"\nTimes are in ms. torch {torch.__version__}, {allocator}.")


if __name__ == "__main__":
    main()
