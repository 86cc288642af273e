"""Watches a module run, and builds the graph of what it computes.

Modules with a state are taken whole. Everything else is followed function by function, so any
class, container or loop will do. A value that cannot be expressed carries the reason with it, and
is an error only if it reaches the output.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from .cells import CellTracer
from .graph import Inexpressible
from .knowledge import Refused, distinct
from .moves import MOVES, Call
from .operations import RULES, Site
from .provenance import Origins
from .standins import CASTS, FACTORIES, NeedsValues
from .values import name_of, tensors_in


class Tracer(CellTracer):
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
        reasons = distinct(*(what.reasons for what in found if isinstance(what, Refused)))
        try:
            if call.name not in RULES and call.name not in MOVES | CASTS:
                raise Inexpressible("there is no layer for it")
            if not reasons:
                return self._express(call)
        except Inexpressible as problem:
            refusal = self._refuse(str(problem), f", in {call.name.strip('_')}")
            reasons = distinct(reasons, refusal.reasons)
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
