"""The layers that a trace has found, and their form in a model file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

Shape = tuple[int, ...]
Fields = dict[str, Any]

SHAREABLE = {"conv1d", "conv2d", "conv_transpose2d", "linear"}  # layers that take "weights_of"
RESHAPING = {"flatten", "unflatten", "reshape"}


class ConversionError(Exception):
    """The module cannot be converted as it is, or the result does not agree with it."""


class Inexpressible(Exception):
    """Why one operation has no equivalent. The tracer adds where it happened."""


@dataclass(eq=False)
class Node:
    """A layer. "input" and "membrane" stand for values that are no layer's output."""

    type: str
    name: str
    shape: Shape  # of one sample at one step
    inputs: tuple["Node", ...] = ()
    fields: Fields = field(default_factory=dict)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)  # of tensors that are not "<name>.<role>"
    term: Any = None  # what an elementwise layer computes from its inputs
    calls: list[int] = field(default_factory=list)  # how many steps each call took at once
    hoisted: bool = False  # its input is the same at every step
    steps_shown: int = 0  # for which a call returned its output as a tensor
    spikes: bool = False  # its output takes a few values, so that rounding can flip one

    @property
    def layer(self) -> "Node":
        """The neuron, for a membrane."""
        return self.inputs[0] if self.type == "membrane" else self

    @property
    def keyed(self) -> dict[str, torch.Tensor]:
        """Its tensors, by their keys in a weights file."""
        return {self.keys.get(role, f"{self.name}.{role}"): t for role, t in self.tensors.items()}


class Graph:
    """Folds a loop over time: the same work on the same layers is one node, whatever the step."""

    def __init__(self, input_shape: Shape, module_names: set[str]) -> None:
        self.input = Node("input", "input", input_shape)
        self.nodes: list[Node] = []
        self._module_names = module_names
        self._by_work: dict[tuple[object, ...], Node] = {}
        self._by_name = {"input": self.input}

    def add(self, node: Node, *, owns_name: bool = False) -> Node:
        """Returns the node that does this work. One that `owns_name` has weights or a state."""
        for source in node.inputs:
            if source.type == "membrane":
                raise Inexpressible(
                    f'it reads the membrane of "{source.name}"; a membrane can only be a result'
                )
        work = (node.type, node.name, node.inputs, repr(node.fields))
        if work in self._by_work:
            return self._by_work[work]
        is_shared = (
            node.type in SHAREABLE and self._by_name.get(node.name, self.input).type == node.type
        )
        if owns_name and not is_shared:
            self._require_free(node.name)
        else:
            node.name = self._free_name(node.name)
        self._by_work[work] = self._by_name[node.name] = node
        self.nodes.append(node)
        return node

    def _require_free(self, name: str) -> None:
        if name in ("", "input"):
            raise Inexpressible(f'a layer cannot be called "{name}"; rename or wrap the module')
        if name in self._by_name:
            raise Inexpressible(
                "it is used on two different inputs; a neuron or a norm cannot be shared or "
                "recurrent"
            )

    def _free_name(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._by_name or (name != wanted and name in self._module_names):
            number += 1
            name = f"{wanted}_{number}"
        return name

    def bare(self, node: Node) -> Node:
        """The layer whose elements these are, before any reshape."""
        return node.inputs[0] if node.type in RESHAPING else node

    def reshaped(self, node: Node, shape: Shape) -> Node:
        node = self.bare(node)
        if node.shape == shape:
            return node
        if len(shape) == 1:
            return self.add(Node("flatten", f"{node.name}.flatten", shape, (node,)))
        kind = "unflatten" if (len(node.shape), len(shape)) == (1, 3) else "reshape"
        return self.add(Node(kind, f"{node.name}.{kind}", shape, (node,), {"shape": list(shape)}))

    def leading_to(self, results: list[Node]) -> list[Node]:
        needed = {result.layer for result in results}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.inputs)
        return [node for node in self.nodes if node in needed]


def tensors_of(nodes: list[Node]) -> dict[str, torch.Tensor]:
    """The module's own tensors, by their keys in a weights file."""
    found = {key: value for node in nodes for key, value in node.keyed.items()}
    uses = Counter(id(tensor) for tensor in found.values())
    if tied := [key for key, tensor in found.items() if uses[id(tensor)] > 1]:
        raise ConversionError(f"layers cannot share a tensor, as these do: {', '.join(tied)}")
    return found


def layers_of(nodes: list[Node]) -> list[Fields]:
    layers = []
    previous = "input"
    for node in nodes:
        layer: Fields = {"type": node.type, "name": node.name}
        sources = [source.name for source in node.inputs]
        if sources != [previous]:
            layer["inputs"] = sources
        layers.append(layer | node.fields)
        previous = node.name
    return layers


def frozen_field(parameters: list[torch.Tensor]) -> Fields:
    return {} if any(parameter.requires_grad for parameter in parameters) else {"frozen": True}
