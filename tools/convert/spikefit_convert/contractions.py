"""Functions that sum over axes: reductions over time or within a frame, and products."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from .arithmetic import summed
from .frames import Frames, Group, Row, When, aligned, cut_at_frame_axes, grouped, joint
from .graph import Fields, Inexpressible, Node
from .layouts import arranged, spread, with_channels
from .sites import Site, require, rule

# ---- Reductions --------------------------------------------------------------------------------


def _reduction(site: Site, source: Frames, gone: Group, fields: Fields) -> Frames:
    groups = source.by_frame_axes()
    kept = [[at for at in group if at not in gone] for group in groups]
    is_whole = all(own in ([], group) for own, group in zip(kept[1:], groups[1:], strict=True))
    in_order = fields.get("ties") != "first" or gone == source.as_they_lie(gone)
    if not (is_whole and in_order and kept[0] == groups[0][: len(kept[0])]):
        order = source.beside([]) if in_order else source.beside(gone) + gone
        groups = grouped(order, gone.__contains__)
        kept = [[at for at in group if at not in gone] for group in groups]
    source = arranged(site.graph, source, groups)
    axes = [axis for axis, group in enumerate(groups) if kept[axis] != group]
    if not any(kept[1:]) and 0 not in axes:  # what is left is flat
        axes, kept, fields = list(range(1, len(groups))), kept[:1], fields | {"keepdim": False}
    fields = (
        fields | {"axes": axes} | ({"heads": source.size(kept[0])} if 0 in axes and kept[0] else {})
    )
    node = Node("reduce", site.name, tuple(map(source.size, kept)), (source.node,), fields)
    if fields["op"] == "mean" and axes == [1, 2] and len(kept) == 1:
        node.type, node.fields = "global_avg_pool", {}
    result = site.add(node, source.placed(node, kept), is_affine=fields["op"] != "max")
    return result.without(gone)


def _over_time(source: Frames, gone: Group, finish: Callable[[list[When]], When]) -> Frames:
    grid = source.row_grid().movedim(gone, list(range(-len(gone), 0)))
    rows = []
    for group in grid.reshape(-1, source.size(gone)).tolist():
        members = [source.rows[at] for at in group]
        require(len({row.sample for row in members}) == 1, "a reduction over samples")
        rows.append(Row(finish([row.when for row in members]), members[0].sample))
    return replace(source.without(gone), rows=tuple(rows))


def _maximum(whens: list[When]) -> When:
    require(all(when.is_plain and when.steps for when in whens), "this maximum over time")
    return replace(summed(whens), is_maximum=True)


def reduced(site: Site, input: Tensor, dim: Any, op: str, **fields: Any) -> Frames:
    """Within the frame first, and then over the steps."""
    dim = range(input.dim()) if dim in (None, (), []) else [dim] if isinstance(dim, int) else dim
    axes = {axis % input.dim() for axis in dim}
    source = site.look(input)
    if source.within(axes) or op == "max":
        source = site.ledger.plain(source)
    if source.within(axes) or source.repeats:
        source = cut_at_frame_axes(spread(site.graph, source))
        if source.within(axes):
            source = _reduction(site, source, source.within(axes), {"op": op} | fields)
    steps = [at for at, f in enumerate(source.factors) if f.counts_rows and f.axis in axes]
    if not steps:
        return source
    require(op != "max" or fields.get("ties") == "first", "amax over time; use max(dim)")
    result = _over_time(source, steps, _maximum if op == "max" else summed)
    return result.scaled(1 / source.size(steps)) if op == "mean" else result


@rule("sum")
def _sum(
    site: Site, input: Tensor, dim: Any = None, keepdim: bool = False, axis: Any = None
) -> Frames:
    return reduced(site, input, axis if dim is None else dim, "sum")


@rule("mean")
def _mean(
    site: Site, input: Tensor, dim: Any = None, keepdim: bool = False, axis: Any = None
) -> Frames:
    return reduced(site, input, axis if dim is None else dim, "mean")


@rule("amax")
def _amax(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Frames:
    return reduced(site, input, dim, "max")


@rule("max")
def _max(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Frames:
    return reduced(site, input, dim, "max", ties="first")


# ---- Products ----------------------------------------------------------------------------------


def _holds_positions(node: Node, axis: int) -> bool:
    """Whether a matrix's rows (0) or columns (1) count tokens. Only a product can change that."""
    while node.type != "matmul":
        if node.tensors.get("weight") is not None or not node.inputs:
            return bool(axis)
        node = node.inputs[0]
    return _holds_positions(node.inputs[axis], axis ^ node.fields["transpose"][axis])


