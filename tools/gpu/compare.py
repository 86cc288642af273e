"""Sets one training step of spikefit on the GPU against PyTorch's in float64.

PyTorch's own error in the same precision is the yardstick, since what rounding does to a gradient
depends on the network. Prints a line of JSON for each trial and run.
"""

import argparse
import json
import math
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from model_file import SPIKING_TYPES, Spec, batch_shape, read_model
from network import Network, Values
from plain import plain_neuron
from rivals import DTYPES
from torch import Tensor
from training import loss_of

from gpu.trials import LEARNING_RATE, layer_trials, step_trials

BATCH = 2
TIMES_PYTORCH = 4
LEAST_BOUNDS = {"fp32": 2e-4, "fp16": 5e-3, "bf16": 3e-2}
# A membrane within rounding of its threshold flips a spike, which may befall either side alone.
LEAST_BOUND_WITH_FLIPS = 5e-3
WITH_THRESHOLDS = (*SPIKING_TYPES, "max_pool2d", "relu", "leaky_relu")
# Beyond this PyTorch itself has lost the answer, because flipped spikes have spread.
MOST_CONTROL_ERROR = 0.15
REHEARSED_TRIALS = 5

Step = tuple[float, Values]  # the loss, and each tensor's gradient or new running statistic


def is_trained(name: str) -> bool:
    return ".running_" not in name


class Trial:
    def __init__(self, model: Spec, path: Path, device: str) -> None:
        path.write_text(json.dumps(model))
        self.path, self.model, self.device = path, read_model(path), device
        torch.manual_seed(0)
        self.network = Network(self.model, plain_neuron)
        self.weights = {name: w.clone() for name, w in sorted(self.network.weights().items())}
        noise = torch.rand(batch_shape(self.model, BATCH))
        self.inputs = (noise < 0.25).float() if "spikes" in self.names() else noise
        self.targets = torch.rand(BATCH, *self.network.output_shape)

    def names(self) -> list[str]:
        return [layer["name"] for layer in self.model["layers"]]

    def flips(self) -> bool:
        layers = [layer for layer in self.model["layers"] if layer["name"] != "spikes"]
        return any(layer["type"] in WITH_THRESHOLDS for layer in layers)

    def pytorch(self, precision: str, scale: float = 65536) -> Step:
        """In "fp64", or under autocast. The loss is scaled, as fp16 needs."""
        dtype = torch.float64 if precision == "fp64" else torch.float32
        network = Network(self.model, plain_neuron).to(self.device, dtype)
        network.load_weights(self.weights)
        low = precision in ("bf16", "fp16")
        with torch.autocast(self.device, DTYPES[precision] if low else None, enabled=low):
            outputs = network(self.inputs.to(self.device, dtype)).to(dtype)
        loss = loss_of(self.model, outputs, {"targets": self.targets.to(self.device)})
        (loss * scale).backward()
        with torch.no_grad():
            for parameter in network.parameters():
                parameter.copy_(0 if parameter.grad is None else parameter.grad / scale)
        found = {name: tensor.cpu() for name, tensor in network.weights().items()}
        if scale > 1 and not all(tensor.isfinite().all() for tensor in found.values()):
            return self.pytorch(precision, scale / 16)
        return float(loss.detach()), found

    def spikefit(self, probe: Path, runs: list[str]) -> list[Step]:
        # In memory: the VGG-16's weights alone are half a gigabyte.
        with open(os.memfd_create("batch"), "w+b") as given:
            for tensor in (self.inputs, self.targets, *self.weights.values()):
                given.write(tensor.contiguous().numpy())
            given.seek(0)
            command = [str(word) for word in (probe, "update", BATCH, self.path, *runs)]
            done = subprocess.run(command, stdin=given, capture_output=True, check=True)
        numbers = torch.from_numpy(np.frombuffer(bytearray(done.stdout), np.float32))
        return [self._step_from(part) for part in numbers.chunk(len(runs))]

    def _step_from(self, numbers: Tensor) -> Step:
        loss, *parts = numbers.split([1, *(tensor.numel() for tensor in self.weights.values())])
        found = {}
        for (name, before), part in zip(self.weights.items(), parts, strict=True):
            after = part.view_as(before)
            found[name] = (before - after) / LEARNING_RATE if is_trained(name) else after
        return float(loss), found


def errors_of(step: Step, reference: Step) -> dict[str, float]:
    """Relative errors, infinite for NaN. A layer's tensors count together, because a bias before a
    norm has no gradient but noise."""
    squares: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64))
    for name, exact in reference[1].items():
        part = f"{name.rpartition('.')[0]}'s {'gradient' if is_trained(name) else 'statistics'}"
        squares[part] += torch.stack([(step[1][name] - exact).norm(), exact.norm()]) ** 2
    squares["the loss"] += torch.tensor([step[0] - reference[0], reference[0]]) ** 2
    errors = {part: float((sums[0] / (sums[1] + 1e-60)).sqrt()) for part, sums in squares.items()}
    return {part: math.inf if math.isnan(error) else error for part, error in errors.items()}


def judge(trial: Trial, precision: str, ours: Step, control: Step, reference: Step) -> Spec:
    """The part that is furthest from passing, and how many parts were held to a bound."""
    least = max(LEAST_BOUNDS[precision], LEAST_BOUND_WITH_FLIPS * trial.flips())
    theirs = errors_of(control, reference)
    rows: list[Spec] = [
        {"part": part, "error": error, "control": theirs[part]}
        | {"allowed": max(least, TIMES_PYTORCH * min(theirs[part], MOST_CONTROL_ERROR))}
        for part, error in errors_of(ours, reference).items()
        if theirs[part] <= MOST_CONTROL_ERROR or math.isinf(error) or part == "the loss"
    ]
    worst = max(rows, key=lambda row: row["error"] / row["allowed"])
    return worst | {"judged": len(rows), "parts": len(theirs)}


def compare(trial: Trial, probe: Path, runs: list[str]) -> list[Spec]:
    torch.cuda.empty_cache()
    ours = dict(zip(runs, trial.spikefit(probe, runs), strict=True))
    reference = trial.pytorch("fp64")
    precisions = {run: run.partition(":")[0] for run in runs}
    controls = {precision: trial.pytorch(precision) for precision in set(precisions.values())}
    return [
        {"run": run} | judge(trial, precision, ours[run], controls[precision], reference)
        for run, precision in precisions.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["layers", "steps"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--probe", type=Path, required=True)
    parser.add_argument("--runs", nargs="+", required=True, metavar="PRECISION:BUDGET")
    parser.add_argument("--rehearse", action="store_true", help="a few trials, on the CPU")
    options = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    make = layer_trials if options.part == "layers" else step_trials
    trials = list(make(read_model(options.model)).items())
    if options.rehearse:
        torch.set_num_threads(1)
        trials = trials[:: max(len(trials) // REHEARSED_TRIALS, 1)]
    for name, model in trials:
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            try:
                trial = Trial(model, Path(file.name), "cpu" if options.rehearse else "cuda")
                rows = compare(trial, options.probe, options.runs)
            except subprocess.CalledProcessError as error:
                problem = f"status {error.returncode}: {error.stderr.decode(errors='replace')}"
                rows = [{"verdict": "FAILED", "problem": problem.strip()}]
            except torch.cuda.OutOfMemoryError:
                rows = [{"verdict": "skipped", "problem": "PyTorch ran out of memory"}]
        for row in rows:
            print(json.dumps({"trial": name} | row), flush=True)


if __name__ == "__main__":
    main()
