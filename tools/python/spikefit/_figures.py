"""What a paper's table says of a net on many batches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._library import Handle, call, each, library, new
from ._model import Model
from ._runner import Runner


@dataclass(frozen=True)
class Operations:
    """A layer's, as means for a sample over all its steps."""

    synops: float
    macs: float
    energy_joules: float


@dataclass(frozen=True)
class Evaluation:
    """Of all ranks together. A figure that the batches do not give is None, or in an array NaN."""

    samples: int
    loss: float | None
    accuracy: float | None  # of the labels, or of the masks' pixels
    top5_accuracy: float | None
    mean_iou: float | None
    class_accuracy: NDArray[np.float64]
    class_iou: NDArray[np.float64]
    confusion: NDArray[np.int64] | None  # [true class, predicted class]
    # The rest need a plan with activity=True.
    synops: float | None
    macs: float | None
    energy_joules: float | None
    firing_rates: dict[str, float]  # by layer
    operations: dict[str, Operations]


def _known(value: float) -> float | None:
    return None if math.isnan(value) else value


def _copied(values: Any, *shape: int) -> NDArray[Any]:
    return np.ctypeslib.as_array(values, shape).copy()


class Figures:
    """Counts of the batches that are given to a net with `figures=`. `Net.figures` makes them."""

    def __init__(self, model: Model, runner: Runner, confusion: bool) -> None:
        self._model, self._runner = model, runner
        options = new("sfit_figures_options", confusion=confusion)
        with runner.using() as net:
            self._handle = Handle("figures", library.sfit_figures_create, net, options, needs=[net])

    def finish(self) -> Evaluation:
        """All ranks call it together. No batch can be added afterwards."""
        info = new("sfit_figures_info")
        with self._runner.using():
            call(library.sfit_figures_finish, self._handle, info)
            found = each(library.sfit_figures_layer, "sfit_activity_info", self._handle)
            layers = dict(zip((layer.name for layer in self._model.layers), found, strict=False))
        classes = info.classes
        matrix = _copied(info.confusion, classes, classes) if info.confusion else None
        return Evaluation(
            samples=info.samples,
            loss=_known(info.loss),
            accuracy=_known(info.accuracy),
            top5_accuracy=_known(info.top5_accuracy),
            mean_iou=_known(info.mean_iou),
            class_accuracy=_copied(info.class_accuracy, classes),
            class_iou=_copied(info.class_iou, classes),
            confusion=None if matrix is None else matrix.view(np.int64),
            synops=_known(info.synops),
            macs=_known(info.macs),
            energy_joules=_known(info.energy_joules),
            firing_rates={
                name: own.firing_rate
                for name, own in layers.items()
                if not math.isnan(own.firing_rate)
            },
            operations={
                name: Operations(own.synops, own.macs, own.energy_joules)
                for name, own in layers.items()
                if own.has_weights
            },
        )
