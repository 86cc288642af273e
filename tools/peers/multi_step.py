"""A model file in SpikingJelly's multi-step mode: a layer runs every timestep before the next.

For timing. As in SpikingJelly, every norm takes its statistics over all steps.
"""

import torch
from model_file import INPUT, SPIKING_TYPES, Spec, readers, reads_membrane, surrogate_of
from network import make_layers
from neurons import spikingjelly_node, spikingjelly_surrogate
from spikingjelly.activation_based import functional, memopt
from torch import Tensor, nn


class OverTime(nn.Module):
    """Runs a multi-step node on [timesteps x samples, ...], or on [samples, ...] if `repeats`."""

    def __init__(self, model: Spec, layer: Spec) -> None:
        super().__init__()
        if layer["type"] not in ("if", "lif", "plif"):
            raise ValueError(f"layer {layer['name']}: {layer['type']} has no multi-step form here")
        self.node = spikingjelly_node(layer, spikingjelly_surrogate(*surrogate_of(layer)), "m")
        self.node.store_v_seq = reads_membrane(model, layer)
        self.timesteps: int = model["timesteps"]
        self.repeats = False

    def forward(self, x: Tensor) -> Tensor:
        # The node stacks its steps in row order, so it must be shown the channels last.
        x = x.movedim(1, -1)
        time = self.timesteps
        spikes = self.node(x.expand(time, *x.shape) if self.repeats else x.unflatten(0, (time, -1)))
        return (self.node.v_seq if self.node.store_v_seq else spikes).flatten(0, 1).movedim(-1, 1)


class Block(nn.Module):
    """A chain of layers, which is what memopt checkpoints and torch.compile fuses."""

    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.first, self.rest = layers[0], nn.Sequential(*layers[1:])

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.rest(self.first(*inputs))


class SpikingBlock(Block):
    """One with neurons, which hold most of the memory."""


def chains(model: Spec) -> list[list[int]]:
    """Cuts the layers at every branch and wherever spikes come out, since those can be packed."""
    found: list[list[int]] = []
    for index, layer in enumerate(model["layers"]):
        before = model["layers"][index - 1]
        follows = layer["inputs"] == [before["name"]] and len(readers(model, before["name"])) == 1
        fired = follows and any(model["layers"][i]["type"] in SPIKING_TYPES for i in found[-1])
        if follows and (not fired or layer["type"] in ("max_pool2d", "flatten")):
            found[-1].append(index)
        else:
            found.append([index])
    return found


class MultiStepNetwork(nn.Module):
    """Maps a batch to what the loss reads, [samples, timesteps, ...output]."""

    def __init__(self, model: Spec) -> None:
        super().__init__()
        self.model = model
        layers, self.output_shape = make_layers(model, self._stateful)
        self.blocks = nn.ModuleList()
        self.wiring: list[tuple[list[str], str]] = []
        for chain in chains(model):
            spiking = any(isinstance(layers[i], OverTime) for i in chain)
            self.blocks.append((SpikingBlock if spiking else Block)([layers[i] for i in chain]))
            first, last = model["layers"][chain[0]], model["layers"][chain[-1]]
            self.wiring.append((first["inputs"], last["name"]))
        self.hoists = self._hoist()

    def _stateful(self, layer: Spec, _index: int) -> nn.Module:
        if layer["type"] == "dropout":
            return nn.Dropout(layer.get("p", 0.5))
        return OverTime(self.model, layer)

    def _hoist(self) -> bool:
        """Runs what precedes the first neurons once, if that is the same at every step."""
        layers = list(self.blocks[0].modules())
        first = next((m for m in layers if isinstance(m, OverTime | nn.Dropout)), None)
        direct = self.model["input"].get("encoding", "direct") == "direct"
        if not (direct and isinstance(first, OverTime) and len(readers(self.model, INPUT)) == 1):
            return False
        first.repeats = True
        return True

    def checkpoint(self, example: Tensor) -> None:
        """memopt's first level: blocks keep their input, as bits if it is spikes, and are rerun."""
        memopt.optimize_memory(
            self, SpikingBlock, torch.no_grad()(lambda net: net(example)), level=1
        )

    def compile_blocks(self) -> None:
        for block in self.blocks:
            block.compile(dynamic=False)

    def _every_step(self, x: Tensor) -> Tensor:
        encoding = self.model["input"].get("encoding", "direct")
        if encoding == "sequence":
            return x.transpose(0, 1).flatten(0, 1)
        steps = torch.cat([x] * self.model["timesteps"])
        return (torch.rand_like(steps) < steps).to(x.dtype) if encoding == "rate" else steps

    def forward(self, x: Tensor) -> Tensor:
        functional.reset_net(self)
        values = {INPUT: x if self.hoists else self._every_step(x)}
        last_reader = {name: i for i, (inputs, _) in enumerate(self.wiring) for name in inputs}
        for index, (inputs, name) in enumerate(self.wiring):
            values[name] = self.blocks[index](*(values[source] for source in inputs))
            values = {k: v for k, v in values.items() if k == name or last_reader.get(k, 0) > index}
        return values[name].unflatten(0, (self.model["timesteps"], -1)).transpose(0, 1)


def store_neurons_in(network: nn.Module, precision: str, device: torch.device) -> None:
    """Takes the Triton kernels, which need a GPU. Left alone under autocast, a neuron has a
    membrane of 16 bits, for which SpikingJelly falls back to PyTorch's ops."""
    from spikingjelly.activation_based.precision import (
        PrecisionConfig,
        prepare_model_for_precision,
    )

    prepare_model_for_precision(
        network, device, PrecisionConfig(precision, neuron_storage=precision)
    )
