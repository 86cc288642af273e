"""Elementwise functions of activations, stored tensors and numbers, with broadcasting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .constants import Operand, Stored, formula_of
from .equations.terms import Term
from .formulas import Parameter, elementwise, fits_a_layer, leaf, leaves_of, substituted
from .frames import Frames, Group, Row, When, aligned, cut_at_frame_axes, grouped, joint
from .graph import Fields, Inexpressible, Node
from .layouts import arranged, with_channels
from .origins import Factors, along_axes, factors_of, places_of
from .sites import Site, require, rule
from .values import tensors_in

AXIS_NAMES = [["channel"], ["channel", "position"], ["channel", "row", "column"]]
ADDITIVE = {"add", "radd", "iadd", "sub", "rsub", "isub", "subtract", "neg", "negative"}
PRODUCTS = {"mul", "rmul", "imul", "multiply"}
QUOTIENTS = {"div", "truediv", "itruediv", "true_divide", "divide"}


def _to_the_right(factors: Factors, rank: int, wanted: int) -> Factors:
    return tuple(factor._replace(axis=factor.axis + wanted - rank) for factor in factors)


def _factors_of(stored: Stored, rank: int) -> Factors:
    shape = tuple(stored.places.shape)
    found = factors_of(stored.places)
    found = None if found is None else along_axes(found, shape)
    if found is None:
        raise Inexpressible(f'it picks elements of "{stored.key}" irregularly')
    return _to_the_right(found, len(shape), rank)


def _described(tensor: Tensor) -> Fields:
    """Its values, or for a trained one their range, which serves a run that has no weights file."""
    values = tensor.detach()
    if tensor.is_meta:
        found: Fields = {"value": 0.5}
    elif bool((values == values.flatten()[0]).all()):
        found = {"value": float(values.flatten()[0])}
    elif isinstance(tensor, torch.nn.Parameter):
        found = {"value": float(f"{values.mean():.3g}")}
        found["spread"] = float(f"{values.std() * math.sqrt(3):.3g}")
    else:
        found = {"value": values.tolist()}
    return found | {"shape": list(tensor.shape)} | ({"learn": True} if tensor.requires_grad else {})


@dataclass
class Axes:
    """One way to make a frame of a result's factors."""

    groups: list[Group]
    heads: Group  # the first of the channels' factors, if some operand has only those

    def taken_by(self, factors: Factors) -> list[Group] | None:
        """The factors of each axis that an operand varies along, unless it has only some of one."""
        own = [[at for at in group if factors[at].stride] for group in self.groups]
        whole = all(some in ([], group) for some, group in zip(own, self.groups, strict=True))
        by_head = own[0] == self.heads and all(
            some in ([], group) for some, group in zip(own[1:], self.groups[1:], strict=True)
        )
        return own if whole or by_head else None

    def suits(self, stored: Factors) -> bool:
        """A stored tensor cannot be permuted, so each of its axes must lie together."""
        own = self.taken_by(stored)
        return own is not None and all(
            stored[a].stride == stored[b].stride * stored[b].size
            for group in own
            for a, b in pairwise(group)
        )


def _weight(node: Node) -> tuple[int, int]:
    """The largest operand sets the layout. Tokens come before maps, so a residual stays tokens."""
    return math.prod(node.shape), (1, 3, 2).index(len(node.shape))


