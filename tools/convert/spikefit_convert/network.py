"""From a trace to a network: the steps, the results, and what depends on how layers were called."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from . import neurons, simplify
from .formulas import Parameter, leaves_of
from .graph import SHAREABLE, ConversionError, Node, Shape, layers_of, tensors_of
from .inline_neurons import NoInlineNeuron
from .results import Result, result_of
from .runner import Run, Runner
from .standins import NeedsValues
from .values import map_tensors, tensors_in

OWN_TENSORS = SHAREABLE | {"batch_norm", "group_norm", "layer_norm", "mix_steps"}


class Slot:
    """In place of a tensor in what a module returns."""

    def __init__(self, result: int | None) -> None:
        self.result = result  # None for a state that a neuron returned, which no layer gives

    def __repr__(self) -> str:
        return f"Slot({self.result})"


@dataclass
class Network:
    runner: Runner
    run: Run
    nodes: list[Node]
    timesteps: int
    results: list[Result]
    structure: Any  # what a call returns, with slots for its tensors
    notes: list[str] = field(default_factory=list)
    samples: int | None = None  # the only batch for which it holds
    needs_values: bool = False  # the module cannot run without data
    _confirmed: set[int] = field(default_factory=lambda: {2, 3})

    @property
    def input(self) -> Node:
        return self.run.tracer.graph.input

    @property
    def has_state(self) -> bool:
        return any(life.cell.has_state for life in self.run.tracer.lives)

    def holds_for(self, samples: int) -> bool:
        """Whether the module calls the same functions for a batch of this size."""
        if self.samples is not None or samples in self._confirmed:
            return self.samples in (None, samples)
        steps = [self.timesteps] * self.runner.has_time
        inputs = empty((samples, *steps, *self.input.shape))
        try:
            run = self.runner.run(inputs, lambda tracer: setattr(tracer, "follows", False))
        except Exception:  # a trace of that batch will tell why
            return False
        if run.tracer.functions == self.run.tracer.functions:
            self._confirmed.add(samples)
        return samples in self._confirmed

    def is_like(self, other: "Network") -> bool:
        def summary(network: Network) -> object:
            results = [(r.node.type, r.node.name, r.layout) for r in network.results]
            return layers_of(network.nodes), network.timesteps, results, repr(network.structure)

        return summary(self) == summary(other)


def require_frames(shape: Shape, time_axis: int | None) -> None:
    if time_axis not in (None, 0, 1):
        raise ConversionError(f"time_axis must be None, 0 or 1, not {time_axis!r}")
    if len(shape) - (1 if time_axis is None else 2) not in (1, 2, 3) or 0 in shape:
        raise ConversionError(
            f"with time_axis={time_axis}, an input of shape {list(shape)} has no frames "
            "of [features], [channels, length] or [channels, height, width]; it needs an axis for "
            "the samples, and time_axis if it has one for the steps"
        )


def require_supported(module: nn.Module) -> None:
    neurons.require_known_version(module)
    for name, part in module.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.momentum is None:
            raise ConversionError(f'"{name}" keeps a cumulative average; give it a momentum')
        if "_orig_mod" in vars(part):
            raise ConversionError(f'"{name}" is compiled already; put its .original in its place')
        if isinstance(part, nn.SyncBatchNorm) and part.training:
            raise ConversionError(f'"{name}" is a SyncBatchNorm, but statistics stay in a process')


def _settle_norm(node: Node, timesteps: int) -> None:
    if node.calls == [1] * timesteps:
        node.fields["statistics"] = "per_step"
    elif node.calls == [timesteps]:
        node.fields["statistics"] = "all_steps"
    elif node.calls == [1] and node.hoisted:
        node.fields["statistics"] = "once"
    else:
        raise ConversionError(f'"{node.name}" must normalise each step once, or all steps at once')


def _settle_dropout(node: Node, timesteps: int) -> None:
    if sum(node.calls) > timesteps:
        raise ConversionError(f'"{node.name}" drops from one value twice; use two modules')
    is_once = sum(node.calls) == 1 and (node.hoisted or timesteps > 1)
    if 0 in node.calls and not is_once:
        raise ConversionError(f'"{node.name}" needs a mask for each step, or one for all steps')
    node.fields["mask"] = "per_sequence" if is_once else "per_step"


def _require_every_step(node: Node, timesteps: int) -> None:
    """An axis of a stored tensor that the frame does not account for was taken for the steps."""
    for own in leaves_of(node.term, Parameter):
        if own.steps not in (1, timesteps):
            raise ConversionError(
                f'"{node.name}" uses only a part of "{own.key}": it has {own.steps} parts, and '
                f"there are {timesteps} steps"
            )


def _require_unborrowed(nodes: list[Node]) -> None:
    """Formulas can share a tensor with each other, but not with a layer of weights or a norm."""
    owners = {key: node for node in nodes if node.type in OWN_TENSORS for key in node.keyed}
    for node in (node for node in nodes if node.term):
        for key in (key for key in node.keyed if key in owners):
            raise ConversionError(
                f'"{node.name}" computes with "{key}", which belongs to the {owners[key].type} '
                f'layer "{owners[key].name}"; arithmetic cannot share a tensor with such a layer, '
                "so give it a parameter of its own"
            )


def _read_results(run: Run, may_scale: bool) -> tuple[list[Result], Any]:
    tracer = run.tracer
    tensors = list({id(tensor): tensor for tensor in tensors_in(run.results)}.values())
    if not tensors:
        raise ConversionError("the module returns no tensor; pick one with forward=")
    wanted = [tensor for tensor in tensors if not tracer.is_returned_state(tensor)] or tensors
    results = [
        result_of(frames, tuple(tensor.shape), tracer.samples)
        for tensor, frames in zip(wanted, tracer.read_results(wanted, may_scale), strict=True)
    ]
    if any(result.node is tracer.graph.input for result in results):
        raise ConversionError("the module's output is its input")
    places = {id(tensor): at for at, tensor in enumerate(wanted)}
    return results, map_tensors(lambda tensor: Slot(places.get(id(tensor))), run.results)


def network_of(runner: Runner, inputs: Tensor) -> Network:
    """Neurons that are no modules are looked for only if nothing else will do."""
    try:
        return _by_one_run(runner, inputs)
    except ConversionError as refusal:
        try:
            return _by_one_run(replace(runner, has_inline_neurons=True), inputs)
        except NoInlineNeuron as reason:
            raise ConversionError(f"{refusal}\n  {reason}") from None
        except ConversionError:
            raise refusal from None


def _by_one_run(runner: Runner, inputs: Tensor) -> Network:
    run = runner.run(inputs)
    tracer = run.tracer
    results, structure = _read_results(run, runner.scales_results)
    tracer.define_neurons([result.node for result in results])
    nodes = tracer.graph.leading_to([result.node for result in results])
    lives = [life for life in tracer.lives if life.node in nodes]
    timesteps = inputs.shape[1] if runner.has_time else runner.calls
    timesteps = timesteps or max((life.steps for life in lives), default=1)
    for life in lives:
        if life.steps != timesteps:
            raise ConversionError(
                f'"{tracer.names[life.module]}" takes {life.steps} steps, not {timesteps}'
            )
    _require_unborrowed(nodes)
    for node in nodes:
        if node.type == "batch_norm" and "statistics" not in node.fields:
            _settle_norm(node, timesteps)
        elif node.type == "dropout" and "mask" not in node.fields:
            _settle_dropout(node, timesteps)
        elif node.term:
            _require_every_step(node, timesteps)
    nodes = simplify.merged(nodes, [result.node for result in results])
    simplify.share_weights(nodes)
    tensors_of(nodes)  # refuses shared ones
    notes = list(dict.fromkeys(tracer.notes))
    return Network(runner, run, nodes, timesteps, results, structure, notes)


def empty(shape: Shape) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="meta")


def trace(runner: Runner, shape: Shape) -> Network:
    """Without data, for inputs of this shape, which has the samples first.

    Two samples are the fewest that tell the batch's axis from others. If three give another
    network, or the real batch takes another path through the code, that batch is traced itself.
    """
    try:
        network = network_of(runner, empty((2, *shape[1:])))
        is_general = network.is_like(network_of(runner, empty((3, *shape[1:]))))
        if is_general and network.holds_for(shape[0]):
            return network
    except (ConversionError, NeedsValues):
        raise
    except Exception:  # whatever the module makes of a batch that it does not expect
        pass
    return replace(network_of(runner, empty(shape)), samples=shape[0])
