"""How each tensor that a module returns is made from one layer's output at every step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .frames import Frames, When
from .graph import ConversionError, Node, Shape


@dataclass(frozen=True)
class Layout:
    """A result's frames lie as [outer, samples, the rest of `whens`]."""

    whens: tuple[When, ...]
    outer: int
    shape: Shape  # with -1 for the axis that counts the samples

    def reduced_early(self, timesteps: int) -> tuple[str, "Layout"]:
        """How spikefit can reduce the steps itself, and the layout of the one step left then."""
        every, when = tuple(range(timesteps)), self.whens[0]
        if set(self.whens) != {when} or when.is_maximum or timesteps == 1:
            return "each", self
        if when.steps not in (every, every[-1:], ()):
            return "each", self
        rest = replace(self, whens=(When((0,), when.scale),) * len(self.whens))
        return "sum" if when.steps == every else "last", rest

    def is_view(self, timesteps: int) -> bool:
        """Whether `arrange` needs no copy."""
        return self.outer == 1 and self.whens == _each(timesteps)

    def arrange(self, steps: Tensor, apart: Sequence[Tensor] = ()) -> Tensor:
        """From [samples, steps, ...frame] to what the module returns.

        `apart` is `steps.unbind(1)`. Results that share it also share one gradient of `steps`.
        """
        if self.whens != _each(steps.shape[1]):
            apart = apart or steps.unbind(1)
            steps = torch.stack([_reduced(steps, apart, when) for when in self.whens], 1)
        return steps.unflatten(1, (self.outer, -1)).transpose(0, 1).contiguous().view(self.shape)


def _each(timesteps: int) -> tuple[When, ...]:
    return tuple(When((step,)) for step in range(timesteps))


def _reduced(steps: Tensor, apart: Sequence[Tensor], when: When) -> Tensor:
    if len(when.steps) <= 1:
        value = apart[sum(when.steps)]
    else:
        chosen = steps if len(when.steps) == steps.shape[1] else steps[:, list(when.steps)]
        value = chosen.max(1).values if when.is_maximum else chosen.sum(1)
    return value if when.scale == 1 else value * when.scale


@dataclass(frozen=True)
class Result:
    node: Node
    layout: Layout


def result_of(frames: Frames, shape: Shape, samples: int) -> Result:
    rows = frames.rows
    inner = next((at for at, row in enumerate(rows) if row.sample), len(rows))
    whens = tuple(row.when for row in rows if row.sample == 0)
    starts = range(0, len(whens), inner) if inner else ()
    expected = [(w, n) for at in starts for n in range(samples) for w in whens[at : at + inner]]
    if [(row.when, row.sample) for row in rows] != expected:
        raise ConversionError("a result leaves out or reorders samples")
    axes = range(len(frames.leading))
    axis = next((at for at in axes if math.prod(frames.leading[at + 1 :]) <= inner), 0)
    laid = (*shape[:axis], -1, *shape[axis + 1 :]) if samples > 1 else shape
    return Result(frames.node, Layout(whens, len(starts), laid))
