"""From a call's arguments to the trace that serves it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from spikefit_convert import ConversionError
from spikefit_convert.network import require_frames
from spikefit_convert.runner import Runner, takes_state
from spikefit_convert.unavailable import Unavailable
from spikefit_convert.values import map_tensors, tensors_in
from torch import Tensor, nn

from .settings import Settings, settings_of, summary
from .traces import Trace

MOST_KEPT = 16
TOO_MANY_IN_A_ROW = 20


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def only_tensor(self) -> Tensor:
        tensors = tensors_in([self.args, self.kwargs])
        if any(isinstance(tensor, Unavailable) for tensor in tensors[1:]):
            raise ConversionError(
                "a state was passed in, but a compiled module's neurons start afresh at every "
                "call. If each call is meant to be one step, compile with timesteps=T and call "
                "once for all T; otherwise reset the state to None"
            )
        if len(tensors) != 1:
            raise ConversionError(
                f"a compiled module takes one tensor, and this call has {len(tensors)}; its "
                "neurons start afresh, so it takes no state either. See forward= and timesteps="
            )
        return tensors[0]


def _called(function: Callable[..., Any], call: Call, tensor: Tensor, **state: Any) -> Any:
    args, kwargs = map_tensors(lambda _: tensor, (call.args, call.kwargs))
    return function(*args, **kwargs | state)


@dataclass
class Kept:
    call: object
    settings: Settings
    trace: Trace


@dataclass
class Traces:
    module: nn.Module
    forward: Callable[..., Any] | None
    timesteps: int | None
    time_axis: int | None
    _kept: list[Kept] = field(default_factory=list)  # the latest first
    _misses: int = 0

    def inputs_of(self, call: Call) -> Tensor:
        """As the library takes them: float32, with the samples first."""
        tensor = call.only_tensor()
        require_frames(tuple(tensor.shape), self.time_axis)
        if tensor.dtype == torch.float64 or tensor.is_complex() or tensor.is_sparse:
            kind = "sparse" if tensor.is_sparse else tensor.dtype
            raise ConversionError(f"the input is {kind}; spikefit takes dense float32, or narrower")
        return (tensor if self.time_axis is None else tensor.movedim(self.time_axis, 1)).float()

    def trace_for(self, call: Call, inputs: Tensor, samples: int) -> Trace:
        """An earlier one, if nothing that it depends on has changed."""
        differentiates = torch.is_grad_enabled()
        input_gradient = differentiates and inputs.requires_grad
        blank = Call(*map_tensors(lambda _: torch.empty(0), (call.args, call.kwargs)))
        others = summary(map_tensors(lambda _: None, [call.args, call.kwargs]))
        key = inputs.shape[1:], differentiates, input_gradient, others
        settings = settings_of(self.module) | {"forward=": summary(self.forward)}
        for at, kept in enumerate(self._kept):
            is_same = kept.call == key and kept.settings == settings
            if (
                is_same
                and kept.trace.values.are_as_traced()
                and kept.trace.network.holds_for(samples)
            ):
                self._kept.insert(0, self._kept.pop(at))
                self._misses = 0
                return kept.trace
        self._note_miss(settings)
        function = self.forward or self.module
        runner = Runner(self.module, partial(_called, function, blank), self.time_axis)
        runner.takes_state = takes_state(function)
        runner.has_time = self.time_axis is not None
        runner.differentiates, runner.input_gradient = differentiates, input_gradient
        with torch.inference_mode(False):
            trace = Trace(runner, (samples, *inputs.shape[1:]), self.timesteps)
        self._kept[:] = [Kept(key, settings, trace), *self._kept[: MOST_KEPT - 1]]
        return trace

    def _note_miss(self, settings: Settings) -> None:
        self._misses += 1
        if self._misses == TOO_MANY_IN_A_ROW and self._kept:
            before = self._kept[0].settings
            changed = [key.lstrip(".") for key, now in settings.items() if before.get(key) != now]
            what = changed[0] if changed else "the input's shape or a buffer's value"
            warnings.warn(
                f"spikefit has traced the module anew at each of the last {self._misses} calls, "
                f"which is slow, because {what} keeps changing",
                stacklevel=2,
            )
