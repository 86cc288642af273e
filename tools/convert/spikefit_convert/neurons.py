"""The three libraries' modules that have a state, as layers.

Classes are known by name, so that only the library in use need be installed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import nn

from .graph import ConversionError, Fields, Inexpressible, frozen_field
from .surrogates import recognise

STATEFUL = {
    "snntorch": {"SpikingNeuron", "LeakyParallel"},
    "spikingjelly": {"MemoryModule"},
    "norse": {"SNNCell", "SNN", "SNNRecurrentCell", "SNNRecurrent"},
}
HARMLESS_OVERRIDES = {"__init__", "__repr__", "extra_repr"}
RESETS = {
    "snntorch": "snntorch.utils.reset() on the module that holds it",
    "spikingjelly": "spikingjelly.activation_based.functional.reset_net(net)",
}
# On the meta device a setting has no value, and a plan needs none. The rest count as 0.5.
PLACEHOLDERS = {"v_leak": 0.0, "v_reset": 0.0, "graded_spikes_factor": 1.0}


@dataclass
class Cell:
    type: str
    fields: Fields
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    states: tuple[str, ...] = ()  # in the order in which `forward` takes them
    rest: float = 0.0  # what they start from
    takes_all_steps: bool = False
    shows_membrane: bool = False  # its last state is what was compared with the threshold


def _library_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def library(module: nn.Module) -> str | None:
    """Which library's module with a state this is, if any."""
    kind: type = type(module)
    return _stateful_library(kind)


@cache
def _stateful_library(kind: type) -> str | None:
    for cls in kind.__mro__:
        if cls.__name__ in STATEFUL.get(_library_of(cls), ()):
            return _library_of(cls)
    return None


def _number(value: Any, name: str) -> float:
    """The shortest decimal that reads back as the same float32."""
    if isinstance(value, torch.Tensor) and value.is_meta:
        return PLACEHOLDERS.get(name, 0.5)
    values = torch.as_tensor(value, device="cpu").detach().flatten()
    if not values.isfinite().all():
        raise Inexpressible(f"its {name} is not finite")
    if not (values == values[0]).all():
        raise Inexpressible(f"its {name} differs between neurons; a layer has one value")
    return float(str(np.float32(values[0].item())))


def _constant(value: Any, name: str) -> float:
    if isinstance(value, torch.Tensor) and value.requires_grad:
        raise Inexpressible(f"its {name} is learned, which this type of layer cannot do")
    return _number(value, name)


# ---- snnTorch ----------------------------------------------------------------------------------


def _snntorch(module: nn.Module, kind: str, decays: list[str], states: tuple[str, ...]) -> Cell:
    for option in ("inhibition", "state_quant"):
        if getattr(module, option):
            raise Inexpressible(f"it uses {option}")
    if _constant(module.graded_spikes_factor, "graded_spikes_factor") != 1:
        raise Inexpressible("its graded_spikes_factor is not 1")
    code = module.reset_mechanism_val
    reset = module.reset_mechanism if code.is_meta else ("subtract", "zero", "none")[int(code)]
    in_force = {"_base_sub": "subtract", "_base_zero": "zero", "_base_int": "none"}
    if in_force.get(module.state_function.__name__) != reset:
        raise Inexpressible(
            "its reset_mechanism was changed after it was made, which snnTorch only half follows"
        )
    cell = Cell(kind, {}, states=states, shows_membrane=module.reset_delay or reset == "none")
    for name in [*decays, "threshold"]:
        value = getattr(module, name)
        cell.fields[name] = _number(value, name)
        if value.requires_grad:
            if value is not module._parameters.get(name):
                raise Inexpressible(f"its {name} needs a gradient, but is not its own parameter")
            if value.numel() != 1:
                raise Inexpressible(f"it learns {name} for each neuron; a layer learns one value")
            cell.fields[f"learn_{name}"] = True
            cell.tensors[name] = value
    cell.fields["reset_mechanism"] = reset
    if not module.reset_delay:
        cell.fields["reset_delay"] = False
    cell.fields["surrogate"] = recognise(module.spike_grad, fires_at_threshold=False)
    return cell


def _leaky(module: nn.Module) -> Cell:
    return _snntorch(module, "leaky", ["beta"], ("mem",))


def _synaptic(module: nn.Module) -> Cell:
    return _snntorch(module, "synaptic", ["alpha", "beta"], ("syn", "mem"))


# ---- SpikingJelly ------------------------------------------------------------------------------


def _spikingjelly(module: nn.Module, kind: str, own: Fields) -> Cell:
    if getattr(module, "_neuron_precision", None) is not None:
        raise Inexpressible("it has a precision of its own; membranes are always fp32")
    v_reset = None if module.v_reset is None else _constant(module.v_reset, "v_reset")
    fields = own | {
        "v_threshold": _constant(module.v_threshold, "v_threshold"),
        "v_reset": v_reset,
        "detach_reset": module.detach_reset,
        "surrogate": recognise(module.surrogate_function, fires_at_threshold=True),
    }
    return Cell(kind, fields, {}, ("v",), v_reset or 0.0, module.step_mode == "m")


def _if(module: nn.Module) -> Cell:
    return _spikingjelly(module, "if", {})


