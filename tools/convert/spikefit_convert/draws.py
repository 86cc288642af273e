"""Follows the random numbers that a module draws itself, as far as they make a dropout mask.

Drop path has no function in PyTorch. Its versions draw a Bernoulli tensor, or round or compare a
uniform one, and multiply by that.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .moves import RESHAPES
from .standins import CASTS, READERS
from .values import is_in_place, tensors_in

FOLLOWED = {"rand", "uniform", "bernoulli"}
OTHERS = {"randn", "randint", "randperm", "normal", "random", "poisson", "exponential", "dropout"}


@dataclass(frozen=True)
class Draw:
    """`scale` with the probability `keep`, and else 0. Or uniform from `start`. Or neither."""

    keep: float | None = None
    scale: float = 1.0
    start: float | None = None
    identity: object = field(default_factory=object)


def _drawn(name: str, args: Any, kwargs: Any) -> Draw:
    if name in ("rand", "rand_like") or (name == "uniform_" and len(args) == 1 and not kwargs):
        return Draw(start=0.0)
    if name not in ("bernoulli", "bernoulli_"):
        return Draw()
    # Only `bernoulli` takes its chances from the tensor. `bernoulli_()` tosses a fair coin.
    given = (0.5, *args[1:]) if name == "bernoulli_" else args or (kwargs["input"],)
    chances = torch.as_tensor(kwargs.get("p", given[-1])).detach().unique()
    return Draw(float(chances)) if len(chances) == 1 else Draw()


def _base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _changed(draw: Draw, name: str, number: float | None) -> Draw:
    if name in CASTS | RESHAPES:
        return draw
    if draw.keep is not None and number and name in ("mul", "rmul", "imul"):
        return replace(draw, scale=draw.scale * number)
    if draw.keep is not None and number and name in ("div", "truediv", "itruediv"):
        return replace(draw, scale=draw.scale / number)
    if draw.start is not None and name == "floor" and 0 <= draw.start <= 1:
        return Draw(draw.start)
    if draw.start is not None and number is not None:
        below = min(max(number - draw.start, 0.0), 1.0)
        keep = {"lt": below, "le": below, "gt": 1 - below, "ge": 1 - below}.get(name)
        return Draw(start=draw.start + number) if name in ("add", "radd", "iadd") else Draw(keep)
    return Draw()


class Draws:
    def __init__(self, device: torch.device) -> None:
        self.escaped = False  # one was used otherwise than as a mask
        self.uses: dict[object, object] = {}  # the layer that each mask went to
        self._devices = [device] if device.type == "cuda" else []
        self._known = WeakIdKeyDictionary()

    def of(self, value: Any) -> Draw | None:
        if not isinstance(value, Tensor):
            return None
        is_older_view = value not in self._known and _base_of(value) in self._known
        return Draw() if is_older_view else self._known.get(value)

    def _overwrite(self, written: Tensor) -> None:
        """Every view of its memory is now random, but no longer a mask that is understood."""
        base = _base_of(written)
        for tensor in [base, *self._known]:
            if _base_of(tensor) is base:
                self._known[tensor] = Draw()

    @contextmanager
    def following(self, name: str, args: Any, kwargs: Any, results: list[Any]) -> Iterator[None]:
        """Around a call that has no traced operand, whose result is put in `results`."""
        function, name = name, name.strip("_").removesuffix("_like")
        given = [draw for draw in map(self.of, tensors_in([args, kwargs])) if draw]
        draw = _drawn(function, args, kwargs) if name in FOLLOWED | OTHERS else None
        if given:
            is_simple = len(given) == 1 and self.of(args[0] if args else None) and not draw
            number = args[1] if len(args) == 2 and isinstance(args[1], int | float) else None
            draw = _changed(given[0], name, None if kwargs else number) if is_simple else Draw()
        if name in FOLLOWED:  # spikefit draws these anew, so they are no effect of the module's
            with torch.random.fork_rng(self._devices):
                yield
        else:
            yield
        if draw and is_in_place(function):
            for written in tensors_in(args[:1]):
                self._overwrite(written)
        outputs = tensors_in(results)
        for tensor in outputs if draw else ():
            self._known[tensor] = draw
        self.escaped |= bool(given) and function in READERS
