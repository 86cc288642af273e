"""Follows the calls of modules, and takes whole those that are neurons.

A neuron is a module whose own code keeps a state, mixes the steps or replaces a gradient. A probe
finds once what it computes. Each call is then held to the way in which the probe called it.
"""

import inspect
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from . import neurons
from .effects import attributes_of
from .equations.layers import Layer, Layers, Writer
from .equations.probes import Cell, Layout, NoNeuron, Probe, Wiring
from .frames import Frames, Row, When, whole
from .graph import ConversionError, Inexpressible, Node, Shape
from .knowledge import Knowledge, Refused, cannot_express, distinct
from .routines import Routine
from .standins import NeedsValues
from .unavailable import Unavailable
from .values import leaves_in, map_tensors, tensors_in

MOST_MATRICES = 3  # a module with more is a network
CHANGED = (
    "its state is reset, changed or detached between steps; to truncate gradients, leave the "
    'state alone and set the model\'s "truncate"'
)
Print = tuple[Tensor, int, bool]


@dataclass
class Call:
    module: nn.Module
    forward: Any
    source: Tensor
    given: list[Any]  # the arguments after the input
    options: dict[str, Any]

    @property
    def settings(self) -> list[Any]:
        leaves = leaves_in([self.given, self.options])
        return [leaf for leaf in leaves if isinstance(leaf, int | float | str)]


@dataclass
class Life:
    """A neuron that counts steps, in the course of a trace."""

    module: nn.Module
    cell: Cell
    first: Any = None  # its first call
    node: Node | None = None
    membrane: Node | None = None
    steps: int = 0
    carries: bool = False  # it would go on from the state that the call before left
    left: list[Print] = field(default_factory=list)  # in its attributes
    returned: list[list[Print]] = field(default_factory=list)  # in each of its results
    result: Any = None  # as it made them, before a tap
    routine: Routine = field(default_factory=Routine)


@dataclass
class _Failure:
    why: str
    looks_like_neuron: bool


def _prints(value: Any) -> list[Print]:
    return [(tensor, tensor._version, tensor.requires_grad) for tensor in tensors_in(value)]


def _is_unchanged(value: Any, before: list[Print]) -> bool:
    now = _prints(value)
    return len(now) == len(before) and all(
        a[0] is b[0] and a[1:] == b[1:] for a, b in zip(now, before, strict=True)
    )


