"""The neurons in plain PyTorch: a rival for the benchmark that torch.compile can trace and that
needs no other package. Never a source of right answers; make_fixtures.py holds it to the peers'.

It has `leaky`, `if` and `lif` with constant parameters and the arctangent, and `neuron` with
arithmetic, `spike` and `detach`. The rest are the peers'.
"""

import math
from typing import Any

import torch
from model_file import Spec, surrogate_of
from network import Stateful
from neurons import peer_neuron
from torch import Tensor


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, excess: Tensor, alpha: float, fires_at_zero: bool) -> Tensor:
        context.save_for_backward(excess)
        context.alpha = alpha
        return (excess >= 0 if fires_at_zero else excess > 0).to(excess.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        x = context.saved_tensors[0] * (math.pi / 2 * context.alpha)
        return gradient * (context.alpha / 2) / (1 + x * x), None, None


def at_least_float32(x: Tensor) -> Tensor:
    """Membranes stay in float32 under autocast, as spikefit's do."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class PlainLeaky(Stateful):
    def __init__(self, layer: Spec) -> None:
        super().__init__()
        self.beta = float(layer["beta"])
        self.threshold = float(layer.get("threshold", 1))
        self.reset = layer.get("reset_mechanism", "subtract")
        _, self.alpha = surrogate_of(layer)

    def _carried(self, membrane: Tensor) -> Tensor:
        fired = membrane > self.threshold
        if self.reset == "subtract":
            return torch.add(self.beta * membrane, fired, alpha=-self.threshold)
        return self.beta * (membrane.masked_fill(fired, 0) if self.reset == "zero" else membrane)

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        # The empty membrane exceeds a negative threshold, and is reset like any other.
        if state is None and self.threshold < 0:
            state = torch.zeros_like(at_least_float32(x))
        membrane = at_least_float32(x) if state is None else self._carried(state) + x
        return Spike.apply(membrane - self.threshold, self.alpha, False).to(x.dtype), membrane


class PlainNode(Stateful):
    """`if` and `lif`."""

    def __init__(self, layer: Spec) -> None:
        super().__init__()
        self.leak = 1 / layer.get("tau", 2) if layer["type"] == "lif" else 0.0
        self.gain = self.leak if self.leak and layer.get("decay_input", True) else 1.0
        self.threshold = float(layer.get("v_threshold", 1))
        self.soft = layer.get("v_reset", 0) is None
        self.rest = float(layer.get("v_reset") or 0)
        self.detach_reset = layer.get("detach_reset", False)
        _, self.alpha = surrogate_of(layer)

    def _fire(self, membrane: Tensor) -> Tensor:
        return Spike.apply(membrane - self.threshold, self.alpha, True)

    def _carried(self, membrane: Tensor) -> Tensor:
        fired = self._fire(membrane.detach() if self.detach_reset else membrane)
        v = membrane - fired * (self.threshold if self.soft else membrane - self.rest)
        return (1 - self.leak) * v + self.leak * self.rest if self.leak else v

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        carried = self.rest if state is None else self._carried(state)
        membrane = self.gain * at_least_float32(x) + carried
        return self._fire(membrane).to(x.dtype), membrane


class PlainEquations(Stateful):
    """A `neuron` layer's lines are Python, so they become the step that its author would write."""

    def __init__(self, layer: Spec) -> None:
        super().__init__()
        states = "".join(f"{name}, " for name in layer["state"])
        lines = [f"def step(x, {states}):", *layer["step"], f"return {layer['output']}, ({states})"]
        names: dict[str, Any] = {
            "spike": lambda u: Spike.apply(u, 2.0, True),
            "detach": Tensor.detach,
        }
        exec(
            "\n    ".join(lines), names | layer.get("parameters", {}) | {"__builtins__": {}}, names
        )
        self.step = names["step"]
        self.start = tuple(layer["state"].values())

    def forward(self, x: Tensor, state: tuple[Tensor, ...] | None) -> tuple[Tensor, Any]:
        output, state = self.step(at_least_float32(x), *(state or self.start))
        return output.to(x.dtype), state


def plain_neuron(layer: Spec) -> Stateful:
    if layer["type"] == "neuron":
        return PlainEquations(layer)
    learns = any(value for key, value in layer.items() if key.startswith("learn_"))
    usual = not learns and layer.get("reset_delay", True) and surrogate_of(layer)[0] == "atan"
    if usual and layer["type"] in ("leaky", "if", "lif"):
        return PlainLeaky(layer) if layer["type"] == "leaky" else PlainNode(layer)
    neuron = peer_neuron(layer)
    neuron.register_forward_pre_hook(lambda _, given: (at_least_float32(given[0]), *given[1:]))
    return neuron
