"""Follows the calls of modules, and takes those that have a state whole."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from . import neurons
from .graph import Inexpressible, Node, Shape
from .knowledge import Knowledge, Refused, cannot_express, distinct
from .provenance import Frames, Row, When
from .standins import NeedsValues
from .unavailable import Unavailable
from .values import map_tensors, tensors_in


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


class CellTracer(Knowledge):
    def __init__(self, root: nn.Module, frame: Shape, samples: int, device: torch.device) -> None:
        super().__init__(root, frame, samples, device)
        self.lives: dict[nn.Module, Life] = {}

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
            reasons, frames = distinct(reasons, self._refuse(str(problem)).reasons), None
            if module not in self.lives:
                given = _afresh(module, given)
        try:
            result = forward(map_tensors(self.standins.actual, source), *given, **bound.kwargs)
        except NeedsValues:
            if reasons:
                raise cannot_express(reasons) from None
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


def _afresh(module: nn.Module, given: list[Any]) -> list[Any]:
    """Resets a neuron whose state is unavailable, and returns its arguments without such states."""
    if any(isinstance(getattr(module, name), Unavailable) for name in neurons.own_states(module)):
        neurons.reset(module)
    return [None if isinstance(state, Unavailable) else state for state in given]


def _restore_forward(module: nn.Module, own: Any) -> None:
    del module.forward
    if own:
        module.forward = own
