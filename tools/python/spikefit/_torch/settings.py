"""Notices when a module would no longer do what it did when it was traced."""

import dis
import enum
import sys
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from spikefit_convert import ConversionError, neurons
from spikefit_convert.unavailable import Unavailable
from torch import Tensor, nn

Settings = dict[str, object]

PLAIN = (type(None), bool, int, float, str, bytes, enum.Enum, np.generic, torch.dtype, torch.device)
DEPTH, LONGEST = 4, 256  # beyond these, an object counts as changed only if it is replaced
LIBRARIES = {
    "builtins",
    "torch",
    "snntorch",
    "numpy",
    "spikingjelly",
    "norse",
    *sys.stdlib_module_names,
} - {"__main__"}
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
NEURONS_STATE = BOOKKEEPING | {"mem", "syn", "reset", "v_seq", "_memories"}


@cache
def _globals_read(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return (*names, *(name for nested in inner for name in _globals_read(nested)))


def _of_function(function: FunctionType, depth: int) -> object:
    used = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        try:
            used.append(cell.cell_contents)
        except ValueError:  # a variable that has no value yet
            used.append(None)
    if str(function.__module__).partition(".")[0] not in LIBRARIES:
        used += map(function.__globals__.get, _globals_read(function.__code__))
    return function.__code__, *(summary(value, depth) for value in used)


@cache
def _users_bases(kind: type) -> tuple[type, ...]:
    return tuple(b for b in kind.__mro__ if b.__module__.partition(".")[0] not in LIBRARIES)


def _parts_of(value: Any) -> Any:
    """None if it has no parts that are worth looking at."""
    if isinstance(value, tuple | list | dict | np.ndarray):
        is_array = isinstance(value, np.ndarray)
        if (value.size if is_array else len(value)) > LONGEST:  # type: ignore[union-attr]
            return None
        return value.ravel() if is_array else value  # type: ignore[union-attr]
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, type | ModuleType):  # such as a class or a file of settings
        owners = _users_bases(value) if isinstance(value, type) else [value]
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in LIBRARIES:
            return None
        return [own for owner in owners for own in vars(owner).values() if isinstance(own, PLAIN)]
    if isinstance(value, nn.Module | torch.optim.Optimizer):
        return None
    return getattr(value, "__dict__", None)


def summary(value: Any, depth: int = DEPTH) -> object:
    """Compares equal to a later one unless the value has changed. Tensors' data is left out."""
    if isinstance(value, PLAIN):
        return value
    if type(value) is tuple and all(type(part) is int for part in value):  # the commonest by far
        return value
    if isinstance(value, Tensor):
        if isinstance(value, Unavailable):
            return Unavailable
        return id(value), value.requires_grad, value.dtype, value.device, value.shape
    if depth and isinstance(value, FunctionType):
        return _of_function(value, depth - 1)
    parts = _parts_of(value) if depth else None
    if isinstance(parts, dict):
        return type(value), {key: summary(part, depth - 1) for key, part in parts.items()}
    return id(value) if parts is None else [summary(part, depth - 1) for part in parts]


@cache
def _class_attributes(kind: type) -> tuple[tuple[type, str], ...]:
    """Those of a class of the user's, and of its bases, that its `forward` may come to."""
    found: list[tuple[type, str]] = []
    names = ["forward"]
    for name in names:
        for base in (base for base in _users_bases(kind) if name in vars(base)):
            found.append((base, name))
            value = getattr(base, name)
            code = getattr(getattr(value, "fget", value), "__code__", None)
            names += [used for used in (code.co_names if code else ()) if used not in names]
    return tuple(found)


def _refuse_hooks(name: str, module: nn.Module) -> None:
    if any(vars(module)[kind] for kind in HOOKS):
        if (
            isinstance(module, nn.modules.lazy.LazyModuleMixin)
            and module.has_uninitialized_params()
        ):
            raise ConversionError(f'"{name}" is lazy and has no weights yet; run the module once')
        where = f'"{name}"' if name else "the module that was compiled"
        raise ConversionError(
            f"{where} has a hook, which would never be called, since spikefit runs all layers at "
            "once. Remove it: hooks on the compiled module and on parameters work, .firing_rates "
            "has each layer's rate, and a layer's output can be one of the module's results"
        )


def settings_of(root: nn.Module) -> Settings:
    """All that `forward` could depend on, by name. Raises ConversionError for a hook."""
    if any(getattr(nn.modules.module, f"_global{kind}") for kind in HOOKS):
        raise ConversionError(
            "a hook is registered for all modules, and would never be called for those inside a "
            "compiled one; remove it"
        )
    found: Settings = {}
    kinds: set[type] = set()
    for name, module in root.named_modules(remove_duplicate=False):
        _refuse_hooks(name, module)
        found[name] = id(module), type(module)
        kinds.add(type(module))
        ignored = NEURONS_STATE if neurons.library(module) else BOOKKEEPING
        ignored = ignored.union(neurons.own_states(module))
        for holder in (vars(module), module._parameters, module._buffers):
            for key, value in holder.items():
                if key not in ignored:
                    found[f"{name}.{key}"] = summary(value)
    for kind in kinds:
        found[f"the class {kind.__module__}.{kind.__qualname__}"] = summary(kind)
        for base, key in _class_attributes(kind):
            found[f"{base.__module__}.{base.__qualname__}.{key}"] = summary(getattr(base, key))
    return found


class Values:
    """Tensors whose values went into a trace, such as a threshold."""

    def __init__(self, tensors: list[Tensor]) -> None:
        devices = {tensor.device for tensor in tensors}
        self._groups = [[t for t in tensors if t.device == device] for device in devices]
        self._traced = self._now()

    def _now(self) -> list[Tensor]:
        """Joined, so that a GPU is waited for once. A change through `.data` has no version."""
        return [torch.cat([tensor.reshape(-1) for tensor in group]) for group in self._groups]

    def are_as_traced(self) -> bool:
        return all(map(torch.equal, self._now(), self._traced))
