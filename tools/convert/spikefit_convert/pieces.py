"""Cuts a network into pieces that are checked one at a time, and runs the module's side of each.

The module's code cannot be cut. So all of it runs for each piece, without data, except that the
piece's input is swapped for a real tensor and its output for an empty one again. Only what lies
between the two is computed, and kept for a backward pass.
"""

import ctypes
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from . import neurons
from .frames import Frames
from .graph import RESHAPING, SHAREABLE, Fields, Node, tensors_of
from .masks import DROPOUTS
from .network import Network
from .runner import Run, Runner
from .tracer import Tracer
from .values import name_of

# Rounding flips about one spike in a million, and the flip spreads. Pieces are joined, and given
# more than two samples, only while they compute fewer values than this.
FEW_VALUES = 1 << 21
FEW_WEIGHTS = 1 << 24  # likewise, since a check holds three copies of their gradients
LEAST_FLIP = 1e-4  # graded spikes may differ by rounding
LARGE_BYTES = 4 << 20
FIRST_LAYERS = {*SHAREABLE, *RESHAPING, "dropout"}


def return_freed_memory() -> None:
    """glibc keeps what PyTorch frees, where it would add to the peak of all that follows."""
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


@dataclass
class Piece:
    source: Node  # the network's input, or the last layer of the piece before
    nodes: list[Node]
    timesteps: int
    is_last: bool = False

    @property
    def name(self) -> str:
        first, last = self.nodes[0].name, self.nodes[-1].name
        return f'"{first}"' if first == last else f'"{first}" to "{last}"'

    @property
    def tensors(self) -> dict[str, Tensor]:
        return tensors_of(self.nodes)

    @property
    def values(self) -> int:
        """That it computes for one sample."""
        return self.timesteps * sum(math.prod(node.shape) for node in self.nodes)

    @property
    def weights(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors.values())

    def samples(self, most: int) -> int:
        return max(2, min(most, FEW_VALUES // self.values))

    def bytes_to_check(self, samples: int, gradients: bool) -> int:
        """An estimate of PyTorch's side, which takes more than spikefit's."""
        edges = math.prod(self.source.shape) + 3 * math.prod(self.nodes[-1].shape)
        values = samples * (self.timesteps * edges + (self.values if gradients else 0))
        return 4 * (values + (3 if gradients else 1) * self.weights)

    def layers(self, of_model: list[Fields]) -> list[Fields]:
        """Its own among a model file's, reading the input, and without dropout."""
        names = {node.name for node in self.nodes}
        layers = [dict(layer) for layer in of_model if layer["name"] in names]
        for layer in layers:
            if "inputs" in layer:
                layer["inputs"] = [name if name in names else "input" for name in layer["inputs"]]
            if layer["type"] == "dropout":
                layer["p"] = 0
        return layers


def _segments(network: Network) -> Iterator[list[Node]]:
    """Between the layers whose output is all that later ones read."""
    nodes, start = network.nodes, 0
    last_read = {source: at for at, node in enumerate(nodes) for source in node.inputs}
    last_use = {key: at for at, node in enumerate(nodes) for key in node.keyed}
    reach = last_read[network.input]
    for at, node in enumerate(nodes[:-1]):
        reach = max([reach, *(last_use[key] for key in node.keyed)])  # sharers stay together
        can_swap = node.steps_shown == network.timesteps and node.type != "dropout"
        is_only_link = reach <= at < last_read.get(node, at)
        is_seam = nodes[at + 1].type in FIRST_LAYERS or node.type in ("add", "elementwise")
        if can_swap and is_only_link and is_seam:
            yield nodes[start : at + 1]
            start = at + 1
        reach = max(reach, last_read.get(node, at))
    yield nodes[start:]


def pieces_of(network: Network, budget: int) -> list[Piece]:
    first, *rest = [network.nodes] if network.needs_values else _segments(network)
    pieces = [Piece(network.input, first, network.timesteps)]
    for nodes in rest:
        joined = Piece(pieces[-1].source, pieces[-1].nodes + nodes, network.timesteps)
        is_small = 2 * joined.values <= FEW_VALUES and joined.weights <= FEW_WEIGHTS
        if is_small and joined.bytes_to_check(2, True) <= budget:
            pieces[-1] = joined
        else:
            pieces.append(Piece(pieces[-1].nodes[-1], nodes, network.timesteps))
    pieces[-1].is_last = True
    return pieces


class WithoutDropout(TorchFunctionMode):
    """The two sides draw different masks."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_dropout = name_of(func) in DROPOUTS
        return args[0].clone() if is_dropout else func(*args, **(kwargs or {}))


def _rows_of(steps: Tensor, frames: Frames, like: Tensor) -> Tensor:
    """From [samples, steps, ...frame], the frames that `like` holds."""
    rows = [steps[row.sample, sum(row.when.steps)] for row in frames.rows]
    return frames.scattered(torch.stack(rows)).reshape(like.shape).float()


def _with_rounding(output: Tensor) -> Tensor:
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return output + noise.to(output.device).mul_(1e-7 * output.detach().abs().max())


@dataclass
class ModuleSide:
    """One run of a piece in the module."""

    network: Network
    piece: Piece
    inputs: Tensor  # [samples, steps, ...frame], or the network's for its first piece
    spikes: dict[str, Tensor] = field(default_factory=dict)  # spikefit's, which the module is given
    flips: dict[str, Tensor] = field(
        default_factory=dict
    )  # [samples, neurons] that differ from them
    shaken: bool = False  # convolutions round in another way, which breaks a max pool's ties
    steps_seen: dict[str, int] = field(default_factory=dict)
    overflows: set[str] = field(default_factory=set)  # neurons whose surrogate gave NaN
    output: list[tuple[Frames, Tensor]] = field(default_factory=list)  # unless it is the last piece

    def run(self, runner: Runner, tensors: dict[str, Tensor], with_gradients: bool = True) -> Run:
        """`tensors` stand in for the module's own of those keys."""

        def prepare(tracer: Tracer) -> None:
            tracer.tap = self._tap
            for key, tensor in tensors.items():
                tracer.standins.substitute(self.piece.tensors[key], tensor)

        return_freed_memory()
        inputs, runner = self.inputs, replace(runner, differentiates=with_gradients)
        if self.piece.source is not self.network.input:
            steps = [self.network.timesteps] * runner.has_time
            inputs = torch.empty(len(inputs), *steps, *self.network.input.shape, device="meta")
        with WithoutDropout(), self._finite_surrogates():
            return runner.run(inputs, prepare)

    def paired(self, steps: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The piece's output, call by call, beside the same frames of [samples, steps, ...]."""
        return ((output, _rows_of(steps, frames, output)) for frames, output in self.output)

    def _tap(self, frames: Frames, output: Tensor) -> Tensor:
        name = frames.node.name
        if not output.is_meta and output.nbytes >= LARGE_BYTES:  # in both directions
            return_freed_memory()
            if output.requires_grad:
                output.register_hook(lambda _: return_freed_memory())
        if name == self.piece.source.name:
            return _rows_of(self.inputs, frames, output)
        if self.shaken and frames.node.type == "conv2d" and not output.is_meta:
            output = _with_rounding(output)
        if name in self.spikes:
            output = self._swap_spikes(frames, output)
        if name == self.piece.nodes[-1].name and not self.piece.is_last:
            self.output.append((frames, output))
            return output.to("meta")
        return output

    def _swap_spikes(self, frames: Frames, theirs: Tensor) -> Tensor:
        name, samples = frames.node.name, len(self.inputs)
        self.steps_seen[name] = self.steps_seen.get(name, 0) + len(frames.rows) // samples
        if self.steps_seen[name] > self.network.timesteps:
            return theirs
        change = _rows_of(self.spikes[name], frames, theirs) - theirs.detach()
        differs = (frames.gathered(change).abs() > LEAST_FLIP).unflatten(0, (-1, samples)).any(0)
        self.flips[name] = differs | self.flips.get(name, False)
        return theirs + change if differs.any() else theirs

    @contextmanager
    def _finite_surrogates(self) -> Iterator[None]:
        """snnTorch's sigmoid gives infinity over infinity far below the threshold, for 0."""

        def guard(name: str, module: nn.Module) -> None:
            spike = module.spike_grad

            def finite(gradient: Tensor) -> Tensor:
                if gradient.isnan().any():
                    self.overflows.add(name)
                return gradient.nan_to_num(0.0)

            def guarded(distance: Tensor) -> Tensor:
                if distance.requires_grad and not distance.is_meta:
                    distance.register_hook(finite)
                return spike(distance)

            stack.callback(vars(module).__setitem__, "spike_grad", spike)
            vars(module)["spike_grad"] = guarded

        with ExitStack() as stack:
            for life in self.network.run.tracer.lives:
                is_snntorch = neurons.library(life.module) == "snntorch"
                if (
                    is_snntorch
                    and life.node in self.piece.nodes
                    and "spike_grad" in vars(life.module)
                ):
                    guard(life.node.name, life.module)
            yield
