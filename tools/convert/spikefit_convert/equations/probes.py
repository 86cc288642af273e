"""Runs one module by itself, on a few steps of small inputs, to find the neuron that it is."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import neurons
from ..effects import Attribute, attributes_of, undone
from ..graph import Inexpressible, Shape
from ..values import map_tensors, tensors_in
from .layers import Layers, Writer, is_discrete
from .recording import LinearMap, Recorder
from .rolling import Pattern, Roller, StepsDiffer
from .steps import Blanks, Step, simplified, step_of
from .terms import Term, in_order
from .unrolling import StepMix, Unroller

STEPS, MOST_STEPS = 6, 16  # that a probe runs, unless the module needs its own number
MOST_CONFIRMED = 64  # steps of a longer sequence, on which what a probe found is tried
SMALL_FRAME = 512
MEMBRANES = ("mem", "v")  # as the libraries call them

Wiring = tuple[int | None, ...]  # for each argument after the input, the result that it is given


class NoNeuron(Inexpressible):
    """It has no state or gradient of its own, so its parts are followed one by one."""


@dataclass(frozen=True)
class Layout:
    """How a call's input holds the steps and samples."""

    leading: Shape
    frame: Shape
    steps: int
    is_time_first: bool = True

    @property
    def samples(self) -> int:
        return math.prod(self.leading) // self.steps

    def by_step(self, tensor: Tensor) -> Tensor:
        if self.is_time_first:
            return tensor.reshape(self.steps, -1)
        return tensor.reshape(self.samples, self.steps, -1).transpose(0, 1).flatten(1)

    def resized(self, steps: int, samples: int) -> "Layout":
        sizes = [steps, samples] if self.is_time_first else [samples, steps]
        if self.steps == 1 and self.samples > 1:
            return replace(self, leading=tuple(samples if n > 1 else 1 for n in self.leading))
        if self.steps == 1 or len(self.leading) != 2:
            return self
        return replace(self, leading=tuple(sizes), steps=steps)


@dataclass
class Cell:
    """What a module is, as layers."""

    layers: Layers
    output: int = 0  # among the tensors that a call returns; -1 for a list of the steps
    membrane: int | str | None = None  # likewise, or an attribute
    wiring: Wiring = ()
    has_state: bool = False
    is_timed: bool = True  # it matters at which step it is
    goes_on: bool = False  # a call starts from the state that the one before left
    attributes: list[Attribute] = field(default_factory=list)  # that a call sets to tensors
    states: list[Attribute] = field(default_factory=list)  # those that the next call reads
    settings: list[Tensor] = field(default_factory=list)  # whose values it depends on


