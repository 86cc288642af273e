"""Compares `spikefit eval --activity` with NeuroBench, on the same weights and data.

    pip install --no-deps neurobench==2.3.0        # beside requirements.txt
    python tools/peers/check_operations.py build/tools/spikefit/spikefit

Each case is a small network of torch.nn and snnTorch modules. Most must give the same counts. The
others show one place each where the two definitions differ, by an amount that is checked too.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from model_file import Spec, batch_shape, read_model
from network import Network
from neurobench.metrics.workload.synaptic_operations import SynapticOperations
from neurobench.models.torch_model import TorchModel
from neurons import peer_neuron
from safetensors.torch import save_file
from torch import Tensor, nn

SAMPLES, BATCH = 12, 4
LIF = {"type": "leaky", "beta": 0.5}
HEAD = [{"type": "flatten"}, {"type": "linear", "name": "fc", "out_features": 5}]


@dataclass(frozen=True)
class Counts:
    synops: float
    macs: float


def conv(channels: int, size: int, **more: object) -> Spec:
    return {"type": "conv2d", "out_channels": channels, "kernel_size": size, **more}


def pixels(shape: tuple[int, ...]) -> Tensor:
    return torch.rand(shape) * (torch.rand(shape) < 0.7)


def events(shape: tuple[int, ...]) -> Tensor:
    return (torch.rand(shape) < 0.3).double()


def one_double_event(shape: tuple[int, ...]) -> Tensor:
    frames = events(shape)
    frames.view(-1)[0] = 2
    return frames


@dataclass(frozen=True)
class Case:
    name: str
    encoding: str
    layers: list[Spec]
    draw: Callable[[tuple[int, ...]], Tensor] = events
    prunes: bool = False
    # What must hold of spikefit's results and NeuroBench's counts, if not that they are equal.
    relation: Callable[[Spec, Counts], bool] | None = None


def lacks_layer(name: str) -> Callable[[Spec, Counts], bool]:
    return lambda ours, theirs: is_near(
        ours["synops"] - ours["operations"][name]["synops"], theirs.synops
    )


def is_near(a: float, b: float) -> bool:
    return abs(a - b) <= 1e-9 * max(a, b)


CASES = [
    Case(
        "an image, shown at every step",
        "direct",
        [conv(6, 3, padding=1), LIF, {"type": "max_pool2d", "kernel_size": 2}, conv(8, 3), LIF],
        pixels,
    ),
    Case(
        "events; stride, dilation and groups",
        "sequence",
        [conv(6, 3, padding=2, dilation=2, groups=2), LIF, conv(9, 4, stride=3, padding=1), LIF],
    ),
    Case(
        "an average pool",
        "sequence",
        [conv(6, 3), LIF, {"type": "avg_pool2d", "kernel_size": 2}],
    ),
    Case(
        "a residual sum of spikes",
        "sequence",
        [conv(2, 3, padding=1), LIF | {"name": "s"}, {"type": "add", "inputs": ["s", "input"]}],
    ),
    Case(
        "differs: fc's weights are all 0",
        "sequence",
        [conv(6, 3), LIF],
        prunes=True,
        relation=lacks_layer("fc"),
    ),
    Case(
        "differs: a transposed convolution",
        "sequence",
        [conv(6, 3), LIF, conv(2, 2, stride=2) | {"type": "conv_transpose2d", "name": "up"}, LIF],
        relation=lacks_layer("up"),
    ),
    Case(
        "differs: one input in the data is 2",
        "sequence",
        [conv(6, 3), LIF],
        one_double_event,
        relation=lambda ours, theirs: (
            ours["macs"] > theirs.macs > 0
            and is_near(ours["synops"] + ours["macs"], theirs.synops + theirs.macs)
        ),
    ),
]


@torch.no_grad()
def make_network(case: Case, path: Path) -> Network:
    shape = {"shape": [2, 10, 10], "encoding": case.encoding}
    model = {"timesteps": 4, "input": shape, "layers": case.layers + HEAD}
    path.write_text(json.dumps(model), encoding="utf-8")
    network = Network(read_model(path), peer_neuron).eval()
    for layer in network.layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.weight *= 4
    network.layers[-1].weight *= not case.prunes
    for tensor in network.weights().values():
        tensor.copy_(tensor.float())
    return network


@torch.no_grad()
def neurobench_counts(network: Network, inputs: Tensor) -> Counts:
    wrapped, metric = TorchModel(network), SynapticOperations()
    wrapped.register_hooks()
    for batch in inputs.split(BATCH):
        metric(wrapped, wrapped(batch), (batch, None))
        wrapped.reset_hooks()
    found = metric.compute()
    return Counts(found["Effective_ACs"], found["Effective_MACs"])


def spikefit_results(program: str, network: Network, inputs: Tensor, folder: Path) -> Spec:
    save_file({k: v.float() for k, v in network.weights().items()}, folder / "weights.safetensors")
    data = {"inputs": inputs.float(), "labels": torch.arange(SAMPLES) % 5}
    save_file(data, folder / "data.safetensors")
    command = [program, "eval", f"{folder}/model.json", "--activity", "--json", "--batch", "5"]
    command += [f"--weights={folder}/weights.safetensors", f"--data={folder}/data.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return json.loads(done.stdout)


def check(program: str, case: Case, folder: Path) -> bool:
    torch.manual_seed(0)
    network = make_network(case, folder / "model.json")
    inputs = case.draw(batch_shape(network.model, SAMPLES)).float().double()
    ours = spikefit_results(program, network, inputs, folder)
    theirs = neurobench_counts(network, inputs)
    equal = is_near(ours["synops"], theirs.synops) and is_near(ours["macs"], theirs.macs)
    holds = not equal and case.relation(ours, theirs) if case.relation else equal
    figures = (ours["synops"], theirs.synops, ours["macs"], theirs.macs)
    print(f"{case.name:38}", *(f"{x:11.2f}" for x in figures), "" if holds else " WRONG")
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("program", nargs="?", default="spikefit", help="default: spikefit")
    program = parser.parse_args().program
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    print(f"{'':38}", *(f"{title:>11}" for title in ("synops", "its ACs", "macs", "its MACs")))
    with tempfile.TemporaryDirectory() as folder:
        outcomes = [check(program, case, Path(folder)) for case in CASES]
    if not all(outcomes):
        raise SystemExit("some counts are not as they should be")


if __name__ == "__main__":
    main()
