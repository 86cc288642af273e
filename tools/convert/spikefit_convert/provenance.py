"""Numbers the frames of a trace, and reads a tensor's origins as one layer's frames."""

import math
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from . import layouts
from .formulas import elementwise, leaf
from .frames import Frames, Row, When
from .graph import Graph, Inexpressible, Node, Shape
from .origins import (
    ELEMENT_BITS,
    FRAME,
    Origins,
    Strided,
    along_axes,
    compressed,
    factors_of,
    merged,
    spelled_out,
    tabulated,
)

__all__ = ["Frames", "Ledger", "Row", "When"]

MOST_PIECES = 64  # of a frame that is put together again


def _has_constants(origins: Origins) -> bool:
    return bool((min(origins.numbers) if isinstance(origins, Strided) else origins.min()) < 0)


def _changes_along(grid: Tensor, axis: int) -> bool:
    return bool((grid != grid.narrow(axis, 0, 1)).any())


def _even_runs(line: Tensor) -> list[int]:
    """Where a line of origins ceases to advance evenly."""
    values, starts = line.tolist(), [0]
    for at in range(1, len(values)):
        step, first = values[at] - values[at - 1], starts[-1]
        if step < 0 or (at > first + 1 and step != values[first + 1] - values[first]):
            starts.append(at)
    return starts[1:]


def _period(line: Tensor) -> int:
    """The shortest length after which a line of origins repeats its pattern, further on."""
    for length in range(2, len(line)):
        if len(line) % length == 0:
            rows = line.view(-1, length)
            if not _changes_along(rows - rows[:, :1], 0):
                return length
    return len(line)


def _line_along(origins: Tensor, axis: int) -> Tensor:
    return origins[(0,) * axis + (slice(None),) + (0,) * (origins.dim() - axis - 1)]


