"""Dropout of every kind. What a mask varies along says which kind it is."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .draws import Draw
from .frames import Frames
from .graph import Fields, Inexpressible, Node
from .layouts import with_channels
from .sites import Site, require, rule

DROPOUTS = {"dropout", "dropout1d", "dropout2d"}


def _masks_per_sample(site: Site, source: Frames, axes: set[int]) -> int:
    grid = source.row_grid()
    varies = [at for at, factor in enumerate(source.factors) if factor.axis in axes]
    count = source.size([at for at in varies if source.factors[at].counts_rows])
    masks = grid.movedim(varies, list(range(len(varies)))).reshape(count, -1).tolist()
    if any(len({source.rows[at].sample for at in rows}) > 1 for rows in masks):
        raise Inexpressible(
            "one mask serves several samples; is the first axis of its input that of the steps?"
        )
    return count // site.samples


def dropped(
    site: Site, input: Tensor, p: float, axes: Iterable[int], is_new: bool = True
) -> Frames:
    """With a mask that varies along `axes`. The layer's `calls` count each call's new masks."""
    source, axes = site.read(input), set(axes)
    varying = source.as_they_lie(source.within(axes))
    fields: Fields = {"p": p}
    if source.beside(varying):
        fields["over"] = "channel" if varying else "sample"
    if fields.get("over") == "channel":
        source = with_channels(site.graph, source, varying, source.beside(varying))
    masks = _masks_per_sample(site, source, axes) if is_new else 0
    node = Node("dropout", site.name, source.node.shape, (source.node,), fields)
    result = site.add(node, source, is_affine=True)
    steps = result.node.calls.pop()
    result.node.calls += [masks] + [0] * (steps > masks)  # a 0 says that a mask serves again
    return result


def masked(
    site: Site, input: Tensor, mask: Tensor, draw: Draw, uses: dict[object, object]
) -> Frames:
    """A product with a mask that the module drew itself."""
    require(input.shape == site.result.shape and bool(draw.keep), "this random mask")
    keep = draw.keep or 1.0
    axes = [input.dim() - mask.dim() + at for at, size in enumerate(mask.shape) if size > 1]
    site.accounted.add(id(mask))
    result = dropped(site, input, float(f"{1 - keep:.7g}"), axes, draw.identity not in uses)
    if uses.setdefault(draw.identity, result.node) is not result.node:
        raise Inexpressible("one random mask is applied to two values; each layer draws its own")
    site.made = None  # the factor below is not the layer's, and without it the tap would be wrong
    is_unscaled = torch.tensor(keep * draw.scale) == 1
    return result if is_unscaled else result.scaled(keep * draw.scale)


@rule(*DROPOUTS)
def _dropout(
    site: Site, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Frames:
    if not training or p == 0:
        return site.look(input)
    rank = {"dropout": input.dim(), "dropout1d": input.dim() - 1, "dropout2d": 2}[site.call.name]
    return dropped(site, input, p, range(rank))
