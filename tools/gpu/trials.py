"""The model files with which compare.py tries an installed model's layers and whole steps."""

import json

import torch
from model_file import INPUT, NEURON_TYPES, PRODUCT_TYPES, SPIKING_TYPES, Spec, readers
from network import torch_module

# So large that an update is the gradient to fp32's precision, whatever the weight was.
LEARNING_RATE = 1 << 24
FUSED_TYPES = ("batch_norm", *SPIKING_TYPES, "max_pool2d", "avg_pool2d")

# Turns inputs of 0 and 1 into spikes that no rounding can flip. The norm's gradient is a sum over
# the gradient that the layer under trial passes back, and so checks that too.
SPIKE_SOURCE: list[Spec] = [
    {"type": "batch_norm", "name": "source", "statistics": "all_steps"},
    {"type": "leaky", "name": "spikes", "beta": 0, "threshold": 0.45, "reset_mechanism": "none"},
]


def model_of(timesteps: int, given: Spec, layers: list[Spec]) -> Spec:
    return {
        "timesteps": timesteps,
        "input": given,
        "layers": layers,
        "loss": {"type": "mse", "over_time": "each"},
        "optimizer": {"type": "sgd", "lr": LEARNING_RATE},
    }


def shapes_of(model: Spec) -> dict[str, list[int]]:
    with torch.device("meta"):
        values = {INPUT: torch.zeros(1, *model["input"]["shape"])}
        for layer in model["layers"]:
            inputs = [values[name] for name in layer["inputs"]]
            same = layer["type"] in (*NEURON_TYPES, "dropout")
            module = torch.nn.Identity() if same else torch_module(layer, inputs[0]).eval()
            values[layer["name"]] = module(*inputs)
    return {name: list(value.shape[1:]) for name, value in values.items()}


def block_from(model: Spec, first: Spec) -> list[Spec]:
    """A layer with the norm, neuron and pool that follow it, unnamed."""
    chain = [first]
    while len(after := readers(model, chain[-1]["name"])) == 1 and after[0]["type"] in FUSED_TYPES:
        chain.append(after[0])
    dropped = ("name", "inputs", "frozen")
    return [{key: layer[key] for key in layer if key not in dropped} for layer in chain]


def layer_trials(model: Spec) -> dict[str, Spec]:
    """Each distinct layer with weights at its full size: alone, and with its block."""
    shapes = shapes_of(model)
    trials: dict[str, tuple[str, Spec]] = {}
    for layer in model["layers"]:
        if layer["type"] not in PRODUCT_TYPES:
            continue
        given, front = model["input"], []
        if layer["inputs"] != [INPUT]:
            given = {"shape": shapes[layer["inputs"][0]], "encoding": "sequence"}
            front = SPIKE_SOURCE
        block = block_from(model, layer)
        for name, layers in [(layer["name"], block[:1]), (f"{layer['name']}'s block", block)]:
            trial = model_of(model["timesteps"], given, front + layers)
            trials.setdefault(json.dumps(trial), (name, trial))
    return dict(trials.values())


def step_trials(model: Spec) -> dict[str, Spec]:
    """In a deep spiking network one flipped spike changes the whole gradient, so that little can be
    asked of it. A copy with no thresholds, in neurons or in pools, shows a small error too."""

    def changed(layer: Spec, smooth: bool) -> Spec:
        if smooth and layer["type"] in (*NEURON_TYPES, "relu", "leaky_relu"):
            return {"type": "sigmoid", "name": layer["name"], "inputs": layer["inputs"]}
        if smooth and layer["type"] == "max_pool2d":
            return layer | {"type": "avg_pool2d"}
        return layer | {"p": 0} if layer["type"] == "dropout" else layer

    return {
        name: model_of(
            model["timesteps"], model["input"], [changed(x, smooth) for x in model["layers"]]
        )
        for name, smooth in [("the network", False), ("its smooth copy", True)]
    }
