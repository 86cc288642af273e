"""Notices when a neuron that takes one step a call does something new, later than a probe looks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .equations.probes import STEPS
from .graph import Inexpressible
from .values import leaves_in, name_of


class _Calls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: list[object] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        leaves = leaves_in([args, kwargs])
        numbers = [repr(own) for own in leaves if isinstance(own, int | float)]
        flows = [own.requires_grad for own in leaves if isinstance(own, Tensor)]
        self.made.append((name_of(func), numbers, flows))
        return func(*args, **kwargs or {})


class Routine:
    """The functions that each step calls, with their numbers.

    If they differ between a probe's last two steps, the probe has judged that difference.
    """

    def __init__(self) -> None:
        self._probed: list[list[object]] = []
        self._first_unlike: int | None = None

    @contextmanager
    def noting(self, step: int) -> Iterator[None]:
        if step < STEPS - 2:
            yield
            return
        with _Calls() as calls:
            yield
        if step < STEPS or not self._probed:
            self._probed.append(calls.made)
        elif self._probed == [self._probed[0]] * 2 and calls.made != self._probed[0]:
            self._first_unlike = step

    def require_unchanged(self) -> None:
        if self._first_unlike is not None:
            raise Inexpressible(
                f"it does not compute the same at every step: step {self._first_unlike} is unlike "
                "those before it"
            )
