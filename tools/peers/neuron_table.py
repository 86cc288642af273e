"""Tries every neuron class and surrogate of the three libraries, and writes docs/neuron-classes.md.

It needs the package `spikefit`, or its sources on PYTHONPATH and a build in SPIKEFIT_BUILD.
"""

import argparse
import math
import re
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import spikefit
import torch
from neuron_classes import CLASSES, INPUTS, STEPS, Entry, Network, neuron_classes, surrogates
from spikefit_convert import ConversionError, convert, load_trained
from torch import Tensor, nn

PAGE = Path(__file__).resolve().parents[2] / "docs/neuron-classes.md"
MARK = "<!-- The rest of this page is written by tools/peers/neuron_table.py. -->\n"
PARITY, MARGIN = 2e-4, 2e-5
SAMPLES, UPDATES, DRAWS = 4, 3, 50
GAINS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
LEAST_RATE = 0.1
BROKEN = "Nothing: in the library itself, its backward raises an error."


@dataclass
class Verdict:
    entry: Entry
    layers: str = ""  # that it becomes
    refusal: str = ""
    distance: float = 0.0  # the worst tensor's, by the parity measure

    @property
    def row(self) -> str:
        result = f"Refused: {self.refusal}." if self.refusal else self.layers
        result = BROKEN if self.refusal == BROKEN else result
        return f"| {self.entry.library} | `{self.entry.name}` | {result} |"


def _network(entry: Entry, gain: float) -> Network:
    """The same at every call. A copy would lose the hooks on Norse's weights."""
    torch.manual_seed(0)
    np.random.seed(0)
    return Network(entry.make(), gain)


def _in_float64(network: Network) -> Network:
    """snnTorch's spikes are float32 whatever goes in."""
    for part in network.double().modules():
        if isinstance(part, nn.Linear):
            part.register_forward_pre_hook(lambda _, args: (args[0].double(),))
    return network


def _example() -> Tensor:
    return torch.randn(STEPS, SAMPLES, INPUTS, generator=torch.Generator().manual_seed(0))


def _gain(entry: Entry) -> float:
    """The least by which the first layer makes the neuron fire."""
    for gain in GAINS:
        if (_network(entry, gain).fire(_example()) != 0).float().mean() >= LEAST_RATE:
            return gain
    raise AssertionError(f"{entry.name} does not fire")


def _clear_inputs(judge: Network, generator: torch.Generator) -> Tensor:
    """On which no spike hangs on rounding."""
    for _ in range(DRAWS):
        inputs = torch.randn(STEPS, SAMPLES, INPUTS, generator=generator)
        noise = MARGIN * torch.randn(inputs.shape, generator=generator).double()
        exact, *moved = (judge.fire(inputs.double() + sign * noise) for sign in (0, 1, -1))
        if all((own - exact).abs().max() < 0.01 * exact.abs().max() for own in moved):
            return inputs
    raise AssertionError("no input keeps the membranes clear of the threshold")


def _distance(ours: Tensor, theirs: Tensor, start: Tensor | float = 0.0) -> float:
    scale = float((theirs - start).norm()) + 1e-3 * math.sqrt(theirs.numel())
    return float((ours - theirs).norm().nan_to_num(math.inf)) / scale


def _after_training(network: nn.Module, judge: Network, seed: int) -> float:
    """The worst of each update's outputs and gradients, and of every tensor after the last."""
    start = {key: own.clone() for key, own in judge.state_dict().items()}
    optimizers = [torch.optim.Adam(own.parameters(), 0.01, eps=1e-3) for own in (network, judge)]
    generator, found = torch.Generator().manual_seed(seed), []
    for _ in range(UPDATES):
        inputs = _clear_inputs(judge, generator)
        outputs = [network(inputs), judge(inputs.double())]
        for own in outputs:
            nn.functional.cross_entropy(own.mean(0), torch.arange(SAMPLES) % CLASSES).backward()
        found.append(_distance(outputs[0].detach(), outputs[1].detach()))
        for ours, theirs in zip(network.parameters(), judge.parameters(), strict=True):
            if (ours.grad is None) != (theirs.grad is None):
                return math.inf
            found += [] if ours.grad is None else [_distance(ours.grad, theirs.grad)]
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    ours, theirs = network.state_dict(), judge.state_dict()
    return max(
        *found, *(_distance(ours[key].double(), theirs[key].double(), start[key]) for key in start)
    )


