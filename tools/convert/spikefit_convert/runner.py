"""Runs a module over all its steps, in whichever way it takes them, and leaves it as it was."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from . import neurons
from .effects import Effects, undone
from .frames import Row, When, whole
from .graph import ConversionError
from .inline_neurons import InlineTracer
from .tracer import Tracer
from .values import map_tensors, tensors_in


def takes_state(forward: Callable[..., Any]) -> bool:
    return "state" in inspect.signature(getattr(forward, "forward", forward)).parameters


@dataclass
class Run:
    tracer: Tracer
    results: Any  # what a call returns; stacked, if there were several
    effects: Effects


@dataclass
class Runner:
    module: nn.Module
    forward: Callable[..., Any]
    time_axis: int | None = None
    calls: int | None = None  # for a module that takes one step a call
    takes_state: bool = False  # and returns it beside its output, as Norse's modules do
    has_time: bool = False  # the inputs are [samples, steps, ...frame], not [samples, ...frame]
    training: bool | None = None  # None leaves each part in its mode
    differentiates: bool = True
    input_gradient: bool = False
    scales_results: bool = True  # a constant factor on a result needs no layer
    choose: Callable[[Any], Any] = lambda results: results  # those of a call that matter
    has_inline_neurons: bool = False
    cells: dict[Any, Any] = field(default_factory=dict)  # neurons that a run has traced

    @property
    def device(self) -> torch.device:
        """The parameters'. A module that is on none is run as if on the CPU."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        return next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))

    def run(self, inputs: Tensor, prepare: Callable[[Tracer], None] = lambda _: None) -> Run:
        """Under a tracer. With `inputs` on the meta device, nothing is computed."""
        module, device = self.module, self.device
        with (
            undone(module, device),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.differentiates),
            torch.autocast(device.type, enabled=False),
        ):
            self._set_up()
            kind = InlineTracer if self.has_inline_neurons else Tracer
            tracer = kind(module, tuple(inputs.shape[1 + self.has_time :]), len(inputs), device)
            tracer.differentiates, tracer.cells = self.differentiates, self.cells
            tracer.standins.has_data = not inputs.is_meta
            prepare(tracer)
            arguments = self._arguments(tracer, inputs)
            with undone(module, device) as effects, tracer.watching():
                results = self._call(tracer, arguments)
        effects.drew |= tracer.draws.escaped
        # Only a state that is known at the start can show whether the module resets it.
        return self.run(inputs, prepare) if tracer.found_states else Run(tracer, results, effects)

    def _set_up(self) -> None:
        # Parts that are in eval mode while the rest trains are meant to be.
        if self.training is not None and not (self.training and self.module.training):
            self.module.train(self.training)
        neurons.reset_all(self.module)
        neurons.withhold_states(self.module, self.device)

    def _arguments(self, tracer: Tracer, inputs: Tensor) -> list[Tensor]:
        """Each call's, marked with their origins."""
        samples = range(len(inputs))
        if self.input_gradient and not inputs.requires_grad:
            inputs = inputs.detach().requires_grad_()
        if self.calls is not None:
            parts = [inputs[:, t] if self.has_time else inputs for t in range(self.calls)]
            rows = [[Row(When((t,)), n) for n in samples] for t in range(self.calls)]
        elif self.time_axis is None:
            parts, rows = [inputs], [[Row(When(), n) for n in samples]]
        else:
            order = [(t, n) for t in range(inputs.shape[1]) for n in samples]
            order.sort(key=lambda row: row[self.time_axis or 0])
            parts = [inputs.movedim(1, self.time_axis)]
            rows = [[Row(When((t,)), n) for t, n in order]]
        arguments = [part.clone(memory_format=torch.contiguous_format) for part in parts]
        for argument, own in zip(arguments, rows, strict=True):
            tracer.mark(argument, whole(tracer.graph.input, tuple(own), tuple(argument.shape)))
        return arguments

    def _call(self, tracer: Tracer, arguments: list[Tensor]) -> Any:
        if self.calls is None:
            return self.choose(self.forward(arguments[0]))
        state: dict[str, Any] = {}
        steps = []
        for argument in arguments:
            results = self.forward(argument, **state)
            if self.takes_state and isinstance(results, tuple) and len(results) == 2:
                state["state"] = results[1]
            results = self.choose(results)
            steps.append(tensors_in(results))
        if len(set(map(len, steps))) > 1:
            raise ConversionError("the module does not return the same results at every step")
        stacks = (
            each[-1] if tracer.is_returned_state(each[-1]) else torch.stack(each)
            for each in zip(*steps, strict=True)
        )
        return map_tensors(lambda _: next(stacks), results)
