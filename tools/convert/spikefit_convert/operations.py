"""PyTorch's layers with weights, its norms and its windows."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from .contractions import reduced
from .frames import Frames
from .graph import Fields, Inexpressible, Node, Shape
from .layouts import arranged, with_channels
from .origins import Factor, dense
from .sites import Site, require, rule

NONLINEAR = {"max_pool1d", "max_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d"}


def _each(value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * (rank // len(values))


def _sizes(rank: int, **given: tuple[Any, Any]) -> Fields:
    """Of each (value, default): one number if that will do, and nothing for the default."""
    lists = {key: _each(value, rank) for key, (value, default) in given.items()}
    short = {key: own[0] if own[0] == own[-1] else own for key, own in lists.items()}
    return {key: value for key, value in short.items() if value != given[key][1]}


def _rank(site: Site) -> int:
    """Of a function whose name ends in "1d" or "2d"."""
    return 1 if "1d" in site.call.name else 2


def _require_within_frames(source: Frames, axes: range) -> None:
    if source.has_rows_along(axes):
        raise Inexpressible("it works across samples or steps")


def _image(site: Site, input: Tensor, rank: int, *, mixes_channels: bool = False) -> Frames:
    """As a frame whose positions are the last `rank` axes."""
    source = site.read(input, input.dim() - rank - 1)
    _require_within_frames(source, range(-rank - mixes_channels, 0))
    positions = [source.within([axis]) for axis in range(-rank, 0)]
    channels = source.within(range(input.dim() - rank))
    if mixes_channels and channels != source.within([-rank - 1]):
        raise Inexpressible("it takes parts of one frame as separate samples")
    return arranged(site.graph, source, [channels, *positions])


def _resizing(site: Site, source: Frames, node: Node, end: Shape) -> Frames:
    """Adds a layer that gives the tensor's last axes new sizes. The axes before them stay."""
    first = len(source.shape) - len(end)
    before, after = math.prod(source.shape[first:]), math.prod(end)
    factors = tuple(
        factor._replace(stride=factor.stride // before * after) if factor.in_frame else factor
        for factor in source.factors
        if factor.axis < first
    )
    node.inputs = (source.node,)
    node.shape = (*source.node.shape[: -len(end)], *end)
    result = replace(
        source, factors=factors + dense(end, 1, first), shape=source.shape[:first] + end
    )
    return site.add(node, result, is_affine=node.type not in NONLINEAR)


def _window(site: Site, kind: str, source: Frames, fields: Fields) -> Frames:
    end = tuple(site.result.shape[1 - len(source.node.shape) :])
    return _resizing(site, source, Node(kind, site.name, (), fields=fields), end)


def _padded(site: Site, source: Frames, sides: list[int], name: str) -> Frames:
    """`sides` are as `F.pad` takes them. A signal is padded as an image of one row."""
    shape = source.node.shape
    if len(shape) == 2:
        source = source.of(site.graph.reshaped(source.node, (shape[0], 1, shape[1])))
    end = (shape[1] + sum(sides[2:]), shape[-1] + sum(sides[:2]))[3 - len(shape) :]
    node = Node("zero_pad2d", name, (), fields={"padding": [*sides, 0, 0][:4]})
    result = _resizing(site, source, node, end)
    return result.of(site.graph.reshaped(result.node, (shape[0], *end)))


# ---- Layers with weights -----------------------------------------------------------------------


def _filtered(site: Site, source: Frames, fields: Fields, groups: int, **tensors: Any) -> Frames:
    rank = _rank(site)
    end = tuple(site.result.shape[-rank - 1 :])
    size = _sizes(rank, kernel_size=(tensors["weight"].shape[2:], None))
    fields = {"out_channels": end[0]} | size | fields | ({"groups": groups} if groups != 1 else {})
    fields["bias"] = tensors["bias"] is not None
    node = site.owning(Node(site.call.name, site.name, (), fields=fields), **tensors)
    return _resizing(site, source, node, end)


@rule("conv1d", "conv2d")
def _conv(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Frames:
    rank = _rank(site)
    source = _image(site, input, rank, mixes_channels=True)
    if padding == "same":
        gaps = zip(_each(dilation, rank), weight.shape[2:], strict=True)
        spans = [gap * (size - 1) for gap, size in gaps]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            sides = [side for span in reversed(spans) for side in (0, span % 2)]
            source = _padded(site, source, sides, f"{site.name}.pad")
    padding = 0 if padding == "valid" else padding
    sizes = _sizes(rank, stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1))
    return _filtered(site, source, sizes, groups, weight=weight, bias=bias)


@rule("conv_transpose2d")
def _transposed(
    site: Site,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Frames:
    sizes = _sizes(2, stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1))
    sizes |= _sizes(2, output_padding=(output_padding, 0))
    source = _image(site, input, 2, mixes_channels=True)
    return _filtered(site, source, sizes, groups, weight=weight, bias=bias)


@rule("linear")
def _linear(site: Site, input: Tensor, weight: Tensor, bias: Any = None) -> Frames:
    source = site.read(input, input.dim() - 1)
    _require_within_frames(source, range(-1, 0))
    channels = source.within([-1])
    positions = source.beside(channels)
    if positions:
        source = with_channels(site.graph, source, channels, positions)
    else:
        source = arranged(site.graph, source, [channels])
    fields = {"out_features": weight.shape[0], "bias": bias is not None}
    fields |= {"per_position": True} if len(source.node.shape) == 3 else {}
    shape = (weight.shape[0], *source.node.shape[1:])
    node = site.owning(
        Node("linear", site.name, shape, (source.node,), fields), weight=weight, bias=bias
    )
    features = [Factor(shape[0], source.size(positions), input.dim() - 1)] * (shape[0] > 1)
    result = replace(source, factors=(*source.without(channels).factors, *features))
    return site.add(node, result, is_affine=True)


# ---- Norms -------------------------------------------------------------------------------------


def _by_channel(site: Site, input: Tensor) -> Frames:
    source = site.read(input, 1)
    _require_within_frames(source, range(1, 2))
    channels = source.within([1])
    return with_channels(site.graph, source, channels, source.beside(channels))


def _normed(site: Site, source: Frames, fields: Fields, **tensors: Any) -> Frames:
    node = Node(site.call.name, site.name, source.node.shape, (source.node,), fields)
    return site.add(site.owning(node, **tensors), source)


@rule("batch_norm")
def _batch_norm(
    site: Site,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Frames:
    require(weight is not None and bias is not None, "a norm without affine parameters")
    require(running_mean is not None, "a norm without running statistics")
    source = _by_channel(site, input)
    samples = sorted(row.sample for row in source.rows)
    every = sorted([*range(site.samples)] * (len(samples) // site.samples))
    require(samples == every or not training, "statistics over a part of the batch")
    tensors = {"running_mean": running_mean, "running_var": running_var}
    fields = {"eps": eps, "momentum": momentum} | ({} if training else {"statistics": "running"})
    return _normed(site, source, fields, weight=weight, bias=bias, **tensors)


@rule("group_norm")
def _group_norm(
    site: Site,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Frames:
    require((weight is None) == (bias is None), "a group norm with only one of weight and bias")
    source = _by_channel(site, input)
    _require_within_frames(source, range(1, input.dim()))
    require(not source.within([0]), "a group norm of parts of a frame")
    fields = {"num_groups": num_groups, "eps": eps} | ({"affine": False} if weight is None else {})
    return _normed(site, source, fields, weight=weight, bias=bias)


@rule("layer_norm")
def _layer_norm(
    site: Site,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Frames:
    require(weight is not None or bias is None, "a layer norm with a bias alone")
    axes = range(-len(normalized_shape), 0)
    source = site.read(input, input.dim() - len(axes))
    _require_within_frames(source, axes)
    groups = [source.within([axis]) for axis in axes]
    others = source.beside(source.within(axes))
    require(len(groups) + bool(others) <= 3, "a layer norm over so many axes")
    if len(groups) == 1 and not (others and source.lies_as([others, *groups])):
        over, source = "channels", with_channels(site.graph, source, groups[0], others)
    else:
        over = "positions" if others else "frame"
        source = arranged(site.graph, source, [others, *groups] if others else groups)
    fields: Fields = {"over": over, "eps": eps}
    fields |= {"elementwise_affine": False} if weight is None else {"bias": bias is not None}
    return _normed(site, source, fields, weight=weight, bias=bias)


# ---- Windows -----------------------------------------------------------------------------------


def _pool(site: Site, kind: str, input: Tensor, window: tuple[Any, Any, Any]) -> Frames:
    rank = _rank(site)
    size, stride, padding = (_each(n, rank) for n in (window[0], window[1] or window[0], window[2]))
    axes = range(-rank, 0)
    floors = [(input.shape[at] + 2 * padding[at] - size[at]) // stride[at] + 1 for at in axes]
    require(list(site.result.shape[-rank:]) == floors, "ceil_mode")
    fields = _sizes(rank, kernel_size=(size, None), stride=(stride, None), padding=(padding, 0))
    return _window(site, f"{kind}_pool{rank}d", _image(site, input, rank), fields)


@rule("max_pool1d", "max_pool2d")
def _max_pool(
    site: Site,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Frames:
    require(_each(dilation, 2) == [1, 1], "dilated pooling")
    return _pool(site, "max", input, (kernel_size, stride, padding))


@rule("avg_pool1d", "avg_pool2d")
def _avg_pool(
    site: Site,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Frames:
    require(count_include_pad or _each(padding, 2) == [0, 0], "count_include_pad=False")
    require(divisor_override is None, "divisor_override")
    return _pool(site, "avg", input, (kernel_size, stride, padding))


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
def _adaptive_pool(
    site: Site, input: Tensor, output_size: Any, return_indices: bool = False
) -> Frames:
    """As a plain pool where the windows are all alike."""
    rank, kind = _rank(site), site.call.name.split("_")[1]
    before, after = input.shape[-rank:], site.result.shape[-rank:]
    if kind == "avg" and math.prod(after) == 1:
        return reduced(site, input, range(-rank, 0), "mean")
    if before == after:
        return site.look(input)
    sizes, rests = zip(*map(divmod, before, after), strict=True)
    if not any(rests):
        return _pool(site, kind, input, (sizes, None, 0))
    fields = _sizes(rank, output_size=(after, None))
    return _window(site, site.call.name, _image(site, input, rank), fields)


@rule("interpolate")
def _upsample(
    site: Site,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Frames:
    require(mode in ("nearest", "bilinear"), f'the mode "{mode}"')
    require(not antialias, "antialiasing")
    require(input.dim() == 4, "resizing anything but images")
    if scale_factor is None or recompute_scale_factor:
        scale_factor = []
        for before, after in zip(input.shape[-2:], site.result.shape[-2:], strict=True):
            scale = after / before
            scale_factor.append(scale if before * scale >= after else math.nextafter(scale, 1e9))
    fields = _sizes(2, scale_factor=(scale_factor, None)) | {"mode": mode}
    fields |= {"align_corners": True} if align_corners else {}
    return _window(site, "upsample", _image(site, input, 2), fields)


@rule("pad")
def _pad(site: Site, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Frames:
    require(mode == "constant" and not value, f"{mode} padding, only for padding with zeros")
    require(not any(pad[4:]), "padding the channels")
    source = site.look(input)
    is_image = len(source.shape) - len(source.leading) > 2 or any(pad[2:])
    return _padded(site, _image(site, input, 1 + is_image), list(pad[:4]), site.name)
