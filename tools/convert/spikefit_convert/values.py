"""Tensors inside other values, and the names of PyTorch's functions."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

COMMONEST = {Tensor, nn.Parameter, int, float, bool, str, type(None)}  # of a function's arguments


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and data classes, with all else in them changed."""
    if type(value) in COMMONEST:
        return change(value)
    is_of_pytorch = isinstance(value, tuple) and hasattr(value, "n_fields")  # as from torch.max
    if type(value) in (tuple, list) or is_of_pytorch:
        return type(value)([map_leaves(change, item) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return tuple.__new__(type(value), [map_leaves(change, item) for item in value])
    if isinstance(value, dict):
        result = {} if type(value) is dict else copy.copy(value)
        for key, item in value.items():
            result[key] = map_leaves(change, item)
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_leaves(change, getattr(value, field.name)))
        return record
    return change(value)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def leaves_in(value: Any) -> list[Any]:
    """In the order in which `map_leaves` meets them."""
    if type(value) in COMMONEST:
        return [value]
    if type(value) in (tuple, list, dict):
        items = value.values() if type(value) is dict else value
        return [leaf for item in items for leaf in leaves_in(item)]
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves_in(value) if isinstance(leaf, Tensor)]


def name_of(function: Any) -> str:
    """That of an attribute for its getter. A setter's ends in "_", as in-place functions' do."""
    name = getattr(function, "__name__", str(function))
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", name) + ("_" if name == "__set__" else "")
    return name


def is_in_place(name: str) -> bool:
    operators = (
        *("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"),
        *("__ipow__", "__imod__", "__ifloordiv__", "__iand__", "__ior__", "__ixor__"),
    )
    return name in operators or (name.endswith("_") and not name.endswith("__"))