@dataclass
class Probe:
    module: nn.Module
    forward: Any
    given: list[Any]  # the first call's arguments after the input
    options: dict[str, Any]
    wiring: Wiring | None  # None for a guess
    layout: Layout
    writer: Writer
    needs_gradient: bool = True
    looks_like_neuron: bool = False  # whatever else may be wrong with it

    def cell(self, prepare: Callable[[], None]) -> Cell:
        """In a thread of its own, where no mode of the caller's is in force."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._in_any_way, prepare).result()

    def _in_any_way(self, prepare: Callable[[], None]) -> Cell:
        with undone(self.module, torch.device("cpu")):
            prepare()
            try:
                return self._of_some_size()
            except NoNeuron:
                raise
            except Inexpressible:
                with suppress(Inexpressible):
                    return self._as_all_steps_at_once()
                raise

    def _as_all_steps_at_once(self) -> Cell:
        """A mix of steps is plain to see only in SpikingJelly's other step mode."""
        module, steps = self.module, getattr(self.module, "T", STEPS)
        has_queue = list in map(type, vars(module).get("_memories", {}).values())
        if self.layout.steps > 1 or not has_queue or module.step_mode != "s":
            raise NoNeuron
        layout = Layout((steps, self.layout.samples), self.layout.frame, steps)
        module.step_mode = "m"
        cell = replace(self, layout=layout)._of_some_size()
        if not cell.layers.mixes_steps:
            raise NoNeuron
        return replace(cell, goes_on=True, has_state=True)

    def _layouts(self) -> list[Layout]:
        """The smallest first. An axis keeps its size if one of the module's tensors has that."""
        real, tensors = self.layout, [*self.module.parameters(), *self.module.buffers()]
        sizes = {size for tensor in tensors for size in tensor.shape}
        frame = tuple(n if n in sizes else min(n, 3 + at) for at, n in enumerate(real.frame))
        small = replace(real, frame=real.frame if math.prod(real.frame) <= SMALL_FRAME else frame)
        steps = [real.steps, STEPS] if STEPS <= real.steps <= MOST_STEPS else [STEPS, real.steps]
        found = [small.resized(count, 2) for count in steps]
        return list(dict.fromkeys([*found, real]))

    def _of_some_size(self) -> Cell:
        problem: Exception = NoNeuron()
        attempts = [(layout, True) for layout in self._layouts()]
        for layout, gradient in attempts + [(self.layout, False)] * (not self.needs_gradient):
            try:
                return self._confirmed(layout, gradient)
            except StepsDiffer as found:
                problem = found
            except Inexpressible as found:
                # A module that loops over its own number of steps ignores a probe's further ones.
                if isinstance(found, NoNeuron) or layout.steps <= self.layout.steps:
                    raise
            except (
                Exception
            ) as found:  # whatever the module makes of a size that it does not expect
                if layout.steps == self.layout.steps:
                    problem = Inexpressible(f"by itself it raises {type(found).__name__}: {found}")
        raise problem

    def _confirmed(self, layout: Layout, gradient: bool) -> Cell:
        """Equations that were found for another number of steps must not depend on that."""
        cell, real = _Run(self, layout, gradient).cell(), self.layout.steps
        if layout.steps < real or (layout.steps > real and "output" in cell.layers.neuron.fields):
            steps = max(layout.steps + 1, min(real, MOST_CONFIRMED))
            other = _Run(self, layout.resized(steps, 2), gradient).cell()
            if other.layers.neuron.fields != cell.layers.neuron.fields:
                raise StepsDiffer("it depends on the number of steps")
        return cell


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, tuple):
        for key, item in zip(getattr(value, "_fields", [name] * len(value)), value, strict=True):
            yield from _named_tensors(item, key)


