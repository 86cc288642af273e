"""What a rule is given about one call of a function, and the list of the rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from .constants import Constants
from .frames import Frames
from .graph import Graph, Inexpressible, Node, frozen_field
from .layouts import spread
from .moves import Call
from .provenance import Ledger


@dataclass
class Site:
    graph: Graph
    ledger: Ledger
    constants: Constants
    call: Call
    name: str  # for a layer that has no weights to be named after
    samples: int
    result: Tensor
    made: Node | None = None  # the last layer that the call added to
    accounted: set[int] = field(default_factory=set)  # the untraced operands that it has kept

    def is_traced(self, value: Any) -> bool:
        return id(value) in self.call.before

    def look(self, tensor: Tensor, leading: int = 0) -> Frames:
        """As it is: it may carry a constant factor, and repeat values."""
        return self.ledger.read(self.call.origins(tensor), leading)

    def read(self, tensor: Tensor, leading: int = 0) -> Frames:
        """As a layer's input."""
        return spread(self.graph, self.ledger.plain(self.look(tensor, leading)))

    def add(self, node: Node, source: Frames, *, is_affine: bool = False) -> Frames:
        """What `is_affine` commutes with a mean over time, so it may follow one."""
        for when in {row.when for row in source.rows}:
            if not when.is_plain and not (when.is_mean and is_affine):
                raise Inexpressible(
                    "its input was reduced over time; only linear layers may follow a sum or a "
                    "mean over time, and none a maximum"
                )
        node = self.made = self.graph.add(node, owns_name=bool(node.tensors) and not node.term)
        node.calls.append(len(source.rows) // self.samples)
        node.hoisted = not source.rows[0].when.steps
        return source.of(node)

    def owning(self, node: Node, **tensors: Any) -> Node:
        """Gives a layer its module's tensors, and that module's name."""
        node.tensors = {role: tensor for role, tensor in tensors.items() if tensor is not None}
        if node.tensors:
            node.name = self.constants.key_of(tensors["weight"]).rpartition(".")[0]
            node.fields |= frozen_field([t for r, t in node.tensors.items() if r in TRAINED])
        for role, tensor in node.tensors.items():
            node.keys[role] = f"{node.name}.{role}".lstrip(".")
            if self.constants.key_of(tensor) != node.keys[role]:
                raise Inexpressible(
                    f'its {role} is not its own module\'s "{role}", but computed or borrowed'
                )
            self.accounted.add(id(tensor))
        return node


TRAINED = ("weight", "bias")
Rule = Callable[..., Frames]  # takes a `Site`, and then the function's own arguments
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: bool, what: str) -> None:
    if not condition:
        raise Inexpressible(f"there is no layer for {what}")
