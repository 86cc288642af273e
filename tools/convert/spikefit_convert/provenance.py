"""Where each element of a tensor comes from: which layer, step, sample and place in the frame.

A tensor's *origins* are an integer tensor of its shape. Whatever merely moves elements about (view,
permute, stack, indexing) is applied to the origins too, so no such operation needs a rule of its
own. They are read when arithmetic is done, and must then make up whole frames.

Most tensors are whole frames in order. Their origins are kept as one number for each frame, and are
spelled out only when a move reaches inside the frames.
"""

import math
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from .graph import Graph, Inexpressible, Node, Shape

CONSTANT = -1  # an origin is negative if its element does not come from the input
ELEMENT_BITS = 32
MOST_JOINED = 16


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
        return not self.is_maximum and math.isclose(self.scale * len(self.steps), 1)


@dataclass(frozen=True)
class Row:
    when: When
    sample: int


Rows = tuple[Row, ...]


@dataclass(frozen=True)
class Frames:
    """A tensor seen as a row of one layer's frames."""

    node: Node
    rows: tuple[Row, ...]
    leading: Shape  # the axes that count rows

    def of(self, node: Node) -> "Frames":
        return replace(self, node=node)


@dataclass(frozen=True)
class Whole:
    """The origins of a tensor that holds these frames, one after the other."""

    numbers: tuple[int, ...]
    size: int  # of a frame
    shape: Shape

    @property
    def frame(self) -> Shape:
        """The last axes, if some of them make up a frame."""
        ends = (self.shape[at:] for at in reversed(range(len(self.shape))))
        return next((end for end in ends if math.prod(end) == self.size), ())


Origins: TypeAlias = Whole | torch.Tensor


def constants(like: torch.Tensor) -> Whole:
    return Whole((CONSTANT,), like.numel(), tuple(like.shape))


def spelled_out(origins: Origins) -> torch.Tensor:
    if not isinstance(origins, Whole):
        return origins
    numbers = torch.tensor(origins.numbers, dtype=torch.int64, device="cpu")
    elements = torch.arange(origins.size, device="cpu")
    return ((numbers[:, None] << ELEMENT_BITS) + elements).reshape(origins.shape)


def _steps_of(rows: set[Row]) -> set[When]:
    return {row.when for row in rows} - {When()}


def common_rows(left: tuple[Row, ...], right: tuple[Row, ...]) -> tuple[Row, ...]:
    """The rows of two values that are joined. One that never changes goes with any step."""
    rows = []
    for a, b in zip(left, right, strict=True):
        if a.sample != b.sample:
            raise Inexpressible("it mixes samples")
        if len(_steps_of({a, b})) > 1:
            raise Inexpressible(
                "it joins values from different steps, or scaled ones; delays, recurrence and "
                "constant factors have no layer"
            )
        rows.append(b if a.when == When() else a)
    return tuple(rows)


class Ledger:
    """Numbers the frames of a trace."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._frames: dict[tuple[Node, Row], int] = {}
        self._listed: list[tuple[Node, Row]] = []

    def _number(self, node: Node, row: Row) -> int:
        if (node, row) not in self._frames:
            self._frames[node, row] = len(self._listed)
            self._listed.append((node, row))
        return self._frames[node, row]

    def origins(self, frames: Frames, shape: Shape) -> Whole:
        numbers = tuple(self._number(frames.node, row) for row in frames.rows)
        return Whole(numbers, math.prod(frames.node.shape), shape)

    def frames(self, origins: Origins, rank: int | None = None) -> Frames:
        """Adds the reshapes and concats that `origins` imply. `rank` is a frame's, if known."""
        dims = tuple(origins.shape)
        if 0 in dims or (min(origins.numbers) if isinstance(origins, Whole) else origins.min()) < 0:
            raise Inexpressible("some of its input is a constant")
        axes = self._leading_axes(origins)
        if rank is not None and len(dims) - rank < axes:
            raise Inexpressible("it works across samples or steps")
        axes = axes if rank is None else len(dims) - rank
        size = math.prod(dims[axes:])
        parts, rows = self._of_one_layer(origins, size) or self._split(
            spelled_out(origins).reshape(-1, size)
        )
        shape = dims[axes:] if len(dims) - axes == 3 else (size,)
        return Frames(self._joined(parts, shape), rows, dims[:axes])

    def _leading_axes(self, origins: Origins) -> int:
        """The fewest axes after which the sample no longer changes, nor the step."""
        if isinstance(origins, Whole) and len(origins.numbers) == 1 and origins.shape[:1] != (1,):
            return 0  # the only sample, with its axis squeezed away
        for axes in range(1, len(origins.shape)):
            if isinstance(origins, Whole):
                first = origins.numbers[: -(-math.prod(origins.shape[axes:]) // origins.size)]
            else:
                first = (origins[(0,) * axes] >> ELEMENT_BITS).unique_consecutive().tolist()
            rows = {self._listed[number][1] for number in first}
            if len({row.sample for row in rows}) == 1 and len(_steps_of(rows)) <= 1:
                return axes
        return len(origins.shape)

    def _of_one_layer(self, origins: Origins, size: int) -> tuple[list[Node], Rows] | None:
        if not isinstance(origins, Whole) or origins.size != size:
            return None
        nodes, rows = zip(*(self._listed[number] for number in origins.numbers), strict=True)
        return ([nodes[0]], rows) if len(set(nodes)) == 1 else None

    def _split(self, table: torch.Tensor) -> tuple[list[Node], tuple[Row, ...]]:
        """Each row must be the same layers' frames, whole and in order."""
        parts: list[Node] = []
        rows: tuple[Row, ...] = ()
        at = 0
        while at < table.shape[1]:
            found = [self._listed[first >> ELEMENT_BITS] for first in table[:, at].tolist()]
            node, own = found[0][0], tuple(row for _, row in found)
            size = math.prod(node.shape)
            whole = self.origins(Frames(node, own, ()), (len(own), size))
            if not torch.equal(table[:, at : at + size], spelled_out(whole)):
                raise Inexpressible(
                    f'the output of "{node.name}" was sliced, reordered, or mixed with other '
                    "steps; a frame can only be reshaped, or joined along its channels"
                )
            rows = common_rows(rows, own) if parts else own
            parts.append(node)
            at += size
        return parts, rows

    def _joined(self, parts: list[Node], shape: Shape) -> Node:
        graph = self._graph
        if len(parts) == 1:
            return graph.reshaped(parts[0], shape)
        sizes = [math.prod(part.shape) for part in parts]
        plane = shape[1:] if all(size % math.prod(shape[1:]) == 0 for size in sizes) else ()
        nodes = [
            graph.reshaped(part, (size // math.prod(plane), *plane))
            for part, size in zip(parts, sizes, strict=True)
        ]
        while len(nodes) > 1:
            group = tuple(nodes[:MOST_JOINED])
            joined = (sum(node.shape[0] for node in group), *plane)
            nodes[:MOST_JOINED] = [
                graph.add(Node("concat", f"{group[-1].name}.concat", joined, group))
            ]
        return graph.reshaped(nodes[0], shape)
