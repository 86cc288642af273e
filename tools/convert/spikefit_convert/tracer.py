"""Watches a module run, and builds the graph of what it computes.

Modules with a state are taken whole. Everything else is followed function by function, so any
class, container or loop will do. A value that cannot be expressed carries the reason with it, and
is an error only if it reaches the output.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import operations  # noqa: F401 (it lists its rules)
from .arithmetic import PRODUCTS, any_function
from .cells import CellTracer
from .composites import COMPOSITES
from .constants import STOPS, Constants, formula_of
from .draws import Draws
from .frames import Frames
from .graph import Inexpressible, Shape
from .knowledge import Refused, distinct
from .masks import masked
from .moves import JOINS, MOVES, RESHAPES, Call
from .origins import Origins
from .sites import RULES, Site
from .standins import CASTS, FACTORIES, NeedsValues
from .values import is_in_place, name_of, tensors_in

Found = list[Origins | Refused]


def _takes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> str | None:
    """None if it does, or else why not."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as problem:
        return str(problem)
    return None


def _join_of(tensors: Any, dim: int = 0, axis: int | None = None, **_: Any) -> tuple[Any, int]:
    return [tensor for tensor in tensors if tensor.numel()], dim if axis is None else axis


class Tracer(CellTracer):
    def __init__(self, root: nn.Module, frame: Shape, samples: int, device: torch.device) -> None:
        super().__init__(root, frame, samples, device)
        self.draws = Draws(device)
        self._constants = Constants(root, self.standins)
        self._is_within = False  # a function that is written with others

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if self._paused:
            return self.standins.run(func, name, args, kwargs, in_cell=True)
        operands = tensors_in([args, kwargs])
        if name in FACTORIES or not any(map(self._is_traced, operands)):
            return self._untraced(func, name, args, kwargs)
        result = self._rewritten(name, args, kwargs)
        if result is NotImplemented:
            return self._traced(func, name, args, kwargs)
        self._list(name, result)
        return result

    def _untraced(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        results: list[Any] = []
        with self.draws.following(name, args, kwargs, results):
            results.append(self._run(func, name, args, kwargs))
        if name not in FACTORIES:
            self._constants.note(func, name, args, kwargs, results[0])
        return results[0]

    def _rewritten(self, name: str, args: Any, kwargs: Any) -> Any:
        """Runs a call as others, if it has such a form."""
        form = self._joined_with_constants if name in JOINS else COMPOSITES.get(name)
        if form is None or _takes(form, *args, **kwargs) is not None:
            return NotImplemented
        before, self._is_within = self._is_within, True
        try:
            with self:
                return form(*args, **kwargs)
        finally:
            self._is_within = before

    def _joined_with_constants(self, *args: Any, **kwargs: Any) -> Any:
        """A class token becomes a layer's output, by adding nothing of its neighbour to it."""
        tensors, dim = _join_of(*args, **kwargs)
        traced = list(filter(self._is_traced, tensors))
        if len(traced) in (0, len(tensors)) or self._inherited(traced):
            return NotImplemented
        with suppress(Inexpressible), self.paused():
            if dim % traced[0].dim() < len(self._ledger.read(self._get(traced[0])).leading):
                return NotImplemented
        nothing = traced[0].narrow(dim, 0, 1).detach() * 0
        return torch.cat([t if self._is_traced(t) else t + nothing for t in tensors], dim)

    def _traced(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        operands = tensors_in([args, kwargs])
        # Before the call, which may change them in place.
        before = {id(tensor): self._get(tensor) for tensor in operands if self._is_traced(tensor)}
        had_gradient = any(self.standins.actual(tensor).requires_grad for tensor in operands)
        seen = args
        if is_in_place(name) and name not in MOVES and id(args[0]) not in before:
            seen = (args[0].clone(), *args[1:])  # such as a total that has had nothing added yet
        result = self._run(func, name, tuple(map(self._without_chance, args)), kwargs)
        outputs = [args[0]] if name == "__setitem__" else tensors_in(result)
        if name == "__bool__":
            self.notes += self._refuse("a branch depends on the data; one path was kept").reasons
        if name in ("register_hook", "retain_grad"):
            why = "it asks for an activation's gradient"
            self.hooked += self._refuse(why, f", in {name}").reasons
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

    def _without_chance(self, value: Any) -> Any:
        """A mask's mean in its place, since the check runs without dropout."""
        draw = self.draws.of(value)
        if draw is None or draw.keep is None:
            return value
        return torch.full_like(value, draw.keep * draw.scale, dtype=torch.float32)

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            result = self.standins.run(func, name, args, kwargs, in_cell=False)
        except NeedsValues:
            why = "a branch or a number depends on a tensor's values, which a trace cannot follow"
            raise NeedsValues(*self._refuse(why, f", in {name.strip('_')}").reasons) from None
        self._list(name, result)
        return result

    def _list(self, name: str, result: Any) -> None:
        # Outside the module, stacking is how the runner gathers the steps.
        if not self._is_within and (name != "stack" or len(self._stack) > 1):
            self.functions += [(name, t.dim()) for t in tensors_in(result) if t.is_meta][:1]

    def _follow(self, call: Call) -> Found:
        found = call.before.values()
        reasons = distinct(*(what.reasons for what in found if isinstance(what, Refused)))
        try:
            if not reasons:
                return self._express(call)
            if call.name not in RULES and call.name not in MOVES | CASTS:  # it is named as well
                formula_of(call, call.outputs[0])
        except Inexpressible as problem:
            refusal = self._refuse(str(problem), f", in {call.name.strip('_')}")
            reasons = distinct(reasons, refusal.reasons)
        return [Refused(reasons)] * len(call.outputs)

    def _express(self, call: Call) -> Found:
        result = self.standins.actual(call.outputs[0])
        stops = self.differentiates and call.had_gradient and call.name in STOPS
        is_lost = not (result.requires_grad and torch.is_grad_enabled())
        if result.dtype not in (torch.float32, torch.bool):
            raise Inexpressible(f"it gives {result.dtype}")
        if self.differentiates and call.had_gradient and is_lost and result.dtype != torch.bool:
            if not (stops and torch.is_grad_enabled()):
                raise Inexpressible("it stops or replaces the gradient")
        elif call.name in CASTS and (
            result.dtype != torch.bool or call.args[0].dtype == torch.bool
        ):
            return [call.origins(call.args[0])]
        if call.name in JOINS:
            with suppress(
                Inexpressible
            ):  # then it joins steps, or will be refused where it is read
                return [self._ledger.origins(self._joined(call), tuple(result.shape))]
        if call.name in MOVES - RESHAPES:
            call.before = {key: self._ledger.settled(own) for key, own in call.before.items()}
        if call.name in MOVES:
            return list(call.moved())
        frames = self._by_rule(call, result)
        others = [self._refuse("indices have no layer")] * (len(call.outputs) - 1)
        return [self._ledger.origins(frames, tuple(result.shape)), *others]

    def _joined(self, call: Call) -> Frames:
        tensors, dim = _join_of(*call.args, **call.kwargs)
        parts = [self._ledger.read(call.origins(tensor)) for tensor in tensors]
        if not parts or dim % len(parts[0].shape) < len(parts[0].leading):
            raise Inexpressible("it joins samples or steps")
        return self._ledger.joined(parts, dim % len(parts[0].shape))

    def _layer_name(self, call: Call) -> str:
        """That of its module, if the module can be for nothing else."""
        module = self._stack[-1]
        name = self.names[module]
        if not name or module._modules or module._parameters:
            name = f"{name}.{call.name.strip('_')}".lstrip(".")
            name += "_" if name in self.names.values() else ""
        return name

    def _rule_for(self, call: Call) -> Callable[..., Frames]:
        drawn = [tensor for tensor in tensors_in([call.args, call.kwargs]) if self.draws.of(tensor)]
        if not drawn:
            return RULES.get(call.name, any_function)
        draw = self.draws.of(drawn[0])
        if call.name.strip("_") not in PRODUCTS or len(call.args) != 2 or not (draw and draw.keep):
            raise Inexpressible("it uses random numbers that are not a dropout mask")
        value = call.args[call.args[0] is drawn[0]]
        apply = partial(masked, input=value, mask=drawn[0], draw=draw, uses=self.draws.uses)
        return lambda site, *_: apply(site)

    def _by_rule(self, call: Call, result: Tensor) -> Frames:
        name, rule = self._layer_name(call), self._rule_for(call)
        site = Site(self.graph, self._ledger, self._constants, call, name, self.samples, result)
        if problem := _takes(rule, site, *call.args, **call.kwargs):
            raise Inexpressible(f"there is no layer for these arguments ({problem})")
        frames = rule(site, *call.args, **call.kwargs)
        for tensor in tensors_in([call.args, call.kwargs]):
            is_accounted = id(tensor) in call.before or id(tensor) in site.accounted
            if not is_accounted and self.standins.is_learned(tensor):
                raise Inexpressible(
                    "it takes a number from a trained parameter, which has no layer"
                )
        is_output = frames.node is site.made and not frames.repeats and result.is_floating_point()
        if is_output and (passed_on := self._show(frames, result)) is not result:
            call.outputs[0] = passed_on
        return frames
