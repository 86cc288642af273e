"""Recognises a step that equals a built-in neuron, which has a fused kernel.

How the step answers one pulse, while it is kept from firing, gives the constants that a built-in
neuron would need. Each neuron with such constants is then run beside the step, in float64, and is
taken if its spikes and all its gradients are the same.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph import Fields
from ..surrogates import Spike, recognise
from .steps import LANES, Step, agree, any_values, noise
from .terms import COMPARISONS, Term, evaluate, in_order, rewritten, shortest

STEPS = 8
FAR = 12  # neurons whose inputs are large
NORSES_DT = 0.001
SIMPLE = {"input", "state", "+", "-", "*", "/", "neg", "detach", "where", ">", ">="}
LEARNABLE = {"alpha", "beta", "threshold", "w"}

Constants = dict[str, Any]  # numbers, "parameter" terms and settings, by a model file's keys
Dynamics = Callable[..., Iterator[tuple[Tensor, Tensor]]]  # each step's output and membrane


@dataclass
class Builtin:
    type: str
    constants: Constants
    shows_membrane: bool  # the step's second result is the layer's membrane


def _leaky(inputs: Tensor, fire: Spike, **c: Any) -> Iterator[tuple[Tensor, Tensor]]:
    v = i = torch.zeros_like(inputs[0])
    beta, threshold, reset = c["beta"].clamp(0, 1), c["threshold"], c["reset_mechanism"]
    for x in inputs:
        r = (v > threshold).double() * (reset != "none")
        i = c["alpha"].clamp(0, 1) * i + x if "alpha" in c else x
        h = beta * v + i - r * threshold
        if reset == "zero":
            h = (1 - r) * (beta * v + i) if "alpha" in c else beta * (1 - r) * v + i
        s = fire(h - threshold)
        v = h if c.get("reset_delay", True) else h - (s - r) * (h if reset == "zero" else threshold)
        yield s, h


def _lif(inputs: Tensor, fire: Spike, **c: Any) -> Iterator[tuple[Tensor, Tensor]]:
    v = rest = 0.0 if c["v_reset"] is None else c["v_reset"]
    k = 1 / c["tau"] if "tau" in c else c["w"].sigmoid() if "w" in c else 0
    for x in inputs:
        h = v + k * (rest - v) + (k * x if c.get("decay_input") else x)
        s = fire(h - c["v_threshold"])
        r = s.detach() if c["detach_reset"] else s
        v = h - r * c["v_threshold"] if c["v_reset"] is None else (1 - r) * h + r * rest
        yield s, h


def _li_box(inputs: Tensor, _: Spike, **c: Any) -> Iterator[tuple[Tensor, Tensor]]:
    v = c["v_leak"]
    for x in inputs:
        v = v + c["dt"] * c["tau_mem_inv"] * (c["v_leak"] - v + x)
        yield v, v


DYNAMICS: dict[str, Dynamics] = {"leaky": _leaky, "synaptic": _leaky, "li_box": _li_box}
DYNAMICS |= dict.fromkeys(("if", "lif", "plif"), _lif)


def _each(**choices: Any) -> Iterator[Constants]:
    for chosen in itertools.product(*choices.values()):
        yield dict(zip(choices, chosen, strict=True))


def spike_of(term: Term) -> tuple[Spike, bool] | None:
    """Its function of the distance above the threshold, and whether it fires at the threshold."""
    if term.op != "gradient" or term.args[0].op not in (">", ">="):
        return None
    level, threshold = term.args[0].args
    ordered = in_order([term], {level, threshold})
    if any(not own.args and own.op != "number" for own in ordered):
        return None
    base = torch.tensor(threshold.value if threshold.op == "number" else 0.0, dtype=torch.float64)

    def fire(distance: Tensor) -> Tensor:
        return evaluate(ordered, {level: distance + base, threshold: base})[term]

    return fire, term.args[0].op == ">="


class _Comparison:
    def __init__(self, step: Step) -> None:
        self.step = step
        self.known = any_values(step)
        self.output = step.results[0]

    def _may_be(self, values: Tensor) -> list[Any]:
        """A constant that has these values is a number, or else one of the parameters."""
        values = values.detach().expand(LANES)
        is_number = torch.allclose(values, values[0], rtol=1e-9, atol=1e-12)
        return [float(values[0].round(decimals=13))] if is_number else list(self.known)

    def _response(self, watched: Callable[[dict[Term, Tensor]], Tensor]) -> list[Tensor]:
        """At rest, and what a pulse of 1 adds to that at once and a step later."""
        tests = (term for term in in_order(self.step.roots) if term.op in COMPARISONS)
        silent = self.known | dict.fromkeys(tests, torch.zeros((), dtype=torch.float64))
        pulse = torch.tensor([[1.0], [0.0]], dtype=torch.float64)
        rest, after = ([*map(watched, self.step.run(x, silent))] for x in (0 * pulse, pulse))
        return [rest[0], after[0] - rest[0], after[1] - rest[1]]

    def _distance(self, values: dict[Term, Tensor]) -> Tensor:
        level, threshold = self.output.args[0].args
        return values[level] - values[threshold]

    def _own_decays(self) -> list[Tensor]:
        """Those of the states that follow the input and no other state."""
        found = []
        for state, update in self.step.updates.items():
            ordered = in_order([update])
            if [term for term in ordered if term.op == "state"] == [state]:
                others = {t: torch.zeros(()).double() for t in ordered if t.op == "input"}
                one = torch.ones((), dtype=torch.float64)
                found.append(evaluate(ordered, self.known | others | {state: one})[update])
        return found

    def integrators(self) -> Iterator[tuple[str, Constants]]:
        rest, gain, _ = self._response(lambda values: values[self.output])
        if ((gain > 0) & (gain <= 2)).all():
            rates = self._may_be(gain / NORSES_DT)
            for own in _each(tau_mem_inv=rates, v_leak=self._may_be(rest), dt=[NORSES_DT]):
                yield "li_box", own

    def like_snntorch(self) -> Iterator[tuple[str, Constants]]:
        rest, _, later = self._response(self._distance)
        kinds = [("leaky", {"beta": self._may_be(later)})]
        for alpha in self._own_decays() if len(self.step.updates) > 1 else []:
            decays = {"alpha": self._may_be(alpha), "beta": self._may_be(later - alpha)}
            kinds.append(("synaptic", decays))
        resets = {"threshold": self._may_be(-rest), "reset_mechanism": ["subtract", "zero", "none"]}
        for kind, decays in kinds:
            for own in _each(**decays, **resets):
                yield kind, own
                if own["reset_mechanism"] != "none":
                    yield kind, own | {"reset_delay": False}

    def like_spikingjelly(self) -> Iterator[tuple[str, Constants]]:
        rest, gain, later = self._response(self._distance)
        leak = 1 - later / gain
        scales = [False] if self._may_be(gain) == [1] else [True]
        kinds: list[tuple[str, Constants]] = [("if", {})]
        if self._may_be(leak) != [0]:
            taus = [tau for tau in self._may_be(1 / leak) if isinstance(tau, Term) or tau > 1]
            kinds = [("lif", {"tau": taus, "decay_input": scales})]
            kinds += [("plif", {"w": list(self.known), "decay_input": scales})]
        starts = {start.value for start in self.step.starts.values() if start.op == "number"}
        for (kind, own), start in itertools.product(kinds, sorted(starts | {0.0})):
            resets = {"v_reset": [start, None] if start == 0 else [start]}
            thresholds = self._may_be(start - rest)
            for each in _each(**own, v_threshold=thresholds, **resets, detach_reset=[False, True]):
                yield kind, each

    def _value(self, constant: Any) -> Any:
        if isinstance(constant, float):
            return torch.tensor(constant, dtype=torch.float64)
        return self.known[constant] if isinstance(constant, Term) else constant

    def first_equal(self, guesses: Iterator[tuple[str, Constants]], fire: Any) -> Builtin | None:
        """Most inputs are near what makes a neuron at rest fire, and some are far from it."""
        watched = self._distance if fire else lambda values: values[self.output]
        rest, gain, _ = self._response(watched)
        size = (rest / gain).detach().abs().nan_to_num(1.0, 1.0).clamp(min=0.1) if fire else 1
        inputs = 3 * noise(STEPS, LANES) - 0.7
        inputs[:, :FAR] = (inputs[:, :FAR] - 0.8) * torch.logspace(0.3, 5, FAR, device="cpu")
        inputs = (size * inputs).requires_grad_()
        steps = self.step.run(inputs, self.known)
        theirs = [[values[result] for values in steps] for result in self.step.results]
        sources = [inputs, *self.known.values()]
        for kind, constants in guesses:
            if not _is_allowed(constants):
                continue
            values = {key: self._value(constant) for key, constant in constants.items()}
            outputs, membranes = map(
                list, zip(*DYNAMICS[kind](inputs, fire, **values), strict=True)
            )
            if agree(outputs, theirs[0], sources):
                return Builtin(
                    kind, constants, theirs[1:] != [] and agree(membranes, theirs[1], sources)
                )
        return None


def _is_allowed(constants: Constants) -> bool:
    parameters = {key: own.value for key, own in constants.items() if isinstance(own, Term)}
    return all(
        "step" not in own.per and (key in LEARNABLE or not own.is_learned)
        for key, own in parameters.items()
    )


def _above(threshold: float) -> float:
    return shortest(float(np.nextafter(np.float32(threshold), np.float32(np.inf))))


def _is_simple(step: Step) -> bool:
    """No test on some inputs could rule out a clamp or a function that acts only on others."""
    values = rewritten(step.roots, lambda _, new: new.args[0] if new.op == "gradient" else new)
    moving: set[Term] = set()
    for term in in_order(values):
        if term.op in ("input", "state", "map", "name") or not moving.isdisjoint(term.args):
            moving.add(term)
    has_one_input = len(step.leaves("input")) == 1
    return has_one_input and 0 < len(step.updates) <= 3 and all(t.op in SIMPLE for t in moving)


def builtin_of(step: Step) -> Builtin | None:
    if not _is_simple(step):
        return None
    comparison, spike = _Comparison(step), spike_of(step.results[0])
    if spike is None:
        return comparison.first_equal(comparison.integrators(), None)
    fire, fires_at_threshold = spike
    surrogate: Fields | None = recognise(fire, fires_at_threshold)
    if surrogate is None:
        return None
    found = None if fires_at_threshold else comparison.first_equal(comparison.like_snntorch(), fire)
    found = found or comparison.first_equal(comparison.like_spikingjelly(), fire)
    if found is None:
        return None
    threshold = found.constants.get("v_threshold")
    if threshold is not None and not fires_at_threshold:  # these types fire at their threshold
        if isinstance(threshold, Term) or not math.isfinite(threshold):
            return None
        found.constants["v_threshold"] = _above(threshold)
    found.constants["surrogate"] = surrogate
    return found
