"""Runs a trace and the module it came from on noise, piece by piece, and compares them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from spikefit_convert import ConversionError, agreement
from spikefit_convert.agreement import Tensors
from spikefit_convert.graph import layers_of
from spikefit_convert.network import Network
from spikefit_convert.pieces import ModuleSide, Piece
from spikefit_convert.values import leaves_in
from torch import Tensor

from .._plan import Plan
from .passes import Job, Workplace
from .plans import place_options
from .traces import Outputs, model_of

Pairs = Iterator[tuple[Tensor, Tensor]]


def _stand_ins(piece: Piece) -> Tensors:
    """The parameters' data without their hooks, and statistics that may move."""
    return {
        key: tensor.detach().requires_grad_(tensor.requires_grad)
        if tensor.dim() > 1
        else tensor.detach().clone().requires_grad_(tensor.requires_grad)
        for key, tensor in piece.tensors.items()
    }


def _step(pairs: Pairs, tensors: Tensors) -> Tensors:
    """The gradients, given those of some results, and the tensors that have none."""
    reached = [(result, gradient) for result, gradient in pairs if result.requires_grad]
    trained = {key: tensor for key, tensor in tensors.items() if tensor.requires_grad}
    gradients = [None] * len(trained)
    if reached and trained:
        results, given = zip(*reached, strict=True)
        gradients = torch.autograd.grad(results, list(trained.values()), given, allow_unused=True)
    return tensors | {
        key: torch.zeros_like(tensor) if gradient is None else gradient
        for (key, tensor), gradient in zip(trained.items(), gradients, strict=True)
    }


@dataclass
class PieceCheck:
    network: Network
    piece: Piece
    with_gradients: bool
    options: dict[str, Any]  # for its plan

    def __post_init__(self) -> None:
        network, piece = self.network, self.piece
        self.generator = torch.Generator().manual_seed(0)
        passed_on = None if piece.is_last else piece.nodes[-1]  # the module is left no values of it
        self.places = [
            at
            for at, result in enumerate(network.results)
            if result.node.layer in piece.nodes and result.node is not passed_on
        ]
        self.outputs = Outputs([network.results[at] for at in self.places], network.timesteps)
        self.end = None if passed_on is None else self.outputs.add(passed_on)
        self.spiking = {node.name: self.outputs.add(node) for node in piece.nodes if node.spikes}
        has_time = network.runner.has_time or piece.source is not network.input
        layers = piece.layers(layers_of(network.nodes))
        model = model_of(layers, piece.source.shape, has_time, network.timesteps, self.outputs)
        samples = network.samples or piece.samples(agreement.MOST_SAMPLES)
        self.shape = (samples, *[network.timesteps] * has_time, *piece.source.shape)
        self.plan = Plan(model, batch=samples, step="gradients", firing_rates=True, **self.options)
        if not self.plan.fits:
            self.plan = self.plan.replace(budget="min")

    def _ours(self, inputs: Tensor) -> tuple[Tensors, Tensors, list[Tensor], list[Tensor]]:
        """Its step, its spikes, its results with the piece's output last, and their gradients."""
        tensors, workplace = _stand_ins(self.piece), Workplace()
        ordered = [tensors[tensor.name] for tensor in self.plan.source.tensors]
        try:
            with torch.set_grad_enabled(self.with_gradients):
                outputs, _ = Job(workplace, self.plan, ordered, 1, False).run(inputs)
                results = self.outputs.results(outputs)
            spikes = {name: agreement.compact(outputs[at]) for name, at in self.spiking.items()}
            results += [] if self.end is None else [outputs[self.end]]
            del outputs
            given = [agreement.sparse_noise(r.shape, self.generator).to(r.device) for r in results]
            step = _step(zip(results, given, strict=True), tensors)
        finally:
            workplace.clear()
        return step, spikes, [result.detach() for result in results], given

    def _theirs(self, side: ModuleSide, ours: list[Tensor] | None, given: list[Tensor]) -> Tensors:
        """Compares the results with `ours`. Without them, it runs with jittered weights."""
        tensors = _stand_ins(self.piece)
        with torch.set_grad_enabled(self.with_gradients):
            used = agreement.jittered(tensors) if ours is None else tensors
        run = side.run(self.network.runner, used, with_gradients=self.with_gradients)
        leaves = zip(leaves_in(self.network.structure), leaves_in(run.results), strict=True)
        by_place = {getattr(slot, "result", None): value for slot, value in leaves}
        results = [run.tracer.standins.actual(by_place[at]) for at in self.places]
        if ours is not None:
            self._compare_results(side, results, ours)
        pairs = [*zip(results, given, strict=False), *side.paired(given[-1])]
        side.output.clear()
        step = _step(iter(pairs), tensors)
        agreement.note_overflows(side)
        return step | {key: used[key] for key in step if not tensors[key].requires_grad}

    def _compare_results(self, side: ModuleSide, theirs: list[Tensor], ours: list[Tensor]) -> None:
        agreement.count_flips(side, "")
        for at, expected, found in zip(self.places, theirs, ours, strict=False):
            if expected.shape != found.shape:
                raise ConversionError("the shape of a result depends on the size of the batch")
            comparable = agreement.without_flips(side, self.network.results[at], expected, found)
            agreement.output_error([(expected, comparable)], "")
        if self.end is not None:
            agreement.output_error(side.paired(ours[-1]), "")

    def _attempt(self, _: int) -> tuple[Tensors, Tensors, Callable[[], Tensors]]:
        inputs = torch.randn(self.shape, generator=self.generator, device="cpu")
        inputs = inputs.to(self.network.runner.device)
        step, spikes, results, given = self._ours(inputs)

        def theirs(ours: list[Tensor] | None) -> Tensors:
            side = ModuleSide(self.network, self.piece, inputs, spikes, shaken=ours is None)
            return self._theirs(side, ours, given)

        return step, theirs(results), lambda: theirs(None)

    def run(self) -> None:
        if self.with_gradients and self.piece.tensors:
            agreement.compare_steps(self.network, self.piece, self._attempt)
        else:
            self._attempt(0)


def check(network: Network, budget: int, threads: int) -> None:
    """In fp32. Raises ConversionError, or adds to the network's notes what was not compared."""
    device = network.runner.device
    options = place_options(device) | {"budget": budget, "threads": threads}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
            stack.callback(torch.cuda.empty_cache)
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for piece, has_room in agreement.each_piece(network, budget):
            PieceCheck(network, piece, has_room and network.runner.differentiates, options).run()
