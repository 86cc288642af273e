"""Tensors that do not come from the input: the module's own, what it makes of them, and constants.

Calls on the module's tensors are only noted as they pass. If a result later meets an activation,
they are written as a formula, so `x * torch.sigmoid(self.gate).view(-1, 1, 1)` learns `gate`.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .equations.ops import term_of
from .equations.terms import Term, number
from .formulas import leaf, substituted
from .graph import Inexpressible
from .moves import MOVES, Call
from .standins import CASTS, StandIns
from .values import is_in_place, tensors_in

CONSTANTS = "constants."  # starts the key of a tensor that is not in the module's state_dict
STOPS = {"detach", "data"}


@dataclass(eq=False)
class Operand:
    tensor: Tensor


@dataclass(eq=False)
class Stored:
    """The elements of a stored tensor that an operand holds."""

    key: str
    tensor: Tensor
    places: Tensor  # shaped as the operand


def places_in(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device="cpu").view(tensor.shape)


def formula_of(call: Call, result: Tensor) -> Term:
    """That of an elementwise call. Its leaves are the operands, each as an `Operand`."""
    operands = {id(tensor): tensor for tensor in tensors_in([call.args, call.kwargs])}
    leaves = {key: leaf(Operand(tensor)) for key, tensor in operands.items()}
    term = term_of(call.function, call.args, call.kwargs, leaves)
    shapes = (tensor.shape for tensor in operands.values())
    if term is None or torch.broadcast_shapes(*shapes) != result.shape:
        raise Inexpressible("there is no layer for it")
    return term


class Constants:
    def __init__(self, root: nn.Module, standins: StandIns) -> None:
        self._standins = standins
        state = reversed(root.state_dict(keep_vars=True).items())  # a tied tensor's first key wins
        self._keys = {id(tensor): key for key, tensor in state}
        self._made = WeakIdKeyDictionary()  # by which call, and as which of its outputs
        self._overwritten = WeakIdKeyDictionary()  # in place with trained values, or made of such

    def key_of(self, tensor: Tensor) -> str:
        return self._keys.get(id(tensor), "")

    def _is_stored(self, tensor: Tensor) -> bool:
        return id(tensor) in self._keys and tensor.dtype == torch.float32

    def _is_learned(self, tensor: Tensor) -> bool:
        is_overwritten = tensor in self._overwritten or (
            tensor._base is not None and tensor._base in self._overwritten
        )
        return is_overwritten or self._standins.is_learned(tensor)

    def note(self, function: Any, name: str, args: Any, kwargs: Any, result: Any) -> None:
        """A call that has no traced operand."""
        operands = tensors_in([args, kwargs])
        if is_in_place(name) and any(map(self._is_learned, operands[1:])):
            written = operands[0]
            self._overwritten[written if written._base is None else written._base] = True
        elif any(self._is_learned(t) and not self._standins.is_learned(t) for t in operands):
            for output in tensors_in(result):
                self._overwritten[output] = True
        if not any(self._is_stored(tensor) or tensor in self._made for tensor in operands):
            return
        if is_in_place(name):
            if operands[0] in self._made:  # other views of the same memory may have changed too
                self._made.clear()
            return
        for at, output in enumerate(tensors_in(result)):
            if not any(output is operand for operand in operands):
                call = Call(function, name, args, kwargs, [], {}, torch.is_grad_enabled())
                self._made[output] = call, at

    def number(self, value: Any) -> float | None:
        """If it is the same fixed number everywhere."""
        if not isinstance(value, Tensor):
            return float(value) if isinstance(value, int | float) else None
        if self._is_stored(value) or value in self._made or self._is_learned(value):
            return None
        return None if value.is_meta else _only_value(value)

    def operand(self, tensor: Tensor, places: Tensor | None = None) -> Term:
        """The elements at `places`, or all, as a formula of stored tensors."""
        places = places_in(tensor) if places is None else places
        if self._is_stored(tensor):
            return leaf(Stored(self.key_of(tensor), tensor, places))
        is_learned = self._is_learned(tensor)
        try:
            if tensor in self._made:
                return self._as_formula(tensor, places)
        except Inexpressible:
            pass
        if is_learned:
            raise Inexpressible(
                "it takes a number from a trained parameter by more than elementwise arithmetic "
                "and views, which has no layer"
            )
        if tensor.is_meta:  # a plan needs no values
            return number(0.5)
        return _constant(tensor.detach().flatten()[places.to(tensor.device)].float())

    def _as_formula(self, tensor: Tensor, places: Tensor) -> Term:
        call, output = self._made[tensor]
        source, *others = tensors_in([call.args, call.kwargs])
        if call.name in CASTS and tensor.dtype == source.dtype:
            found = self.operand(source, places)
        elif call.name in MOVES and not (others and call.name not in ("view_as", "expand_as")):
            moved = call.applied(places_in)[output]
            found = self.operand(source, moved.flatten()[places])
        else:

            def broadcast(own: Operand) -> Term:
                every = places_in(own.tensor).expand(tensor.shape)
                return self.operand(own.tensor, every.flatten()[places])

            found = substituted(formula_of(call, tensor), broadcast)
        stops = call.name in STOPS or not call.had_gradient
        return Term("detach", (found,)) if stops and torch.is_grad_enabled() else found


def _only_value(tensor: Tensor) -> float | None:
    flat = tensor.detach().flatten()
    return float(flat[0]) if len(flat) and bool((flat == flat[0]).all()) else None


def _constant(values: Tensor) -> Term:
    """Stored only along the axes on which it varies."""
    value = _only_value(values)
    if value is not None and not math.isnan(value):
        return number(value)
    if not values.isfinite().all():
        raise Inexpressible("one of its constant tensors is not finite")
    least = values
    for axis in range(values.dim()):
        first = least.narrow(axis, 0, 1)
        least = first if bool((least == first).all()) else least
    least = least.contiguous()
    content = repr(least.shape).encode() + least.cpu().numpy().tobytes()
    key = CONSTANTS + hashlib.sha256(content).hexdigest()[:12]
    return leaf(Stored(key, least, places_in(least).expand(values.shape)))
