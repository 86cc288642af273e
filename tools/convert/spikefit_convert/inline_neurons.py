"""Finds neurons that are no modules, but lines of arithmetic in a `forward` that loops over time.

Beside the usual trace, elementwise calls are put on a tape. Each `autograd.Function` or surrogate
that the tape leads to is taken as a neuron's spike. At the end the calls that led to all of one
neuron's spikes are played again as if they were a module, which a probe turns into equations.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .cells import Call, Life
from .equations.layers import Layer, Layers, Writer
from .equations.ops import term_of
from .equations.probes import Cell, Layout, Probe
from .equations.recording import LINEAR_MAPS
from .equations.terms import name as named
from .frames import Frames, Row, When
from .graph import ConversionError, Inexpressible, Node, Shape
from .knowledge import Refused
from .standins import CASTS, FACTORIES
from .tracer import Tracer
from .values import leaves_in, map_leaves, map_tensors, name_of, tensors_in

_PATCHING = threading.Lock()


class NoInlineNeuron(ConversionError):
    """The lines that lead to some spikes are no neuron's."""


@dataclass(eq=False)
class Entry:
    """A call, whose arguments hold entries in place of tensors; or else a layer's output."""

    function: Callable[..., Any] | None = None
    arguments: Any = ()
    frames: Frames | None = None  # of the layer's output that it is, or that it depends on
    recurs: "Entry | None" = None  # the linear map of a neuron's input or spikes that it may be

    @property
    def node(self) -> Node | None:
        return self.frames.node if self.frames else None


@dataclass
class Inline:
    life: Life
    node: Node
    source: Frames
    shape: Shape
    spikes: list[Entry] = field(default_factory=list)


def _played(neuron: Inline, inputs: Tensor) -> Tensor:
    """From [steps, samples, ...] of the neuron's input, its spikes."""
    if len(inputs) != len(neuron.spikes):
        raise ValueError("the tape has another number of steps")
    values: dict[int, Any] = {}

    def value(own: Any, step: int) -> Any:
        if isinstance(own, Entry) and own.function is None and own.frames:
            if own.frames.node is not neuron.source.node and own.recurs:
                return value(own.recurs, step)
            return inputs[next(iter(own.frames.rows[0].when.steps), step)].clone()
        if id(own) not in values and isinstance(own, Entry) and own.function:
            args, kwargs = _mapped(partial(value, step=step), own.arguments)
            values[id(own)] = own.function(*args, **kwargs)
        elif id(own) not in values and type(own) is Tensor and own.shape == neuron.shape:
            is_even = not own.requires_grad and own.min() == own.max()
            values[id(own)] = own.new_full(inputs.shape[1:], float(own.min())) if is_even else own
        return values.get(id(own), own)

    return torch.stack([value(spike, step) for step, spike in enumerate(neuron.spikes)])


class _Held:
    """Hides an entry, which is a data class, from what looks inside those."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry


def _mapped(change: Callable[[Any], Any], arguments: Any) -> Any:
    return map_leaves(lambda own: change(getattr(own, "entry", own)), arguments)


def _functions(base: type) -> set[Any]:
    """Its subclasses that have a `forward` of their own and are not PyTorch's."""
    found = {own for kind in base.__subclasses__() for own in (kind, *_functions(kind))}
    return {
        own for own in found if "forward" in vars(own) and not own.__module__.startswith("torch.")
    }


