"""What a network's layers do in a forward pass: their firing rates, and the weights that their
inputs meet. The operations are counted by running each layer itself, with weights of 1."""

import functools
from collections import defaultdict
from typing import Any

import torch
from model_file import SPIKING_TYPES, Spec
from network import Network
from torch import Tensor, nn
from torch.func import functional_call

WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose2d)


class Activity:
    def __init__(self, network: Network) -> None:
        self.network = network
        self._spikes: dict[str, list[Tensor]] = defaultdict(list)
        self._inputs: dict[str, list[tuple[nn.Module, Tensor]]] = defaultdict(list)
        for spec, layer in zip(network.specs, network.layers, strict=True):
            if spec["type"] in SPIKING_TYPES:
                layer.register_forward_hook(functools.partial(self._see_spikes, spec))
            for part in layer.modules():
                if isinstance(part, WEIGHTED):
                    part.register_forward_pre_hook(functools.partial(self._see_input, spec))

    def clear(self) -> None:
        self._spikes.clear()
        self._inputs.clear()

    def _alive(self, x: Tensor) -> Tensor:
        return x if self.network.alive is None else x[self.network.alive]

    def _see_spikes(self, spec: Spec, _: nn.Module, __: Any, result: tuple[Tensor, Any]) -> None:
        self._spikes[spec["name"]].append(self._alive(result[0]))

    def _see_input(self, spec: Spec, part: nn.Module, inputs: tuple[Tensor]) -> None:
        self._inputs[spec["name"]].append((part, self._alive(inputs[0].detach())))

    def rates(self) -> dict[str, Tensor]:
        """Of each layer that spikes. A loss may use them."""
        return {name: torch.cat(steps).mean() for name, steps in self._spikes.items()}

    @torch.no_grad()
    def operations(self, name: str) -> tuple[float, float]:
        """A layer's synaptic operations and multiply-accumulates, for all the samples."""
        seen, met, graded = list(self._inputs[name]), 0.0, False
        self.network.alive = None  # these inputs have been cut to their lengths
        for part, x in seen:
            ones = {
                key: torch.full_like(value, key == "weight")
                for key, value in part.named_parameters()
            }
            met += float(functional_call(part, ones, (x != 0).to(x.dtype)).sum())
            graded |= bool(((x != 0) & (x.abs() != 1)).any())
        self._inputs[name] = seen  # the hook has seen these calls too
        return (0.0, met) if graded else (met, 0.0)
