"""Times a recurrent adaptive network of the size used for spoken digits, against PyTorch.

Run it with a Python that has PyTorch, after tools/build:

    .cache/peers/bin/python tools/peers/spoken_digits.py

The network has 700 inputs, two recurrent layers of 512 adaptive neurons with four learned constants
each, and 20 leaky outputs. All contenders start from the same weights and take the same steps of
Adam on the same random spikes, each in a process of its own. `compiled` is PyTorch with the step of
a layer under torch.compile. `long` is one step of spikefit on 10,000 timesteps, within 256 MiB.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import machine
import numpy as np
from model_file import ROOT

INPUTS, WIDTH, CLASSES, BATCH, STEPS, INPUT_RATE = 700, 512, 20, 128, 100, 0.05
LAYERS, LEARNING_RATE, OUTPUT_DECAY = ("hidden1", "hidden2"), 1e-4, 0.9
CONSTANTS = {"alpha": (0.82, 0.96), "beta": (0.967, 0.992), "a": (0.0, 0.02), "b": (0.0, 0.1)}
LEAST_SPEED_UP, MOST_MIB, LOSS_TOLERANCE = 3, 256, 2e-3
PEERS = ("eager", "compiled")


def model_file(steps: int, dtype: str) -> dict[str, Any]:
    layers: list[dict[str, Any]] = []
    for name in LAYERS:
        neuron = {
            "type": "neuron",
            "name": name,
            "state": {"v": 0, "w": 0, "s": 0},
            "parameters": {c: {"value": 0, "per": "channel", "learn": True} for c in CONSTANTS},
            "recurrent": {"r": {"of": "s", "type": "linear", "bias": False}},
            "step": [
                "w = beta * w + a * v + b * s",
                "v = alpha * (v - s) + (1 - alpha) * (x + r - w)",
                "s = spike(v - 1)",
            ],
            "output": "s",
        }
        layers += [{"type": "linear", "name": f"{name}.input", "out_features": WIDTH}, neuron]
    leaky = {"state": {"v": 0}, "step": f"v = {OUTPUT_DECAY} * v + x", "output": "v"}
    layers += [{"type": "linear", "name": "readout", "out_features": CLASSES}]
    return {
        "timesteps": steps,
        "input": {"shape": [INPUTS], "encoding": "sequence", "dtype": dtype},
        "layers": [*layers, {"type": "neuron", **leaky}],
        "loss": {"type": "cross_entropy", "over_time": "mean"},
        "optimizer": {"type": "adam", "lr": LEARNING_RATE},
    }


def initial_weights() -> dict[str, Any]:
    """Large enough that about a tenth of the neurons fire at a step, as in a trained network."""
    random = np.random.default_rng(0)
    weights = {"readout.weight": random.normal(0, 0.01, (CLASSES, WIDTH))}
    weights["readout.bias"] = np.zeros(CLASSES)
    for name, inputs in zip(LAYERS, (INPUTS, WIDTH), strict=True):
        weights[f"{name}.input.weight"] = random.normal(0, 8 / math.sqrt(inputs), (WIDTH, inputs))
        weights[f"{name}.input.bias"] = np.full(WIDTH, 2.0)
        weights[f"{name}.r.weight"] = random.normal(0, 1 / math.sqrt(WIDTH), (WIDTH, WIDTH))
        weights |= {f"{name}.{c}": random.uniform(*ends, WIDTH) for c, ends in CONSTANTS.items()}
    return {name: values.astype(np.float32) for name, values in weights.items()}


def input_spikes(steps: int) -> Any:
    """Made a sample at a time, so that the process's peak is not that of making them."""
    random, spikes = np.random.default_rng(1), np.empty((BATCH, steps, INPUTS), bool)
    for sample in spikes:
        np.less(random.random(sample.shape, np.float32), INPUT_RATE, out=sample)
    return spikes