class InlineTracer(Tracer):
    def __init__(self, root: nn.Module, frame: Shape, samples: int, device: torch.device) -> None:
        super().__init__(root, frame, samples, device)
        self._tape = WeakIdKeyDictionary()
        self._neurons: dict[Node, Inline] = {}  # by their inputs

    @contextmanager
    def watching(self) -> Iterator[None]:
        """No mode sees a Function's `apply`, so each class's `forward` is watched instead."""
        with _PATCHING, super().watching(), ExitStack() as stack:
            for kind in _functions(torch.autograd.Function):
                stack.callback(setattr, kind, "forward", vars(kind)["forward"])
                kind.forward = staticmethod(self._watched(kind, kind.forward))
            yield

    def _watched(self, kind: Any, forward: Any) -> Any:
        thread = threading.get_ident()
        takes_context = kind.setup_context is torch.autograd.Function.setup_context

        @wraps(forward)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or self._paused:
                return forward(*args, **kwargs)
            with self.paused():
                entry = self._entry(kind.apply, args[takes_context:], kwargs)
                if entry and entry.frames:
                    return self._spike(entry, entry.frames, forward(*args, **kwargs))
            return forward(*args, **kwargs)

        return watched

    # ---- The tape ------------------------------------------------------------------------------

    def _output_entry(self, tensor: Tensor) -> Entry:
        """For one step of a layer's output."""
        what = self._get(tensor)
        if isinstance(what, Refused):
            raise Inexpressible
        frames = self._ledger.in_order(self._ledger.frames(what))
        is_plain = len({row.when for row in frames.rows}) == 1 and frames.rows[0].when.is_plain
        if not is_plain or [row.sample for row in frames.rows] != [*range(self.samples)]:
            raise Inexpressible
        return Entry(frames=frames)

    def _entry(self, function: Any, args: Any, kwargs: Any) -> Entry | None:
        """None unless all that it reads comes from one layer, or is that neuron's own past."""

        def held(tensor: Tensor) -> Any:
            if tensor in self._tape:
                return _Held(self._tape[tensor])
            return _Held(self._output_entry(tensor)) if self._is_traced(tensor) else tensor

        try:
            arguments = map_tensors(held, (args, kwargs))
        except Inexpressible:
            return None
        entries = [own.entry for own in leaves_in(arguments) if isinstance(own, _Held)]
        nodes = {own.frames.node for own in entries if own.frames}
        sources = {
            own.frames.node: own.frames
            for own in entries
            if own.frames and not (own.recurs and own.recurs.node in nodes)
        }
        if len(sources) > 1:
            return None
        entry = Entry(function, arguments, next(iter(sources.values()), None))
        if entry.frames:  # the map may turn out to be a recurrence only some calls later
            entry.recurs = next((own.recurs for own in entries if own.frames is entry.frames), None)
        return entry

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, entry = kwargs or {}, name_of(func), None
        operands = tensors_in([args, kwargs])
        if not self._paused and name not in FACTORIES and self._belongs(func, args, kwargs):
            entry = self._entry(func, args, kwargs)
        result = super().__torch_function__(func, types, args, kwargs)
        if self._paused or not isinstance(result, Tensor):
            return result
        if entry and entry.frames and name in LINEAR_MAPS:
            try:
                entry = replace(self._output_entry(result), recurs=entry)
            except Inexpressible:
                entry = None
        if entry:
            self._tape[result] = entry
        elif operands and result is operands[0]:
            self._tape.pop(result, None)
        return result

    def _belongs(self, func: Any, args: Any, kwargs: Any) -> bool:
        operands, name = tensors_in([args, kwargs]), name_of(func)
        if not any(map(self._is_traced, operands)):
            return any(isinstance(own, nn.Parameter) or own in self._tape for own in operands)
        if name in LINEAR_MAPS:
            return operands[0] in self._tape and self._tape[operands[0]].function is not None
        if name in CASTS or name in ("clone", "contiguous"):
            return True
        return term_of(func, args, kwargs, {id(own): named("x") for own in operands}) is not None

    # ---- Spikes --------------------------------------------------------------------------------

    def _take_whole(self, call: Call, life: Life | Refused) -> Any:
        """A surrogate may be a module."""
        if isinstance(life, Life) and not life.cell.is_timed:
            args = call.source, *call.given
            entry = self._entry(call.forward, args, call.options)
            if entry and entry.frames:
                return self._spike(entry, entry.frames, call.forward(*args, **call.options))
        return super()._take_whole(call, life)

    def _spike(self, entry: Entry, source: Frames, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return output
        if source.node not in self._neurons:
            name = f"{source.node.name}.neuron"
            life = Life(self._stack[-1], Cell(Layers(Layer("neuron", name)), has_state=True))
            life.node = self.graph.add(Node("neuron", name, source.node.shape, (source.node,)))
            self._neurons[source.node] = Inline(life, life.node, source, tuple(output.shape))
            self.lives.append(life)
        neuron = self._neurons[source.node]
        rows = tuple(Row(When((neuron.life.steps,)), n) for n in range(self.samples))
        frames = replace(source, node=neuron.node, rows=rows)
        neuron.life.steps += 1
        entry.recurs = None
        neuron.spikes.append(entry)
        output = self.tap(frames, output)
        self.mark(output, frames)
        self._tape[output] = entry
        return output

    def define_neurons(self, results: list[Node]) -> None:
        needed = set(self.graph.leading_to(results))
        for neuron in (own for own in self._neurons.values() if own.node in needed):
            life, node, steps = neuron.life, neuron.node, len(neuron.spikes)
            layout = Layout((steps, self.samples), neuron.shape[1:], steps)
            writer = Writer(node.name, layout.frame, self._stored, self.standins.device)
            probe = Probe(life.module, partial(_played, neuron), [], {}, (), layout, writer)
            try:
                life.cell = probe.cell(lambda: None)
                if any(life.cell.layers.feeds):
                    raise Inexpressible("its input is also read through a linear map")
            except Inexpressible as problem:
                why = f'the neuron after "{neuron.source.node.name}": {problem}'
                raise NoInlineNeuron(why) from None
            life.cell.layers.define(node)
            self.standins.reads |= {id(own): own for own in life.cell.settings}
