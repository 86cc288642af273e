"""Runs a module over all its steps, in whichever way it takes them, and leaves it as it was."""

import copy
import inspect
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import neurons
from .frames import Row, When, whole
from .graph import ConversionError
from .tracer import Tracer
from .unavailable import unavailable
from .values import map_tensors, tensors_in

Attribute = tuple[nn.Module, str]
MISSING = object()
BOOKKEEPING = {*vars(nn.Module()), "_memories"}


def attributes_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold them. SpikingJelly keeps states in one of its own."""
    own = vars(module)
    return [own, module._parameters, module._buffers, own.get("_memories", {})]


def holder_of(module: nn.Module, key: str) -> dict[str, Any]:
    return next((found for found in attributes_of(module) if key in found), vars(module))


@dataclass
class Effects:
    """What a run would have done to the module and the process, and has been undone."""

    assigned: dict[Attribute, Any] = field(default_factory=dict)
    grown: list[Attribute] = field(default_factory=list)  # containers that changed in place
    drew: bool = False  # random numbers


def _generators(device: torch.device) -> tuple[Any, ...]:
    on_card = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_card


def _restore_generators(before: tuple[Any, ...], device: torch.device) -> bool:
    """Returns whether any had moved."""
    now = _generators(device)
    random.setstate(before[0])
    np.random.set_state(before[1])
    torch.set_rng_state(before[2])
    for state in before[3:]:
        torch.cuda.set_rng_state(state, device)
    is_same = before[0] == now[0] and all(map(np.array_equal, before[1], now[1]))
    return not (is_same and all(map(torch.equal, before[2:], now[2:])))


def _contents(items: Any) -> object:
    if isinstance(items, dict):
        return {key: id(item) for key, item in items.items()}
    return items if isinstance(items, set) else list(map(id, items))


@contextmanager
def _undone(root: nn.Module, device: torch.device) -> Iterator[Effects]:
    effects = Effects()
    held = [(part, own, dict(own)) for part in root.modules() for own in attributes_of(part)]
    containers = [
        ((part, key), value, copy.copy(value))
        for part in root.modules()
        for key, value in vars(part).items()
        if isinstance(value, list | dict | set | deque) and key not in BOOKKEEPING
    ]
    generators = _generators(device)
    try:
        yield effects
    finally:
        effects.drew = _restore_generators(generators, device)
        for part, own, before in held:
            for key, value in own.items():
                if value is not before.get(key, MISSING):
                    effects.assigned[part, key] = value
            own.clear()
            own.update(before)
        for attribute, items, earlier in containers:
            if _contents(items) != _contents(earlier):
                effects.grown.append(attribute)
                items.clear()
                (items.update if isinstance(items, dict | set) else items.extend)(earlier)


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

    @property
    def device(self) -> torch.device:
        """The parameters'. A module that is on none is run as if on the CPU."""
        tensors = (*self.module.parameters(), *self.module.buffers())
        return next((t.device for t in tensors if not t.is_meta), torch.device("cpu"))

    def run(self, inputs: Tensor, prepare: Callable[[Tracer], None] = lambda _: None) -> Run:
        """Under a tracer. With `inputs` on the meta device, nothing is computed."""
        module, device = self.module, self.device
        with (
            _undone(module, device),
            torch.inference_mode(False),
            torch.set_grad_enabled(self.differentiates),
            torch.autocast(device.type, enabled=False),
        ):
            self._set_up()
            tracer = Tracer(module, tuple(inputs.shape[1 + self.has_time :]), len(inputs), device)
            tracer.differentiates = self.differentiates
            tracer.standins.has_data = not inputs.is_meta
            prepare(tracer)
            arguments = self._arguments(tracer, inputs)
            with _undone(module, device) as effects, tracer.watching():
                results = self._call(tracer, arguments)
        effects.drew |= tracer.draws.escaped
        return Run(tracer, results, effects)

    def _set_up(self) -> None:
        # Parts that are in eval mode while the rest trains are meant to be.
        if self.training is not None and not (self.training and self.module.training):
            self.module.train(self.training)
        neurons.reset_all(self.module)
        device = self.device
        for name, part in self.module.named_modules():
            for key in neurons.own_states(part):
                why = f'"{name}.{key}" is read before the neuron has run or been reset'
                holder_of(part, key)[key] = unavailable(why, torch.empty(0, device=device))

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
