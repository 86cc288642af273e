"""A step as layers of a model file."""

import copy
import keyword
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..graph import Fields, Inexpressible, Node, Shape, frozen_field
from ..surrogates import recognise
from .built_in import Builtin, builtin_of, spike_of
from .recording import LinearMap
from .steps import STAIRS, Parameter, Step, tidied
from .terms import BINDING, MEANINGS, Term, call, in_order, rewritten, shortest, text
from .unrolling import StepMix

RESERVED = {*MEANINGS, *keyword.kwlist, "t", "pi", "inf", "spike"}
LONGEST_TERM = 24  # operations on one line
INPUT_NAMES = ("x", "y", "z", "u")


@dataclass
class Layer:
    type: str
    name: str
    fields: Fields = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)

    def hold(self, role: str, tensor: Tensor, key: str) -> bool:
        """Returns whether the model file must give the key."""
        self.tensors[role] = tensor
        self.keys[role] = key
        return key != f"{self.name}.{role}"

    def define(self, node: Node) -> Node:
        node.type, node.fields = self.type, copy.deepcopy(self.fields)
        node.tensors, node.keys = dict(self.tensors), dict(self.keys)
        return node


@dataclass
class Layers:
    neuron: Layer
    feeds: list[Layer | None] = field(default_factory=lambda: [None])  # what is before each input
    shows_membrane: bool = False
    is_discrete: bool = False  # its output takes only a few values
    knows_axes: bool = False  # it matters which of the frame's axes is which
    passes_gradient: bool = True

    @property
    def mixes_steps(self) -> bool:
        return any(feed and feed.type == "mix_steps" for feed in self.feeds)

    def define(self, node: Node) -> Node:
        node.spikes = self.is_discrete
        return self.neuron.define(node)


def is_discrete(term: Term) -> bool:
    if term.op in ("gradient", "detach"):
        return is_discrete(term.args[0])
    if term.op in ("+", "-", "*", "/", "neg", "where"):
        parts = [arg for arg in term.args[term.op == "where" :] if arg.op != "number"]
        return all(map(is_discrete, parts))
    return term.op in STAIRS


def _typical(tensor: Tensor) -> float:
    """What a run starts from if it is given no weights."""
    return 0.5 if tensor.is_meta else shortest(float(tensor.detach().float().mean()))


def _identifier(wanted: str, taken: set[str]) -> str:
    word = re.sub(r"\W", "_", wanted, flags=re.ASCII).strip("_")
    word = found = word if word[:1].isalpha() else f"p{word}"
    count = 1
    while found in taken or found in RESERVED:
        count += 1
        found = f"{word}{count}"
    taken.add(found)
    return found


def _with_stable_slopes(step: Step) -> Step:
    """Far below the threshold, snnTorch's way to write a sigmoid's slope gives NaN."""

    def stable(_: Term, term: Term) -> Term:
        spike = spike_of(term) if len(term.args) == 3 else None
        if spike is None or term.args[1] is not term.args[0].args[0]:
            return term
        found = recognise(*spike)
        if found is None or found["type"] != "sigmoid" or not term.args[0].args[1].is_number(0):
            return term
        level = call("sigmoid", found["slope"] * term.args[1])
        return call("gradient", *term.args[:2], found["slope"] * level * (1 - level))

    return tidied(step.with_roots(rewritten(step.roots, stable)))