def timed_steps(step: Callable[[], float], count: int) -> dict[str, Any]:
    figures: dict[str, Any] = {"losses": [], "seconds": [], "cpu": []}
    for _ in range(count):
        start, start_cpu = time.perf_counter(), time.process_time()
        figures["losses"].append(step())
        figures["seconds"].append(time.perf_counter() - start)
        figures["cpu"].append(time.process_time() - start_cpu)
    return figures


def run_spikefit(options: argparse.Namespace, is_long: bool) -> dict[str, Any]:
    import spikefit

    steps = options.long_timesteps if is_long else STEPS
    inputs, labels, weights = input_spikes(steps), np.arange(BATCH) % CLASSES, initial_weights()
    # The binding packs bits into an array of its own, and reads bytes where they lie.
    model = spikefit.Model(model_file(steps, "uint8" if is_long else "bits"))
    before = machine.resident_bytes(os.getpid())
    budget = f"{MOST_MIB}MiB" if is_long else None
    plan = spikefit.Plan(model, batch=BATCH, threads=options.threads, budget=budget)
    net = spikefit.Net(plan)
    for name, values in weights.items():
        net.write(name, values)
    figures = timed_steps(
        lambda: net.train(inputs, labels).loss, 1 if is_long else 1 + options.steps
    )
    return figures | {"before": before, "planned": plan.peak_bytes, "passes": plan.forward_passes}


def torch_step() -> Callable[..., Any]:
    import torch

    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, u: Any) -> Any:
            context.save_for_backward(u)
            return (u >= 0).to(u.dtype)

        @staticmethod
        def backward(context: Any, gradient: Any) -> Any:
            return gradient / (1 + (math.pi * context.saved_tensors[0]) ** 2)

    def step(x: Any, state: Any, recurrent: Any, constants: Any) -> Any:
        (v, w, s), (alpha, beta, a, b) = state, constants
        w = beta * w + a * v + b * s
        v = alpha * (v - s) + (1 - alpha) * (torch.addmm(x, s, recurrent.T) - w)
        return v, w, Spike.apply(v - 1)

    return step


def run_torch(options: argparse.Namespace, compiled: bool) -> dict[str, Any]:
    """As one would write it for speed: each layer's input is multiplied for all steps at once."""
    import torch
    from torch.nn import functional

    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    spikes = np.ascontiguousarray(input_spikes(STEPS).swapaxes(0, 1))
    inputs, labels = torch.from_numpy(spikes).float(), torch.arange(BATCH) % CLASSES
    weights = {key: torch.tensor(v, requires_grad=True) for key, v in initial_weights().items()}
    optimizer = torch.optim.Adam(weights.values(), LEARNING_RATE, fused=True)
    advance = torch.compile(torch_step()) if compiled else torch_step()
    last_spikes = {}

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def layer(x: Any, name: str) -> Any:
        state = tuple(torch.zeros(BATCH, WIDTH) for _ in range(3))
        constants, fired = [weights[f"{name}.{c}"] for c in CONSTANTS], []
        for current in linear(x, f"{name}.input").unbind():
            state = advance(current, state, weights[f"{name}.r.weight"], constants)
            fired.append(state[2])
        result = torch.stack(fired)
        last_spikes[name] = result.detach()
        return result

    def train() -> float:
        optimizer.zero_grad()
        membranes = [torch.zeros(BATCH, CLASSES)]
        for current in linear(layer(layer(inputs, LAYERS[0]), LAYERS[1]), "readout").unbind():
            membranes.append(OUTPUT_DECAY * membranes[-1] + current)
        loss = functional.cross_entropy(torch.stack(membranes[1:]).mean(0), labels)
        loss.backward()
        optimizer.step()
        return float(loss.item())

    figures = timed_steps(train, 1 + options.steps)
    return figures | {"rates": [float(fired.mean()) for fired in last_spikes.values()]}


