"""The formula of an `elementwise` layer: terms whose leaves are layers and stored tensors."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .equations.terms import Term, in_order, rewritten, text
from .graph import Fields, Node, Shape

MOST_INPUTS, MOST_PARAMETERS, MOST_TERMS, DEEPEST = 4, 16, 200, 24  # in a layer, and in a line
VARIABLES = ("x", "y", "z", "w")


@dataclass(eq=False)
class Parameter:
    """A tensor of the weights file."""

    key: str
    tensor: Tensor
    fields: Fields  # how it lines up with the steps and the frame
    steps: int


def leaf(value: Any) -> Term:
    return Term("leaf", value=value)


def leaves_of(term: Term, kind: type) -> list[Any]:
    values = (part.value for part in in_order([term]) if isinstance(part.value, kind))
    return list(dict.fromkeys(values))


def substituted(term: Term, change: Callable[[Any], Term | None]) -> Term:
    """`change` is given each leaf's value, and may return a term to stand in its place."""
    return rewritten([term], lambda old, new: (old.op == "leaf" and change(old.value)) or new)[0]


def factor_of(term: Term) -> float | None:
    """If the term is no more than that many times a leaf."""
    if term.op == "*" and term.args[1].op == "number":
        inner = factor_of(term.args[0])
        return None if inner is None else inner * term.args[1].value
    return 1.0 if term.op == "leaf" else None


def fits_a_layer(term: Term) -> bool:
    return (
        len(leaves_of(term, Node)) <= MOST_INPUTS
        and len(leaves_of(term, Parameter)) <= MOST_PARAMETERS
        and len(in_order([term])) <= MOST_TERMS
    )


def _lines(term: Term, names: dict[Term, str]) -> list[str]:
    """Names the parts that are used more than once, or that would nest too deep."""
    parts = [part for part in in_order([term]) if part.args]
    uses = Counter(arg for part in parts for arg in part.args)
    depths: dict[Term, int] = {}
    lines: list[str] = []
    for part in parts[:-1]:
        depths[part] = 1 + max(depths.get(arg, 0) for arg in part.args)
        if uses[part] > 1 or depths.get(part) == DEEPEST:
            lines.append(f"u{len(lines) + 1} = {text(part, names)}")
            names[part], depths[part] = f"u{len(lines)}", 0
    return lines


def define(node: Node, term: Term, heads: int = 1) -> Node:
    """Makes `node` the layer that computes `term`."""
    inputs = tuple(leaves_of(term, Node))
    words: dict[Any, str] = dict(zip(inputs, VARIABLES, strict=False))
    by_use: dict[tuple[str, str], str] = {}
    node.tensors, node.keys, parameters = {}, {}, {}
    for own in leaves_of(term, Parameter):
        word = words[own] = by_use.setdefault((own.key, repr(own.fields)), f"p{len(by_use) + 1}")
        node.tensors[word], node.keys[word] = own.tensor, own.key
        parameters[word] = {"name": own.key} | own.fields
    names = {part: words[part.value] for part in in_order([term]) if part.op == "leaf"}
    fields = {
        "variables": list(VARIABLES) if len(inputs) == len(VARIABLES) else None,
        "heads": heads if heads > 1 else None,
        "shape": None if any(source.shape == node.shape for source in inputs) else list(node.shape),
        "parameters": parameters,
        "step": _lines(term, names),
        "output": text(term, names),
    }
    node.type, node.inputs, node.term = "elementwise", inputs, term
    node.fields = {key: value for key, value in fields.items() if value}
    return node


def elementwise(name: str, shape: Shape, term: Term, heads: int = 1) -> Node:
    return define(Node("elementwise", name, shape), term, heads)
