"""A neuron's step: a pattern whose constants have become numbers and parameters, tidied up."""

import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from ..graph import Inexpressible, Shape
from .rolling import Pattern, StepsDiffer
from .terms import TRUTHS, Term, call, evaluate, in_order, name, number, rewritten
from .unrolling import Elements, Facts

AXES = {1: ("channel",), 2: ("channel", "position"), 3: ("channel", "row", "column")}
STAIRS = {*TRUTHS, "round", "floor", "ceil", "trunc", "sign"}  # their gradient is 0
LANES = 48  # neurons on which two steps are compared


@dataclass(eq=False)
class Parameter:
    """The value of a "parameter" leaf."""

    tensor: Tensor
    per: tuple[str, ...]  # in the order of the tensor's axes
    key: str | None  # in the state_dict, if it is there

    @property
    def is_learned(self) -> bool:
        return self.tensor.requires_grad


@dataclass
class Step:
    """Its leaves are numbers, "input", "state", "parameter" and the name `t`."""

    results: list[Term]  # the output, and perhaps the membrane
    updates: dict[Term, Term]
    starts: dict[Term, Term]
    names: dict[Term, str] = field(default_factory=dict)  # that the module has for its states

    @property
    def roots(self) -> list[Term]:
        return [*self.results, *self.updates.values(), *self.starts.values()]

    def with_roots(self, roots: list[Term]) -> "Step":
        found = iter(roots)
        results = [next(found) for _ in self.results]
        updates, starts = ({state: next(found) for state in self.updates} for _ in range(2))
        return replace(self, results=results, updates=updates, starts=starts)

    def leaves(self, op: str) -> list[Term]:
        return [term for term in in_order(self.roots) if term.op == op]

    def run(self, inputs: Tensor, known: dict[Term, Tensor]) -> list[dict[Term, Tensor]]:
        """The value of every term at each step. `known` has the parameters'."""
        first = evaluate(in_order(self.starts.values()), known)
        states = {state: first[start] for state, start in self.starts.items()}
        ordered = in_order([*self.results, *self.updates.values()])
        sources, steps = self.leaves("input"), []
        for now in inputs:
            steps.append(evaluate(ordered, known | states | dict.fromkeys(sources, now)))
            states = {state: steps[-1][update] for state, update in self.updates.items()}
        return steps