def parity(entry: Entry) -> float:
    """On the first batches on which the library's own float32 takes a quarter of the tolerance."""
    make = partial(_network, entry, _gain(entry))
    for seed in range(1, DRAWS):
        if _after_training(make(), _in_float64(make()), seed) < PARITY / 4:
            compiled = spikefit.compile(make(), _example(), time_axis=0, check=False)
            return _after_training(compiled, _in_float64(make()), seed)
    raise AssertionError(f"in float32, {entry.name} has no parity with itself")


def _described(layers: list[dict[str, object]]) -> str:
    own = [layer for layer in layers if str(layer["name"]).startswith("cell")]
    words = [
        ("recurrent " if "recurrent" in layer else "") + f"`{layer['type']}`"
        for layer in own
        if layer["type"] != "flatten"
    ]
    return ", then ".join(words)


def judged(entry: Entry) -> Verdict:
    """Through `convert`, with its own check, and through `compile`, against float64."""
    gain, inputs = 1.0, _example()
    with suppress(
        AssertionError, RuntimeError
    ):  # a random neuron has no clear inputs, and is refused
        gain = _gain(entry)
        inputs = _clear_inputs(_in_float64(_network(entry, gain)), torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        try:
            conversion = convert(_network(entry, gain), inputs, folder, time_axis=0, threads=1)
        except ConversionError as refusal:
            reasons = re.findall(r'^  "cell.*?\)(?:, |: )(.*)', str(refusal), re.MULTILINE)
            if not reasons:  # the check failed
                raise
            return Verdict(entry, refusal=reasons[0].partition(";")[0])
        except RuntimeError:
            with suppress(RuntimeError):
                _network(entry, gain)(inputs).sum().backward()
                raise AssertionError(f"{entry.name} trains in its library, but not here") from None
            return Verdict(entry, refusal=BROKEN)
        has_unused = any("left out" in note for note in conversion.notes)
        load_trained(_network(entry, gain), conversion.weights_path, partial=has_unused)
    distance = parity(entry)
    if not distance <= PARITY:
        raise AssertionError(f"{entry.name} converts, but is {distance:.2g} from its library")
    return Verdict(entry, _described(conversion.model["layers"]), distance=distance)


def _section(title: str, verdicts: list[Verdict]) -> str:
    converted = sum(not verdict.refusal for verdict in verdicts)
    head = f"## {title}\n\nOf {len(verdicts)} {title.lower()}, {converted} convert with parity.\n\n"
    rows = ["| Library | Name | Becomes |", "|---|---|---|"]
    return head + "\n".join(rows + [verdict.row for verdict in verdicts]) + "\n"


def tables() -> str:
    versions = [version(name) for name in ("snntorch", "spikingjelly", "norse")]
    head = "The libraries are snnTorch {}, SpikingJelly {} and Norse {}.\n".format(*versions)
    sections = [
        _section("Classes", list(map(judged, neuron_classes()))),
        _section("Surrogates", list(map(judged, surrogates()))),
    ]
    return "\n".join(["", head, *sections])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="try only these, and leave the page alone")
    names = parser.parse_args().names
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    entries = [entry for entry in neuron_classes() + surrogates() if entry.name in names]
    if unknown := set(names) - {entry.name for entry in entries}:
        parser.error(f"there is no class or surrogate called {', '.join(sorted(unknown))}")
    for verdict in map(judged, entries):
        print(verdict.row, f"{verdict.distance:.1e}", flush=True)
    if not names:
        PAGE.write_text(PAGE.read_text("utf-8").partition(MARK)[0] + MARK + tables(), "utf-8")


if __name__ == "__main__":
    main()
