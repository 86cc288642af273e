"""Where neurons keep their state from call to call, and how it is reset.

Nothing here imports a library, so only the one in use need be installed.
"""

import inspect
from functools import cache
from types import FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from .effects import attributes_of, holder_of
from .graph import ConversionError, Fields
from .unavailable import Unavailable, unavailable
from .values import tensors_in

RESETS = {
    "snntorch": "snntorch.utils.reset() on the module that holds it",
    "spikingjelly": "spikingjelly.activation_based.functional.reset_net(net)",
}
# The attributes in which traces have found a state that no library declares, and their starts.
_STARTS: WeakKeyDictionary[nn.Module, dict[str, Any]] = WeakKeyDictionary()


@cache
def _bases(kind: type) -> dict[str, set[str]]:
    """Their names, by package."""
    found: dict[str, set[str]] = {}
    for base in kind.__mro__:
        found.setdefault(base.__module__.partition(".")[0], set()).add(base.__name__)
    return found


@cache
def _takes_state(kind: type[nn.Module]) -> bool:
    return "state" in inspect.signature(kind.forward).parameters


def library(module: nn.Module) -> str | None:
    """The library by whose conventions this module has a state, if any."""
    kind: type = type(module)
    if "spikingjelly" in _bases(kind) and "_memories" in vars(module):
        return "spikingjelly"
    if "snntorch" in _bases(kind) and hasattr(module, "instances"):
        return "snntorch"
    return (
        "norse" if "norse" in _bases(kind) and _takes_state(kind) and not module._modules else None
    )


def dropout_fields(module: nn.Module) -> Fields | None:
    """SpikingJelly's dropouts are no neurons, but have a state: one mask for all steps."""
    kind: type = type(module)
    names = _bases(kind).get("spikingjelly", set())
    owners = {getattr(kind, own, kind).__module__ for own in ("forward", "create_mask")}
    if "Dropout" not in names or not all(own.startswith("spikingjelly") for own in owners):
        return None
    fields = {"p": module.p if module.training else 0, "mask": "per_sequence"}
    return fields | ({"over": "channel"} if "Dropout2d" in names else {})


def has_settings(module: nn.Module) -> bool:
    """Whether its buffers may have become numbers in a model file, as a neuron's do."""
    kind: type = type(module)
    is_pytorchs = _bases(kind)["torch"] != {"Module"}
    return not is_pytorchs and "running_mean" not in module._buffers


def _declared_starts(module: nn.Module) -> dict[str, Any]:
    if library(module) == "snntorch":
        return dict.fromkeys(sorted(module._non_persistent_buffers_set), 0.0)
    if library(module) == "spikingjelly" and dropout_fields(module) is None:
        starts = module._memories_rv.items()
        return {key: own for key, own in starts if isinstance(own, float | Tensor | None)}
    return {}


def own_states(module: nn.Module) -> list[str]:
    """The attributes in which it is known to keep a state."""
    return [*_declared_starts(module), *_STARTS.get(module, ())]


def note_state(module: nn.Module, key: str) -> bool:
    """It is at its start now. Returns whether it was not known."""
    is_new = key not in own_states(module) and hasattr(module, key)
    if is_new:
        _STARTS.setdefault(module, {})[key] = getattr(module, key)
    return is_new


def is_withheld(module: nn.Module) -> bool:
    states = (getattr(module, key, None) for key in own_states(module))
    return any(isinstance(state, Unavailable) for state in states)


def is_at_start(module: nn.Module) -> bool:
    def is_same(state: Any, start: Any) -> bool:
        if isinstance(state, Unavailable):
            return False
        if state is None or state is start:
            return True
        return bool(torch.as_tensor(state == (0 if start is None else start)).all())

    starts = _declared_starts(module) | _STARTS.get(module, {})
    return all(is_same(getattr(module, key, None), start) for key, start in starts.items())


def reset(module: nn.Module) -> None:
    """A state that only `forward` creates may not be there yet."""
    for key, start in _STARTS.get(module, {}).items():
        if isinstance(getattr(module, key, None), Tensor):
            holder_of(module, key)[key] = start
    if library(module) == "spikingjelly":
        module.reset()
    elif library(module) == "snntorch" and hasattr(module, "reset_mem"):
        module.reset_mem()


def reset_all(root: nn.Module) -> None:
    for module in root.modules():
        reset(module)


def withhold_states(root: nn.Module, device: torch.device) -> None:
    """So that a trace sees which are reset, or read, before their neuron runs."""
    for name, module in root.named_modules():
        for key in own_states(module):
            why = f'"{name}.{key}" is read before the neuron has run or been reset'
            holder_of(module, key)[key] = unavailable(why, torch.empty(0, device=device))


def _described(value: Any, root: nn.Module) -> object:
    """Equal for values that are sure to act alike."""
    if isinstance(value, Unavailable):
        return Unavailable
    if isinstance(value, int | float | str | type | None):
        return type(value), value
    if type(value) is Tensor and value.numel() <= 1 and not value.requires_grad:
        # Unseen by the trace, which would take a norm's counter for a setting that it depends on.
        with torch._C.DisableTorchFunction():
            return value.shape, value.dtype, None if value.is_meta else (*value.flatten().tolist(),)
    if isinstance(value, MethodType) and value.__self__ is root:
        return value.__func__
    if isinstance(value, FunctionType) and value.__closure__:
        cells = [cell.cell_contents for cell in value.__closure__]
        is_plain = all(isinstance(own, int | float) for own in cells)
        return (value.__code__, *cells, repr(value.__defaults__)) if is_plain else id(value)
    if isinstance(value, nn.Module) and any(value is part for part in root.modules()):
        own = {key: part for key, part in vars(value).items() if key != "forward"}
        is_flat = all(not isinstance(part, nn.Module) for part in own.values())
        return (type(value), _described(own, root)) if is_flat else id(value)
    if isinstance(value, tuple | list | set | dict):
        items = value.items() if isinstance(value, dict) else value
        return type(value), *(_described(item, root) for item in items)
    return id(value)


def likeness(module: nn.Module, *arguments: Any) -> object:
    """The same for modules with the same code and settings, of which a network has many."""
    return _described([module, *arguments], module)


def settings(module: nn.Module) -> list[Tensor]:
    """The single numbers that it keeps in tensors."""
    values = [list(own.values()) for part in module.modules() for own in attributes_of(part)]
    tensors = (own for own in tensors_in(values) if type(own) is Tensor and not own.is_meta)
    return [own for own in tensors if own.numel() == 1 and not own.requires_grad]


def require_known_version(root: nn.Module) -> None:
    for name, module in root.named_modules():
        is_leaky = library(module) == "snntorch" and hasattr(module, "init_leaky")
        if is_leaky and not hasattr(module, "reset_delay"):
            raise ConversionError(
                f'"{name}" is from an snnTorch before 0.8, which resets in another way. Upgrade '
                "snnTorch; or, to keep the old behaviour, write a model file in which each Leaky "
                'is {"type": "lif", "tau": 1 / (1 - beta), "decay_input": false, "v_reset": null}'
            )