def _items(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


@cache
def _is_pytorchs(kind: type) -> bool:
    """Or a subclass of one of its layers or containers."""
    return any(
        base.__module__.startswith("torch.nn") for base in kind.__mro__ if base is not nn.Module
    )


def _may_be_neuron(module: nn.Module) -> bool:
    kind: type = type(module)
    if neurons.library(module):
        return True
    if _is_pytorchs(kind):
        return False
    layers = {type(part).__module__.rpartition(".")[2] for part in module.modules()}
    matrices = sum(own.dim() > 1 for key, own in module.named_parameters() if "weight" in key)
    return matrices <= MOST_MATRICES and not layers & {"batchnorm", "pooling", "dropout"}


def _is_surely_neuron(module: nn.Module) -> bool:
    """A container that a library gives a state to is one even if its parts are."""
    has_parts = any(map(neurons.library, list(module.modules())[1:]))
    return bool(neurons.library(module)) and bool(neurons.own_states(module) or not has_parts)


class CellTracer(Knowledge):
    def __init__(self, root: nn.Module, frame: Shape, samples: int, device: torch.device) -> None:
        super().__init__(root, frame, samples, device)
        self.lives: list[Life] = []
        self.cells: dict[tuple[object, ...], Cell | _Failure] = {}  # they may outlast a run
        self.found_states = False  # in attributes that were not known to hold any
        self._going_on: dict[nn.Module, Life | Refused] = {}
        self._taken = 0  # calls of modules with a state, or refused ones
        self._twins: dict[object, tuple[nn.Module, Cell]] = {}
        self._stored = {
            id(own): key for key, own in reversed(root.state_dict(keep_vars=True).items())
        }

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self.names:
                own = vars(module).get("forward")
                watched = partial(self._call_module, module, module.forward)
                module.forward = update_wrapper(watched, module.forward)  # with its signature
                stack.callback(_restore_forward, module, own)
            stack.enter_context(self)
            yield

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def _call_module(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return forward(*args, **kwargs)
        self._stack.append(module)
        try:
            if args and self._is_traced(args[0]):
                self.given[module].append(tuple(args[0].shape))
            with self.paused():
                call = _bound(module, forward, args, kwargs) if _may_be_neuron(module) else None
                found = call and self._identify(call)
                if call and isinstance(found, Life | Refused):
                    return self._take_whole(call, found)
            if isinstance(found, _Failure) and found.looks_like_neuron:
                return self._follow_in_doubt(found.why, partial(forward, *args, **kwargs), args)
            return forward(*args, **kwargs)
        finally:
            self._stack.pop()

    def define_neurons(self, results: list[Node]) -> None:
        """Those that only the whole run shows, and that lead to these results."""

    def _follow_in_doubt(self, why: str, run: Any, args: Any) -> Any:
        """If it fails function by function too, the probe's reason is likely the better one."""
        taken, own = self._taken, self._refuse(f"it is not one neuron: {why}").reasons
        result = run()
        is_new = set(self._inherited(result)) - set(self._inherited(args))
        if is_new and self._taken == taken:
            for tensor in filter(self._inherited, tensors_in(result)):
                self._set(
                    tensor, Refused(distinct(self._inherited(args), own, self._inherited(tensor)))
                )
        return result

    # ---- What a module is ----------------------------------------------------------------------

    def _identify(self, call: Call) -> Life | Refused | _Failure | None:
        module = call.module
        if module in self._going_on:
            return self._going_on[module]
        inherited, is_sure = self._inherited([call.source, call.given]), _is_surely_neuron(module)
        if not self._is_traced(call.source) and not (is_sure and self.follows):
            return None if self.follows else self._unfollowed(call)
        carries = any(map(neurons.is_withheld, module.modules()))
        try:
            found = self._cell(call, None)
        except Inexpressible as problem:
            found = _Failure(str(problem), looks_like_neuron=False)
        if isinstance(found, _Failure):
            if not is_sure:
                return found
            return Refused(
                distinct(inherited, self._refuse(found.why).reasons if found.why else ())
            )
        life = Life(module, found, call, carries=carries and found.goes_on)
        life.carries |= any(isinstance(own, Unavailable) for own in leaves_in(call.given))
        if found.goes_on:
            self._going_on[module] = life
            _afresh(module)
            for part, key in found.states:
                self.found_states |= not neurons.library(part) and neurons.note_state(part, key)
        return life

    def _unfollowed(self, call: Call) -> Refused | None:
        """A run that marks nothing must still take the same modules whole."""
        is_cell = any(
            isinstance(own, Cell) and key[0] is call.module for key, own in self.cells.items()
        )
        return Refused(()) if is_cell else None

    def _layout(self, source: Tensor) -> Layout:
        if self._inherited(source):  # so that what is wrong with this module is named too
            axes = 1 + (source.dim() > 2 and source.shape[0] != self.samples)
            samples = [*range(self.samples)] * (math.prod(source.shape[:axes]) // self.samples)
        else:
            frames = self._ledger.frames(self._get(source))
            axes, samples = len(frames.leading), [row.sample for row in frames.rows]
        steps, every = len(samples) // self.samples, [*range(self.samples)]
        is_regular = samples in (every * steps, sorted(every * steps))
        if not (steps and is_regular and math.prod(source.shape[:axes]) == len(samples)):
            raise Inexpressible(
                f"it gets {list(source.shape)}, whose first axes are not the steps and the samples"
            )
        shape = tuple(source.shape)
        return Layout(shape[:axes], shape[axes:], steps, samples == every * steps)

    def _cell(self, call: Call, wiring: Wiring | None) -> Cell | _Failure:
        module, layout = call.module, self._layout(call.source)
        if fields := neurons.dropout_fields(module):
            layers = Layers(
                Layer("dropout", self.names[module], fields), knows_axes="over" in fields
            )
            self.cells[module, None] = cell = Cell(layers, goes_on=True)
            return cell
        if self._inherited(call.given):
            return _Failure("", False)
        if any(map(self._is_traced, tensors_in([call.given, call.options]))):
            return _Failure("its state does not start from rest, or it has a second input", False)
        modes = tuple(part.training for part in module.modules())
        key = module, modes, layout.resized(layout.steps, 2), wiring, repr(call.settings)
        if key not in self.cells and (*key, layout) not in self.cells:
            found = self._probe(call, layout, wiring)
            self.cells[key if isinstance(found, Cell) else (*key, layout)] = found
        return self.cells.get(key) or self.cells[(*key, layout)]

    def _probe(self, call: Call, layout: Layout, wiring: Wiring | None) -> Cell | _Failure:
        module = call.module
        name = self.names[module] or "neuron"
        writer = Writer(name, layout.frame, self._stored, self.standins.device)
        probe = Probe(
            module, call.forward, _available(call.given), call.options, wiring, layout, writer
        )
        probe.needs_gradient = self.standins.actual(call.source).requires_grad
        likeness = neurons.likeness(module, call.given, call.options)
        frame = () if neurons.library(module) else layout.frame
        key = likeness, wiring, replace(layout, frame=frame)
        if key in self._twins:
            return _for_twin(*self._twins[key], module, name)
        try:
            cell = probe.cell(partial(_afresh, module))
            if not (cell.layers.knows_axes or cell.layers.neuron.tensors or any(cell.layers.feeds)):
                self._twins[key] = module, cell
            return cell
        except Inexpressible as problem:
            is_doubt = probe.looks_like_neuron and not isinstance(problem, NoNeuron)
            return _Failure(str(problem) or "it has no state that its output depends on", is_doubt)

    # ---- Its calls -----------------------------------------------------------------------------

    def _take_whole(self, call: Call, life: Life | Refused) -> Any:
        frames, noting = None, None
        self._taken += isinstance(life, Refused) or life.cell.has_state
        reasons = life.reasons if isinstance(life, Refused) else self._inherited(call.source)
        if isinstance(life, Life) and not reasons:
            try:
                step, frames = life.steps, self._enter(call, life)
                if life.steps == step + 1 and not life.cell.layers.mixes_steps:
                    noting = life.routine.noting(step)
            except Inexpressible as problem:
                reasons = self._refuse(str(problem)).reasons
        _afresh(call.module)
        try:
            with noting or nullcontext():
                result = self._run_whole(call)
        except ConversionError:
            raise
        except Exception as problem:
            if reasons:
                raise cannot_express(reasons) from None
            if isinstance(problem, NeedsValues):
                raise NeedsValues(*self._refuse("it cannot run without data").reasons) from None
            raise
        if frames and isinstance(life, Life):
            try:
                life.routine.require_unchanged()
                return self._leave(call, life, frames, result)
            except Inexpressible as problem:
                reasons = self._refuse(str(problem)).reasons
        if reasons and call.module in self._going_on:  # what its later calls find only follows
            self._going_on[call.module] = Refused(reasons)
        for tensor in tensors_in([result, _kept(call.module)]) if self.follows else ():
            self._set(tensor, Refused(reasons))
        return result

    def _run_whole(self, call: Call) -> Any:
        """No mode sees what an autograd.Function is given, so stand-ins go into the module."""
        actual = self.standins.actual
        with ExitStack() as stack:
            for held in (part._parameters for part in call.module.modules()):
                stack.callback(held.update, dict(held))
                held.update({key: actual(own) for key, own in held.items() if own is not None})
            return call.forward(actual(call.source), *_available(call.given), **call.options)

    def _enter(self, call: Call, life: Life) -> Frames:
        """Returns the input's frames, at the steps at which the neuron is."""
        if life.steps and life.cell.has_state:
            self._pass_back(call, life)
        cell, frames = life.cell, self._ledger.frames(self._get(call.source))
        frames = self._ledger.in_order(frames) if cell.layers.knows_axes else frames
        if not all(row.when.is_plain for row in frames.rows):
            raise Inexpressible("its input was scaled or reduced over time, which has no layer")
        if not cell.is_timed:
            return frames
        layout = self._layout(call.source)
        steps, samples = range(life.steps, life.steps + layout.steps), range(self.samples)
        rows = [Row(When((t,)), n) for t in steps for n in samples]
        rows.sort(key=lambda row: 0 if layout.is_time_first else row.sample)
        if any(b.when not in (a.when, When()) for a, b in zip(rows, frames.rows, strict=True)):
            hint = "" if cell.goes_on else "; if it takes one step a call, its state is reset"
            raise Inexpressible(
                f"it does not get each step's input at that step, and only once{hint}"
            )
        if not life.steps:
            self.lives.append(life)
        life.steps += layout.steps
        return replace(frames, rows=tuple(rows))

    def _pass_back(self, call: Call, life: Life) -> None:
        """A later call must go on from the state that the one before left."""
        wiring: list[int | None] = []
        for own in call.given:
            found = (
                at for at, left in enumerate(life.returned) if left and _is_unchanged(own, left)
            )
            wiring.append(max(found, default=None, key=lambda at: (at in life.cell.wiring, at)))
        for own, first, at in zip(call.given, life.first.given, wiring, strict=False):
            if at is None and list(map(id, tensors_in(own))) not in (
                [],
                list(map(id, tensors_in(first))),
            ):
                raise Inexpressible(CHANGED)
        if call.settings != life.first.settings and not any(at is not None for at in wiring):
            raise Inexpressible("its arguments change from step to step")
        if tuple(wiring) != life.cell.wiring and life.node:
            cell = self._cell(life.first, tuple(wiring))
            is_second = life.steps == self._layout(call.source).steps
            if isinstance(cell, _Failure) or not (is_second and cell.output == life.cell.output):
                raise Inexpressible(cell.why if isinstance(cell, _Failure) else CHANGED)
            life.cell = cell
            cell.layers.define(life.node)
        if not _is_unchanged([getattr(*own, None) for own in life.cell.attributes], life.left):
            raise Inexpressible(CHANGED)
        made = _items(life.result)
        call.given = [
            own if at is None else made[at] for own, at in zip(call.given, wiring, strict=True)
        ]

    def _node(self, life: Life, frames: Frames, frame: Shape) -> Node:
        layers, source = life.cell.layers, frames.node
        is_mapped = any(feed and feed.type != "mix_steps" for feed in layers.feeds)
        shape = frame if is_mapped else source.shape
        inputs = tuple(
            self.graph.add(feed.define(Node("", feed.name, shape, (source,))), owns_name=True)
            if feed
            else source
            for feed in layers.feeds
        )
        if life.node and life.node.inputs == inputs:
            return life.node
        node = layers.define(Node("", layers.neuron.name, shape, inputs))
        return self.graph.add(node, owns_name=life.cell.goes_on)

    def _leave(self, call: Call, life: Life, frames: Frames, result: Any) -> Any:
        cell, tensors = life.cell, tensors_in(result)
        outputs = tensors if cell.output < 0 else [tensors[cell.output]]
        trained = [own for own in cell.layers.neuron.tensors.values() if own.requires_grad]
        if self.differentiates and not outputs[-1].requires_grad:
            self._require_no_gradient([self.standins.actual(call.source), *trained], life)
        frame = tuple(outputs[0].shape[len(frames.leading) - (cell.output < 0) :])
        node = life.node = self._node(life, frames, frame)
        self.standins.reads |= {id(own): own for own in cell.settings if not _is_given(own, life)}
        is_same = node.shape == frames.node.shape
        frames = frames.of(node) if is_same else whole(node, frames.rows, tuple(outputs[0].shape))
        hidden = self._refuse("its state is read, but a layer gives only its output")
        kept = [getattr(*own, None) for own in cell.attributes]
        for state in tensors_in(kept):
            self._set(state, hidden)
        for state in tensors:
            self._set(state, replace(hidden, is_returned_state=True))
        if cell.membrane is not None:
            life.membrane = life.membrane or Node("membrane", node.name, node.shape, (node,))
            key = cell.membrane
            self.mark(
                tensors[key] if isinstance(key, int) else getattr(call.module, key),
                frames.of(life.membrane),
            )
        passed_on = {id(own): self._shown(own, part) for own, part in _parts(outputs, frames, cell)}
        life.result, result = result, map_tensors(lambda own: passed_on.get(id(own), own), result)
        life.left, life.returned = _prints(kept), list(map(_prints, _items(result)))
        return result

    def _require_no_gradient(self, sources: list[Tensor], life: Life) -> None:
        """Its first outputs may not yet depend on the input."""
        if any(source.requires_grad for source in sources):
            if not torch.is_grad_enabled():
                raise Inexpressible("it runs without a gradient")
            if not life.cell.layers.passes_gradient:
                raise Inexpressible("its spikes pass no gradient; give it a surrogate")

    def _shown(self, output: Tensor, frames: Frames) -> Tensor:
        self.mark(output, frames)
        passed_on = self._show(frames, output)
        self.mark(passed_on, frames)
        return passed_on


def _for_twin(first: nn.Module, cell: Cell, module: nn.Module, name: str) -> Cell:
    parts = dict(zip(first.modules(), module.modules(), strict=True))
    layers = replace(cell.layers, neuron=replace(cell.layers.neuron, name=name))
    kept, states = (
        [(parts[part], key) for part, key in own] for own in (cell.attributes, cell.states)
    )
    settings = neurons.settings(module)
    return replace(cell, layers=layers, attributes=kept, states=states, settings=settings)


def _is_given(tensor: Tensor, life: Life) -> bool:
    return any(tensor is own for own in tensors_in(life.first.given))


def _parts(outputs: list[Tensor], frames: Frames, cell: Cell) -> list[tuple[Tensor, Frames]]:
    """A list has a tensor for each step."""
    if cell.output >= 0:
        return [(outputs[0], frames)]
    rows = [tuple(r for r in frames.rows if r.when.steps == (t,)) for t in range(len(outputs))]
    shape = (len(rows[0]), *frames.node.shape)
    return [(own, whole(frames.node, part, shape)) for own, part in zip(outputs, rows, strict=True)]


def _bound(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Call | None:
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    if not (bound.args and isinstance(bound.args[0], Tensor)):
        return None
    return Call(module, forward, bound.args[0], list(bound.args[1:]), bound.kwargs)


def _kept(module: nn.Module) -> list[Tensor]:
    """What a call without data has left in its attributes."""
    values = (own for holder in attributes_of(module) for own in holder.values())
    return [own for own in values if type(own) is Tensor and own.is_meta and own.dim() > 1]


def _available(given: list[Any]) -> list[Any]:
    return [None if isinstance(state, Unavailable) else state for state in given]


def _afresh(module: nn.Module) -> None:
    """A trace starts with all states withheld, so one that still is has not been reset."""
    for part in filter(neurons.is_withheld, module.modules()):
        neurons.reset(part)


def _restore_forward(module: nn.Module, own: Any) -> None:
    del module.forward
    if own:
        module.forward = own
