"""A tensor seen as one layer's frames, at some steps of some samples, with its axes in any order.

Tokens [steps, samples, N, C] and heads [steps, samples, h, N, d] are both the frame [C, N] seen
through other strides. A layer that does not mind the order works on the frame as it lies.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import torch
from torch import Tensor

from .graph import Inexpressible, Node, Shape
from .origins import FRAME, Factor, Factors, dense, split

Group = list[int]  # some of a tensor's factors, by index, that make up one axis of a frame


@dataclass(frozen=True)
class When:
    """`scale` times the sum, or the maximum, over `steps`. With none: the same at every step."""

    steps: tuple[int, ...] = ()
    scale: float = 1.0
    is_maximum: bool = False

    @property
    def is_plain(self) -> bool:
        return len(self.steps) <= 1 and self.scale == 1

    @property
    def is_mean(self) -> bool:
        return not self.is_maximum and math.isclose(self.scale * len(self.steps), 1, rel_tol=1e-7)


@dataclass(frozen=True)
class Row:
    when: When
    sample: int


Rows = tuple[Row, ...]


@dataclass(frozen=True)
class Frames:
    """The factors within the frame reach each of its elements once."""

    node: Node
    rows: Rows  # as the factors that count rows list them
    factors: Factors
    shape: Shape

    def of(self, node: Node) -> "Frames":
        return replace(self, node=node)

    def scaled(self, factor: float) -> "Frames":
        rows = (Row(replace(r.when, scale=r.when.scale * factor), r.sample) for r in self.rows)
        return replace(self, rows=tuple(rows))

    @property
    def leading(self) -> Shape:
        """The axes up to the last that counts rows."""
        axes = [factor.axis + 1 for factor in self.factors if factor.counts_rows]
        return self.shape[: max(axes, default=int(self.shape[:1] == (1,)))]

    @property
    def repeats(self) -> bool:
        return any(not factor.stride for factor in self.factors)

    def within(self, axes: Iterable[int]) -> Group:
        """The frame's factors along these axes, in the tensor's order."""
        wanted = [axis % len(self.shape) for axis in axes]
        return [at for at, f in enumerate(self.factors) if f.in_frame and f.axis in wanted]

    def beside(self, group: Group) -> Group:
        """The frame's other factors, in the order in which they lie."""
        return self.as_they_lie(
            at for at, factor in enumerate(self.factors) if factor.in_frame and at not in group
        )

    def as_they_lie(self, group: Iterable[int]) -> Group:
        return sorted(group, key=lambda at: -self.factors[at].stride)

    def has_rows_along(self, axes: Iterable[int]) -> bool:
        wanted = [axis % len(self.shape) for axis in axes]
        return any(factor.counts_rows and factor.axis in wanted for factor in self.factors)

    def size(self, group: Group) -> int:
        return math.prod(self.factors[at].size for at in group)

    def lies_as(self, groups: Sequence[Group]) -> bool:
        return self.beside([]) == [at for group in groups for at in group]

    def placed(self, node: Node, groups: Sequence[Group]) -> "Frames":
        """The same tensor as the output of `node`, in whose frame the factors lie in this order."""
        order = [at for group in groups for at in group]
        strides = {at: self.size(order[n + 1 :]) for n, at in enumerate(order)}
        factors = tuple(
            factor if factor.counts_rows else factor._replace(stride=strides.get(at, 0))
            for at, factor in enumerate(self.factors)
        )
        return replace(self, node=node, factors=factors)

    def without(self, group: Group) -> "Frames":
        factors = tuple(factor for at, factor in enumerate(self.factors) if at not in group)
        return replace(self, factors=factors)

    def by_frame_axes(self) -> list[Group]:
        """The factors of each axis of the layer's frame, after `cut_at_frame_axes`."""
        shape = self.node.shape
        groups: list[Group] = [[] for _ in shape]
        for at in self.beside([]):
            stride = self.factors[at].stride
            groups[next(f.axis for f in dense(shape) if f.stride <= stride)].append(at)
        return groups

    def _frame_major(self) -> list[int]:
        return [at for at, f in enumerate(self.factors) if f.counts_rows] + self.beside([])

    def gathered(self, tensor: Tensor) -> Tensor:
        """The tensor's values as [rows, the frame's elements]."""
        apart = tensor.reshape([factor.size for factor in self.factors])
        return apart.permute(self._frame_major()).reshape(len(self.rows), -1)

    def scattered(self, rows: Tensor) -> Tensor:
        """The reverse, but flat."""
        order = self._frame_major()
        apart = rows.reshape([self.factors[at].size for at in order])
        return apart.permute(sorted(range(len(order)), key=order.__getitem__)).flatten()

    def row_grid(self) -> Tensor:
        """Each row's index, with an axis for every factor."""
        shape = [factor.size if factor.counts_rows else 1 for factor in self.factors]
        return torch.arange(len(self.rows), device="cpu").reshape(shape)


