"""A step in two calls, with the caller's loss between them."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arrays import Array, Borrower, addresses
from ._errors import InvalidInput, StalePass
from ._library import library, new
from ._model import Shape
from ._plan import Plan
from ._runner import Runner

Arrays = Sequence[Any]


def borrow_inputs(plan: Plan, borrower: Borrower, inputs: Any) -> Array:
    model = plan.source
    in_time = model.encoding == "sequence" and not plan.streaming
    frame = (plan.timesteps, *model.input_shape) if in_time else model.input_shape
    array = borrower.view(inputs, "inputs")
    if array.shape[1:] != frame:
        wanted = ", ".join(map(str, frame))
        time = f", where {plan.timesteps} is the timesteps" * in_time
        raise InvalidInput(
            f"inputs has shape {list(array.shape)}, and must have [samples, {wanted}]{time}"
        )
    if model.input_dtype == "float32" or plan.step != "whole":
        borrower.floats(array, "inputs", array.shape)
        return array
    if array.dtype not in ("uint8", "bool") or not array.contiguous:
        raise InvalidInput(
            f'the model\'s input has a "dtype" of "{model.input_dtype}", so inputs must be a '
            f"contiguous array of uint8 or bool; it is {array.dtype}"
        )
    if model.input_dtype == "uint8":
        return array
    return borrower.view(_as_bits(array, math.prod(model.input_shape)), "inputs")


def _as_bits(array: Array, elements: int) -> Any:
    """Each sample's frames as sfit_batch.narrow_inputs takes them."""
    if array.device != "cpu":
        raise InvalidInput('inputs on a GPU cannot be packed here; use a "dtype" of "uint8"')
    stored = (ctypes.c_uint8 * math.prod(array.shape)).from_address(array.address)
    steps = math.prod(array.shape[1:]) // elements
    frames = np.frombuffer(stored, np.uint8).reshape(array.shape[0], steps, elements)
    if frames.max(initial=0) > 1:
        raise InvalidInput(f'inputs holds {frames.max()}, and a "dtype" of "bits" takes 0 and 1')
    packed = np.packbits(frames, axis=-1, bitorder="little")
    return np.pad(packed, ((0, 0), (0, 0), (0, -packed.shape[-1] % 4)))


def new_array(borrower: Borrower, name: str, shape: Shape) -> Any:
    if borrower.device != "cpu":
        raise InvalidInput(f"with arrays on a GPU, pass `{name}` there, of shape {list(shape)}")
    return np.empty(shape, np.float32)


def _one_each(arrays: Any, count: int, name: str, of: str) -> Arrays:
    if count == 1 and not isinstance(arrays, list | tuple):
        return [arrays]
    if not isinstance(arrays, list | tuple) or len(arrays) != count:
        raise InvalidInput(f"{name} must be a list with one item for each of the {count} {of}")
    return arrays


