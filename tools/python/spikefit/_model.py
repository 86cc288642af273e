"""Models: a network, its loss and its optimizer, as a model file describes them."""

import ctypes
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from . import _files
from ._errors import InvalidInput
from ._library import (
    Handle,
    PathLike,
    choices,
    describe,
    each,
    encode,
    library,
    new,
    plain,
    record,
    strings,
)

Shape = tuple[int, ...]
Overrides = Mapping[str, Any] | Sequence[str] | None


@dataclass(frozen=True)
class Layer:
    name: str
    type: str
    shape: Shape  # of its output, for one sample at one step
    parameters: int
    spikes: bool  # it has a firing rate
    trained: bool


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape
    trained: bool  # false for running statistics and in a frozen layer


@dataclass(frozen=True)
class Output:
    layer: int  # an index into Model.layers
    shape: Shape  # of one sample at one step
    membrane: bool
    each_step: bool  # its array has a time axis after the samples'


def installed_models() -> tuple[str, ...]:
    """The names that `Model` knows without a file."""
    return tuple(sorted(path.stem for path in _files.models().glob("*.json")))


def _path_of(source: PathLike) -> PathLike:
    """As on the command line, a file here comes before an installed model of its name."""
    if not isinstance(source, str) or os.sep in source or os.path.isfile(source):
        return source
    if source not in installed_models():
        raise InvalidInput(
            f"{source!r} is neither a model file nor an installed model; installed are "
            + ", ".join(installed_models())
        )
    return _files.models() / f"{source}.json"


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")


def _to_json(value: object, what: str) -> str:
    try:
        return json.dumps(value, allow_nan=False, default=_from_numpy)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"{what} cannot be written as JSON: {error}") from None


def _options(overrides: Overrides) -> Any:
    if isinstance(overrides, Mapping):
        overrides = [f"{key}={_to_json(value, key)}" for key, value in overrides.items()]
    return new("sfit_model_options", overrides=strings(overrides or ()))


def _parse(text: str, overrides: Overrides) -> Handle:
    data = text.encode()
    return Handle("model", library.sfit_model_parse, data, len(data), _options(overrides))


def _flags(values: Sequence[bool] | None, count: int, what: str) -> Any:
    if values is not None and len(values) != count:
        raise InvalidInput(f"{what} has {len(values)} values, and the model needs {count}")
    return (ctypes.c_bool * count)(*(() if values is None else values))


class Model:
    """A model that never changes. It can be pickled, and threads may share it.

    `source` is the name of an installed model, the path of a model file, or such a file's content
    as a dict. `overrides` changes keys as `--set` does: {"optimizer.lr": 1e-4}.
    """

    def __init__(self, source: PathLike | Mapping[str, Any], overrides: Overrides = None) -> None:
        if isinstance(source, Mapping):
            self._adopt(_parse(_to_json(dict(source), "the model"), overrides), None)
        elif isinstance(source, str | os.PathLike):
            path = encode(_path_of(source))
            handle = Handle("model", library.sfit_model_load, path, _options(overrides))
            self._adopt(handle, Path(source).stem)
        else:
            raise InvalidInput(
                f"a Model is made from a name, a path or a dict, not a {type(source).__name__}; "
                "a PyTorch module goes to spikefit.compile"
            )

    @classmethod
    def from_json(cls, text: str, overrides: Overrides = None, name: str | None = None) -> "Model":
        """A model from the text of a model file."""
        model = cls.__new__(cls)
        model._adopt(_parse(text, overrides), name)
        return model

    def _adopt(self, handle: Handle, name: str | None) -> None:
        self._handle = handle
        info = describe(library.sfit_model_describe, "sfit_model_info", handle)
        layers = each(library.sfit_model_layer, "sfit_layer_info", handle)
        tensors = each(library.sfit_model_tensor, "sfit_tensor_info", handle)
        outputs = each(library.sfit_model_output, "sfit_output_info", handle)
        self.name = name
        self.json: str = plain(info.json)  # with the overrides applied
        self.timesteps: int = info.timesteps
        self.encoding: str = list(choices("SFIT_ENCODING_"))[info.encoding]
        self.input_shape: Shape = plain(info.input)
        self.input_dtype: str = plain(info.input_dtype)
        self.output_shape: Shape = plain(info.output)
        self.parameters: int = info.parameters
        self.layers = tuple(record(Layer, layer, shape="output") for layer in layers)
        self.tensors = tuple(record(Tensor, tensor) for tensor in tensors)
        self.outputs = tuple(record(Output, output) for output in outputs)

    def learning_rate(self, step: int, epoch_steps: int, total_steps: int) -> float:
        """What the model's schedule gives after `step` updates."""
        return library.sfit_model_learning_rate(self._handle, step, epoch_steps, total_steps)

    def reach(self, outputs: Sequence[bool], rates: Sequence[bool] | None = None) -> list[bool]:
        """For each tensor, whether a loss on these outputs and layers' rates depends on it."""
        read = _flags(outputs, len(self.outputs), "outputs")
        layers = _flags(rates, len(self.layers), "rates")
        tensors = _flags(None, len(self.tensors), "tensors")
        library.sfit_model_reach(self._handle, read, layers, tensors)
        return list(tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_json, (self.json, None, self.name)

    def __repr__(self) -> str:
        name = f" {self.name}" if self.name else ""
        return f"<spikefit.Model{name}: {len(self.layers)} layers, {self.parameters:,} parameters>"
