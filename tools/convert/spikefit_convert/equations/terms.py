"""Expressions of the model file's language: how they are built, written and evaluated."""

import math
import operator
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph import Inexpressible

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
TRUTHS = {*COMPARISONS, "and", "or", "not"}  # they give 0 or 1, and no gradient
BINDING = {"or": 1, "and": 2, "not": 3, **dict.fromkeys(COMPARISONS, 4), "+": 5, "-": 5}
BINDING |= {"*": 6, "/": 6, "%": 6, "neg": 7, "**": 8}
ATOM = 9
FUNCTIONS = (
    *("abs", "sign", "floor", "ceil", "round", "trunc", "sqrt", "rsqrt", "exp", "expm1", "log"),
    *("log1p", "sin", "cos", "tan", "atan", "tanh", "cosh", "sinh", "erf", "sigmoid", "relu"),
)


def _operator(op: str, reflected: bool = False) -> Callable[[Any, Any], "Term"]:
    return lambda a, b: call(op, b, a) if reflected else call(op, a, b)


@dataclass(eq=False, repr=False)
class Term:
    """An operator or function and its arguments, or a leaf, such as a "number" or a "name"."""

    op: str
    args: tuple["Term", ...] = ()
    value: Any = None  # a leaf's

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", True)
    __pow__, __lt__, __le__ = _operator("**"), _operator("<"), _operator("<=")
    __gt__, __ge__ = _operator(">"), _operator(">=")

    def __neg__(self) -> "Term":
        return call("neg", self)

    def is_number(self, value: float) -> bool:
        return self.op == "number" and self.value == value


def number(value: float) -> Term:
    return Term("number", value=float(value))


def name(text: str) -> Term:
    return Term("name", value=text)


def call(op: str, *args: Any) -> Term:
    return Term(op, tuple(arg if isinstance(arg, Term) else number(arg) for arg in args))


def in_order(roots: Iterable[Term], without: Container[Term] = ()) -> list[Term]:
    """Each term once, after its arguments. An unrolled loop is too deep for recursion."""
    done: dict[Term, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        term, is_ready = stack.pop()
        if is_ready:
            done[term] = None
        elif term not in done and term not in without:
            stack += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(done)


def rewritten(roots: list[Term], change: Callable[[Term, Term], Term]) -> list[Term]:
    """From the leaves up. `change` is given each term, and its copy with the new arguments."""
    new: dict[Term, Term] = {}
    for term in in_order(roots):
        copy = Term(term.op, tuple(new[arg] for arg in term.args), term.value)
        new[term] = change(term, copy if term.args else term)
    return [new[root] for root in roots]


# ---- Text --------------------------------------------------------------------------------------


def shortest(value: float) -> float:
    """The shortest decimal that reads back as the same float32."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def _written(term: Term, names: dict[Term, str]) -> tuple[str, int]:
    """The text, and how tightly it binds."""

    def operand(at: int, least: int) -> str:
        words, binding = _written(term.args[at], names)
        return words if binding >= least else f"({words})"

    if term in names or term.op == "name":
        return names.get(term, term.value), ATOM
    if term.op == "number":
        if math.isnan(term.value):
            raise Inexpressible("one of its constants is not a number")
        words = repr(shortest(term.value)).removesuffix(".0")
        return words, BINDING["neg"] if words[0] == "-" else ATOM
    if term.op not in BINDING:
        return f"{term.op}({', '.join(operand(at, 0) for at in range(len(term.args)))})", ATOM
    binding = BINDING[term.op]
    if len(term.args) == 1:
        return ("-" if term.op == "neg" else "not ") + operand(0, binding + 1), binding
    is_chain = term.op in ("**", *COMPARISONS)
    return f"{operand(0, binding + is_chain)} {term.op} {operand(1, binding + 1)}", binding


def text(term: Term, names: dict[Term, str] | None = None) -> str:
    """Terms in `names` are not spelled out."""
    return _written(term, names or {})[0]


# ---- Values ------------------------------------------------------------------------------------


def _with_gradient(value: Tensor, *pairs: Tensor) -> Tensor:
    result = value.detach()
    for source, slope in zip(pairs[::2], pairs[1::2], strict=True):
        result = result + (source - source.detach()) * slope.detach().nan_to_num(0.0)
    return result


def _clamp(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """A model file's, which passes the whole gradient at its limits whatever PyTorch's does."""
    above = torch.where(x < low, low, x)
    return torch.where(above > high, high, above)


def _truth(test: Callable[..., Tensor], *args: Tensor) -> Tensor:
    return test(*args).to(args[0].dtype)


_TESTS: dict[str, Any] = {"<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge}
_TESTS |= {"==": torch.eq, "!=": torch.ne}
_TESTS |= {op: getattr(torch, f"logical_{op}") for op in ("and", "or", "not")}
MEANINGS: dict[str, Callable[..., Tensor]] = {
    **{op: getattr(torch, op) for op in (*FUNCTIONS, "neg", "detach")},
    **{op: partial(_truth, test) for op, test in _TESTS.items()},
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "%": torch.remainder,
    "clamp": _clamp,
    "min": torch.minimum,
    "max": torch.maximum,
    "softplus": torch.nn.functional.softplus,
    "where": lambda test, a, b: torch.where(test != 0, a, b),
    "gradient": _with_gradient,
}


def evaluate(ordered: list[Term], known: dict[Term, Tensor]) -> dict[Term, Tensor]:
    """In float64, for terms that are `in_order`. `known` has all leaves but the numbers."""
    values = dict(known)
    for term in ordered:
        if term in known:
            continue
        if term.op == "number":
            values[term] = torch.tensor(term.value, dtype=torch.float64, device="cpu")
        else:
            values[term] = MEANINGS[term.op](*(values[arg] for arg in term.args))
    return values