@dataclass
class Writer:
    name: str
    frame: Shape
    keys: dict[int, str]
    device: torch.device

    def layers(self, step: Step) -> Layers:
        builtin = builtin_of(step)
        neuron = self._builtin(builtin) if builtin else self._equations(_with_stable_slopes(step))
        feeds = [self._feed(term.value) for term in step.leaves("input")]
        if any(feed and feed.name == self.name for feed in feeds):
            neuron.name = f"{self.name}.fire"
        is_mapped = any(isinstance(own.value, LinearMap) for own in in_order(step.roots))
        has_axes = any(set(own.value.per) - {"step"} for own in step.leaves("parameter"))
        shows = builtin.shows_membrane if builtin else "membrane" in neuron.fields
        return Layers(neuron, feeds, shows, is_discrete(step.results[0]), is_mapped or has_axes)

    def _key(self, tensor: Tensor) -> str:
        if id(tensor) not in self.keys:
            raise Inexpressible("the weight of its linear map is no module's parameter or buffer")
        return self.keys[id(tensor)]

    def _parameter(self, layer: Layer, role: str, parameter: Parameter) -> Fields:
        tensor = parameter.tensor if parameter.key else parameter.tensor.to(self.device)
        key = parameter.key or f"constants.{self.name}.{role}"
        fields: Fields = {"value": _typical(tensor)}
        if parameter.per:
            fields["per"] = parameter.per[0] if len(parameter.per) == 1 else list(parameter.per)
        fields |= {"learn": True} if parameter.is_learned else {}
        fields |= {"name": key} if layer.hold(role, tensor, key) else {}
        return fields | {"shape": list(tensor.shape)}

    # ---- Built-in neurons ----------------------------------------------------------------------

    def _builtin(self, builtin: Builtin) -> Layer:
        layer = Layer(builtin.type, self.name)
        for role, value in builtin.constants.items():
            if not isinstance(value, Term):
                layer.fields[role] = shortest(value) if isinstance(value, float) else value
                continue
            fields, parameter = self._parameter(layer, role, value.value), value.value
            is_plain = not parameter.per and "name" not in fields
            if role == "w":
                tau = shortest(max(1 + math.exp(-max(fields["value"], -80)), 1 + 1e-6))
                layer.fields["init_tau"] = tau if is_plain else fields | {"value": tau}
                layer.fields |= frozen_field([parameter.tensor])
            elif is_plain and parameter.is_learned:
                layer.fields |= {role: fields["value"], f"learn_{role}": True}
            else:
                layer.fields[role] = fields
        return layer

    # ---- Linear maps ---------------------------------------------------------------------------

    def _weights(self, layer: Layer, weight: Tensor, bias: Tensor | None) -> Layer:
        """The layer is named after them if their keys allow."""
        owner, _, role = self._key(weight).rpartition(".")
        if bias is not None and self._key(bias) != f"{owner}.bias".lstrip("."):
            raise Inexpressible('the bias of its linear map is not the "bias" beside its weight')
        if owner and (role == "weight" or bias is not None):
            layer.name = owner
        layer.fields["bias"] = bias is not None
        if layer.hold("weight", weight, self._key(weight)):
            layer.fields["weight_name"] = self._key(weight)
        if bias is not None and layer.hold("bias", bias, self._key(bias)):
            raise Inexpressible("it is the whole module, and has a bias; put it in a container")
        layer.fields |= frozen_field(list(layer.tensors.values()))
        return layer

    def _map(self, linear: LinearMap, name: str) -> Layer:
        layer, weight = Layer(linear.kind, name), linear.weight
        if linear.kind == "linear":
            layer.fields["out_features"] = len(weight)
            return self._weights(layer, weight, linear.bias)
        options = {"kernel_size": weight.shape[2:], "dilation": 1} | linear.options
        if isinstance(options.get("padding"), str):
            spans = torch.tensor(options["dilation"]) * (torch.tensor(weight.shape[2:]) - 1)
            options["padding"] = (spans // 2 * (options["padding"] == "same")).tolist()
        layer.fields["out_channels"] = len(weight)
        for key, value in options.items():
            sizes = [value] if isinstance(value, int) else list(value)
            layer.fields[key] = sizes[0] if len(set(sizes)) == 1 else sizes
        return self._weights(layer, weight, linear.bias)

    def _feed(self, feed: LinearMap | StepMix | None) -> Layer | None:
        if isinstance(feed, StepMix):
            layer = Layer("mix_steps", f"{self.name}.mix", dict(feed.fields))
            return self._weights(layer, feed.weight, feed.bias)
        if feed is not None and len(self.frame) != max(1, feed.weight.dim() - 1):
            raise Inexpressible(f"its {feed.kind} does not act on whole frames")
        return None if feed is None else self._map(feed, f"{self.name}.input")

    def _recurrent(self, layer: Layer, word: str, term: Term, state: str) -> Fields:
        own, weight = self._map(term.value, f"{self.name}.{word}"), term.value.weight
        fields: Fields = {"of": state, "type": own.type, "name": own.name} | own.fields
        if len(self.frame) == 1 and own.type == "conv1d":  # a filter as long as its input
            fields = {key: fields[key] for key in fields.keys() & {"of", "name", "bias", "frozen"}}
            groups = term.value.options.get("groups", 1)
            fields = dict(sorted(fields.items())) | {"type": "linear", "groups": groups}
            fields["shape"] = list(weight.shape)
        elif len(self.frame) != max(1, weight.dim() - 1):
            raise Inexpressible(f"its recurrent {own.type} does not act on whole frames")
        for role, tensor in own.tensors.items():
            layer.hold(f"{word}.{role}", tensor, self._key(tensor))
        return fields | ({"with_input": True} if len(term.args) == 2 else {})

    # ---- Equations -----------------------------------------------------------------------------

    def _equations(self, step: Step) -> Layer:
        layer = Layer("neuron" if step.updates else "elementwise", self.name)
        inputs, taken = step.leaves("input"), set[str]()
        if len(inputs) + len(step.leaves("map")) > len(INPUT_NAMES):
            raise Inexpressible(f"it has more than {len(INPUT_NAMES)} inputs and linear maps")
        names = {own: _identifier(w, taken) for own, w in zip(inputs, INPUT_NAMES, strict=False)}
        if len(inputs) > 1:
            layer.fields["variables"] = list(names.values())
        names |= {state: _identifier(step.names.get(state, "v"), taken) for state in step.updates}
        parameters, maps = {}, {}
        for term in step.leaves("parameter"):
            word = _identifier((term.value.key or "constant").rpartition(".")[2], taken)
            names[term], parameters[word] = word, self._parameter(layer, word, term.value)
        for term in step.leaves("map"):
            word = names[term] = _identifier("r", taken)
            maps[word] = self._recurrent(layer, word, term, names[term.args[-1]])
        starts = {
            names[state]: shortest(start.value) if start.op == "number" else text(start, names)
            for state, start in step.starts.items()
        }
        sections = {"state": starts, "parameters": parameters, "recurrent": maps}
        layer.fields |= {key: value for key, value in sections.items() if value}
        layer.fields |= _lines(step, names, taken)
        return layer


def _worth_naming(step: Step, names: dict[Term, str]) -> list[Term]:
    """Terms that are read twice or are long, and results, which the updates may outdate."""
    roots = [*step.results, *step.updates.values()]
    ordered = [term for term in in_order(roots, names) if term.args]
    uses = Counter([*roots, *(arg for term in ordered for arg in term.args)])
    uses.update(step.results if step.updates else [])
    lengths: dict[Term, int] = {}
    for term in ordered:
        length = 1 + sum(lengths.get(arg, 0) for arg in term.args)
        if uses[term] == 1 and length <= LONGEST_TERM:
            lengths[term] = length
    return [term for term in ordered if term not in lengths]


def _lines(step: Step, names: dict[Term, str], taken: set[str]) -> Fields:
    """States change together, but lines run in order: none may read a state that has changed."""
    lines = []

    def line(term: Term, wanted: str) -> str:
        word = _identifier(wanted, taken)
        lines.append(f"{word} = {text(term, names)}")
        return word

    for term in _worth_naming(step, names):
        is_spike = term.op == "gradient" and term.args[0].op in BINDING
        names[term] = line(term, "s" if is_spike else "h")
    results = [
        line(own, "out") if own in step.updates else text(own, names) for own in step.results
    ]
    changed: set[Term] = set()
    updates = []
    for state, update in step.updates.items():
        reads = {update, *(arg for term in in_order([update], names) for arg in term.args)}
        is_outdated = not changed.isdisjoint(reads)
        value = line(update, f"next_{names[state]}") if is_outdated else text(update, names)
        updates.append(f"{names[state]} = {value}")
        changed.add(state)
    fields: Fields = {"step": lines + updates} if lines + updates else {}
    return fields | dict(zip(("output", "membrane"), results[: 1 + bool(updates)], strict=False))


def keep_diagonals(nodes: list[Node]) -> None:
    """Norse keeps a neuron from exciting itself by a hook, which a model file must spell out."""
    for node in nodes:
        for word, fields in node.fields.get("recurrent", {}).items():
            weight = node.tensors[f"{word}.weight"]
            gradient = torch.ones_like(weight)
            for hook in (weight._backward_hooks or {}).values():
                changed = hook(gradient)
                gradient = gradient if changed is None else changed
            if weight.dim() == 2 and torch.equal(gradient, 1 - torch.eye(*weight.shape)):
                fields["train_diagonal"] = False
