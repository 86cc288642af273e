"""What a trace knows of each tensor: where its elements come from, or why it was refused."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .graph import ConversionError, Graph, Inexpressible, Shape
from .origins import Origins, constants
from .provenance import Frames, Ledger
from .standins import StandIns
from .values import tensors_in

# Is shown each layer's output as the module computes it, and returns what the module goes on with.
Tap = Callable[[Frames, Tensor], Tensor]


@dataclass(frozen=True)
class Refused:
    reasons: tuple[str, ...]
    is_returned_state: bool = False  # as a neuron returns it beside its output


class Knowledge(TorchFunctionMode):
    def __init__(self, root: nn.Module, frame: Shape, samples: int, device: torch.device) -> None:
        super().__init__()
        self.names = {module: name for name, module in root.named_modules()}
        self.graph = Graph(frame, set(self.names.values()))
        self.samples = samples
        self.standins = StandIns(root, device)
        self.tap: Tap = lambda _, output: output
        self.differentiates = True  # whatever stops a gradient is refused
        self.given: dict[nn.Module, list[Shape]] = defaultdict(list)  # each call's first argument
        self.notes: list[str] = []
        self.hooked: list[str] = []  # where the module asked for an activation's gradient
        self.follows = True  # if not, the input is not marked, and only `functions` is of use
        self.functions: list[tuple[str, int]] = []  # each without data, and its result's rank
        self._ledger = Ledger(self.graph)
        self._known = WeakIdKeyDictionary()  # a tensor's origins or refusal, and its version
        self._stack = [root]
        self._paused = False

    def mark(self, tensor: Tensor, frames: Frames) -> None:
        if self.follows:
            self._set(tensor, self._ledger.origins(frames, tuple(tensor.shape)))

    def _set(self, tensor: Tensor, what: Origins | Refused) -> None:
        self._known[tensor] = (what, self.standins.actual(tensor)._version)

    def _get(self, tensor: Tensor) -> Origins | Refused:
        if tensor not in self._known:
            return constants(tensor)
        what, version = self._known[tensor]
        if version != self.standins.actual(tensor)._version and not isinstance(what, Refused):
            return self._refuse("a tensor that it reads was changed in place through a view")
        return what

    def _is_traced(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._known

    def _refuse(self, why: str, function: str = "") -> Refused:
        module = self._stack[-1]
        where = f'"{self.names[module]}"' if self.names[module] else "the module"
        return Refused((f"{where} ({type(module).__name__}){function}: {why}",))

    def _inherited(self, values: Any) -> tuple[str, ...]:
        found = [self._get(tensor) for tensor in tensors_in(values) if self._is_traced(tensor)]
        return distinct(*(what.reasons for what in found if isinstance(what, Refused)))

    def is_returned_state(self, tensor: Tensor) -> bool:
        what = self._get(tensor)
        return isinstance(what, Refused) and what.is_returned_state

    def read_results(self, tensors: list[Tensor], may_scale: bool = True) -> list[Frames]:
        reasons = self._inherited(tensors)
        if not reasons:
            try:
                return [self._ledger.result(self._get(tensor), may_scale) for tensor in tensors]
            except Inexpressible as problem:
                reasons = (f"the output: {problem}",)
        raise cannot_express(reasons)

    def _show(self, frames: Frames, output: Tensor) -> Tensor:
        if all(row.when.is_plain and row.when.steps for row in frames.rows):
            frames.node.steps_shown += len(frames.rows) // self.samples
        return self.tap(frames, output)


def cannot_express(reasons: tuple[str, ...]) -> ConversionError:
    return ConversionError("\n  ".join(["spikefit cannot express:", *reasons]))


def distinct(*groups: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(reason for group in groups for reason in group))
