"""From a recording to one neuron's expression for each step, in terms of all the inputs before."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph import Fields, Inexpressible
from .recording import PLACE_BITS, Held, Record, Recorder
from .terms import MEANINGS, TRUTHS, Term, call, number

PLACE = (1 << PLACE_BITS) - 1
HINT = "check time_axis, timesteps and step modes"
MIXES = f"its step mixes neurons or samples; {HINT}"


@dataclass(eq=False)
class Elements:
    """The value of a "tensor" leaf: which element each neuron of each sample reads."""

    held: Held
    places: Tensor

    def is_like(self, other: "Elements") -> bool:
        if self.held.source is None or other.held.source is None:
            return torch.equal(self.held.values[self.places], other.held.values[other.places])
        return self.held is other.held and torch.equal(self.places, other.places)


@dataclass(eq=False)
class StepMix:
    """A linear map of the input across the steps."""

    weight: Tensor
    bias: Tensor | None
    fields: Fields


@dataclass
class Facts:
    record: Record
    latest: int  # the last step whose input it depends on, or -1
    flows: bool
    fixed: float | None  # its value, if that is one number that training does not change


def _times(a: Term, b: Term) -> Term:
    return b if a.is_number(1) else a if b.is_number(1) else a * b


class Unroller:
    """`inputs` has, for each call, the places in its input of each of its steps."""

    def __init__(self, recorder: Recorder, inputs: list[Tensor]) -> None:
        self.facts: dict[Term, Facts] = {}
        self.uses: Counter[Record] = Counter()  # above 1 for what was done to all steps at once
        self._recorder = recorder
        self._inputs = inputs
        self._terms: dict[tuple[int, bytes], Term] = {}
        self._mixes: dict[Record, StepMix] = {}
        self._seeded: set[Term] = set()  # they depend on a gradient

    def term(self, codes: Tensor) -> Term:
        """Of the elements with these codes, which are one for each neuron of each sample."""
        key = len(codes), codes.numpy().tobytes()
        if key not in self._terms:
            records = self._recorder.records_in(codes)
            if len(records) > 1:
                raise Inexpressible(f"its step does not treat all neurons alike; {HINT}")
            self.uses[records[0]] += 1
            self._terms[key] = self._noted(self._built(records[0], codes & PLACE), records[0])
        return self._terms[key]

    def _built(self, record: Record, places: Tensor) -> Term:
        if record.kind == "refused":
            raise Inexpressible(record.detail)
        if record.kind == "seed":
            return Term("seed")
        if record.kind in ("input", "held", "map", "mix"):
            return getattr(self, f"_{record.kind}")(record, places)
        args = [self.term(codes[places]) for codes in record.operands]
        term = self._gradient(*args) if record.kind == "gradient" else record.detail(*args)
        is_idle = term.op == "detach" and term.args[0] is args[0] and not self.facts[args[0]].flows
        return args[0] if is_idle else term

    def _noted(self, term: Term, record: Record) -> Term:
        if term in self.facts:
            return term
        args = [self.facts[self._noted(arg, record)] for arg in term.args]
        facts = Facts(record, max((own.latest for own in args), default=-1), False, None)
        if term.op == "input":
            facts.latest, facts.flows = term.value[0], True
        elif term.op == "number":
            facts.fixed = term.value
        elif term.op in ("tensor", "map"):
            facts.flows = record.flows
        elif term.op != "seed":
            facts.flows = term.op not in {"detach", *TRUTHS} and any(own.flows for own in args)
            if all(own.fixed is not None for own in args):
                values = (torch.tensor(own.fixed, dtype=torch.float64) for own in args)
                facts.fixed = float(MEANINGS[term.op](*values))
        if term.op == "seed" or not self._seeded.isdisjoint(term.args):
            self._seeded.add(term)
        self.facts[term] = facts
        return term

    # ---- Leaves --------------------------------------------------------------------------------

    def _input(self, record: Record, places: Tensor) -> Term:
        steps = self._inputs[record.detail]
        if steps.shape[1] == len(places):
            for at in (steps[:, 0] == places[0]).nonzero().flatten().tolist():
                if torch.equal(steps[at], places):
                    return Term("input", value=(record.detail * len(steps) + at, None))
        raise Inexpressible(MIXES)

    def _held(self, record: Record, places: Tensor) -> Term:
        held = record.detail
        is_plain = not (record.is_learned or held.needs_gradient)
        if is_plain and (held.values[places] == held.values[places[0]]).all():
            return number(float(held.values[places[0]]))
        return Term("tensor", value=Elements(held, places))

    # ---- Linear maps ---------------------------------------------------------------------------

    def _map(self, record: Record, places: Tensor) -> Term:
        (codes,) = record.operands
        samples = codes.shape[0] if record.detail.kind != "linear" else codes[..., 0].numel()
        width = record.size // samples
        rows = places[::width] // width
        if not torch.equal(places, (rows[:, None] * width + torch.arange(width)).flatten()):
            raise Inexpressible(MIXES)
        read = codes.reshape(samples, -1)[rows]
        if record.detail.kind == "linear" and read.shape[1] == 2 * width:
            halves = [half.flatten() for half in read.chunk(2, 1)]
            if len(self._recorder.records_in(read)) == 2:
                return Term("map", tuple(map(self.term, halves)), record.detail)
        source = self.term(read.flatten())
        if source.op == "input" and source.value[1] is None:
            return Term("input", value=(source.value[0], record.detail))
        if read.shape[1] != width:
            raise Inexpressible("a linear map in its step changes the number of neurons")
        return Term("map", (source,), record.detail)

    def _mix(self, record: Record, places: Tensor) -> Term:
        *bias, weight, inputs = record.operands
        steps, columns = inputs.shape
        row = int(places[0]) // columns
        if weight.shape != (steps, steps) or (places // columns != row).any():
            raise Inexpressible("its step calls mm, which is not elementwise")
        for step in [row] if record in self._mixes else range(steps):
            source = self.term(inputs[step, places % columns])
            if source.op != "input" or source.value != (step, None):
                raise Inexpressible("it mixes something other than the steps of its input")
        if record not in self._mixes:
            offsets = bias[0].expand(steps, columns)[:, 0] if bias else None
            self._mixes[record] = self._step_mix(weight, offsets)
        return Term("input", value=(row, self._mixes[record]))

    def _elements_of(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The parameter that these come from, and the place of each in it, or -1 for a zero."""
        found, sources = torch.full(codes.shape, -1), set()
        for record in (codes >> PLACE_BITS).unique():
            chosen = codes >> PLACE_BITS == record
            term = self.term(codes[chosen])
            if self.facts[term].fixed == 0:
                continue
            factors = term.args if term.op == "*" else (number(1), term)
            mask, weight = sorted(factors, key=self._is_parameter)
            kept = self._values(mask)
            if not (self._is_parameter(weight) and ((kept == 0) | (kept == 1)).all()):
                raise Inexpressible("the weights with which it mixes the steps are scaled or fixed")
            sources.add(weight.value.held.source)
            found[chosen] = torch.where(kept == 1, weight.value.places, -1)
        if len(sources) != 1:
            raise Inexpressible("the weights with which it mixes the steps are not one parameter")
        return sources.pop(), found

    def _is_parameter(self, term: Term) -> bool:
        return term.op == "tensor" and self.facts[term].record.is_learned

    def _values(self, term: Term) -> Tensor:
        if self._is_parameter(term):
            raise Inexpressible("the weights with which it mixes the steps are computed")
        if term.op == "tensor":
            return term.value.held.values[term.value.places].double()
        if term.op == "number":
            return torch.tensor([term.value], dtype=torch.float64)
        return MEANINGS[term.op](*map(self._values, term.args))

    def _step_mix(self, matrix: Tensor, offsets: Tensor | None) -> StepMix:
        weight, found = self._elements_of(matrix)
        steps = torch.arange(len(matrix))
        age, whole = steps[:, None] - steps, torch.arange(matrix.numel()).view(matrix.shape)
        fields: Fields = {"bias": offsets is not None}
        expected, expected_offsets = whole, steps
        if weight.dim() == 1:
            fields |= {"band": len(weight), "sliding": True}
            expected, expected_offsets = len(weight) - 1 - age, torch.zeros_like(steps)
        elif (found < 0).any():
            fields["band"] = int((found[-1] >= 0).sum())
        if "band" in fields:
            expected = torch.where((age >= 0) & (age < fields["band"]), expected, -1)
        bias, at = (None, expected_offsets) if offsets is None else self._elements_of(offsets)
        if not (torch.equal(found, expected) and torch.equal(at, expected_offsets)):
            raise Inexpressible("it mixes the steps neither all, nor in a band, nor by sliding")
        return StepMix(weight, bias, fields)

    # ---- autograd.Function ---------------------------------------------------------------------

    def _gradient(self, value: Term, seed: Term, *pairs: Term) -> Term:
        args = [value]
        for source, gradient in zip(pairs[::2], pairs[1::2], strict=True):
            if self.facts[source].flows:
                args += [source, self._slope(gradient, seed)]
        return call("gradient", *args) if len(args) > 1 else call("detach", value)

    def _slope(self, term: Term, seed: Term) -> Term:
        """The factor by which `term` is a multiple of the incoming gradient."""
        if term is seed or self.facts[term].fixed == 0:
            return number(term is seed)
        op, args = term.op, term.args
        reads = [arg in self._seeded for arg in args]
        if op == "*" and reads.count(True) == 1:
            return _times(*(self._slope(a, seed) if a in self._seeded else a for a in args))
        if op == "/" and reads == [True, False]:
            return self._slope(args[0], seed) / args[1]
        if op in ("+", "-", "neg") and any(reads):
            return call(op, *(self._slope(arg, seed) for arg in args))
        if op == "where" and not reads[0]:
            return call(op, args[0], *(self._slope(arg, seed) for arg in args[1:]))
        raise Inexpressible(
            "the backward of its autograd.Function is not the incoming gradient times a slope"
        )