class Ledger:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._frames: dict[tuple[Node, Row], int] = {}
        self._listed: list[tuple[Node, Row]] = []

    def _number(self, node: Node, row: Row) -> int:
        if (node, row) not in self._frames:
            self._frames[node, row] = len(self._listed)
            self._listed.append((node, row))
        return self._frames[node, row]

    def origins(self, frames: Frames, shape: Shape) -> Strided:
        numbers = tuple(self._number(frames.node, row) for row in frames.rows)
        return Strided(numbers, 0, tabulated(frames.factors), shape)

    def read(self, origins: Origins, leading: int = 0) -> Frames:
        """Adds the slices and concats that `origins` imply. Repeated values stay unwritten.

        A repetition along the first `leading` axes is known to be one of whole frames.
        """
        if 0 in origins.shape or _has_constants(origins):
            raise Inexpressible("some of its input is a constant")
        if (
            not isinstance(origins, Strided)
            or len({self._listed[n][0] for n in origins.numbers}) > 1
        ):
            return self._pieced(spelled_out(origins), leading)
        factors = along_axes(origins.factors, origins.shape)
        if factors is None:
            return self.read(self.settled(origins), leading)
        rows = tuple(self._listed[number][1] for number in origins.numbers)
        frames = Frames(self._listed[origins.numbers[0]][0], rows, factors, origins.shape)
        frames = self._sorted_repeats(frames, origins.numbers, leading)
        return layouts.sliced(self._graph, frames, origins.offset)

    def plain(self, frames: Frames) -> Frames:
        """Makes a layer of the factor that the rows carry. A sum of steps becomes a mean."""
        whens = {row.when for row in frames.rows}
        if all(when.is_plain for when in whens) or any(when.is_maximum for when in whens):
            return frames
        factor, *others = (when.scale * max(len(when.steps), 1) for when in whens)
        if not all(math.isclose(factor, other) for other in others):
            raise Inexpressible(
                "its steps were scaled by different numbers; use one tensor of them"
            )
        node = frames.node
        if not math.isclose(factor, 1, rel_tol=1e-7):
            node = self._graph.add(
                elementwise(f"{node.name}.scale", node.shape, leaf(node) * factor)
            )
        rows = (
            Row(When(row.when.steps, 1 / max(len(row.when.steps), 1)), row.sample)
            for row in frames.rows
        )
        return replace(frames, node=node, rows=tuple(rows))

    def frames(self, origins: Origins) -> Frames:
        """A neuron's input. A membrane cannot be reshaped, so (un)flattening comes first."""
        frames = self.plain(layouts.spread(self._graph, self.read(origins)))
        axes = range(len(frames.leading), len(frames.shape))
        is_vector = len(frames.node.shape) == 1 and frames.node.type != "reduce"
        is_reshaped = len(axes) == 1 or (len(axes) == 3 and is_vector)
        is_free = frames.lies_as([frames.within(axes)])
        return self.in_order(frames) if is_reshaped and is_free else frames

    def in_order(self, frames: Frames) -> Frames:
        """The same tensor as a frame that is its last axes."""
        return layouts.in_order(self._graph, frames)

    def result(self, origins: Origins, may_scale: bool) -> Frames:
        """In order, and flat unless the tensor holds an image or tokens.

        Unless whoever takes the result `may_scale` it, a constant factor becomes a layer.
        """
        frames = self.read(origins)
        scales = {row.when.scale * max(len(row.when.steps), 1) for row in frames.rows}
        is_sum = all(row.when.scale == 1 for row in frames.rows)
        if len(scales) == 1 and not (is_sum or may_scale) and frames.node.type != "membrane":
            frames = self.plain(frames)
        frames = layouts.spread(self._graph, frames)
        axes = range(len(frames.leading), len(frames.shape))
        is_tokens = len(frames.node.shape) == 2 and 1 not in frames.shape[axes.start :]
        return layouts.in_order(self._graph, frames, flat=len(axes) == 2 and not is_tokens)

    def _sorted_repeats(self, frames: Frames, numbers: tuple[int, ...], leading: int) -> Frames:
        """A repetition is one of frames if it lies ahead of samples or steps, else one within."""
        factors = list(frames.factors)
        grid = frames.row_grid()
        table = torch.tensor(numbers, device="cpu")[grid]
        changing = [at for at in range(len(factors)) if _changes_along(table, at)]
        inside = (at for at, factor in enumerate(factors) if factor.in_frame)
        end = changing[-1] + 1 if changing else next(inside, 0)
        for at, factor in enumerate(factors):
            if not factor.in_frame:
                is_row = at < end or factor.axis < leading
                factors[at] = factor._replace(stride=FRAME if is_row else 0)
                grid = grid if is_row else grid.narrow(at, 0, 1)
        grid = grid.expand([factor.size if factor.counts_rows else 1 for factor in factors])
        rows = tuple(frames.rows[at] for at in grid.flatten().tolist())
        return replace(frames, rows=rows, factors=tuple(factors))

    def settled(self, origins: Origins) -> Origins:
        """After a reshape that cuts across reordered axes, those of a copy, as in PyTorch."""
        if (
            not isinstance(origins, Strided)
            or along_axes(origins.factors, origins.shape) is not None
        ):
            return origins
        factors = merged(origins.factors)
        frames = self.read(replace(origins, shape=tuple(factor.size for factor in factors)))
        frames = layouts.in_order(self._graph, layouts.spread(self._graph, frames), flat=True)
        copy = self.origins(frames, origins.shape)
        if along_axes(copy.factors, origins.shape) is None:
            raise Inexpressible("a reshape before it mixes samples or steps with the frame")
        return copy

    def _seams(self, origins: Tensor) -> tuple[int, list[int]]:
        """An axis, and the places along it at which irregular origins were put together."""
        lines = [_line_along(origins, axis) for axis in range(origins.dim())]
        for axis, line in enumerate(lines):
            nodes = [self._listed[number][0] for number in (line >> ELEMENT_BITS).tolist()]
            if seams := [at + 1 for at, (a, b) in enumerate(pairwise(nodes)) if a is not b]:
                return axis, seams
        for axis, line in enumerate(lines):
            if factors_of(line % FRAME) is None:
                return axis, _even_runs(line % FRAME)
        return 0, []

    def _pieced(self, origins: Tensor, leading: int) -> Frames:
        axis, seams = self._seams(origins)
        if len(seams) >= MOST_PIECES:  # perhaps a few, in each row of an image that was flattened
            period = _period(_line_along(origins, axis).contiguous())
            if period < origins.shape[axis]:
                rows = self._pieced(origins.unflatten(axis, (-1, period)), leading)
                return self.read(self.origins(rows, tuple(origins.shape)), leading)
        if not 0 < len(seams) < MOST_PIECES:
            node = self._listed[int(origins.flatten()[0]) >> ELEMENT_BITS][0]
            raise Inexpressible(
                f'the output of "{node.name}" was reordered irregularly; a frame can be reshaped, '
                "permuted, sliced and joined"
            )
        parts = [self.read(compressed(part), leading) for part in origins.tensor_split(seams, axis)]
        return self.joined(parts, axis)

    def joined(self, parts: list[Frames], axis: int) -> Frames:
        parts = [layouts.spread(self._graph, self.plain(part)) for part in parts]
        return layouts.concatenated(self._graph, parts, axis)
