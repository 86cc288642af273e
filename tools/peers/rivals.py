"""Builds a model file in the fastest form that each peer has, and a training step for it.

Every form gets channels-last and a fused optimizer, and runs only once what is the same at every
timestep. A library is timed with its own neurons: the nearest that it has to the model's.
"""

import copy
from collections.abc import Callable

import torch
from model_file import Spec, reads_membrane, static_layers
from network import Network
from neurons import peer_neuron
from plain import plain_neuron
from torch import Tensor, nn
from training import clip_gradients, loss_of, make_optimizer

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARED_KEYS = ("name", "inputs", "surrogate")


def as_snntorch(layer: Spec) -> Spec:
    if layer["type"] not in ("if", "lif"):
        return layer
    return {key: layer[key] for key in SHARED_KEYS if key in layer} | {
        "type": "leaky",
        "beta": 1 - 1 / layer.get("tau", 2) if layer["type"] == "lif" else 1,
        "threshold": layer.get("v_threshold", 1),
        "reset_mechanism": "subtract" if layer.get("v_reset", 0) is None else "zero",
    }


def as_spikingjelly(layer: Spec) -> Spec:
    if layer["type"] != "leaky":
        return layer
    leak = {"tau": 1 / (1 - layer["beta"]), "decay_input": False} if 0 < layer["beta"] < 1 else {}
    return {key: layer[key] for key in SHARED_KEYS if key in layer} | {
        "type": "lif" if leak else "if",
        "v_threshold": layer.get("threshold", 1),
        "v_reset": 0 if layer.get("reset_mechanism") == "zero" else None,
        "detach_reset": True,
        **leak,
    }


def translated(model: Spec, translate: Callable[[Spec], Spec]) -> Spec:
    return copy.deepcopy(model) | {"layers": [translate(layer) for layer in model["layers"]]}


def step_by_step(model: Spec, peer: str) -> nn.Module:
    if peer == "snntorch":
        model = translated(model, as_snntorch)
        network = Network(model, lambda layer: peer_neuron(layer, reads_membrane(model, layer)))
    else:
        network = Network(model, plain_neuron)
    network.hoisted = min(static_layers(model), len(model["layers"]) - 1)
    if peer == "compiled":
        # One timestep is compiled, for the first and for the others, not the unrolled loop.
        network.run_stretch = torch.compile(network.run_stretch, dynamic=False)
    return network


def make_network(model: Spec, peer: str, example: Tensor, precision: str = "fp32") -> nn.Module:
    """On the device of `example`, which is a batch of inputs."""
    torch._dynamo.config.cache_size_limit = 8 * len(model["layers"]) + 8
    torch._dynamo.config.accumulated_cache_size_limit = 8 * len(model["layers"]) + 256
    if peer in ("snntorch", "eager", "compiled"):
        return step_by_step(model, peer).to(example.device, memory_format=torch.channels_last)
    # These need SpikingJelly.
    from library_models import LibraryNetwork
    from multi_step import MultiStepNetwork, store_neurons_in

    network: LibraryNetwork | MultiStepNetwork
    if "library_model" in model:
        network = LibraryNetwork(model["library_model"], model["timesteps"])
    else:
        network = MultiStepNetwork(translated(model, as_spikingjelly))
    network.to(example.device, memory_format=torch.channels_last)
    if peer == "memopt":
        network.checkpoint(example[:2])
    if "triton" in peer:
        store_neurons_in(network, precision, example.device)
    if peer.endswith("-compiled"):
        network.compile_blocks()
    return network


def channels_last(inputs: Tensor, sequence: bool) -> Tensor:
    """Lays a batch out so that each timestep's frames are contiguous, channels last."""
    steps = inputs.transpose(0, 1) if sequence else inputs[None]
    steps = steps.movedim(2, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 2)
    return steps.transpose(0, 1) if sequence else steps[0]


class Trainer:
    def __init__(self, model: Spec, peer: str, precision: str, example: Tensor) -> None:
        self.model, self.precision, self.device = model, precision, example.device.type
        self.network = make_network(model, peer, example, precision)
        self.optimizer = make_optimizer(model, self.network, fused=True)
        self.scaler = torch.amp.GradScaler(self.device, enabled=precision == "fp16")

    def make_optimizer_state(self) -> None:
        """So that the first step already takes all the memory that later ones do."""
        for parameter in self.optimizer.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def outputs(self, inputs: Tensor) -> Tensor:
        with torch.autocast(self.device, DTYPES[self.precision], enabled=self.precision != "fp32"):
            return self.network(inputs).float()

    def step(self, inputs: Tensor, labels: Tensor) -> float:
        loss = loss_of(self.model, self.outputs(inputs), {"inputs": inputs, "labels": labels})
        self.scaler.scale(loss).backward()
        if self.model["optimizer"].get("clip_norm"):
            self.scaler.unscale_(self.optimizer)
            clip_gradients(self.model, self.network)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return float(loss.detach())  # waits for the device
