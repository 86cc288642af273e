"""Follows the functions that only move elements about, by applying them to the origins."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .graph import Shape
from .origins import (
    CONSTANT,
    ELEMENT_BITS,
    FRAME,
    Factors,
    Origins,
    Strided,
    along_axes,
    compressed,
    constants,
    dense,
    places_of,
    reshaped,
    spelled_out,
)
from .values import is_in_place, map_tensors, tensors_in

RESHAPES = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("squeeze_", "unsqueeze_", "contiguous", "clone"),
}
VIEWS = {
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "T", "mT"),
    *("expand", "expand_as", "broadcast_to", "unbind", "split", "split_with_sizes", "tensor_split"),
    *("chunk", "select", "narrow", "__getitem__"),
}
JOINS = {"cat", "concat", "concatenate"}
COPIES = JOINS | {"flip", "repeat", "repeat_interleave", "tile", "stack", "__setitem__", "copy_"}
SHUFFLES = {"roll", "index_select", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"}
MOVES = RESHAPES | VIEWS | COPIES | SHUFFLES


@dataclass(frozen=True)
class Inner:
    """The last axes of a tensor, if they stay within one frame and the others never enter it."""

    shape: Shape
    offset: int
    factors: Factors


def _taken_apart(origins: Origins) -> tuple[tuple[int, ...], Inner] | None:
    """The frame at each place of the leading axes, and what is taken from every one."""
    if not isinstance(origins, Strided):
        return None
    factors = along_axes(origins.factors, origins.shape) or ()
    first = next((factor.axis for factor in factors if factor.in_frame), None)
    if first is None or any(factor.counts_rows and factor.axis >= first for factor in factors):
        return None
    rows = places_of(0, (factor for factor in factors if factor.axis < first)) >> ELEMENT_BITS
    inner = tuple(factor._replace(axis=0) for factor in factors if factor.axis >= first)
    numbers = tuple(origins.numbers[row] for row in rows.tolist())
    return numbers, Inner(origins.shape[first:], origins.offset, inner)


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
        source = tensors_in([self.args, self.kwargs])[0]
        if self.name in RESHAPES:
            return [reshaped(self.origins(source), tuple(self.outputs[0].shape))]
        found = self._as_views(source) if self.name in VIEWS else None
        found = found or (None if self.name in SHUFFLES else self._in_miniature())
        return found or list(map(compressed, self.applied(lambda t: spelled_out(self.origins(t)))))

    def applied(self, stand_in: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """The same call on other tensors. Indices stay as they are."""

        def swapped(tensor: Tensor) -> Tensor:
            is_data = tensor.is_floating_point() or id(tensor) in self.before
            return stand_in(tensor) if is_data else tensor.cpu()

        args, kwargs = map_tensors(swapped, (list(self.args), self.kwargs))
        if self.name == "__setitem__" and not isinstance(args[2], Tensor):
            args[2] = CONSTANT
        if is_in_place(self.name):
            args[0] = args[0].clone()  # other tensors' origins may be views of these
        result = self.function(*args, **kwargs)
        return tensors_in(args[0] if self.name == "__setitem__" else result)

    def _as_views(self, source: Tensor) -> list[Origins] | None:
        """PyTorch works out the strides of a view, on a tensor without data."""
        origins = self.origins(source)
        operands = tensors_in([self.args, self.kwargs])
        if not isinstance(origins, Strided) or (len(operands) > 1 and self.name != "expand_as"):
            return None
        base = torch.empty(source.shape, device="meta")
        found: list[Origins] = []
        for view in self.applied(lambda tensor: base if tensor is source else tensor):
            moved = origins.viewed(view) if view is base or view._base is base else None
            if moved is None:
                return None
            found.append(moved)
        return found

    def _in_miniature(self) -> list[Origins] | None:
        """Tries the move on frames that are cut down to two elements along each axis.

        If those come out whole and in order, and the real ones with their shape, it has only moved
        whole frames, and no tensor of an activation's size was needed to find that out.
        """
        known = {key: _taken_apart(origins) for key, origins in self.before.items()}
        inner, *others = {parts and parts[1] for parts in known.values()}
        if others or not inner or (self.name == "__setitem__" and not tensors_in(self.args[2])):
            return None
        small = tuple(min(size, 2) for size in inner.shape)

        def leading(tensor: Tensor) -> Shape:
            if tensor.shape[-len(small) :] != inner.shape:
                raise ValueError
            return tuple(tensor.shape[: -len(small)])

        def frames(numbers: tuple[int, ...], like: Tensor) -> Tensor:
            factors = dense(leading(like), FRAME) + dense(small)
            return spelled_out(Strided(numbers, 0, factors, leading(like) + small))

        def shrunk(tensor: Tensor) -> Tensor:
            parts = known.get(id(tensor))
            return frames(parts[0] if parts else (CONSTANT,) * math.prod(leading(tensor)), tensor)

        found: list[Origins] = []
        try:
            for moved, real in zip(self.applied(shrunk), self.outputs, strict=True):
                firsts = moved.reshape(-1, math.prod(small))[:, 0]
                numbers = tuple((firsts >> ELEMENT_BITS).tolist())
                if not numbers or not torch.equal(moved, frames(numbers, real)):
                    return None
                factors = dense(leading(real), FRAME) + inner.factors
                found.append(Strided(numbers, inner.offset, factors, tuple(real.shape)))
        except (RuntimeError, IndexError, ValueError):
            return None
        return found
