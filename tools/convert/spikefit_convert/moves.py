"""Follows the functions that only move elements about, by applying them to the origins."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .provenance import CONSTANT, ELEMENT_BITS, Origins, Whole, constants, spelled_out
from .values import is_in_place, map_tensors, tensors_in

RESHAPES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("squeeze_", "unsqueeze_", "contiguous", "clone"),
}
MOVES = RESHAPES | {
    *("permute", "transpose", "swapaxes", "movedim", "t", "T", "flip", "expand", "expand_as"),
    *("repeat", "repeat_interleave", "tile", "stack", "cat", "concat", "concatenate", "unbind"),
    *("split", "chunk", "select", "narrow", "__getitem__", "__setitem__", "copy_"),
}


@dataclass
class Call:
    function: Callable[..., Any]
    name: str
    args: Any
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    before: dict[int, Any]  # the traced operands' origins, by id
    had_gradient: bool

    def origins(self, tensor: Tensor) -> Origins:
        return self.before[id(tensor)] if id(tensor) in self.before else constants(tensor)

    def moved(self) -> list[Origins]:
        if self.name in RESHAPES:
            source, shape = self.origins(self.args[0]), tuple(self.outputs[0].shape)
            if isinstance(source, Whole):
                return [replace(source, shape=shape)]
            return [source.reshape(shape)]
        return self._in_miniature() or self._applied(lambda t: spelled_out(self.origins(t)))

    def _applied(self, origins: Callable[[Tensor], Tensor]) -> list[Any]:
        args, kwargs = map_tensors(
            lambda tensor: origins(tensor) if tensor.is_floating_point() else tensor.cpu(),
            (list(self.args), self.kwargs),
        )
        if self.name == "__setitem__" and not isinstance(args[2], Tensor):
            args[2] = CONSTANT
        if is_in_place(self.name):
            args[0] = args[0].clone()  # other tensors' origins may be views of these
        result = self.function(*args, **kwargs)
        return tensors_in(args[0] if self.name == "__setitem__" else result)

    def _in_miniature(self) -> list[Origins] | None:
        """Tries the move on frames that are cut down to two elements along each axis.

        If those come out whole and in order, and the real ones with their shape, it has only moved
        whole frames, and no tensor of an activation's size was needed to find that out.
        """
        frames = {what.frame if isinstance(what, Whole) else () for what in self.before.values()}
        frame = frames.pop()
        if frames or not frame or (self.name == "__setitem__" and not tensors_in(self.args[2])):
            return None
        small = tuple(min(size, 2) for size in frame)
        count = math.prod(small)

        def leading(tensor: Tensor) -> tuple[int, ...]:
            if tensor.shape[-len(frame) :] != frame:
                raise ValueError
            return tuple(tensor.shape[: -len(frame)])

        def shrunk(tensor: Tensor) -> Tensor:
            known = self.before.get(id(tensor))
            numbers = known.numbers if known else (CONSTANT,) * math.prod(leading(tensor))
            return spelled_out(Whole(numbers, count, leading(tensor) + small))

        found: list[Origins] = []
        try:
            for moved, real in zip(self._applied(shrunk), self.outputs, strict=True):
                numbers = tuple((moved.reshape(-1, count)[:, 0] >> ELEMENT_BITS).tolist())
                whole = spelled_out(Whole(numbers, count, leading(real) + small))
                if not torch.equal(moved, whole):
                    return None
                found.append(Whole(numbers, math.prod(frame), tuple(real.shape)))
        except (RuntimeError, IndexError, ValueError):
            return None
        return found