class Pass:
    """A forward pass, from `Net.forward`.

    `outputs` has an array for each of the model's outputs, and `firing_rates`, if they were asked
    for, a value for each layer. The inputs and the tensors must not change before `backward`.
    """

    def __init__(
        self, plan: Plan, runner: Runner, borrower: Borrower, inputs: Any, lengths: Any
    ) -> None:
        self._plan, self._model, self._runner = plan, plan.source, runner
        self._borrower = borrower
        self._inputs = borrow_inputs(plan, self._borrower, inputs)
        self._input_shape = self._inputs.shape
        self._samples = self._input_shape[0]
        self._lengths = self._borrower.integers(lengths, "lengths", self._samples)
        self._stream = borrower.stream
        self._channels_last = [False] * len(self._model.tensors)
        self._ticket = ctypes.c_uint64()
        self._shapes = [
            (self._samples, *[plan.timesteps] * output.each_step, *output.shape)
            for output in self._model.outputs
        ]
        self.outputs: list[Any] = []
        self.firing_rates: Any = None

    def _tensors(self, tensors: Arrays | None) -> Any:
        if (tensors is None) == (self._plan.step == "gradients"):
            raise InvalidInput('`tensors` are given if, and only if, the plan has step="gradients"')
        if tensors is None:
            return None
        described = self._model.tensors
        found = []
        for at, source in enumerate(_one_each(tensors, len(described), "tensors", "tensors")):
            name, shape = described[at].name, described[at].shape
            array = self._borrower.view(source, name)
            last = self._channels_last[at] = array.channels_last
            written = name.endswith(("running_mean", "running_var"))
            found.append(
                self._borrower.floats(array, name, shape, written=written, channels_last=last)
            )
        return addresses(found)

    def _per_output(self, borrower: Borrower, arrays: Arrays, name: str, written: bool) -> Any:
        return addresses(
            [
                borrower.floats(array, f"{name}[{at}]", shape, written=written)
                for at, (array, shape) in enumerate(zip(arrays, self._shapes, strict=True))
            ]
        )

    def _run(self, tensors: Arrays | None, outputs: Any, rates: Any, **settings: Any) -> None:
        results = Borrower(self._borrower.device, self._stream)
        layers = (len(self._model.layers),)
        if outputs is None:
            outputs = [new_array(results, "outputs", shape) for shape in self._shapes]
        if isinstance(rates, bool):
            rates = new_array(results, "firing_rates", layers) if rates else None
        self.outputs = list(_one_each(outputs, len(self._shapes), "outputs", "outputs"))
        self.firing_rates = rates
        tensor_addresses = self._tensors(tensors)
        layouts = (ctypes.c_bool * len(self._channels_last))(*self._channels_last)
        # The library reads these lists again in the backward pass.
        self._forward = new(
            "sfit_forward",
            samples=self._samples,
            inputs=self._inputs.address,
            lengths=self._lengths,
            tensors=tensor_addresses,
            channels_last=layouts if any(layouts) else None,
            outputs=self._per_output(results, self.outputs, "outputs", True),
            firing_rates=results.floats(rates, "firing_rates", layers, written=True),
            cuda_stream=self._stream or None,
            **settings,
        )
        self._runner.run(library.sfit_net_forward, self._forward, self._ticket)
        self._runner.held = None if settings["evaluate"] else self._ticket.value

    @property
    def stale(self) -> bool:
        """Whether the net has gone on to something else, so that `backward` would fail."""
        return self._runner.held != self._ticket.value

    def _gradients(self, borrower: Borrower, gradients: Arrays | None) -> Any:
        if gradients is None:
            return None
        described = self._model.tensors
        given = _one_each(gradients, len(described), "gradients", "tensors")
        return addresses(
            [
                borrower.floats(
                    array,
                    f"the gradient of {tensor.name}",
                    tensor.shape,
                    written=True,
                    channels_last=last,
                )
                for array, tensor, last in zip(given, described, self._channels_last, strict=True)
            ]
        )

    def backward(
        self,
        output_gradients: Any,
        *,
        rate_gradients: Any = None,
        input_gradient: Any = None,
        gradients: Arrays | None = None,
        accumulate: bool = False,
        more_follow: bool = False,
        stream: int | None = None,
    ) -> bool:
        """Takes the loss's gradient for each output, or None where the loss does not read it.

        Nothing is divided by the batch, and the ranks' gradients are added up. With step="split"
        the net's optimizer then updates its weights, unless `more_follow`. With step="gradients"
        they are written, or with `accumulate` added, to `gradients`, which has an array or None
        for each tensor. Returns False if the update was skipped because fp16 overflowed.
        """
        if self.stale:
            raise StalePass(
                "the net no longer holds this forward pass: it was an evaluation, or another pass "
                "has run or the weights have changed since; run the forward pass again"
            )
        stream = self._stream if stream is None else stream
        borrower = Borrower(self._borrower.device, stream)
        given = _one_each(output_gradients, len(self._shapes), "output_gradients", "outputs")
        layers = (len(self._model.layers),)
        backward = new(
            "sfit_backward",
            ticket=self._ticket.value,
            output_gradients=self._per_output(borrower, given, "output_gradients", False),
            rate_gradients=borrower.floats(rate_gradients, "rate_gradients", layers),
            input_gradient=borrower.floats(
                input_gradient, "input_gradient", self._input_shape, written=True
            ),
            gradients=self._gradients(borrower, gradients),
            cuda_stream=stream or None,
            accumulate=accumulate,
            more_follow=more_follow,
        )
        self._runner.run(library.sfit_net_backward, backward)
        return not backward.update_skipped