def whole(node: Node, rows: Rows, shape: Shape) -> Frames:
    """For a tensor whose last axes are the frame."""
    axes = len(shape) - len(node.shape)
    return Frames(node, rows, dense(shape[:axes], FRAME) + dense(node.shape, 1, axes), shape)


def grouped(order: Group, kind: Callable[[int], Hashable]) -> list[Group]:
    """Factors of one kind, as up to three axes. They keep their order if that allows it."""
    groups = [list(group) for _, group in groupby(order, kind)]
    if len(groups) > 3:
        groups = [[at for at in order if kind(at) == k] for k in dict.fromkeys(map(kind, order))]
    if len(groups) > 3:
        raise Inexpressible("it would need a frame of more than three axes")
    return groups or [[]]


def common_rows(left: Rows, right: Rows) -> Rows:
    """The rows of two values that are joined. One that never changes goes with any step."""
    rows = []
    for a, b in zip(left, right, strict=True):
        if a.sample != b.sample:
            raise Inexpressible("it mixes samples")
        if len({a.when, b.when} - {When()}) > 1:
            raise Inexpressible(
                "it joins values from different steps; a delay, or a value that is fed back from "
                "outside a neuron, has no layer"
            )
        rows.append(b if a.when == When() else a)
    return tuple(rows)


# ---- Several tensors on one grid -----------------------------------------------------------------


def _cuts(factors: Factors, axis: int) -> set[int]:
    sizes = [factor.size for factor in factors if factor.axis == axis]
    return {math.prod(sizes[at:]) for at in range(len(sizes))}


def _cut(factors: Factors, axis: int, cuts: list[int]) -> list[Factor]:
    """`cuts` rise from 1 to the axis's size. If the tensor lacks the axis, its strides are 0."""
    own = [factor for factor in factors if factor.axis == axis] or [Factor(cuts[-1], 0, axis)]
    found = []
    for inner, outer in pairwise(cuts):
        rest, factor = split(own.pop(), outer // inner)
        own += [rest] if rest.size > 1 else []
        found.append(factor)
    return found[::-1]


def aligned(operands: Sequence[Factors]) -> list[Factors]:
    """Cuts the factors of tensors that broadcast, so that they match one to one."""
    found: list[list[Factor]] = [[] for _ in operands]
    for axis in sorted({factor.axis for factors in operands for factor in factors}):
        cuts = sorted({1}.union(*(_cuts(factors, axis) for factors in operands)))
        if any(outer % inner for inner, outer in pairwise(cuts)):
            raise Inexpressible("its operands merge other axes into one, in ways that do not match")
        for own, factors in zip(found, operands, strict=True):
            own.extend(_cut(factors, axis, cuts))
    return list(map(tuple, found))


def cut_at_frame_axes(frames: Frames) -> Frames:
    """So that, where the sizes allow, no factor spans two axes of the layer's frame."""
    factors = frames.factors
    for edge in (factor.stride for factor in dense(frames.node.shape)):
        found: list[Factor] = []
        for factor in factors:
            spans = 0 < factor.stride < edge < factor.stride * factor.size
            is_even = spans and edge % factor.stride == factor.stride * factor.size % edge == 0
            found += split(factor, edge // factor.stride) if is_even else [factor]
        factors = tuple(found)
    return replace(frames, factors=factors)


def joint(operands: Sequence[Frames], shape: Shape) -> Frames:
    """The rows and factors of a result of aligned operands. It has yet to be `placed`."""
    grids = torch.broadcast_tensors(*(frames.row_grid() for frames in operands))
    rows: Rows = ()
    for frames, grid in zip(operands, grids, strict=True):
        own = tuple(frames.rows[at] for at in grid.flatten().tolist())
        rows = common_rows(rows, own) if rows else own
    factors = []
    for matched in zip(*(frames.factors for frames in operands), strict=True):
        factors.append(max(matched, key=lambda factor: factor.stride))
        if factors[-1].counts_rows and any(factor.in_frame for factor in matched):
            raise Inexpressible("it lines up one value's samples or steps with another's frame")
    return Frames(operands[0].node, rows, tuple(factors), shape)
