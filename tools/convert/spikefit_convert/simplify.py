"""Passes over a finished trace: fewer layers, and the owners of shared weights."""

from collections import defaultdict

from .equations.terms import Term
from .formulas import Parameter, define, factor_of, fits_a_layer, leaf, leaves_of, substituted
from .graph import SHAREABLE, Node


def _term_of(node: Node) -> Term | None:
    return leaf(node.inputs[0]) + leaf(node.inputs[1]) if node.type == "add" else node.term


def _uses_each_tensor_one_way(term: Term) -> bool:
    uses = {(own.key, repr(own.fields)) for own in leaves_of(term, Parameter)}
    return len(uses) == len({key for key, _ in uses})


def _absorb(reader: Node, source: Node) -> bool:
    """Makes `reader` do the work of `source` too, if one layer can."""
    outer, inner = _term_of(reader), _term_of(source)
    factor = factor_of(outer) if outer and reader.shape == source.shape else None
    if factor and source.type == "matmul":
        scale = source.fields.get("scale", 1) * factor
        reader.type, reader.name, reader.inputs = source.type, source.name, source.inputs
        reader.fields, reader.term = source.fields | {"scale": scale}, None
        reader.steps_shown = 0  # the tensor that the module showed under this name was unscaled
        return True
    # Sums stay as they are: the compiler fuses them with their neighbours, and counts spikes.
    if not (outer and inner) or reader.type == source.type == "add" or reader.shape != source.shape:
        return False
    heads = {node.fields.get("heads", 1) for node in (reader, source)} - {1}
    term = substituted(outer, lambda value: inner if value is source else None)
    if len(heads) > 1 or not fits_a_layer(term) or not _uses_each_tensor_one_way(term):
        return False
    define(reader, term, max(heads, default=1))
    return True


def merged(nodes: list[Node], results: list[Node]) -> list[Node]:
    """Joins chains of arithmetic into one layer, and moves constant factors into products."""
    readers: dict[Node, set[Node]] = defaultdict(set)
    for node in nodes:
        for source in node.inputs:
            readers[source].add(node)
    gone = set()
    for node in reversed(nodes):  # so a node's readers have been merged before it is looked at
        if node not in results and len(readers[node]) == 1:
            (reader,) = readers[node]
            if _absorb(reader, node):
                gone.add(node)
                for source in node.inputs:
                    readers[source] = readers[source] - {node} | {reader}
    return [node for node in nodes if node not in gone]


def share_weights(nodes: list[Node]) -> None:
    """The first layer that uses a module's weights has its name, and the others refer to it."""
    owners = set()
    for node in (node for node in nodes if node.type in SHAREABLE):
        if "weight_name" in node.fields:
            continue
        owner = node.keys["weight"].rpartition(".")[0]
        if owner in owners:
            node.fields["weights_of"] = owner
            node.fields.pop("frozen", None)
        elif node.name != owner:  # the call that took the name does not reach a result
            node.name, node.steps_shown = owner, 0
        owners.add(owner)