def noise(*shape: int, seed: int = 0) -> Tensor:
    """Between 0 and 1."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float64, device="cpu")


def any_values(step: Step) -> dict[Term, Tensor]:
    """For its parameters, with some above 1, where a decay may be clamped."""
    found = enumerate(step.leaves("parameter"), 1)
    return {term: (0.2 + noise(LANES, seed=at)).requires_grad_() for at, term in found}


def agree(ours: list[Tensor], theirs: list[Tensor], sources: list[Tensor]) -> bool:
    """In their values, and in their gradients with respect to `sources`."""
    a, b = (torch.stack([own.expand(LANES) for own in side]) for side in (ours, theirs))
    if not torch.allclose(a, b, rtol=1e-6, atol=1e-9) or a.requires_grad != b.requires_grad:
        return False
    weights = noise(*a.shape, seed=99) - 0.3
    found = (
        torch.autograd.grad(side, sources, weights, retain_graph=True, materialize_grads=True)
        for side in (a, b)
        if side.requires_grad
    )
    return all(torch.allclose(x, y, rtol=1e-6, atol=1e-9) for x, y in zip(*found, strict=True))


# ---- Constants and parameters ------------------------------------------------------------------


def _apart(a: int, b: int) -> int:
    return abs(a - b)


@dataclass
class Blanks:
    """Says what a pattern's blank is, from what it was at each step of the run."""

    facts: dict[Term, Facts]
    keys: dict[int, str]
    frame: Shape
    steps: int | None  # None unless the run had all of the network's
    _parameters: dict[object, Term] = field(default_factory=dict)

    def term(self, seen: dict[int, Term], is_start: bool) -> Term:
        numbers = {self.facts[term].fixed for term in seen.values()}
        if len(numbers) <= 1 and None not in numbers:
            return number(next(iter(numbers), 0) or 0)
        elements = {t: term.value for t, term in seen.items() if term.op == "tensor"}
        sources = {id(own.held.source): own.held.source for own in elements.values()}
        is_one = len(sources) == 1 and len(elements) == len(seen)
        for source in (own for own in sources.values() if own is not None):
            is_stored = id(source) in self.keys
            if is_stored and is_one:
                found = self._stored(source, elements) or self._known(source, elements)
                if found:
                    return found
            if not (isinstance(source, nn.Parameter) or source.requires_grad):
                continue
            if not is_stored:
                return self._foreign(source, is_start)
            if not is_one:
                raise StepsDiffer("it has another parameter for each step")
            raise Inexpressible(f'it reads only a part of "{self.keys[id(source)]}"')
        return self._table(seen)

    def _foreign(self, source: Tensor, is_start: bool) -> Term:
        """Norse asks for the gradient of a state's start, and does nothing with it."""
        if is_start and source.is_leaf and source.numel() == 1:
            return number(float(source.detach()))
        if is_start:
            raise Inexpressible("its state does not start from rest; reset it first")
        raise Inexpressible("one of its tensors needs a gradient, but is no module's parameter")

    def _varying(self, table: Tensor) -> tuple[Tensor, list[str]]:
        """Of [steps, samples, ...frame], the axes along which the values differ."""
        axes = ["step", "sample", *AXES[len(self.frame)]]
        for at in reversed(range(len(axes))):
            if (table == table.narrow(at, 0, 1)).all():
                table = table.select(at, 0)
                del axes[at]
        if "sample" in axes:
            raise Inexpressible("its state or a constant differs between samples; reset it first")
        if "step" in axes and self.steps is None:
            raise StepsDiffer("its constants change from step to step")
        return table, axes

    def _stored(self, source: Tensor, seen: dict[int, Elements]) -> Term | None:
        """If each axis that it has lies along one of the steps' or the frame's."""
        steps = sorted(seen)
        places = torch.stack([seen[t].places for t in steps]).view(len(steps), -1, *self.frame)
        places, axes = self._varying(places)
        if "step" in axes:  # a blank may go unused at the first step or the last
            stride = places[1] - places[0]
            every = torch.arange(self.steps or 0).view(-1, *[1] * stride.dim())
            whole = places[0] + (every - steps[0]) * stride
            places = whole if torch.equal(whole[steps], places) else places[:0]
        if places.numel() != source.numel():
            return None
        order = sorted(range(len(axes)), key=lambda at: -int(places.select(at, 1).min()))
        if not torch.equal(places.permute(order).flatten(), torch.arange(source.numel())):
            return None
        found = Parameter(source, tuple(axes[at] for at in order), self.keys[id(source)])
        return self._parameters.setdefault((id(source), found.per), Term("parameter", value=found))

    def _known(self, source: Tensor, seen: dict[int, Elements]) -> Term | None:
        """A first step that is spelled out shows only its own part of a tensor for all steps."""
        axes = ["step", *AXES[len(self.frame)]]
        sizes = dict(zip(axes, (self.steps or 1, *self.frame), strict=True))
        for term in self._parameters.values():
            per = term.value.per
            if term.value.tensor is source and "step" in per:
                places = torch.arange(source.numel()).view([sizes[axis] for axis in per])
                places = places.permute([per.index(axis) for axis in axes if axis in per])
                places = places.reshape([sizes[axis] if axis in per else 1 for axis in axes])
                read = {t: own.places.view(-1, *self.frame) for t, own in seen.items()}
                if all((own == places[t]).all() for t, own in read.items()):
                    return term
        return None

    def _table(self, seen: dict[int, Term]) -> Term:
        def values(term: Term) -> Tensor:
            if term.op == "tensor":
                return term.value.held.values[term.value.places].float().view(-1, *self.frame)
            return torch.full((1, *self.frame), self.facts[term].fixed or 0.0)

        steps = sorted(seen) if self.steps is None else range(self.steps)
        rows = [values(seen[min(seen, key=partial(_apart, now))]) for now in steps]
        table, axes = self._varying(torch.stack(torch.broadcast_tensors(*rows)))
        if not axes:
            return number(float(table))
        found = Term("parameter", value=Parameter(table.contiguous(), tuple(axes), None))
        return self._parameters.setdefault((tuple(axes), table.numpy().tobytes()), found)


