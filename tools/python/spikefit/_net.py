"""Nets: a plan with its memory and its weights."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._arrays import Borrower
from ._callbacks import Callbacks
from ._errors import DoesNotFit, InvalidInput
from ._figures import Figures
from ._library import (
    Handle,
    PathLike,
    constant,
    describe,
    encode,
    library,
    new,
    plain,
    pointer,
    strings,
    suggestion,
)
from ._model import Shape
from ._passes import Arrays, Pass, borrow_inputs, new_array
from ._plan import Plan
from ._runner import Runner
from ._sizes import format_size
from ._world import World


@dataclass(frozen=True)
class Result:
    """`samples`, `correct` and `loss` are those of all ranks together; the arrays this rank's."""

    samples: int
    correct: int
    loss: float  # the model's, as a mean over the samples
    update_skipped: bool  # an fp16 gradient overflowed
    outputs: Any  # [samples, timesteps, ...], if they were asked for
    classes: NDArray[np.int32] | None  # from `evaluate`; with masks, one for each pixel
    scores: NDArray[np.float32] | None  # the softmax probability of each of those
    firing_rates: NDArray[np.float64] | None  # for each layer, from `train` with `observe`
    gradient_norms: NDArray[np.float64] | None
    answers: int = 0  # that `correct` is out of: labels, or the masks' pixels that are not ignored
    weight: float = 0  # of `loss` in a mean of batches: `samples`, but for class weights and masks


def _address(array: NDArray[Any] | None) -> int | None:
    return None if array is None else array.ctypes.data