class Broadcast:
    """The operands of one call, with their factors matched one to one."""

    def __init__(self, site: Site, activations: list[Frames], stored: list[Stored]) -> None:
        shape = tuple(site.result.shape)
        self._site = site
        self._first = max(range(len(activations)), key=lambda at: _weight(activations[at].node))
        activations[self._first] = cut_at_frame_axes(activations[self._first])
        factors = aligned(
            [_to_the_right(frames.factors, len(frames.shape), len(shape)) for frames in activations]
            + [_factors_of(own, len(shape)) for own in stored]
        )
        self.activations = [
            replace(frames, factors=own, shape=shape)
            for frames, own in zip(activations, factors, strict=False)
        ]
        self.stored = dict(zip(stored, factors[len(activations) :], strict=True))
        self.result = joint(self.activations, shape)
        self._varying = [
            at
            for at, factor in enumerate(self.result.factors)
            if not factor.counts_rows and any(own[at].stride for own in factors)
        ]
        self._all = factors

    def _candidates(self) -> Iterator[Axes]:
        """First the axes of the largest activation, in which nothing has to move."""
        lead = self.activations[self._first]
        groups = lead.by_frame_axes()
        lacking = [at for at in self._varying if not lead.factors[at].stride]
        if lacking and [] in groups:
            groups[groups.index([])] = lacking
        elif lacking:
            groups.append(lacking)

        def kind(at: int) -> tuple[bool, ...]:
            return tuple(bool(own[at].stride) for own in self._all)

        if len(groups) <= 3:
            yield Axes(groups, [])
            for count in range(1, len(groups[0])):
                yield Axes(groups, groups[0][:count])
        yield Axes(grouped(lead.beside([]) + lacking, kind), [])
        yield Axes(grouped(self._varying, kind), [])
        yield Axes(grouped(self._varying, lambda at: self.result.factors[at].axis), [])

    def axes(self) -> Axes:
        for axes in self._candidates():
            fits = all(axes.taken_by(frames.factors) is not None for frames in self.activations)
            if fits and all(map(axes.suits, self.stored.values())):
                return axes
        raise Inexpressible("its operands broadcast in a way that no frame of three axes holds")

    def input_of(self, frames: Frames, axes: Axes) -> Node:
        channels, *positions = own = axes.taken_by(frames.factors) or []
        if not any(positions) and len(frames.node.shape) == 1:
            return with_channels(self._site.graph, frames, channels, []).node
        return arranged(self._site.graph, frames, own).node

    def parameter_of(self, stored: Stored, axes: Axes) -> Parameter:
        factors = self.stored[stored]
        names = AXIS_NAMES[len(axes.groups) - 1]
        own = zip(axes.taken_by(factors) or [], axes.groups, names, strict=True)
        lying = [
            (factors[group[-1]].stride, self.result.size(group), name if group == every else "head")
            for group, every, name in own
            if group
        ]
        steps = stored.tensor.numel() // math.prod(size for _, size, _ in lying)
        per, unit, step_unit = list[str](), 1, 0
        for stride, size, name in [*sorted(lying), (stored.tensor.numel(), 1, "")]:
            if stride == unit * steps and steps > 1 and not step_unit:
                per, unit, step_unit = [*per, "step"], stride, unit
            if stride != unit:
                raise Inexpressible(f'it uses only a part of "{stored.key}"')
            per, unit = [*per, name], unit * size
        self._follow_steps(stored, step_unit)
        fields = {"per": per[-2::-1]} if per[:-1] else {}
        return Parameter(stored.key, stored.tensor, fields | _described(stored.tensor), steps)

    def _follow_steps(self, stored: Stored, unit: int) -> None:
        """Each row must get its own step's elements. One that had no step takes it from them."""
        pairs = zip(self.stored[stored], self.result.factors, strict=True)
        first = int(stored.places.flatten()[0])
        places = places_of(first, (own for own, factor in pairs if factor.counts_rows)).tolist()
        rows = []
        for row, place in zip(self.result.rows, places, strict=True):
            when = When((place // unit,)) if unit else row.when
            if (place % unit if unit else place) or row.when not in (when, When()):
                raise Inexpressible(
                    f'it uses only a part of "{stored.key}", or other parts for each sample'
                )
            rows.append(Row(when, row.sample))
        self.result = replace(self.result, rows=tuple(rows))


def _is_affine(site: Site) -> bool:
    name, traced = site.call.name.strip("_"), list(map(site.is_traced, site.call.args))
    if name in PRODUCTS:
        return sum(traced) == 1
    return name in ADDITIVE or (name in QUOTIENTS and traced == [True, False])


def _formula(site: Site, term: Term) -> Frames:
    """The layer for a term whose leaves are the call's operands."""
    site.accounted |= set(map(id, tensors_in([site.call.args, site.call.kwargs])))
    term = substituted(
        term, lambda own: None if site.is_traced(own.tensor) else site.constants.operand(own.tensor)
    )
    traced = leaves_of(term, Operand)
    activations = [site.ledger.plain(site.look(own.tensor)) for own in traced]
    both = Broadcast(site, activations, leaves_of(term, Stored))
    axes = both.axes()
    found: dict[Any, Any] = {stored: both.parameter_of(stored, axes) for stored in both.stored}
    for own, frames in zip(traced, both.activations, strict=True):
        found[own] = both.input_of(frames, axes)
    term = substituted(term, lambda own: leaf(found[own]))
    require(fits_a_layer(term), "so long a formula")
    shape = tuple(map(both.result.size, axes.groups))
    inputs = tuple(arg.value for arg in term.args)
    if term.op == "+" and all(isinstance(own, Node) and own.shape == shape for own in inputs):
        node = Node("add", site.name, shape, inputs)
    else:
        node = elementwise(site.name, shape, term, both.result.size(axes.heads))
    return site.add(node, both.result.placed(node, axes.groups), is_affine=_is_affine(site))


def any_function(site: Site, *_: Any, **__: Any) -> Frames:
    """The rule for all functions that have none of their own."""
    return _formula(site, formula_of(site.call, site.result))


def summed(whens: list[When]) -> When:
    if all(not when.steps for when in whens):
        return When((), sum(when.scale for when in whens))
    steps = sorted(step for when in whens for step in when.steps)
    is_sum = all(when.steps and not when.is_maximum for when in whens)
    is_even = len({when.scale for when in whens}) == 1 and len(set(steps)) == len(steps)
    require(is_sum and is_even, "this combination of steps")
    return When(tuple(steps), whens[0].scale)


def _beside_a_number(site: Site, input: Any, other: Any) -> tuple[Tensor, float | None]:
    """The traced operand, and the other if that is a number which changes no shape."""
    value, second = (input, other) if site.is_traced(input) else (other, input)
    is_alone = not site.is_traced(second) and value.shape == site.result.shape
    return value, site.constants.number(second) if is_alone else None


@rule("add", "add_", "__add__", "__radd__", "__iadd__")
def _add(site: Site, input: Any, other: Any, alpha: float = 1) -> Frames:
    value, number = _beside_a_number(site, input, other)
    if alpha == 1 and number == 0:
        return site.look(value)
    if alpha == 1 and site.is_traced(input) and site.is_traced(other):
        a, b = site.look(input), site.look(other)
        pairs = list(zip(a.rows, b.rows, strict=False))
        is_over_time = all(x.when.steps != y.when.steps and x.sample == y.sample for x, y in pairs)
        if replace(a, rows=b.rows) == b and is_over_time:
            return replace(a, rows=tuple(Row(summed([x.when, y.when]), x.sample) for x, y in pairs))
    return any_function(site)


def _scaled(site: Site, value: Tensor, factor: float | None) -> Frames:
    """The rows carry a constant factor, until it is clear whether it makes a mean or a layer."""
    if factor and math.isfinite(factor):
        return site.look(value).scaled(factor)
    return any_function(site)


@rule("mul", "mul_", "__mul__", "__rmul__", "__imul__")
def _multiply(site: Site, input: Any, other: Any) -> Frames:
    return _scaled(site, *_beside_a_number(site, input, other))


@rule("div", "div_", "true_divide", "__truediv__", "__itruediv__")
def _divide(site: Site, input: Any, other: Any, rounding_mode: str | None = None) -> Frames:
    value, number = _beside_a_number(site, input, other)
    is_plain = value is input and not rounding_mode
    return _scaled(site, value, 1 / number if number and is_plain else None)


@rule("detach", "data")
def _detach(site: Site, input: Tensor) -> Frames:
    return _formula(site, Term("detach", (leaf(Operand(input)),)))


def _activation(site: Site, kind: str, input: Tensor, fields: Fields) -> Frames:
    source = site.read(input)
    return site.add(Node(kind, site.name, source.node.shape, (source.node,), fields), source)


@rule("relu", "relu_")
def _relu(site: Site, input: Tensor, inplace: bool = False) -> Frames:
    return _activation(site, "relu", input, {})


@rule("leaky_relu", "leaky_relu_")
def _leaky_relu(
    site: Site, input: Tensor, negative_slope: float = 0.01, inplace: bool = False
) -> Frames:
    return _activation(site, "leaky_relu", input, {"negative_slope": negative_slope})


@rule("sigmoid", "sigmoid_")
def _sigmoid(site: Site, input: Tensor) -> Frames:
    return _activation(site, "sigmoid", input, {})