class _Run:
    def __init__(self, probe: Probe, layout: Layout, gradient: bool) -> None:
        self._probe, self._layout, self._gradient = probe, layout, gradient
        self._recorder = Recorder(probe.writer.keys)
        self._wiring = probe.wiring
        self._results: list[dict[int | str, Tensor]] = []  # each call's codes, by where they were
        self._shapes: dict[int | str, Shape] = {}
        self._names: dict[Any, str] = {}  # that the module has for records
        self._attributes: list[Attribute] = []
        self._states: list[Attribute] = []
        self._is_list = self._has_tuple = False

    # ---- Running -------------------------------------------------------------------------------

    @contextmanager
    def _noting_owners(self) -> Iterator[None]:
        """PyTorch's own modules work for whoever calls them."""
        recorder, stack = self._recorder, [self._probe.module]

        def enter(module: nn.Module, _: Any) -> None:
            stack.append(stack[-1] if type(module).__module__.startswith("torch.") else module)
            recorder.owner = stack[-1]

        def leave(*_: Any) -> None:
            stack.pop()
            recorder.owner = stack[-1]

        recorder.owner = stack[0]
        with ExitStack() as hooks:
            for part in list(self._probe.module.modules())[1:]:
                hooks.enter_context(part.register_forward_pre_hook(enter))
                hooks.enter_context(part.register_forward_hook(leave))
            yield

    def _cropped(self, state: Tensor) -> Tensor:
        real, shape = self._probe.layout, (*self._layout.leading, *self._layout.frame)
        is_like_input = state.shape == (*real.leading, *real.frame) and not state.requires_grad
        if is_like_input and not state.is_meta and state.min() == state.max():
            return state.new_full(shape, float(state.min()))
        return state

    def _guess(self, result: Any) -> Wiring:
        """That the last results are passed back, unless the module has kept its state itself."""
        given, returned = self._probe.given, len(result) if isinstance(result, tuple) else 1
        states = [at for at, own in enumerate(given) if own is None or tensors_in(own)]
        is_kept = self._attributes and not tensors_in(given)
        if is_kept or len(states) > returned or self._layout.steps > 1:
            return (None,) * len(given)
        fed = dict(zip(states, range(returned - len(states), returned), strict=True))
        return tuple(map(fed.get, range(len(given))))

    def _note(self, result: Any) -> None:
        recorder, module = self._recorder, self._probe.module
        kept = [
            (part, key, tensor)
            for part in module.modules()
            for holder in attributes_of(part)
            for key, tensor in holder.items()
            if recorder.has_made(tensor)
        ]
        self._attributes = list(dict.fromkeys(self._attributes + [own[:2] for own in kept]))
        found: dict[int | str, Tensor] = dict(enumerate(tensors_in(result)))
        found |= {key: own for part, key, own in kept if part is module and key in MEMBRANES}
        self._results.append({key: recorder.read(tensor) for key, tensor in found.items()})
        self._shapes = {key: tuple(tensor.shape) for key, tensor in found.items()}
        self._is_list = isinstance(result, list) and len(result) == self._layout.steps > 1
        self._has_tuple = isinstance(result, tuple) and all(isinstance(t, Tensor) for t in result)
        for key, tensor in [*(own[1:] for own in kept), *_named_tensors(result, "")]:
            for record in recorder.records_in(recorder.read(tensor)) if key else ():
                self._names.setdefault(record, key)

    def _record(self) -> None:
        probe, layout, recorder = self._probe, self._layout, self._recorder
        given = map_tensors(self._cropped, probe.given)
        generator = torch.Generator().manual_seed(0)
        for number in range(STEPS if layout.steps == 1 else 2):
            values = torch.randn(*layout.leading, *layout.frame, generator=generator)
            inputs = recorder.feed(values.requires_grad_(self._gradient), number)
            left = {own: id(getattr(*own)) for own in self._attributes}
            recorder.touched.clear()
            with recorder.recording():
                result = probe.forward(inputs, *given, **probe.options)
            self._states = [own for own, tensor in left.items() if tensor in recorder.touched]
            self._note(result)
            self._wiring = self._guess(result) if self._wiring is None else self._wiring
            items = result if isinstance(result, tuple) else (result,)
            given = [
                own if at is None else items[at]
                for own, at in zip(given, self._wiring, strict=True)
            ]
            if layout.steps > 1 and (self._declares_state() or not self._attributes):
                break

    def _declares_state(self) -> bool:
        return any(key in neurons.own_states(part) for part, key in self._attributes)

    # ---- Reading -------------------------------------------------------------------------------

    def _steps(self, unroller: Unroller, key: int | str) -> list[Term]:
        layout = self._layout
        if self._is_list:
            return [unroller.term(self._results[0][t].flatten()) for t in range(layout.steps)]
        shape = self._shapes[key]
        if shape[: len(layout.leading)] != layout.leading or len(shape) == len(layout.leading):
            raise Inexpressible("its output has other steps or samples than its input")
        calls = self._results if layout.steps == 1 else self._results[:1]
        return [unroller.term(step) for call in calls for step in layout.by_step(call[key])]

    def _choose(self, unroller: Unroller) -> dict[int | str, list[Term]]:
        """The output, which is the first result that spikes, and then any membrane."""
        if 0 not in self._shapes:
            raise NoNeuron("it returns no tensor")
        returned: list[int | str] = [0]
        if self._has_tuple:
            returned = [key for key in self._shapes if self._shapes[key] == self._shapes[0]]
        found = {0: self._steps(unroller, 0)} | dict[int | str, list[Term]]()
        for key in [*returned[1:], *(MEMBRANES if self._layout.steps == 1 else ())]:
            with suppress(Inexpressible, KeyError):
                found.setdefault(key, self._steps(unroller, key))
        early = {key: found[key][:2][-1] for key in found if isinstance(key, int)}
        spikes = (key for key, term in early.items() if is_discrete(*simplified([term])))
        output = next(iter(spikes), 0)
        others = [key for key in found if found[key][-1] is not found[output][-1]]
        membrane = [key for key in others if isinstance(key, int)][-1:] or others[:1]
        return {key: found[key] for key in [output, *membrane]}

    def _is_own(self, pattern: Pattern, unroller: Unroller) -> bool:
        """Whether the module's own code works on a state, and not only that of its parts."""
        reached: dict[Term, set[Term]] = {}
        for term in in_order([*pattern.results, *pattern.updates.values()]):
            reached[term] = (
                {term} if term.op == "state" else set().union(*(reached[arg] for arg in term.args))
            )
        own = {
            t
            for t in reached
            if unroller.facts[pattern.origins[t]].record.owner is self._probe.module
        }
        if any(arg.op == "state" for term in own for arg in term.args):
            return True
        if any(result.op == "state" for result in pattern.results):
            return len(list(self._probe.module.modules())) == 1
        return any(
            state in reached[term] and term in own and term.args
            for state, update in pattern.updates.items()
            for term in in_order([update])
        )

    def _require_neuron(self, step: Step, is_own: bool, goes_on: bool) -> None:
        feeds = [term.value for term in step.leaves("input")]
        is_mix = any(isinstance(feed, StepMix) for feed in feeds)
        takes_state = any(own is None or tensors_in(own) for own in self._probe.given)
        returns_state = takes_state and len(self._results[0]) > 1
        if not feeds:
            raise Inexpressible("its output does not depend on its input")
        if not (step.updates or is_mix) and (goes_on or returns_state):
            raise Inexpressible(
                "it takes one step's samples a call; check time_axis, timesteps and step modes"
                if self._layout.steps > 1
                else "its state is reset at every step, since it is not passed back"
            )
        has_function = self._recorder.has_function and not any(
            isinstance(f, LinearMap) for f in feeds
        )
        if not (is_own if step.updates else is_mix or has_function):
            raise NoNeuron

    def cell(self) -> Cell:
        probe = self._probe
        try:
            with undone(probe.module, torch.device("cpu")) as effects, self._noting_owners():
                self._record()
        finally:
            keeps = any(self._recorder.has_made(value) for value in effects.assigned.values())
            probe.looks_like_neuron |= self._recorder.has_function or keeps
        if effects.drew:
            raise Inexpressible("it draws random numbers")
        return self._cell()

    def _cell(self) -> Cell:
        probe, layout, recorder = self._probe, self._layout, self._recorder
        size = math.prod((*layout.leading, *layout.frame))
        unroller = Unroller(recorder, [layout.by_step(torch.arange(size))] * len(self._results))
        chosen = self._choose(unroller)
        pattern = Roller(unroller, list(map(list, zip(*chosen.values(), strict=True)))).roll()
        output, *membrane = chosen
        frame = self._shapes[output][len(layout.leading) - self._is_list :]
        frame = layout.frame if math.prod(frame) == math.prod(layout.frame) else frame
        steps = layout.steps if layout.steps == probe.layout.steps > 1 else None
        step = step_of(pattern, Blanks(unroller.facts, probe.writer.keys, frame, steps))
        for state in step.updates:
            step.names[state] = self._names.get(unroller.facts[pattern.origins[state]].record, "v")
        sources = recorder.records_in(self._results[-1][output])
        earlier = (1 << len(self._results) - 1) - 1  # the calls before the last
        goes_on = any(own.calls & earlier for own in sources)
        goes_on |= layout.steps > 1 and self._declares_state()
        self._require_neuron(step, self._is_own(pattern, unroller), goes_on)
        layers = replace(probe.writer, frame=frame).layers(step)
        layers.passes_gradient = unroller.facts[chosen[output][-1]].flows
        by_step = any("step" in term.value.per for term in step.leaves("parameter"))
        is_mix = any(isinstance(term.value, StepMix) for term in step.leaves("input"))
        return Cell(
            layers,
            -1 if self._is_list else int(output),
            membrane[0] if membrane and layers.shows_membrane else None,
            self._wiring or (),
            has_state=bool(step.updates) or is_mix,
            is_timed=bool(step.updates or step.leaves("name")) or is_mix or by_step,
            goes_on=goes_on,
            attributes=self._attributes,
            states=self._states,
            settings=[t for t in recorder.sources.values() if not (t.requires_grad or t.is_meta)],
        )