def measure(options: argparse.Namespace, part: str) -> dict[str, Any]:
    passed = [
        f"--{key}={getattr(options, key.replace('-', '_'))}"
        for key in ("threads", "steps", "long-timesteps")
    ]
    environment = {"PYTHONPATH": str(ROOT / "tools/python"), "SPIKEFIT_BUILD": str(options.build)}
    command = [sys.executable, __file__, f"--child={part}", *passed]
    run = machine.run_watched(command, options.timeout, environment)
    if run.status != 0:
        why = "ran out of time" if run.timed_out else f"ended with status {run.status}"
        raise SystemExit(f"spoken_digits: the part `{part}` {why}")
    figures: dict[str, Any] = json.loads(run.output.splitlines()[-1])
    medians = {
        key: statistics.median(figures[key][1:] or figures[key]) for key in ("seconds", "cpu")
    }
    return figures | medians | {"peak": run.resident_bytes}


def show(what: str, value: float, bound: float, is_met: bool) -> bool:
    print(f"  {what:<56}{value:9.3g}   {'met' if is_met else 'MISSED'}: {bound:g}", flush=True)
    return is_met


def compare(options: argparse.Namespace, peer: str, ours: dict[str, Any]) -> bool:
    theirs = measure(options, peer)
    rates = " and ".join(f"{rate:.1%}" for rate in theirs["rates"])
    print(
        f"PyTorch, {peer}: {theirs['seconds']:.3f} s a step ({theirs['cpu']:.3f} s of CPU); "
        f"its layers fire at {rates}"
    )
    ratio = theirs["seconds"] / ours["seconds"]
    apart = max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
    is_fast = show("Our speed over its", ratio, LEAST_SPEED_UP, ratio >= LEAST_SPEED_UP)
    what = f"Largest relative difference in {len(ours['losses'])} steps' losses"
    return show(what, apart, LOSS_TOLERANCE, apart <= LOSS_TOLERANCE) and is_fast


def report_long(options: argparse.Namespace) -> bool:
    long = measure(options, "long")
    print(
        f"spikefit, {options.long_timesteps} timesteps: {long['seconds']:.1f} s a step, loss "
        f"{long['losses'][0]:.3f}; planned in {long['planned'] / machine.MIB:.0f} MiB and "
        f"{long['passes']:.2f} forward passes"
    )
    grown = (long["peak"] - long["before"]) / machine.MIB
    is_met = grown <= MOST_MIB and math.isfinite(long["losses"][0])
    return show("Peak beyond Python and the inputs, MiB", grown, MOST_MIB, is_met)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts, add = [*PEERS, "long"], parser.add_argument
    add("--parts", nargs="*", choices=parts, default=parts, help="default: all")
    add("--steps", type=int, default=5, metavar="N", help="timed, after one more (default: 5)")
    add("--long-timesteps", type=int, default=10_000, metavar="T", help="default: 10000")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--timeout", type=int, default=1800, metavar="S", help="of each part (default: 1800)")
    add("--build", type=Path, default=ROOT / "build", metavar="DIR")
    add("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.steps, options.long_timesteps, options.threads) < 1:
        parser.error("--steps, --long-timesteps and --threads must be at least 1")
    if options.child in PEERS:
        print(json.dumps(run_torch(options, options.child == "compiled")))
        return
    if options.child:
        print(json.dumps(run_spikefit(options, options.child == "long")))
        return
    options.build = options.build.resolve()
    print(f"Host: {machine.describe_cpu()}; {options.threads} thread(s)")
    ours = measure(options, "spikefit")
    print(f"spikefit: {ours['seconds']:.3f} s a step ({ours['cpu']:.3f} s of CPU)", flush=True)
    met = [compare(options, peer, ours) for peer in PEERS if peer in options.parts]
    if "long" in options.parts:
        met.append(report_long(options))
    raise SystemExit(not all(met))


if __name__ == "__main__":
    main()