def _matrix(
    site: Site, frames: Frames, heads: Group, rows: Group, columns: Group
) -> tuple[Node, bool]:
    """The layer that holds it for each head, and whether that is its transpose."""
    is_transposed = not frames.lies_as([heads, rows, columns])
    if is_transposed and not frames.lies_as([heads, columns, rows]):
        is_transposed = frames.beside([])[-1] in rows
    rows, columns = (columns, rows) if is_transposed else (rows, columns)
    return with_channels(site.graph, frames, heads + rows, columns).node, is_transposed


def _labelled(site: Site, tensor: Tensor, labels: Sequence[int]) -> tuple[Frames, float]:
    """With its factors on the product's axes, and without the constant factor that it carried."""
    require(site.is_traced(tensor), "a product with a stored matrix, other than by `linear`")
    frames = site.look(tensor)
    scale = frames.rows[0].when.scale
    if any(row.when.scale != scale for row in frames.rows):
        frames = site.ledger.plain(frames)
        scale = frames.rows[0].when.scale
    rows = (Row(replace(r.when, scale=r.when.scale / scale), r.sample) for r in frames.rows)
    frames = spread(site.graph, replace(frames, rows=tuple(rows)))
    factors = [factor._replace(axis=labels[factor.axis]) for factor in frames.factors]
    ordered = sorted(range(len(factors)), key=lambda at: factors[at].axis)
    grid = frames.row_grid().permute(ordered).flatten().tolist()
    factors = [factors[at] for at in ordered]
    return replace(
        frames, rows=tuple(frames.rows[at] for at in grid), factors=tuple(factors)
    ), scale


def _product(
    site: Site, tensors: Sequence[Tensor], labels: Sequence[Sequence[int]], kept: int
) -> Frames:
    """As `einsum`: the result's axes are the labels below `kept`, and the others are summed."""
    (a, a_scale), (b, b_scale) = map(_labelled, [site] * 2, tensors, labels)
    a, b = (
        replace(f, factors=own)
        for f, own in zip((a, b), aligned([a.factors, b.factors]), strict=True)
    )
    result = joint([a, b], tuple(site.result.shape))
    inner = [at for at, factor in enumerate(result.factors) if factor.axis >= kept]
    if any(not (a.factors[at].in_frame and b.factors[at].in_frame) for at in inner):
        raise Inexpressible("a product can only sum over an axis that both frames have")
    heads = [at for at in a.beside(inner) if b.factors[at].in_frame]
    rows, columns, inner = a.beside(heads + inner), b.beside(heads + inner), a.as_they_lie(inner)
    left, right = _matrix(site, a, heads, rows, inner), _matrix(site, b, heads, inner, columns)
    # Channels come first in a frame, so tokens by channels is computed as its transpose.
    if _holds_positions(left[0], left[1]) and not _holds_positions(right[0], not right[1]):
        left, right = (right[0], not right[1]), (left[0], not left[1])
        rows, columns = columns, rows
    shape = (result.size(heads + rows), result.size(columns))
    fields = {"heads": result.size(heads), "transpose": [left[1], right[1]]}
    node = Node("matmul", site.name, shape, (left[0], right[0]), fields)
    result = site.add(node, result.placed(node, [heads + rows, columns])).without(inner)
    return result if math.isclose(a_scale * b_scale, 1) else result.scaled(a_scale * b_scale)


@rule("matmul", "__matmul__", "bmm")
def _matmul(site: Site, input: Tensor, other: Tensor) -> Frames:
    require(min(input.dim(), other.dim()) >= 2, "a product with a vector")
    rank = site.result.dim()
    left = [*range(rank - input.dim(), rank - 1), rank]
    right = [*range(rank - other.dim(), rank - 2), rank, rank - 1]
    return _product(site, [input, other], [left, right], rank)


@rule("einsum")
def _einsum(site: Site, equation: str, *operands: Any) -> Frames:
    tensors = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    require(len(tensors) == 2, f"an einsum of {len(tensors)} operands; write it as several of two")
    inputs, arrow, output = equation.replace(" ", "").partition("->")

    def letters(word: str, rank: int) -> list[str]:
        before, _, after = word.partition("...")
        unnamed = rank - len(before) - len(after)
        return [*before, *map(str, range(-unnamed, 0)), *after]

    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    words = [letters(w, tensor.dim()) for w, tensor in zip(inputs.split(","), tensors, strict=True)]
    require(all(len(set(word)) == len(word) for word in words), "a diagonal")
    order = list(dict.fromkeys([*letters(output, site.result.dim()), *words[0], *words[1]]))
    return _product(site, tensors, [list(map(order.index, w)) for w in words], site.result.dim())
