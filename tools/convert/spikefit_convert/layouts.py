"""The layers that bring a frame into the form that another needs: reshapes, permutes and slices."""

import math
from collections.abc import Sequence
from dataclasses import replace

from .formulas import elementwise, leaf
from .frames import Frames, Group, common_rows, cut_at_frame_axes
from .frames import aligned as aligned_factors
from .graph import Graph, Inexpressible, Node, Shape
from .origins import Factor, dense, merged

MOST_JOINED = 16
MOST_PERMUTED = 6


def _permuted(graph: Graph, node: Node, factors: Sequence[Factor], shape: Shape) -> Node:
    factors = merged(factors)
    if len(factors) > MOST_PERMUTED:
        raise Inexpressible(f"it reorders more than {MOST_PERMUTED} axes of a frame at once")
    lying = sorted(factors, key=lambda factor: -factor.stride)
    fields = {"view": [f.size for f in lying], "order": list(map(lying.index, factors))}
    fields["shape"] = list(shape)
    return graph.add(Node("permute", f"{node.name}.permute", shape, (graph.bare(node),), fields))


def arranged(graph: Graph, frames: Frames, groups: Sequence[Group]) -> Frames:
    """The same tensor as a frame that has an axis for each group. Data moves only if it must."""
    shape = tuple(map(frames.size, groups))
    if frames.lies_as(groups):
        return frames.of(graph.reshaped(frames.node, shape))
    factors = [frames.factors[at] for group in groups for at in group]
    return frames.placed(_permuted(graph, frames.node, factors, shape), groups)


def with_channels(graph: Graph, frames: Frames, channels: Group, positions: Group) -> Frames:
    """For a layer that does not mind whether the positions are one axis or two."""
    if frames.node.shape[0] == frames.size(channels) and frames.lies_as([channels, positions]):
        return frames
    return arranged(graph, frames, [channels, positions] if positions else [channels])


def in_order(graph: Graph, frames: Frames, *, flat: bool = False) -> Frames:
    """The same tensor as a frame that is its last axes, or those flattened."""
    axes = range(len(frames.leading), len(frames.shape))
    if frames.within(range(len(frames.leading))):
        raise Inexpressible("it needs the samples and steps ahead of the frame's axes")
    is_flat = flat or len(axes) not in (2, 3)
    groups = [frames.within(axes)] if is_flat else [frames.within([axis]) for axis in axes]
    return arranged(graph, frames, groups)


def spread(graph: Graph, frames: Frames) -> Frames:
    """Writes out the values that the tensor repeats, as after `expand`."""
    if not frames.repeats:
        return frames
    repeated = [at for at, factor in enumerate(frames.factors) if not factor.stride]
    own = frames.beside([])
    is_ahead = bool(own) and repeated[0] < min(own)
    groups = [repeated, own] if is_ahead else [own, repeated]
    source = arranged(graph, frames, [[], own] if is_ahead else [own, []]).node
    shape = tuple(map(frames.size, groups))
    node = elementwise(f"{frames.node.name}.expand", shape, leaf(source))
    return frames.placed(graph.add(node), groups)


def _slice(graph: Graph, node: Node, period: int, start: int, count: int) -> Node:
    """Keeps `count` of every `period` elements of a frame."""
    total = math.prod(node.shape)
    for size, unit, axis in dense(node.shape):
        if size * unit == period and start % unit == count % unit == 0:
            shape = (*node.shape[:axis], count // unit, *node.shape[axis + 1 :])
            fields = {"axis": axis, "start": start // unit, "stop": (start + count) // unit}
            return graph.add(Node("slice", f"{node.name}.slice", shape, (node,), fields))
    node = graph.reshaped(node, (total // period, period) if total > period else (total,))
    return _slice(graph, node, period, start, count)


def sliced(graph: Graph, frames: Frames, offset: int) -> Frames:
    """From factors that may reach only a part of the frame, starting at `offset`."""
    covered = 1
    for at in [*reversed(frames.beside([])), None]:
        total = math.prod(frames.node.shape)
        period = total if at is None else frames.factors[at].stride
        if period != covered:
            outer = [f.stride for f in frames.factors if f.in_frame and f.stride >= period]
            if offset % period + covered > period or any(n % period for n in [total, *outer]):
                raise Inexpressible(
                    f'it takes overlapping or uneven parts of the output of "{frames.node.name}"'
                )
            node = _slice(graph, frames.node, period, offset % period, covered)
            factors = (
                f._replace(stride=f.stride // period * covered) if f.stride in outer else f
                for f in frames.factors
            )
            frames = replace(frames, node=node, factors=tuple(factors))
            offset = offset // period * covered
        covered *= 1 if at is None else frames.factors[at].size
    return frames


def _joined(graph: Graph, nodes: list[Node], axis: int) -> Node:
    while len(nodes) > 1:
        group = tuple(nodes[:MOST_JOINED])
        shape = list(group[0].shape)
        shape[axis] = sum(node.shape[axis] for node in group)
        fields = {"axis": axis} if axis else {}
        node = Node("concat", f"{group[-1].name}.concat", tuple(shape), group, fields)
        nodes[:MOST_JOINED] = [graph.add(node)]
    return nodes[0]


def concatenated(graph: Graph, parts: list[Frames], axis: int) -> Frames:
    """Along an axis of the tensors that counts no rows. The first longest part sets the layout."""
    if any(part.has_rows_along([axis]) for part in parts):
        raise Inexpressible("it takes some samples or steps from one layer, and some from another")
    parts = list(map(cut_at_frame_axes, parts))
    length = sum(part.shape[axis] for part in parts)
    others = aligned_factors([part.without(part.within([axis])).factors for part in parts])
    if len({tuple(factor.counts_rows for factor in factors) for factors in others}) > 1:
        raise Inexpressible("it lines up one value's samples or steps with another's frame")
    # With the joined axis's factors last, the others have the same indices in every part.
    parts = [
        replace(part, factors=(*factors, *(part.factors[at] for at in part.within([axis]))))
        for part, factors in zip(parts, others, strict=True)
    ]
    lead = max(parts, key=lambda part: part.shape[axis])
    order, own = lead.beside([]), lead.within([axis])
    ahead = [at for at in order[: min(map(order.index, own), default=0)] if at not in own]
    behind = [at for at in order if at not in own and at not in ahead]
    by_axes = lead.by_frame_axes()
    is_an_axis = bool(own) and own in by_axes
    place = by_axes.index(own) if is_an_axis else int(bool(ahead))
    rest = [group for group in (by_axes if is_an_axis else [ahead, behind]) if group != own]
    rest = [group for group in rest if group or is_an_axis]
    nodes, rows = [], lead.rows
    for part in parts:
        groups = [*rest[:place], part.within([axis]), *rest[place:]]
        nodes.append(arranged(graph, part, groups).node)
        rows = common_rows(rows, part.rows)
    count = len(others[0])
    shape = (*lead.shape[:axis], length, *lead.shape[axis + 1 :])
    result = Frames(lead.node, rows, (*lead.factors[:count], Factor(length, 1, axis)), shape)
    result = result.placed(_joined(graph, nodes, place), [*rest[:place], [count], *rest[place:]])
    return replace(result, factors=tuple(sorted(result.factors, key=lambda factor: factor.axis)))
