"""Finds the one step of which an unrolled run is the repetition.

The run is cut into steps, and whatever crosses a cut is a state. A late step is taken as the
pattern, and then matched against every step, from the last to the first. That proves the pattern,
and tells what the states start from and which constants differ from step to step.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ..graph import Inexpressible
from .terms import Term, call, in_order, number
from .unrolling import Unroller

MOST_STATES = 15


class StepsDiffer(Inexpressible):
    pass


class _Mismatch(Exception):
    pass


@dataclass
class Pattern:
    """Its leaves are "input", "state" and "blank", which is a constant or a parameter."""

    results: list[Term] = field(default_factory=list)
    updates: dict[Term, Term] = field(default_factory=dict)  # each state's value for the next step
    starts: dict[Term, Term] = field(default_factory=dict)
    blanks: dict[Term, dict[int, Term]] = field(default_factory=dict)  # what each is, at each step
    first: list[Term] | None = None  # the results and updates of a first step unlike the others
    origins: dict[Term, Term] = field(default_factory=dict)  # a term of the run, for each


class _Cut:
    """The pattern that one way to cut the run gives."""

    def __init__(self, run: "Roller", offset: int) -> None:
        self.pattern = Pattern()
        self._run = run
        self._ends = [anchor + offset for anchor in run.anchors]
        self._made: dict[object, Term] = {}
        self._pending: deque[tuple[Term, Term, int]] = deque()
        last = len(run.steps) - 1
        self.pattern.results = [self._abstract(term, last) for term in run.steps[last]]
        while self._pending and len(self.pattern.updates) <= MOST_STATES:
            state, term, step = self._pending.popleft()
            self.pattern.updates[state] = self._abstract(term, step)

    @property
    def is_valid(self) -> bool:
        maps = (term for term in self._made.values() if term.op == "map")
        reads = ([arg.op for arg in term.args] for term in maps)
        return not self._pending and all(ops in (["state"], ["input", "state"]) for ops in reads)

    def _step_of(self, term: Term) -> int:
        facts = self._run.facts[term]
        if term.op == "input":
            return facts.latest
        by_order = bisect_left(self._ends, facts.record.serial)
        return min(max(by_order, facts.latest), self._run.needed[term])

    def _abstract(self, term: Term, step: int) -> Term:
        facts = self._run.facts[term]
        age = None if facts.latest < 0 else step - self._step_of(term)
        key = self._run.latest_of(term), age
        if key not in self._made:
            if facts.fixed is not None or term.op == "tensor":
                made = Term("blank")
            elif age:
                made = Term("state")
                self._pending.append((made, term, step - 1))
            else:
                args = tuple(self._abstract(arg, step) for arg in term.args)
                made = Term(term.op, args, term.value[1] if term.op == "input" else term.value)
            self._made[key], self.pattern.origins[made] = made, term
        return self._made[key]


class Roller:
    """`steps` has the results of each step."""

    def __init__(self, unroller: Unroller, steps: list[list[Term]]) -> None:
        self.facts, self.steps = unroller.facts, steps
        self.needed: dict[Term, int] = {}  # the first step whose results need it
        self.anchors: list[int] = []  # how many operations had been done when they were ready
        for step, results in enumerate(steps):
            new = in_order(results, self.needed)
            self.needed |= dict.fromkeys(new, step)
            records = (self.facts[term].record for term in new)
            serials = (record.serial for record in records if unroller.uses[record] == 1)
            self.anchors.append(max([*serials, *self.anchors[-1:]], default=0))
        self._later = self._counterparts() if len(steps) > 1 else {}

    def _counterparts(self) -> dict[Term, Term]:
        """For each term, that which plays its part one step later."""
        later: dict[Term, Term] = {}
        seen, pairs = set(), deque(zip(self.steps[-1], self.steps[-2], strict=True))
        while pairs:
            a, b = pairs.popleft()
            if a is b or a in seen:
                continue
            seen.add(a)
            if self._position(a) > self._position(b):
                later.setdefault(b, a)
            if a.op == b.op:
                pairs.extend(zip(a.args, b.args, strict=False))
        return later

    def _position(self, term: Term) -> tuple[int, int]:
        return self.needed[term], self.facts[term].record.serial

    def latest_of(self, term: Term) -> Term:
        while term in self._later:
            term = self._later[term]
        return term

    def _offsets(self) -> list[int]:
        """What follows a step's results, and reads no new input, may belong to that step."""
        last = len(self.steps) - 1
        free = (self.facts[term] for term, step in self.needed.items() if step == last > 0)
        serials = {facts.record.serial for facts in free if 0 <= facts.latest < last}
        return sorted({0} | {max(serial - self.anchors[-2], 0) for serial in serials})

    def roll(self) -> Pattern:
        """With the fewest states, and if possible a first step like the others."""
        cuts = [_Cut(self, offset) for offset in self._offsets()]
        patterns = sorted((c.pattern for c in cuts if c.is_valid), key=lambda p: len(p.updates))
        if not patterns:
            has_maps = any(term.op == "map" for term in self.needed)
            raise Inexpressible(
                "a linear map in its step reads neither its input nor the step before"
                if has_maps
                else f"it has more than {MOST_STATES} states"
            )
        proved = []
        for pattern in self._proved(patterns):
            if pattern.first is None:
                return pattern
            proved.append(pattern)
        if not proved:
            raise StepsDiffer("it does not compute the same at every step")
        return proved[0]

    # ---- Matching ------------------------------------------------------------------------------

    def _proved(self, patterns: list[Pattern]) -> Iterator[Pattern]:
        for pattern in patterns:
            pattern.blanks = defaultdict(dict)
            states: dict[Term, Term] = {}
            try:
                for step in reversed(range(1, len(self.steps))):
                    states = self._match(pattern, step, states)
            except _Mismatch:
                continue
            try:
                starts = self._match(pattern, 0, states)
                if any(self.facts[term].latest >= 0 for term in starts.values()):
                    raise _Mismatch
            except _Mismatch:
                starts = {}
                first = [*self.steps[0], *(states.get(own, number(0)) for own in pattern.updates)]
                pattern.first = [self._spelled_out(pattern, term, {}) for term in first]
            for state in pattern.updates:
                pattern.starts[state] = self._spelled_out(pattern, starts.get(state, number(0)), {})
            yield pattern

    def _spelled_out(self, pattern: Pattern, term: Term, made: dict[Term, Term]) -> Term:
        """A term of the first step, with the leaves of a pattern."""
        if term not in self.facts or term in made:
            return made.get(term, term)
        if self.facts[term].fixed is not None or term.op == "tensor":
            made[term] = Term("blank")
            pattern.blanks[made[term]][0] = term
        elif term.op == "input":
            made[term] = Term("input", value=term.value[1])
        elif term.op == "map":
            made[term] = self._map_of_start(pattern, term)
        else:
            made[term] = call(term.op, *(self._spelled_out(pattern, a, made) for a in term.args))
        return made[term]

    def _map_of_start(self, pattern: Pattern, term: Term) -> Term:
        """In a first step that is spelled out, the states start from 0."""
        terms = in_order([*pattern.results, *pattern.updates.values()])
        same = [own for own in terms if own.op == "map" and own.value is term.value]
        if len(same) != 1 or self.facts[term.args[-1]].fixed != 0:
            raise StepsDiffer("its first step is unlike the others, and has a linear map")
        return same[0]

    def _is_same(self, a: Term, b: Term) -> bool:
        if a.op == b.op == "tensor":
            return bool(a.value.is_like(b.value))
        return a is b or (
            self.facts[a].fixed is not None and self.facts[a].fixed == self.facts[b].fixed
        )

    def _match(self, pattern: Pattern, step: int, after: dict[Term, Term]) -> dict[Term, Term]:
        """Given what the states are after the step, returns what they are before it."""
        pairs = [*zip(pattern.results, self.steps[step], strict=True)]
        pairs += [(pattern.updates[state], term) for state, term in after.items()]
        bound: dict[Term, Term] = {}
        seen = set()
        while pairs:
            ours, theirs = pair = pairs.pop()
            if pair in seen:
                continue
            seen.add(pair)
            if ours.op in ("state", "blank"):
                is_leaf = theirs.op == "tensor" or self.facts[theirs].fixed is not None
                is_known = self._is_same(bound.setdefault(ours, theirs), theirs)
                if not is_known or (ours.op == "blank" and not is_leaf):
                    raise _Mismatch
            else:
                pairs += self._parts(ours, theirs, step)
        for blank in (term for term in bound if term.op == "blank"):
            pattern.blanks[blank][step] = bound[blank]
        return {ours: theirs for ours, theirs in bound.items() if ours.op == "state"}

    def _parts(self, ours: Term, theirs: Term, step: int) -> list[tuple[Term, Term]]:
        # Until the input has reached a state, there is no gradient to stop or to replace.
        is_absent = ours.op in ("detach", "gradient") and ours.op != theirs.op
        if is_absent and not self.facts[theirs].flows:
            return [(ours.args[0], theirs)]
        value: Any = (step, ours.value) if ours.op == "input" else ours.value
        if (ours.op, len(ours.args), value) != (theirs.op, len(theirs.args), theirs.value):
            raise _Mismatch
        return list(zip(ours.args, theirs.args, strict=True))
