"""Where each element of a tensor comes from: which numbered frame, and which place in it.

A tensor's *origins* are an integer tensor of its shape. Whatever merely moves elements about (view,
permute, stack, indexing) is applied to the origins too, so no such operation needs a rule of its
own. Nearly all origins are regular, and are kept as a few strides, which takes no memory.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .graph import Shape

CONSTANT = -1  # the number of a frame that does not come from the input
ELEMENT_BITS = 32
FRAME = 1 << ELEMENT_BITS  # a stride that is a multiple of this goes from frame to frame


class Factor(NamedTuple):
    """An axis of a tensor, or a part of one, along which the origins advance evenly.

    An axis of merged steps and samples has one factor, and one of merged samples and heads has two.
    """

    size: int
    stride: int  # within the frame; 0 if it repeats a value
    axis: int = 0

    @property
    def counts_rows(self) -> bool:
        return self.stride >= FRAME

    @property
    def in_frame(self) -> bool:
        return 0 < self.stride < FRAME


Factors = tuple[Factor, ...]


def dense(shape: Shape, unit: int = 1, first_axis: int = 0) -> Factors:
    """Those of a contiguous tensor."""
    return tuple(
        Factor(size, unit * math.prod(shape[at + 1 :]), first_axis + at)
        for at, size in enumerate(shape)
        if size > 1
    )


def merged(factors: Iterable[Factor]) -> Factors:
    """The fewest that reach the same elements in the same order, whatever their axes."""
    found: list[Factor] = []
    for size, stride, _ in factors:
        if found and found[-1].stride == size * stride:
            found[-1] = Factor(found[-1].size * size, stride)
        elif size > 1:
            found.append(Factor(size, stride))
    return tuple(found)


def split(factor: Factor, inner: int) -> Factors:
    size, stride, axis = factor
    return Factor(size // inner, stride * inner, axis), Factor(inner, stride, axis)


def along_axes(factors: Iterable[Factor], shape: Shape) -> Factors | None:
    """Cut where the axes of `shape` meet. None if that falls unevenly within a factor."""
    left, found = list(merged(factors)), []
    if 0 in shape:
        return ()
    for axis in reversed(range(len(shape))):
        rest = shape[axis]
        while rest > 1:
            factor = left.pop()
            if rest % factor.size:
                if factor.size % rest:
                    return None
                outer, factor = split(factor, rest)
                left.append(outer)
            found.append(factor._replace(axis=axis))
            rest //= factor.size
    return tuple(reversed(found))


def factors_of(places: Tensor) -> Factors | None:
    """Those that give these integers from the first, if any do."""
    flat, found = places.reshape(-1), []
    while len(flat) > 1:
        stride = int(flat[1] - flat[0])
        jumps = (flat.diff() != stride).nonzero()
        size = int(jumps[0]) + 1 if len(jumps) else len(flat)
        if stride < 0 or len(flat) % size or ((jumps + 1) % size).any():
            return None
        found.append(Factor(size, stride))
        flat = flat[::size]
    return tuple(reversed(found))


def places_of(offset: int, factors: Iterable[Factor]) -> Tensor:
    """The reverse of `factors_of`, as a flat tensor."""
    places = torch.full((1,), offset, dtype=torch.int64, device="cpu")
    for size, stride, _ in factors:
        places = (places[:, None] + stride * torch.arange(size, device="cpu")).flatten()
    return places


def tabulated(factors: Sequence[Factor]) -> Factors:
    """With the strides from frame to frame that suit a list of the frames in their order here."""
    found, stride = [], FRAME
    for factor in reversed(factors):
        found.append(factor._replace(stride=stride) if factor.counts_rows else factor)
        stride *= factor.size if factor.counts_rows else 1
    return tuple(reversed(found))


@dataclass(frozen=True)
class Strided:
    """Regular origins. A reshape changes nothing but `shape`."""

    numbers: tuple[int, ...]  # of the frames, as the factors that count rows list them
    offset: int  # within each frame
    factors: Factors
    shape: Shape

    def viewed(self, view: Tensor) -> "Strided | None":
        """Those of `view`, which PyTorch has made of a contiguous tensor of this shape."""
        own = along_axes(self.factors, self.shape)
        if own is None or not view.numel():
            return None
        strides = {factor.stride: factor.axis for factor in dense(self.shape)}
        offset, factors = self.offset, []
        for stride, axis in strides.items():
            start = view.storage_offset() // stride % self.shape[axis]
            for factor in reversed([factor for factor in own if factor.axis == axis]):
                start, index = divmod(start, factor.size)
                offset += index * factor.stride
        for size, stride in zip(view.shape, view.stride(), strict=True):
            if size == 1 or stride == 0:
                factors.append(Factor(size, 0))
                continue
            unit = next(unit for unit in strides if unit <= stride)
            axis, step = strides[unit], stride // unit
            outer, *inner = (factor for factor in own if factor.axis == axis)
            block = math.prod(factor.size for factor in inner)
            if stride % unit or (inner and step > 1):
                return None
            if size % block or view.storage_offset() // unit % block:
                return None
            factors += [Factor(size // block, outer.stride * step), *inner]
        rows = places_of(offset, (factor for factor in factors if factor.counts_rows))
        numbers = tuple(self.numbers[at] for at in (rows >> ELEMENT_BITS).tolist())
        return Strided(numbers, offset % FRAME, tabulated(factors), tuple(view.shape))


Origins: TypeAlias = Strided | Tensor


def constants(like: Tensor) -> Strided:
    return Strided((CONSTANT,), 0, (Factor(like.numel(), 0),), tuple(like.shape))


def reshaped(origins: Origins, shape: Shape) -> Origins:
    return replace(origins, shape=shape) if isinstance(origins, Strided) else origins.reshape(shape)


def spelled_out(origins: Origins) -> Tensor:
    if not isinstance(origins, Strided):
        return origins
    places = places_of(origins.offset, origins.factors)
    numbers = torch.tensor(origins.numbers, dtype=torch.int64, device="cpu")
    return (numbers[places >> ELEMENT_BITS] * FRAME + places % FRAME).view(origins.shape)


def compressed(origins: Origins) -> Origins:
    """As strides, if they are regular."""
    if isinstance(origins, Strided) or not origins.numel() or origins.min() < 0:
        return origins
    places = origins % FRAME
    factors = factors_of(places)
    if factors is None:
        return origins
    numbers = (origins >> ELEMENT_BITS).reshape([factor.size for factor in factors])
    table = numbers[tuple(slice(1 if factor.stride else None) for factor in factors)]
    if (numbers != table).any():
        return origins
    factors = tabulated([factor._replace(stride=factor.stride or FRAME) for factor in factors])
    first = int(places.flatten()[0])
    return Strided(tuple(table.flatten().tolist()), first, factors, tuple(origins.shape))
