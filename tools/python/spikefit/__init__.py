"""Trains spiking networks inside a memory budget, with exact BPTT gradients.

`compile` and `plan` take a PyTorch module, and import PyTorch when they are first used. The rest
works on NumPy or DLPack arrays and never imports it:

    model = spikefit.Model("fashion")
    net = spikefit.Net(spikefit.Plan(model, budget="1GiB", batch=64))
    result = net.train(images, labels)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._arrays import Array
from ._devices import Card, Device, cards, describe_device, nearest_card
from ._errors import (
    Cancelled,
    DeviceError,
    DoesNotFit,
    Error,
    FileError,
    InternalError,
    InvalidInput,
    OutOfMemory,
    RankLost,
    RanksDiffer,
    Remedy,
    StalePass,
    Unsupported,
)
from ._figures import Evaluation, Figures, Operations
from ._library import library as _c
from ._model import Layer, Model, Output, Tensor, installed_models
from ._net import Net, Result
from ._passes import Pass
from ._plan import Plan
from ._sizes import format_size, parse_size
from ._world import World

if TYPE_CHECKING:
    from ._torch import Compiled as Compiled
    from ._torch import ConversionError as ConversionError
    from ._torch import compile as compile
    from ._torch import plan as plan

# Not in __all__, since `from spikefit import *` must work without PyTorch.
_NEED_PYTORCH = ("Compiled", "ConversionError", "compile", "plan")

__all__ = [
    "Array",
    "Cancelled",
    "Card",
    "Device",
    "DeviceError",
    "DoesNotFit",
    "Error",
    "Evaluation",
    "Figures",
    "FileError",
    "InternalError",
    "InvalidInput",
    "Layer",
    "Model",
    "Net",
    "Operations",
    "OutOfMemory",
    "Output",
    "Pass",
    "Plan",
    "RankLost",
    "RanksDiffer",
    "Remedy",
    "Result",
    "StalePass",
    "Tensor",
    "Unsupported",
    "World",
    "cards",
    "describe_device",
    "format_size",
    "installed_models",
    "nearest_card",
    "parse_size",
]


def _from_pytorch_part(name: str) -> Any:
    try:
        import_module("torch")
    except ModuleNotFoundError as missing:
        if missing.name != "torch":
            raise
        message = f"spikefit.{name} needs PyTorch, which is not installed: pip install torch"
        raise ModuleNotFoundError(message, name="torch") from None
    return getattr(import_module("._torch", __name__), name)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return _c.sfit_version().decode()
    if name in _NEED_PYTORCH:
        return _from_pytorch_part(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