class Net:
    """Allocates all that a step of `plan` needs, and draws PyTorch's initial weights from `seed`.

    `world` is the plan's unless it is given; all of its ranks then make every call together.
    `arena` is the caller's memory to use, `stream` the cudaStream_t to compute on, and
    `on_progress` is called with the fraction of a batch's work that is done.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        seed: int = 0,
        world: World | None = None,
        arena: Any = None,
        stream: int | None = None,
        on_progress: Callable[[float], object] | None = None,
    ) -> None:
        if not isinstance(plan, Plan):
            raise InvalidInput(f"a Net is made from a spikefit.Plan, not a {type(plan).__name__}")
        plan.check()
        self.plan = plan
        self.model = plan.source
        self.world = world or plan.world
        self._stream = stream
        self._shapes = {tensor.name: tensor.shape for tensor in self.model.tensors}
        memory = Borrower(plan.device, stream)
        address, size = (None, None) if arena is None else memory.arena(arena)
        self._arrays_on = memory.device if plan.device_arrays else "cpu"
        callbacks = Callbacks()
        progress = callbacks.wrap(library.header.types["sfit_progress_callback"], on_progress)
        options = new(
            "sfit_net_options",
            seed=seed,
            world=self.world._handle() if self.world else None,
            arena=address,
            arena_bytes=size,
            cuda_stream=stream or None,
            on_progress=progress,
        )
        needs = plan._report, memory
        try:
            handle = Handle("net", library.sfit_net_create, plan._address, options, needs=needs)
        except DoesNotFit as error:
            raise DoesNotFit(str(error), plan.min_peak_bytes, (), plan) from None
        self._runner = Runner(plan, handle, callbacks, progress)
        if self.world:
            self.world._runners.add(self._runner)

    def _batch(
        self, borrower: Borrower, inputs: Any, labels: Any, targets: Any, lengths: Any, **rest: Any
    ) -> Any:
        if self.plan.step != "whole":
            raise InvalidInput(
                f'the plan has step="{self.plan.step}", so the loss is yours: train with forward() '
                "and backward(), and evaluate with forward(inputs, evaluate=True)"
            )
        array = borrow_inputs(self.plan, borrower, inputs)
        samples, frame = array.shape[0], self.model.output_shape
        targets = None if targets is None else borrower.view(targets, "targets")
        per_step = targets is not None and len(targets.shape) == len(frame) + 2
        shape = (samples, *[self.plan.timesteps] * per_step, *frame)
        if self.plan.masks:
            rest["masks"] = borrower.integers(labels, "masks", samples, *frame[1:])
        elif len(frame) > 1 and np.ndim(labels) > 1:
            raise InvalidInput("labels for each pixel are masks, which need Plan(masks=True)")
        else:
            rest["labels"] = borrower.integers(labels, "labels", samples)
        return new(
            "sfit_batch",
            samples=samples,
            inputs=array.address,
            narrow_inputs=array.address,
            targets=borrower.floats(targets, "targets", shape),
            targets_per_step=per_step,
            lengths=borrower.integers(lengths, "lengths", samples),
            **rest,
        )

    def _borrower(self, stream: int | None = None) -> Borrower:
        return Borrower(self._arrays_on, self._stream if stream is None else stream)

    def _run(
        self,
        function: Any,
        borrower: Borrower,
        batch: Any,
        outputs: Any,
        figures: Figures | None,
        **arrays: NDArray[Any],
    ) -> Result:
        steps = 1 if self.plan.streaming else self.plan.timesteps
        shape = (batch.samples, steps, *self.plan.output_shape)
        if isinstance(outputs, bool):
            outputs = new_array(borrower, "outputs", shape) if outputs else None
        result = new(
            "sfit_result",
            outputs=borrower.floats(outputs, "outputs", shape, written=True),
            figures=figures._handle._address if figures else None,
            **{name: _address(array) for name, array in arrays.items()},
        )
        self._runner.run(function, batch, result)
        return Result(
            samples=result.samples,
            correct=result.correct,
            loss=result.loss,
            update_skipped=result.update_skipped,
            outputs=outputs,
            classes=arrays.get("masks", arrays.get("classes")),
            scores=arrays.get("scores"),
            firing_rates=arrays.get("firing_rates"),
            gradient_norms=arrays.get("gradient_norms"),
            answers=result.answers,
            weight=result.weight,
        )

    def train(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        targets: Any = None,
        lengths: Any = None,
        more_follow: bool = False,
        observe: bool = False,
        outputs: Any = False,
        figures: Figures | None = None,
    ) -> Result:
        """One step with the model's own loss: forward, backward and the optimizer's update.

        In a plan with `masks`, the labels are masks, [samples, height, width].
        With `more_follow` the gradient is only added up. `outputs` is True or an array to fill.
        """
        borrower = self._borrower()
        batch = self._batch(
            borrower, inputs, labels, targets, lengths, more_follow=more_follow, observe=observe
        )
        names = ("firing_rates", "gradient_norms") if observe else ()
        arrays = {name: np.zeros(len(self.model.layers)) for name in names}
        return self._run(library.sfit_net_train, borrower, batch, outputs, figures, **arrays)

    def evaluate(
        self,
        inputs: Any,
        labels: Any = None,
        *,
        targets: Any = None,
        lengths: Any = None,
        position: int = 0,
        outputs: Any = None,
        figures: Figures | None = None,
    ) -> Result:
        """Forward only, with running statistics and without dropout.

        `position` is the number of samples before this batch, on which rate encoding depends.
        The outputs come by default if the plan has them and they are not on a GPU.
        """
        borrower = self._borrower()
        batch = self._batch(borrower, inputs, labels, targets, lengths, position=position)
        if outputs is None:
            outputs = self.plan._has_outputs and not self.plan.device_arrays
        arrays: dict[str, NDArray[Any]] = {}
        if not self.plan.device_arrays:
            arrays["scores"] = np.zeros(batch.samples, np.float32)
        arrays["classes"] = np.zeros(batch.samples, np.int32)
        if self.plan.masks:
            arrays["masks"] = np.zeros((batch.samples, *self.model.output_shape[1:]), np.int32)
        return self._run(library.sfit_net_evaluate, borrower, batch, outputs, figures, **arrays)

    def figures(self, *, confusion: bool = False) -> Figures:
        """New counts, for `evaluate` to add its batches to; `confusion` keeps that matrix too."""
        return Figures(self.model, self._runner, confusion)

    def forward(
        self,
        inputs: Any,
        *,
        tensors: Arrays | None = None,
        outputs: Any = None,
        firing_rates: Any = None,
        lengths: Any = None,
        seed: int = 0,
        stream: int | None = None,
        evaluate: bool = False,
        keep_statistics: bool = False,
    ) -> Pass:
        """The first half of a step, for a plan with step="split" or step="gradients".

        With the second, `tensors` has the values of `model.tensors`. `outputs` has an array to
        fill, or None, for each of `model.outputs`; by default they are new NumPy arrays.
        `firing_rates` is True or an array to fill. `seed` is for dropout and rate encoding.
        """
        if self.plan.step == "whole":
            raise InvalidInput('forward() needs a plan with step="split" or step="gradients"')
        made = Pass(self.plan, self._runner, self._borrower(stream), inputs, lengths)
        settings = {"seed": seed, "evaluate": evaluate, "keep_statistics": keep_statistics}
        made._run(tensors, outputs, firing_rates, **settings)
        return made

    def set_learning_rate(self, rate: float) -> None:
        """For the steps from now on. It starts as the optimizer's `lr`."""
        self._runner.call(library.sfit_net_set_learning_rate, float(rate))

    def reset(self, sample: int | None = None) -> None:
        """Starts a stream afresh: the neurons of one place in the batch, or of all."""
        place = constant("SFIT_ALL_SAMPLES") if sample is None else sample
        self._runner.call(library.sfit_net_reset, place)

    def cancel(self) -> None:
        """Makes the running batch, or else the next, raise Cancelled. Any thread may call it."""
        self._runner.cancel()

    def _info(self) -> Any:
        with self._runner.using() as handle:
            return describe(library.sfit_net_describe, "sfit_net_info", handle)

    @property
    def steps(self) -> int:
        """The updates so far."""
        return self._info().steps

    @property
    def device_bytes(self) -> int:
        """Measured: the arena on a CPU, and the card's memory that is in use on a GPU."""
        return self._info().device_bytes

    def _shape_of(self, name: str) -> Shape:
        if name not in self._shapes:
            raise InvalidInput(f"the model has no tensor {name!r}{suggestion(name, self._shapes)}")
        return self._shapes[name]

    def read(self, name: str) -> NDArray[np.float32]:
        """A copy of one of `model.tensors`, in PyTorch's layout."""
        values = np.empty(self._shape_of(name), np.float32)
        address = pointer("float", values.ctypes.data)
        self._runner.call(library.sfit_net_read, encode(name), address, values.size)
        return values

    def write(self, name: str, values: Any) -> None:
        shape, borrower = self._shape_of(name), Borrower()
        address = pointer("float", borrower.floats(borrower.view(values, name), name, shape))
        self._runner.change(library.sfit_net_write, encode(name), address, math.prod(shape))

    def save(self, path: PathLike, classes: Sequence[str] | None = None) -> None:
        """Writes the weights as a safetensors file. `path` is replaced only once that is whole."""
        names = None if classes is None else strings(classes)
        self._runner.call(library.sfit_net_save, encode(path), names)

    def load(self, path: PathLike, *, partial: bool = False, key: str | None = None) -> None:
        """Reads weights, and warns of what it leaves out.

        With `partial`, tensors that the file lacks, or has in another shape, keep their values.
        `key` says where the weights are in a file that has several sets, such as "ema".
        """
        remarks: list[tuple[int, bytes]] = []
        remark = library.header.types["sfit_remark_callback"](lambda _, *said: remarks.append(said))
        options = new("sfit_load_options", key=key, remark=remark, partial=partial)
        self._runner.change(library.sfit_net_load_with, encode(path), options)
        for level, line in remarks:
            if level == constant("SFIT_LOG_WARNING"):
                warnings.warn(plain(line), stacklevel=2)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The class names in the file that was last loaded."""
        with self._runner.using() as handle:
            names = library.sfit_net_classes(handle)
            listed = takewhile(lambda name: name is not None, (names[at] for at in count()))
            return tuple(map(plain, listed)) if names else None

    def checkpoint(self, path: PathLike, state: str | None = None) -> None:
        """Writes all that training needs to go on, with a text of the caller's."""
        text = None if state is None else encode(state)
        self._runner.call(library.sfit_net_checkpoint, encode(path), None, text)

    def restore(self, path: PathLike) -> str:
        """Goes on from a checkpoint of any plan, device or number of ranks. Returns its text."""
        options = new("sfit_checkpoint_options", world=self.world._handle() if self.world else None)
        opened = Handle("checkpoint", library.sfit_checkpoint_open, encode(path), options)
        try:
            self._runner.change(library.sfit_net_restore, opened)
            info = describe(library.sfit_checkpoint_describe, "sfit_checkpoint_info", opened)
            return plain(info.state)
        finally:
            opened.close()

    def close(self) -> None:
        """Gives the net's memory back now, and not when the net is collected."""
        self._runner.close()

    def __enter__(self) -> "Net":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        arena = format_size(self.plan.arena_bytes)
        return f"<spikefit.Net: batch {self.plan.batch}, {arena} on the {self.plan.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a spikefit.Net cannot be pickled or copied; use save() or checkpoint()")