def _lif(module: nn.Module) -> Cell:
    own = {"tau": _constant(module.tau, "tau"), "decay_input": module.decay_input}
    return _spikingjelly(module, "lif", own)


def _plif(module: nn.Module) -> Cell:
    # The weights file has w itself; this only matters to a run that starts without it.
    tau = max(1 + math.exp(-_number(module.w, "w")), 1 + 1e-6)
    own = {"init_tau": _number(tau, "tau"), "decay_input": module.decay_input}
    cell = _spikingjelly(module, "plif", own | frozen_field([module.w]))
    cell.tensors["w"] = module.w
    return cell


def _dropout(module: nn.Module) -> Cell:
    fields = {"p": module.p if module.training else 0, "mask": "per_sequence"}
    return Cell("dropout", fields, takes_all_steps=module.step_mode == "m")


# ---- Norse -------------------------------------------------------------------------------------


def _li_box(module: nn.Module) -> Cell:
    fields = {name: _constant(getattr(module.p, name), name) for name in ("tau_mem_inv", "v_leak")}
    return Cell("li_box", fields | {"dt": module.dt}, states=("v",), rest=fields["v_leak"])


def _lif_box(module: nn.Module) -> Cell:
    """SpikingJelly's LIF has the same equation if it leaks towards the value that it resets to."""
    from norse.torch.functional.threshold import threshold

    p = module.p
    v_leak = _constant(p.v_leak, "v_leak")
    reset = p.reset_method.__name__
    if reset not in ("reset_value", "reset_subtract"):
        raise Inexpressible(f"its reset_method is {reset}")
    v_reset = _constant(p.v_reset, "v_reset") if reset == "reset_value" else None
    if v_leak != (v_reset or 0):
        raise Inexpressible("its v_leak must equal its v_reset, or be 0 with reset_subtract")
    # Norse fires above the threshold, and `lif` at it.
    above = np.nextafter(np.float32(_constant(p.v_th, "v_th")), np.float32(np.inf))
    fields = {
        "tau": _number(1 / (module.dt * _constant(p.tau_mem_inv, "tau_mem_inv")), "tau"),
        "v_threshold": float(str(above)),
        "v_reset": v_reset,
        "surrogate": recognise(lambda x: threshold(x, p.method, p.alpha), fires_at_threshold=False),
    }
    return Cell("lif", fields, states=("v",), rest=v_leak)


# ---- All three ---------------------------------------------------------------------------------

READERS: dict[str, dict[str, Callable[[nn.Module], Cell]]] = {
    "snntorch": {"Leaky": _leaky, "Synaptic": _synaptic},
    "spikingjelly": {
        "IFNode": _if,
        "LIFNode": _lif,
        "ParametricLIFNode": _plif,
        "Dropout": _dropout,
    },
    "norse": {"LIBoxCell": _li_box, "LIFBoxCell": _lif_box},
}


def describe(module: nn.Module) -> Cell:
    """A subclass will do if it only sets arguments."""
    readers = READERS[library(module) or ""]
    for cls in type(module).__mro__:
        if _library_of(cls) == library(module):
            if cls.__name__ in readers:
                return readers[cls.__name__](module)
            break
        own = {name for name, value in vars(cls).items() if callable(value)} - HARMLESS_OVERRIDES
        if own:
            raise Inexpressible(f"its class has its own {', '.join(sorted(own))}")
    raise Inexpressible(f"no layer has its dynamics; there are layers for {', '.join(readers)}")


def states_before(module: nn.Module, cell: Cell, given: list[Any]) -> list[Any]:
    """What a call starts from. `given` is its arguments after the input; None is a fresh state."""
    if library(module) == "norse":
        return [getattr(given[0], "v", None) if given else None]
    passed = given + [None] * len(cell.states)
    return [
        getattr(module, name) if value is None else value
        for name, value in zip(cell.states, passed, strict=False)
    ]


def states_after(module: nn.Module, cell: Cell, result: Any) -> list[torch.Tensor]:
    holder = result[1] if library(module) == "norse" else module
    return [getattr(holder, name) for name in cell.states]


def own_states(module: nn.Module) -> list[str]:
    """The attributes in which a known neuron keeps its state from call to call."""
    names = {"snntorch": ("syn", "mem"), "spikingjelly": ("v",)}.get(library(module) or "", ())
    return [name for name in names if hasattr(module, name)]


def reset(module: nn.Module) -> None:
    if library(module) == "spikingjelly":
        module.reset()
    elif library(module) == "snntorch" and hasattr(module, "reset_mem"):
        module.reset_mem()


def reset_all(root: nn.Module) -> None:
    for module in root.modules():
        reset(module)


def require_known_version(root: nn.Module) -> None:
    for name, module in root.named_modules():
        is_known = any(cls.__name__ in READERS["snntorch"] for cls in type(module).__mro__)
        if library(module) == "snntorch" and is_known and not hasattr(module, "reset_delay"):
            raise ConversionError(
                f'"{name}" is from an snnTorch before 0.8, which resets in another way. Upgrade '
                "snnTorch; or, to keep the old behaviour, write a model file in which each Leaky "
                'is {"type": "lif", "tau": 1 / (1 - beta), "decay_input": false, "v_reset": null}'
            )
