"""Undoes what running a module does to it, and to the process's random numbers."""

import copy
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn

Attribute = tuple[nn.Module, str]
MISSING = object()
BOOKKEEPING = {*vars(nn.Module()), "_memories"}


def attributes_of(module: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold them. SpikingJelly keeps states in one of its own."""
    own = vars(module)
    return [own, module._parameters, module._buffers, own.get("_memories", {})]


def holder_of(module: nn.Module, key: str) -> dict[str, Any]:
    return next((found for found in attributes_of(module) if key in found), vars(module))


@dataclass
class Effects:
    """What a run would have done to the module and the process, and has been undone."""

    assigned: dict[Attribute, Any] = field(default_factory=dict)
    grown: list[Attribute] = field(default_factory=list)  # containers that changed in place
    drew: bool = False  # random numbers


def _generators(device: torch.device) -> tuple[Any, ...]:
    on_card = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_card


def _restore_generators(before: tuple[Any, ...], device: torch.device) -> bool:
    """Returns whether any had moved."""
    now = _generators(device)
    random.setstate(before[0])
    np.random.set_state(before[1])
    torch.set_rng_state(before[2])
    for state in before[3:]:
        torch.cuda.set_rng_state(state, device)
    is_same = before[0] == now[0] and all(map(np.array_equal, before[1], now[1]))
    return not (is_same and all(map(torch.equal, before[2:], now[2:])))


def _contents(items: Any) -> object:
    if isinstance(items, dict):
        return {key: id(item) for key, item in items.items()}
    return items if isinstance(items, set) else list(map(id, items))


@contextmanager
def undone(root: nn.Module, device: torch.device) -> Iterator[Effects]:
    effects = Effects()
    held = [(part, own, dict(own)) for part in root.modules() for own in attributes_of(part)]
    containers = [
        ((part, key), value, copy.copy(value))
        for part in root.modules()
        for key, value in vars(part).items()
        if isinstance(value, list | dict | set | deque) and key not in BOOKKEEPING
    ]
    generators = _generators(device)
    try:
        yield effects
    finally:
        effects.drew = _restore_generators(generators, device)
        for part, own, before in held:
            for key, value in own.items():
                if value is not before.get(key, MISSING):
                    effects.assigned[part, key] = value
            own.clear()
            own.update(before)
        for attribute, items, earlier in containers:
            if _contents(items) != _contents(earlier):
                effects.grown.append(attribute)
                items.clear()
                (items.update if isinstance(items, dict | set) else items.extend)(earlier)
