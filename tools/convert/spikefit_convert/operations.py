"""PyTorch's functions as layers. Each rule takes a `Site` and then the function's own arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .graph import Fields, Graph, Inexpressible, Node, Shape, frozen_field
from .provenance import Frames, Row, When, common_rows

# These commute with a mean over time, so they may follow one.
AFFINE = {"linear", "conv2d", "conv_transpose2d", "avg_pool2d", "global_avg_pool", "add"}


@dataclass
class Site:
    """One call of a function, and what a rule may ask about it."""

    graph: Graph
    name: str  # for a layer that has no weights to be named after
    samples: int
    result: Tensor
    keys: dict[int, str]  # of the module's parameters and buffers, by id
    read: Callable[[Tensor, int | None], Frames]
    is_traced: Callable[[Any], bool]
    made: Node | None = None  # the last layer that the call added to

    def layer(self, kind: str, source: Frames, fields: Fields, **tensors: Any) -> Frames:
        shape = tuple(self.result.shape[len(source.leading) :])
        node = Node(kind, self.name, shape if len(shape) == 3 else (math.prod(shape),))
        node.inputs, node.fields = (source.node,), fields
        node.tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        if node.tensors:
            node.name = self._owner(node.tensors)
            node.fields |= frozen_field(
                [node.tensors[key] for key in ("weight", "bias") if key in node.tensors]
            )
        return self.add(node, source)

    def add(self, node: Node, source: Frames) -> Frames:
        for when in {row.when for row in source.rows}:
            if not when.is_plain and not (when.is_mean and node.type in AFFINE):
                raise Inexpressible(
                    "its input was scaled, or reduced over time; only linear layers may follow a "
                    "mean over time, and a constant factor has no layer"
                )
        node = self.made = self.graph.add(node, owns_name=bool(node.tensors))
        node.calls.append(len(source.rows) // self.samples)
        node.hoisted = not source.rows[0].when.steps
        return source.of(node)

    def _owner(self, tensors: dict[str, Tensor]) -> str:
        owner = self.keys.get(id(tensors["weight"]), "").rpartition(".")[0]
        for role, tensor in tensors.items():
            if self.keys.get(id(tensor)) != f"{owner}.{role}".lstrip("."):
                raise Inexpressible(
                    f'its {role} is not its own module\'s "{role}", but computed or borrowed'
                )
        return owner


Rule = Callable[..., Frames]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _pair(value: Any) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    return values * (2 // len(values))


def _sizes(**given: tuple[Any, Any]) -> Fields:
    """Of each (value, default): one number if that will do, and nothing for the default."""
    pairs = {key: _pair(value) for key, (value, default) in given.items()}
    short = {key: pair[0] if pair[0] == pair[1] else pair for key, pair in pairs.items()}
    return {key: value for key, value in short.items() if value != given[key][1]}


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise Inexpressible(f"there is no layer for {what}")


# ---- Layers with weights -----------------------------------------------------------------------


def _filters(channels: int, weight: Tensor, bias: Any, groups: int, sizes: Fields) -> Fields:
    fields = {"out_channels": channels} | _sizes(kernel_size=(weight.shape[2:], None)) | sizes
    return fields | ({"groups": groups} if groups != 1 else {}) | {"bias": bias is not None}


def _padded(site: Site, source: Frames, sides: list[int], name: str) -> Frames:
    channels, height, width = source.node.shape
    shape = (channels, height + sum(sides[2:]), width + sum(sides[:2]))
    return site.add(Node("zero_pad2d", name, shape, (source.node,), {"padding": sides}), source)


@rule("conv2d")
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
    source = site.read(input, 3)
    if padding == "same":
        spans = [gap * (n - 1) for gap, n in zip(_pair(dilation), weight.shape[2:], strict=True)]
        padding = [span // 2 for span in spans]
        if any(span % 2 for span in spans):
            source = _padded(site, source, [0, spans[1] % 2, 0, spans[0] % 2], f"{site.name}.pad")
    padding = 0 if padding == "valid" else padding
    sizes = _sizes(stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1))
    fields = _filters(weight.shape[0], weight, bias, groups, sizes)
    return site.layer("conv2d", source, fields, weight=weight, bias=bias)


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
    sizes = _sizes(stride=(stride, 1), padding=(padding, 0), dilation=(dilation, 1))
    sizes |= _sizes(output_padding=(output_padding, 0))
    fields = _filters(weight.shape[1] * groups, weight, bias, groups, sizes)
    return site.layer("conv_transpose2d", site.read(input, 3), fields, weight=weight, bias=bias)


@rule("linear")
def _linear(site: Site, input: Tensor, weight: Tensor, bias: Any = None) -> Frames:
    fields = {"out_features": weight.shape[0], "bias": bias is not None}
    return site.layer("linear", site.read(input, 1), fields, weight=weight, bias=bias)


@rule("batch_norm")
def _norm(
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
    _require(weight is not None and bias is not None, "a norm without affine parameters")
    _require(running_mean is not None, "a norm without running statistics")
    _require(input.dim() in (2, 4), f"a norm over {input.dim()} axes")
    source = site.read(input, input.dim() - 1)
    samples = sorted(row.sample for row in source.rows)
    every = sorted([*range(site.samples)] * (len(samples) // site.samples))
    _require(samples == every or not training, "statistics over a part of the batch")
    tensors = {"running_mean": running_mean, "running_var": running_var}
    fields = {"eps": eps, "momentum": momentum} | ({} if training else {"statistics": "running"})
    return site.layer("batch_norm", source, fields, weight=weight, bias=bias, **tensors)


# ---- Windows -----------------------------------------------------------------------------------


def _pool(site: Site, kind: str, input: Tensor, window: tuple[Any, Any, Any]) -> Frames:
    source = site.read(input, 3)
    size, stride, padding = _pair(window[0]), _pair(window[1] or window[0]), _pair(window[2])
    floors = [(input.shape[at] + 2 * padding[at] - size[at]) // stride[at] + 1 for at in (-2, -1)]
    _require(list(site.result.shape[-2:]) == floors, "ceil_mode")
    fields = _sizes(kernel_size=(size, None), stride=(stride, None), padding=(padding, 0))
    return site.layer(kind, source, fields)


@rule("max_pool2d")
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
    _require(_pair(dilation) == [1, 1], "dilated pooling")
    return _pool(site, "max_pool2d", input, (kernel_size, stride, padding))


@rule("avg_pool2d")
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
    _require(count_include_pad or _pair(padding) == [0, 0], "count_include_pad=False")
    _require(divisor_override is None, "divisor_override")
    return _pool(site, "avg_pool2d", input, (kernel_size, stride, padding))


@rule("avg_pool1d")
def _vote(site: Site, input: Tensor, kernel_size: Any, stride: Any = None) -> Frames:
    source = site.read(input, 2)
    image = site.graph.reshaped(source.node, (input.shape[-2], 1, input.shape[-1]))
    size, step = _pair(kernel_size)[0], _pair(stride or kernel_size)[0]
    shape = (input.shape[-2], 1, site.result.shape[-1])
    fields = {"kernel_size": [1, size], "stride": [1, step]}
    return site.add(Node("avg_pool2d", site.name, shape, (image,), fields), source)


def _global_pool(site: Site, source: Frames) -> Frames:
    node = Node("global_avg_pool", site.name, source.node.shape[:1], (source.node,))
    return site.add(node, source)


def _adaptive_pool(site: Site, kind: str, input: Tensor) -> Frames:
    before, after = input.shape[-2:], site.result.shape[-2:]
    if before == after:
        return site.read(input, 3)
    _require(before[0] % after[0] == before[1] % after[1] == 0, "uneven adaptive pooling")
    return _pool(site, kind, input, ([before[0] // after[0], before[1] // after[1]], None, 0))


@rule("adaptive_avg_pool2d")
def _adaptive_avg_pool(site: Site, input: Tensor, output_size: Any) -> Frames:
    if site.result.shape[-2:] == (1, 1):
        return _global_pool(site, site.read(input, 3))
    return _adaptive_pool(site, "avg_pool2d", input)


@rule("adaptive_max_pool2d")
def _adaptive_max_pool(
    site: Site, input: Tensor, output_size: Any, return_indices: bool = False
) -> Frames:
    return _adaptive_pool(site, "max_pool2d", input)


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
    _require(mode in ("nearest", "bilinear"), f'the mode "{mode}"')
    _require(not antialias, "antialiasing")
    source = site.read(input, 3)
    if scale_factor is None or recompute_scale_factor:
        scale_factor = []
        for before, after in zip(input.shape[-2:], site.result.shape[-2:], strict=True):
            scale = after / before
            scale_factor.append(scale if before * scale >= after else math.nextafter(scale, 1e9))
    fields = _sizes(scale_factor=(scale_factor, None)) | {"mode": mode}
    return site.layer(
        "upsample", source, fields | ({"align_corners": True} if align_corners else {})
    )


@rule("pad")
def _pad(site: Site, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Frames:
    _require(mode == "constant" and not value, f"{mode} padding, only for padding with zeros")
    _require(not any(pad[4:]), "padding the channels")
    return _padded(site, site.read(input, 3), [*pad, 0, 0][:4], site.name)


# ---- Element by element ------------------------------------------------------------------------


@rule("relu", "relu_")
def _relu(site: Site, input: Tensor, inplace: bool = False) -> Frames:
    return site.layer("relu", site.read(input, None), {})


@rule("leaky_relu", "leaky_relu_")
def _leaky_relu(
    site: Site, input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Frames:
    return site.layer("leaky_relu", site.read(input, None), {"negative_slope": negative_slope})


@rule("sigmoid", "sigmoid_")
def _sigmoid(site: Site, input: Tensor) -> Frames:
    return site.layer("sigmoid", site.read(input, None), {})


@rule("dropout")
def _dropout(
    site: Site, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Frames:
    source = site.read(input, None)
    return site.layer("dropout", source, {"p": p}) if training and p > 0 else source


def _summed(whens: list[When]) -> When:
    steps = sorted(step for when in whens for step in when.steps)
    is_sum = all(when.steps and not when.is_maximum for when in whens)
    is_even = len({when.scale for when in whens}) == 1 and len(set(steps)) == len(steps)
    _require(is_sum and is_even, "this combination of steps")
    return When(tuple(steps), whens[0].scale)


@rule("add", "add_", "__add__", "__radd__", "__iadd__")
def _add(site: Site, input: Any, other: Any, alpha: float = 1) -> Frames:
    _require(alpha == 1, "a constant factor")
    terms = [term for term in (input, other) if site.is_traced(term)]
    _require(all(term.shape == site.result.shape for term in terms), "a sum that broadcasts")
    if len(terms) == 1:
        constant = torch.as_tensor(other if terms[0] is input else input)
        is_fixed = not (constant.requires_grad or constant.is_meta)
        _require(is_fixed and not constant.any(), "adding a constant or noise")
        return site.read(terms[0], None)
    a, b = site.read(input, None), site.read(other, None)
    _require(a.leading == b.leading, "a sum of different steps")
    pairs = list(zip(a.rows, b.rows, strict=True))
    if a.node is b.node and all(x.when != y.when and x.sample == y.sample for x, y in pairs):
        return replace(a, rows=tuple(Row(_summed([x.when, y.when]), x.sample) for x, y in pairs))
    node = Node("add", site.name, a.node.shape, (a.node, b.node))
    return site.add(node, replace(a, rows=common_rows(a.rows, b.rows)))


def _scaled(site: Site, value: Tensor, factor: Any, power: int) -> Frames:
    """Only so that a sum over time can become a mean."""
    _require(not site.is_traced(factor), "a product of two layers' outputs")
    is_number = not isinstance(factor, Tensor) or (factor.dim() == 0 and not factor.requires_grad)
    _require(is_number and factor != 0, "a product with a tensor or with zero")
    source = site.read(value, None)
    scale = float(factor) ** power
    rows = [Row(replace(r.when, scale=r.when.scale * scale), r.sample) for r in source.rows]
    return replace(source, rows=tuple(rows))


@rule("mul", "mul_", "__mul__", "__rmul__", "__imul__")
def _multiply(site: Site, input: Any, other: Any) -> Frames:
    value, factor = (input, other) if site.is_traced(input) else (other, input)
    return _scaled(site, value, factor, 1)


@rule("div", "div_", "true_divide", "__truediv__", "__itruediv__")
def _divide(site: Site, input: Any, other: Any) -> Frames:
    return _scaled(site, input, other, -1)


# ---- Reductions --------------------------------------------------------------------------------


def _axes(input: Tensor, dim: Any) -> Shape:
    _require(isinstance(dim, int | tuple | list), "this reduction")
    return tuple(sorted(axis % input.dim() for axis in ([dim] if isinstance(dim, int) else dim)))


def _over_time(site: Site, input: Tensor, dim: Any, finish: Callable[[When], When]) -> Frames:
    source, axes = site.read(input, None), _axes(input, dim)
    _require(len(axes) == 1 and axes[0] < len(source.leading), "this reduction within a frame")
    order = torch.arange(len(source.rows), device="cpu").reshape(source.leading)
    order = order.movedim(axes[0], -1)
    rows = []
    for group in order.reshape(-1, order.shape[-1]).tolist():
        members = [source.rows[at] for at in group]
        _require(len({row.sample for row in members}) == 1, "a reduction over samples")
        rows.append(Row(finish(_summed([row.when for row in members])), members[0].sample))
    return Frames(source.node, tuple(rows), tuple(order.shape[:-1]))


@rule("sum")
def _sum(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Frames:
    return _over_time(site, input, dim, lambda when: when)


@rule("mean")
def _mean(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Frames:
    source, axes = site.read(input, None), _axes(input, dim)
    if len(source.node.shape) == 3 and axes == (input.dim() - 2, input.dim() - 1):
        return _global_pool(site, source)
    count = input.shape[axes[0]]
    return _over_time(site, input, dim, lambda when: replace(when, scale=when.scale / count))


@rule("max")
def _max(site: Site, input: Tensor, dim: Any = None, keepdim: bool = False) -> Frames:
    _require(all(row.when.is_plain for row in site.read(input, None).rows), "this maximum")
    return _over_time(site, input, dim, lambda when: replace(when, is_maximum=True))