# ---- Tidying -----------------------------------------------------------------------------------


def _straight_through(a: Term, b: Term) -> Term | None:
    """The usual ways to write `a + b` so that it has one term's value and another's gradient."""

    def nothing(term: Term) -> Term | None:
        is_zero = term.op == "-" and term.args[1].op == "detach"
        return term.args[0] if is_zero and term.args[1].args[0] is term.args[0] else None

    def under(term: Term) -> Term:
        return term.args[0] if term.op == "detach" else term

    difference = under(a)
    if difference.op == "-" and under(difference.args[1]) is b:
        value = difference.args[0]
        is_flat = value.op in {*STAIRS, "detach"} and difference.args[1].op == "detach"
        if a.op == "detach" or is_flat:
            return call("gradient", under(value), b, 1)
    if a.op not in {*STAIRS, "detach"}:
        return None
    ways = [(b, number(1)), *([b.args, b.args[::-1]] if b.op == "*" else [])]
    found = ((nothing(zero), slope) for zero, slope in ways)
    return next((call("gradient", under(a), x, slope) for x, slope in found if x), None)


def _simpler(term: Term) -> Term:
    op, args = term.op, term.args
    if args and op != "map" and all(arg.op == "number" for arg in args):
        return number(float(evaluate(in_order([term]), {})[term]))
    if op == "detach":
        inner = args[0].args[0] if args[0].op == "gradient" else args[0]
        return inner if inner.op in {*TRUTHS, "detach"} else call(op, inner)
    if op in ("+", "*"):
        for a, b in (args, args[::-1]):
            if b.is_number(op == "*"):
                return a
            if op == "*" and b.is_number(0):
                return b
            if op == "+" and (found := _straight_through(a, b)):
                return found
    return args[0] if op in ("-", "/") and args[1].is_number(op == "/") else term


def simplified(roots: list[Term]) -> list[Term]:
    return rewritten(roots, lambda _, term: _simpler(term))


def tidied(step: Step) -> Step:
    """Without idle arithmetic and unread states, and with equal terms as one."""
    known: dict[object, Term] = {}

    def shared(_: Term, term: Term) -> Term:
        return (
            term if term.op == "state" else known.setdefault((term.op, term.args, term.value), term)
        )

    roots = rewritten(step.roots, lambda old, new: shared(old, _simpler(new)))
    step = step.with_roots(rewritten(roots, shared))
    read = in_order(step.results)
    for term in read:
        read += in_order([step.updates[term]], read) if term.op == "state" else []
    updates = {state: update for state, update in step.updates.items() if state in read}
    return replace(step, updates=updates, starts={state: step.starts[state] for state in updates})


def _with_first_step(step: Step, first: list[Term]) -> Step:
    """Often the first step is only written apart, and is what states of 0 would give."""
    usual = [*step.results, *step.updates.values()]
    both = Step(first + step.results, step.updates, step.starts)
    if not both.leaves("map") and len({own.value for own in both.leaves("input")}) == 1:
        inputs, known = (4 * noise(1, LANES) - 1.5).requires_grad_(), any_values(both)
        (values,) = both.run(inputs, known)
        ours, theirs = ([values[term] for term in side] for side in (usual, first))
        if agree(ours, theirs, [inputs, *known.values()]):
            return step
    is_first = call("==", name("t"), 0)
    chosen = [call("where", is_first, a, b) for a, b in zip(first, usual, strict=True)]
    return step.with_roots([*chosen, *step.starts.values()])


def step_of(pattern: Pattern, blanks: Blanks) -> Step:
    if len(blanks.frame) not in AXES:
        blanks = replace(blanks, frame=(math.prod(blanks.frame),))
    step = Step(pattern.results, pattern.updates, pattern.starts)
    of_starts = set(in_order(pattern.starts.values()))

    def filled(old: Term, new: Term) -> Term:
        return blanks.term(pattern.blanks[old], old in of_starts) if old.op == "blank" else new

    roots = rewritten([*step.roots, *(pattern.first or [])], filled)
    step = step.with_roots(roots)
    if pattern.first:
        step = _with_first_step(step, roots[-len(pattern.first) :])
    return tidied(step)
