"""Watches a module run, and builds the graph of what it computes.

Modules with a state are taken whole. Everything else is followed function by function, so any
class, container or loop will do. A value that cannot be expressed carries the reason with it, and
is an error only if it reaches the output.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from . import neurons
from .graph import ConversionError, Graph, Inexpressible, Node, Shape
from .moves import MOVES, Call
from .operations import RULES, Site
from .provenance import Frames, Ledger, Origins, Row, When, constants
from .standins import CASTS, FACTORIES, NeedsValues, StandIns
from .unavailable import Unavailable
from .values import map_tensors, name_of, tensors_in

# Is shown each layer's output as the module computes it, and returns what the module goes on with.
Tap = Callable[[Frames, Tensor], Tensor]


@dataclass(frozen=True)
class Refused:
    reasons: tuple[str, ...]
    is_returned_state: bool = False  # as a neuron returns it beside its output


@dataclass
class Life:
    """A module with a state, in the course of a trace."""

    cell: neurons.Cell
    node: Node | None = None
    membrane: Node | None = None
    steps: int = 0
    carries: bool = False  # it would go on from the state that the call before left
    left: list[tuple[Tensor, int, bool]] = field(default_factory=list)


def _fingerprint(state: Tensor) -> tuple[Tensor, int, bool]:
    return state, state._version, state.requires_grad


class Tracer(TorchFunctionMode):
    def __init__(self, root: nn.Module, frame: Shape, samples: int, device: torch.device) -> None:
        super().__init__()
        self.names = {module: name for name, module in root.named_modules()}
        self.graph = Graph(frame, set(self.names.values()))
        self.samples = samples
        self.standins = StandIns(root, device)
        self.tap: Tap = lambda _, output: output
        self.differentiates = True  # whatever stops a gradient is refused
        self.lives: dict[nn.Module, Life] = {}
        self.given: dict[nn.Module, list[Shape]] = defaultdict(list)  # each call's first argument
        self.notes: list[str] = []
        self.hooked: list[str] = []  # where the module asked for an activation's gradient
        self.follows = True  # if not, the input is not marked, and only `functions` is of use
        self.functions: list[tuple[str, int]] = []  # each without data, and its result's rank
        self._ledger = Ledger(self.graph)
        self._keys = {id(value): key for key, value in root.state_dict(keep_vars=True).items()}
        self._known = WeakIdKeyDictionary()  # a tensor's origins or refusal, and its version
        self._stack = [root]
        self._paused = False

    # ---- What is known about a tensor ----------------------------------------------------------

    def mark(self, tensor: Tensor, frames: Frames) -> None:
        if self.follows:
            self._set(tensor, self._ledger.origins(frames, tuple(tensor.shape)))

    def _set(self, tensor: Tensor, what: Origins | Refused) -> None:
        self._known[tensor] = (what, self.standins.actual(tensor)._version)

    def _get(self, tensor: Tensor) -> Origins | Refused:
        if tensor not in self._known:
            return constants(tensor)
        what, version = self._known[tensor]
        if version != self.standins.actual(tensor)._version and not isinstance(what, Refused):
            return self._refuse("a tensor that it reads was changed in place through a view")
        return what

    def _is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._known

    def _refuse(self, why: str, function: str = "") -> Refused:
        module = self._stack[-1]
        where = f'"{self.names[module]}"' if self.names[module] else "the module"
        return Refused((f"{where} ({type(module).__name__}){function}: {why}",))

    def _inherited(self, values: Any) -> tuple[str, ...]:
        found = [self._get(tensor) for tensor in tensors_in(values) if self._is_traced(tensor)]
        return _distinct(*(what.reasons for what in found if isinstance(what, Refused)))

    def is_returned_state(self, tensor: Tensor) -> bool:
        what = self._get(tensor)
        return isinstance(what, Refused) and what.is_returned_state

    def read_results(self, tensors: list[Tensor]) -> list[Frames]:
        reasons = self._inherited(tensors)
        if not reasons:
            try:
                return [self._ledger.frames(self._get(tensor)) for tensor in tensors]
            except Inexpressible as problem:
                reasons = (f"the output: {problem}",)
        raise _cannot_express(reasons)

    # ---- Modules -------------------------------------------------------------------------------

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
            if not neurons.library(module):
                return forward(*args, **kwargs)
            with self.paused():
                return self._call_cell(module, forward, args, kwargs)
        finally:
            self._stack.pop()

    def _call_cell(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        bound = inspect.signature(forward).bind(*args, **kwargs)
        bound.apply_defaults()
        source, *given = bound.args
        reasons = self._inherited(source)
        try:
            if module not in self.lives:
                self.lives[module] = Life(neurons.describe(module))
                given = self._begin_life(module, given)
            frames = None if reasons else self._enter_cell(module, source, given)
        except Inexpressible as problem:
            reasons, frames = _distinct(reasons, self._refuse(str(problem)).reasons), None
            if module not in self.lives:
                given = _afresh(module, given)
        try:
            result = forward(map_tensors(self.standins.actual, source), *given, **bound.kwargs)
        except NeedsValues:
            if reasons:
                raise _cannot_express(reasons) from None
            raise
        if frames:
            return self._leave_cell(module, frames, result)
        for tensor in tensors_in([result, getattr(module, "v", None)]):
            self._set(tensor, Refused(reasons))
        return result

    def _begin_life(self, module: nn.Module, given: list[Any]) -> list[Any]:
        """A trace starts with all states unavailable, so one that still is has not been reset."""
        life = self.lives[module]
        states = neurons.states_before(module, life.cell, given)
        life.carries = any(isinstance(state, Unavailable) for state in states)
        return _afresh(module, given)

    def _enter_cell(self, module: nn.Module, source: Tensor, given: list[Any]) -> Frames:
        life = self.lives[module]
        cell = life.cell
        needs_gradient = any(tensor.requires_grad for tensor in [source, *cell.tensors.values()])
        if self.differentiates and needs_gradient and not torch.is_grad_enabled():
            raise Inexpressible("it runs without a gradient")
        frames = self._ledger.frames(self._get(source))
        layer = Node(cell.type, self.names[module], frames.node.shape, (frames.node,))
        layer.fields, layer.tensors = cell.fields, cell.tensors
        life.node = self.graph.add(layer, owns_name=True)
        count = source.shape[0] if cell.takes_all_steps else 1
        steps = range(life.steps, life.steps + count)
        rows = tuple(Row(When((t,)), n) for t in steps for n in range(self.samples))
        if not all(row.when.is_plain for row in frames.rows):
            raise Inexpressible("its input was scaled or reduced over time, which has no layer")
        if [row.sample for row in rows] != [row.sample for row in frames.rows]:
            wanted = "[steps, samples, ...]" if cell.takes_all_steps else "one step's samples"
            raise Inexpressible(
                f"it takes {wanted} but gets {list(source.shape)}; check time_axis, timesteps and "
                "step modes"
            )
        if any(b.when not in (a.when, When()) for a, b in zip(rows, frames.rows, strict=True)):
            raise Inexpressible("it does not get each step's input at that step, and only once")
        self._check_states(life, neurons.states_before(module, cell, given))
        life.steps += count
        return replace(frames, node=life.node, rows=rows)

    def _check_states(self, life: Life, states: list[Any]) -> None:
        if life.steps == 0:
            for state in (state for state in states if state is not None):
                is_learned = isinstance(state, nn.Parameter) or self._is_traced(state)
                values = torch.as_tensor(state)
                if is_learned or (not values.is_meta and (values != life.cell.rest).any()):
                    raise Inexpressible("its state does not start from rest")
        for state, (left, *marks) in zip(states, life.left, strict=False):
            if state is not left or list(_fingerprint(state)[1:]) != marks:
                raise Inexpressible(
                    "its state is reset, changed or detached between steps; to truncate "
                    'gradients, leave the state alone and set the model\'s "truncate"'
                )

    def _leave_cell(self, module: nn.Module, frames: Frames, result: Any) -> Any:
        life, node = self.lives[module], frames.node
        states = neurons.states_after(module, life.cell, result)
        life.left = [_fingerprint(state) for state in states]
        hidden = self._refuse("its state is read, but a layer gives only its output")
        for state in tensors_in([states, getattr(module, "v_seq", None)]):
            self._set(state, hidden)
        output, *returned = tensors_in(result)
        for state in returned:
            self._set(state, replace(hidden, is_returned_state=True))
        if life.cell.shows_membrane:
            life.membrane = life.membrane or Node("membrane", node.name, node.shape, (node,))
            self.mark(states[-1], frames.of(life.membrane))
        self.mark(output, frames)
        passed_on = self._show(frames, output)
        self.mark(passed_on, frames)
        return (passed_on, *result[1:]) if isinstance(result, tuple) else passed_on

    def _show(self, frames: Frames, output: Tensor) -> Tensor:
        if all(row.when.is_plain and row.when.steps for row in frames.rows):
            frames.node.steps_shown += len(frames.rows) // self.samples
        return self.tap(frames, output)

    # ---- Functions -----------------------------------------------------------------------------

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if self._paused:
            return self.standins.run(func, name, args, kwargs, in_cell=True)
        operands = tensors_in([args, kwargs])
        if name in FACTORIES or not any(map(self._is_traced, operands)):
            return self._run(func, name, args, kwargs)
        # Before the call, which may change them in place.
        before = {id(tensor): self._get(tensor) for tensor in operands if self._is_traced(tensor)}
        had_gradient = any(self.standins.actual(tensor).requires_grad for tensor in operands)
        seen = args
        if name in ("add_", "__iadd__") and id(args[0]) not in before:
            seen = (args[0].clone(), *args[1:])  # a total that has had nothing added yet
        result = self._run(func, name, args, kwargs)
        outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
        if name == "__bool__":
            self.notes += self._refuse("a branch depends on the data; one path was kept").reasons
        if name in ("register_hook", "retain_grad"):
            self.hooked += self._refuse(
                "it asks for an activation's gradient", f", in {name}"
            ).reasons
        if not outputs:
            return result
        call = Call(func, name, seen, kwargs, outputs, before, had_gradient)
        found = self._follow(call)
        if call.outputs[0] is not result and isinstance(result, Tensor):  # the tap replaced it
            if any(result is operand for operand in operands):
                self.standins.substitute(result, call.outputs[0])
                call.outputs[0] = result
            result = call.outputs[0]
        for tensor, what in zip(call.outputs, found, strict=True):
            self._set(tensor, what)
        return result

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            result = self.standins.run(func, name, args, kwargs, in_cell=False)
        except NeedsValues:
            why = "a branch or a number depends on a tensor's values, which a trace cannot follow"
            raise NeedsValues(*self._refuse(why, f", in {name.strip('_')}").reasons) from None
        # Outside the module, stacking is how the runner gathers the steps.
        if name != "stack" or len(self._stack) > 1:
            self.functions += [(name, t.dim()) for t in tensors_in(result) if t.is_meta][:1]
        return result

    def _follow(self, call: Call) -> list[Origins | Refused]:
        found = call.before.values()
        reasons = _distinct(*(what.reasons for what in found if isinstance(what, Refused)))
        try:
            if call.name not in RULES and call.name not in MOVES | CASTS:
                raise Inexpressible("there is no layer for it")
            if not reasons:
                return self._express(call)
        except Inexpressible as problem:
            refusal = self._refuse(str(problem), f", in {call.name.strip('_')}")
            reasons = _distinct(reasons, refusal.reasons)
        return [Refused(reasons)] * len(call.outputs)

    def _express(self, call: Call) -> list[Origins | Refused]:
        result = self.standins.actual(call.outputs[0])
        has_gradient = result.requires_grad and torch.is_grad_enabled()
        if self.differentiates and call.had_gradient and not has_gradient:
            raise Inexpressible("it stops or replaces the gradient")
        if result.dtype != torch.float32:
            raise Inexpressible(f"it gives {result.dtype}")
        if call.name in CASTS:
            return [call.origins(call.args[0])]
        if call.name in MOVES:
            return list(call.moved())
        module = self._stack[-1]
        name = self.names[module]
        if not name or next(module.children(), None) is not None:
            name = f"{name}.{call.name.strip('_')}".lstrip(".")
            name += "_" if name in self.names.values() else ""
        site = Site(
            self.graph,
            name,
            self.samples,
            result,
            self._keys,
            lambda tensor, rank: self._ledger.frames(call.origins(tensor), rank),
            lambda value: id(value) in call.before,
        )
        try:
            inspect.signature(RULES[call.name]).bind(site, *call.args, **call.kwargs)
        except TypeError as problem:
            raise Inexpressible(f"there is no layer for these arguments ({problem})") from None
        frames = RULES[call.name](site, *call.args, **call.kwargs)
        accounted = {*call.before, *map(id, site.made.tensors.values() if site.made else ())}
        operands = tensors_in([call.args, call.kwargs])
        if any(id(t) not in accounted and self.standins.is_learned(t) for t in operands):
            raise Inexpressible("it takes a number from a trained parameter, which has no layer")
        if frames.node is site.made and (passed_on := self._show(frames, result)) is not result:
            call.outputs[0] = passed_on
        others = [self._refuse("indices have no layer")] * (len(call.outputs) - 1)
        return [self._ledger.origins(frames, tuple(result.shape)), *others]


def _cannot_express(reasons: tuple[str, ...]) -> ConversionError:
    return ConversionError("\n  ".join(["spikefit cannot express:", *reasons]))


def _afresh(module: nn.Module, given: list[Any]) -> list[Any]:
    """Resets a neuron whose state is unavailable, and returns its arguments without such states."""
    if any(isinstance(getattr(module, name), Unavailable) for name in neurons.own_states(module)):
        neurons.reset(module)
    return [None if isinstance(state, Unavailable) else state for state in given]


def _distinct(*groups: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason for group in groups for reason in group))


def _restore_forward(module: nn.Module, own: Any) -> None:
    del module.forward
    if own:
        module.forward = own
