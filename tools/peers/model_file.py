"""Reads a spikefit model file. Checking one is spikefit's job: this trusts what it reads."""

import json
from pathlib import Path
from typing import Any

Spec = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]
INPUT = "input"
SPIKING_TYPES = ("leaky", "synaptic", "if", "lif", "plif", "neuron")
NEURON_TYPES = (*SPIKING_TYPES, "li_box")
PRODUCT_TYPES = ("conv2d", "conv_transpose2d", "linear")
# Installed models that a peer runs as SpikingJelly's own class, not as built from the file.
# Each has what makes it in spikingjelly.activation_based.model, and the arguments after the steps.
LIBRARY_MODELS: dict[str, tuple[str, Spec]] = {
    "spikformer-ti": ("spikformer.spikformer_ti", {}),
    "qkformer-384": ("qkformer.qkformer_10_384", {}),
    "qkformer-768": ("qkformer.QKFormer", {"embed_dims": 768, "num_heads": (6, 6, 6)}),
    "sdt-384": ("spike_driven_transformer.sdt_8_384", {}),
}

# Each surrogate's one argument, and its default.
SURROGATES = {
    "atan": ("alpha", 2.0),
    "fast_sigmoid": ("slope", 25.0),
    "sigmoid": ("slope", 25.0),
    "triangle": ("width", 1.0),
    "rectangle": ("width", 1.0),
}


def find_model(model: str) -> Path:
    """MODEL is a file or the name of one of the shipped models."""
    for path in (Path(model), ROOT / "tools" / "models" / f"{model}.json"):
        if path.is_file():
            return path
    raise SystemExit(f"{model} is neither a file nor a model in tools/models")


def read_model(path: Path) -> Spec:
    """The model, with every layer's `name` and `inputs` filled in."""
    model: Spec = json.loads(path.read_text(encoding="utf-8"))
    model.setdefault("loss", {}).setdefault("over_time", "mean")
    model.setdefault("optimizer", {}).setdefault("type", "adam")
    previous = INPUT
    for index, layer in enumerate(model["layers"]):
        layer.setdefault("inputs", [previous])
        previous = layer.setdefault("name", str(index))
    return model


def with_neuron(path: Path, neuron: Spec, folder: Path) -> Path:
    """Writes a copy of a model file in which `neuron` takes the place of every spiking layer."""
    model = read_model(path)
    model["layers"] = [
        {key: layer[key] for key in ("name", "inputs")} | neuron
        if layer["type"] in SPIKING_TYPES
        else layer
        for layer in model["layers"]
    ]
    copy = folder / path.name
    copy.write_text(json.dumps(model), encoding="utf-8")
    return copy


def encoding(model: Spec) -> str:
    return model["input"].get("encoding", "direct")


def is_sequence(model: Spec) -> bool:
    return encoding(model) == "sequence"


def targets_input(model: Spec) -> bool:
    return bool(model["loss"].get("target") == "input")


def reads_membrane(model: Spec, layer: Spec) -> bool:
    return layer is model["layers"][-1] and model["loss"].get("on") == "membrane"


def readers(model: Spec, name: str) -> list[Spec]:
    return [layer for layer in model["layers"] if name in layer["inputs"]]


def static_layers(model: Spec) -> int:
    """How many of the first layers give the same at every timestep."""
    varies = [layer["type"] in (*NEURON_TYPES, "dropout") for layer in model["layers"]]
    return [*varies, True].index(True) if encoding(model) == "direct" else 0


def batch_shape(model: Spec, samples: int) -> tuple[int, ...]:
    time = [model["timesteps"]] if is_sequence(model) else []
    return (samples, *time, *model["input"]["shape"])


def arguments(spec: Spec, *own: str) -> Spec:
    """The keys that go to the peer's constructor unchanged, so its defaults are the ones used."""
    not_theirs = ("type", "name", "inputs", "frozen", *own)
    return {key: value for key, value in spec.items() if key not in not_theirs}


def surrogate_of(layer: Spec) -> tuple[str, float]:
    surrogate = layer.get("surrogate", {})
    kind = surrogate.get("type", "atan")
    return kind, float(surrogate.get(*SURROGATES[kind]))
