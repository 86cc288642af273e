"""The installed transformers as SpikingJelly's own classes, for timing."""

from collections.abc import Callable, Iterator

import torch
from spikingjelly.activation_based import base, functional, memopt
from spikingjelly.activation_based.model import qkformer, spike_driven_transformer, spikformer
from torch import Tensor, nn

# Each takes the timesteps.
MAKERS: dict[str, Callable[[int], nn.Module]] = {
    "spikformer-ti": spikformer.spikformer_ti,
    "qkformer-384": qkformer.qkformer_10_384,
    "qkformer-768": lambda steps: qkformer.QKFormer(steps, embed_dims=768, num_heads=(6, 6, 6)),
    "sdt-384": spike_driven_transformer.sdt_8_384,
}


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
        self.inner = MAKERS[name](timesteps)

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
