"""Recognises a surrogate by the gradient that it gives, whatever its library calls it."""

import math
from collections.abc import Callable

import torch

from .graph import Fields

Spike = Callable[[torch.Tensor], torch.Tensor]

# In units of the surrogate's width, and clear of the corners at 0.5 and 1.
PROBES = (0.0, 0.013, 0.11, 0.29, 0.47, 0.53, 0.77, 0.97, 1.03, 1.9, 4.3, 9.1)

# Each type's key, and its gradient at a distance x of that many widths over that at 0.
SHAPES: dict[str, tuple[str, Spike]] = {
    "atan": ("alpha", lambda x: 1 / (1 + (math.pi * x) ** 2)),
    "sigmoid": ("slope", lambda x: 4 * torch.sigmoid(4 * x) * torch.sigmoid(-4 * x)),
    "triangle": ("width", lambda x: (1 - x).clamp(min=0)),
    "rectangle": ("width", lambda x: (x < 0.5).double()),
}


def _probe(spike: Spike, at: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    x = at.clone().requires_grad_()
    with torch.enable_grad():
        spikes = spike(x)
        (gradient,) = torch.autograd.grad(spikes.sum(), x)
    return spikes.detach(), gradient


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")


def recognise(spike: Spike, fires_at_threshold: bool) -> Fields | None:
    """As a built-in neuron's "surrogate", if it is one of those."""
    peak = float(_probe(spike, torch.zeros(1, dtype=torch.float64, device="cpu"))[1])
    distances = torch.tensor([*PROBES, *(-x for x in PROBES)], dtype=torch.float64, device="cpu")
    x = distances / (peak if peak > 0 else 1)
    spikes, gradient = _probe(spike, x)
    if not torch.equal(spikes.double(), (x >= 0 if fires_at_threshold else x > 0).double()):
        return None

    def is_like(expected: torch.Tensor) -> bool:
        return peak > 0 and torch.allclose(gradient, expected, rtol=1e-4, atol=1e-6 * peak)

    for kind, (key, shape) in SHAPES.items():
        if is_like(peak * shape(distances.abs())):
            value = {"alpha": 2 * peak, "slope": 4 * peak, "width": 1 / peak}[key]
            return {"type": kind, key: _rounded(value)}
    slope = float((gradient[-1].rsqrt() - 1) / x[-1].abs())
    if slope > 0 and is_like(1 / (1 + slope * x.abs()) ** 2):
        return {"type": "fast_sigmoid", "slope": _rounded(slope)}
    return None
