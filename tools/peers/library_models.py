"""The installed transformers as SpikingJelly's own classes, for timing."""

from collections.abc import Iterator
from pkgutil import resolve_name

import torch
from model_file import LIBRARY_MODELS
from spikingjelly.activation_based import base, functional, memopt
from torch import Tensor, nn


def library_module(name: str, timesteps: int) -> nn.Module:
    maker, arguments = LIBRARY_MODELS[name]
    make = resolve_name(f"spikingjelly.activation_based.model.{maker}")
    module: nn.Module = make(timesteps, **arguments)
    return module


def spiking_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have a neuron as a child, such as an attention or an MLP."""
    for child in module.children():
        if any(isinstance(part, base.MemoryModule) for part in child.children()):
            yield child
        else:
            yield from spiking_blocks(child)


class LibraryNetwork(nn.Module):
    """Has the methods of MultiStepNetwork, and maps a batch to [samples, timesteps, classes]."""

    def __init__(self, name: str, timesteps: int) -> None:
        super().__init__()
        self.inner = library_module(name, timesteps)

    def checkpoint(self, example: Tensor) -> None:
        kinds = tuple({type(block) for block in spiking_blocks(self.inner)})
        memopt.optimize_memory(self, kinds, torch.no_grad()(lambda net: net(example)), level=1)

    def compile_blocks(self) -> None:
        for block in spiking_blocks(self.inner):
            block.compile(dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        functional.reset_net(self)
        scores = self.inner(x)
        has_steps = scores.dim() == 3  # some classes take the mean over time themselves
        return scores.transpose(0, 1) if has_steps else scores[:, None]
