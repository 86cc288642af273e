"""Writes the installed transformers' model files, which follow SpikingJelly's classes.

Run it with no arguments after a change. The functions take smaller sizes too, for tests.
"""

import json
from collections.abc import Callable
from typing import Any

from model_file import ROOT, Spec

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SURROGATE = {"type": "sigmoid", "slope": 4}  # SpikingJelly's default
MLP_RATIO = 4
ATTENTION_SCALE = 0.125
ATTENTION_THRESHOLD = 0.5


class Layers:
    """A list of layers that is being written. Each method adds some, and returns the last name."""

    def __init__(self, side: int) -> None:
        self.side = side  # of the input
        self.all: list[Spec] = []

    @property
    def last(self) -> str:
        return str(self.all[-1]["name"])

    def add(self, kind: str, name: str, *inputs: str, **keys: Any) -> str:
        follows = not inputs or inputs == (self.last,)
        sources = {} if follows else {"inputs": list(inputs)}
        self.all.append({"type": kind, "name": name, **sources, **keys})
        return name

    def normed(self, kind: str, names: tuple[str, str], *inputs: str, **keys: Any) -> str:
        self.add(kind, names[0], *inputs, **keys)
        return self.add("batch_norm", names[1], statistics="all_steps")

    def conv3x3(self, names: tuple[str, str], channels: int, **keys: Any) -> str:
        return self.normed("conv2d", names, out_channels=channels, kernel_size=3, padding=1, **keys)

    def pointwise(
        self, kind: str, names: tuple[str, str], channels: int, *inputs: str, **keys: Any
    ) -> str:
        return self.normed(kind, names, *inputs, out_channels=channels, kernel_size=1, **keys)

    def pool(self, name: str) -> str:
        return self.add("max_pool2d", name, kernel_size=3, stride=2, padding=1)

    def lif(self, name: str, **keys: Any) -> str:
        return self.add("lif", name, **keys, surrogate=SURROGATE)

    def projected_spikes(self, names: tuple[str, str], channels: int) -> str:
        """A container of a 1-D convolution and its norm, and then a neuron."""
        self.pointwise("conv1d", parts_of(names[0]), channels, bias=False)
        return self.lif(names[1], detach_reset=True)

    def chunks(self, prefix: str, letters: str, width: int) -> list[str]:
        whole = self.last
        return [
            self.add("slice", f"{prefix}.{letter}", whole, start=at * width, stop=(at + 1) * width)
            for at, letter in enumerate(letters)
        ]

    def gate(self, name: str, spikes: str, **keys: Any) -> str:
        """The spikes, where the last layer has fired too."""
        return self.add("elementwise", name, spikes, self.last, output="x * y", **keys)

    def model(self, classes: int) -> Spec:
        self.add("linear", "head", out_features=classes)
        return {
            "format": 1,
            "timesteps": 4,
            "input": {"shape": [3, self.side, self.side], "encoding": "direct", **IMAGENET},
            "layers": self.all,
            "loss": {"type": "cross_entropy", "over_time": "mean"},
            "optimizer": {"type": "adamw", "lr": 0.001, "weight_decay": 0.05},
        }


def parts_of(container: str) -> tuple[str, str]:
    return f"{container}.0", f"{container}.1"


def finish_attention(net: Layers, prefix: str, width: int, residual: str) -> str:
    spikes = net.projected_spikes((f"{prefix}.proj_conv_bn", f"{prefix}.proj_lif"), width)
    return net.add("add", f"{prefix}.add", residual, spikes)


def self_attention(net: Layers, prefix: str, width: int, heads: int) -> str:
    tokens = net.last
    net.projected_spikes((f"{prefix}.qkv_conv_bn", f"{prefix}.qkv_lif"), 3 * width)
    q, k, v = net.chunks(prefix, "qkv", width)
    kv = net.add("matmul", f"{prefix}.kv", v, k, heads=heads, transpose=[False, True])
    net.add("matmul", f"{prefix}.product", kv, q, heads=heads, scale=ATTENTION_SCALE)
    net.lif(f"{prefix}.attn_lif", v_threshold=ATTENTION_THRESHOLD, detach_reset=True)
    return finish_attention(net, prefix, width, tokens)


def token_attention(net: Layers, prefix: str, width: int, heads: int) -> str:
    tokens = net.last
    net.projected_spikes((f"{prefix}.qk_conv_bn", f"{prefix}.qk_lif"), 2 * width)
    q, k = net.chunks(prefix, "qk", width)
    net.add("reduce", f"{prefix}.q_sum", q, op="sum", axes=[0], heads=heads)
    net.lif(f"{prefix}.attn_lif", v_threshold=ATTENTION_THRESHOLD, detach_reset=True)
    net.gate(f"{prefix}.gated", k, heads=heads)
    return finish_attention(net, prefix, width, tokens)


def spikformer(
    width: int = 256, heads: int = 8, depth: int = 4, side: int = 224, classes: int = 1000
) -> Spec:
    net = Layers(side)
    for stage in range(4):
        prefix = f"patch_embed.stages.{stage}"
        net.conv3x3(parts_of(f"{prefix}.conv_bn.block"), width >> (3 - stage), bias=False)
        net.pool(f"{prefix}.conv_bn.block.2")
        patches = net.lif(f"{prefix}.neuron", detach_reset=True)
    prefix = "patch_embed.positional_encoding"
    net.conv3x3(parts_of(f"{prefix}.conv_bn.block"), width, bias=False)
    net.add("add", "patch_embed.add", net.lif(f"{prefix}.neuron", detach_reset=True), patches)
    net.add("reshape", "tokens", shape=[width, -1])
    for block in range(depth):
        tokens = self_attention(net, f"blocks.{block}.attn", width, heads)
        prefix = f"blocks.{block}.mlp"
        net.projected_spikes((f"{prefix}.fc1", f"{prefix}.neuron1"), MLP_RATIO * width)
        net.projected_spikes((f"{prefix}.fc2", f"{prefix}.neuron2"), width)
        net.add("add", f"{prefix}.add", tokens, net.last)
    net.add("global_avg_pool", "mean")
    return net.model(classes)


def embed_patches(net: Layers, stage: int, width: int) -> str:
    """QKFormer's: it halves the map's sides, and the first stage does so twice."""
    prefix = f"patch_embed{stage}"
    numbers = iter("123")

    def convolve(channels: int, pool: str | None = None) -> str:
        number = next(numbers)
        net.conv3x3((f"{prefix}.conv{number}", f"{prefix}.bn{number}"), channels)
        if pool:
            net.pool(f"{prefix}.{pool}")
        return net.lif(f"{prefix}.lif{number}")

    identity = convolve(width // 2, "pool1") if stage == 1 else net.last
    convolve(width, "pool2" if stage == 1 else "pool")
    main = convolve(width)
    net.pointwise("conv2d", parts_of(f"{prefix}.shortcut"), width, identity, stride=2)
    return net.add("add", f"{prefix}.add", main, net.lif(f"{prefix}.shortcut.2"))


def qkformer(
    width: int = 384,
    heads: int = 6,
    depths: tuple[int, int, int] = (1, 2, 7),
    side: int = 224,
    classes: int = 1000,
) -> Spec:
    net = Layers(side)
    for stage, depth in enumerate(depths, 1):
        channels = width >> (3 - stage)
        patches = embed_patches(net, stage, channels)
        net.add("reshape", f"stage{stage}.tokens", shape=[channels, -1])
        attend = self_attention if stage == len(depths) else token_attention
        for block in range(depth):
            tokens = attend(net, f"stage{stage}.{block}.attn", channels, heads)
            prefix = f"stage{stage}.{block}.mlp"
            for at, size in enumerate((MLP_RATIO * channels, channels), 1):
                net.pointwise("conv1d", (f"{prefix}.fc{at}", f"{prefix}.bn{at}"), size)
                net.lif(f"{prefix}.lif{at}")
            net.add("add", f"{prefix}.add", tokens, net.last)
        if stage < len(depths):
            net.add("reshape", f"stage{stage}.map", shape_of=patches)
    net.add("global_avg_pool", "mean")
    return net.model(classes)


def spike_driven_attention(net: Layers, prefix: str, width: int) -> str:
    """Every channel is gated by itself, so the heads change nothing."""
    stream = net.last
    spikes = net.lif(f"{prefix}.shortcut_lif", detach_reset=True)
    for letter in "qkv":
        names = f"{prefix}.{letter}_conv", f"{prefix}.{letter}_bn"
        net.pointwise("conv2d", names, width, spikes, bias=False)
        net.lif(f"{prefix}.{letter}_lif", detach_reset=True)
    net.gate(f"{prefix}.kv", f"{prefix}.k_lif")
    net.add("reduce", f"{prefix}.kv_sum", op="sum", axes=[1, 2])
    net.lif(f"{prefix}.attn_lif", v_threshold=ATTENTION_THRESHOLD, detach_reset=True)
    net.gate(f"{prefix}.gated", f"{prefix}.q_lif")
    net.pointwise("conv2d", (f"{prefix}.proj_conv", f"{prefix}.proj_bn"), width)
    return net.add("add", f"{prefix}.add", net.last, stream)


def spike_driven_transformer(
    width: int = 384, depth: int = 8, side: int = 224, classes: int = 1000
) -> Spec:
    net = Layers(side)
    for stage in range(3):
        prefix = f"patch_embed.stages.{stage}"
        net.conv3x3(parts_of(prefix), width >> (3 - stage))
        net.lif(f"{prefix}.2")
        net.pool(f"{prefix}.3")
    net.conv3x3(parts_of("patch_embed.final_stage"), width)
    patches = net.pool("patch_embed.final_stage.2")
    net.lif("patch_embed.final_lif")
    net.conv3x3(("patch_embed.rpe_conv", "patch_embed.rpe_bn"), width, bias=False)
    net.add("add", "patch_embed.add", net.last, patches)
    for block in range(depth):
        stream = spike_driven_attention(net, f"blocks.{block}.attn", width)
        prefix = f"blocks.{block}.mlp"
        for at, size in enumerate((MLP_RATIO * width, width), 1):
            net.lif(f"{prefix}.lif{at}")
            net.pointwise("conv2d", (f"{prefix}.fc{at}", f"{prefix}.bn{at}"), size)
        net.add("add", f"{prefix}.add", net.last, stream)
    net.add("global_avg_pool", "mean")
    net.lif("head_lif")
    return net.model(classes)


MODELS: dict[str, Callable[[], Spec]] = {
    "spikformer-ti": spikformer,
    "qkformer-384": qkformer,
    "qkformer-768": lambda: qkformer(768),
    "sdt-384": spike_driven_transformer,
}


def as_text(model: Spec) -> str:
    """A line for each section, and for each layer."""
    layers = ",\n".join(f"    {json.dumps(layer)}" for layer in model["layers"])
    sections = {key: json.dumps(value) for key, value in model.items()}
    sections["layers"] = f"[\n{layers}\n  ]"
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in sections.items()) + "\n}\n"


def main() -> None:
    for name, make in MODELS.items():
        (ROOT / "tools" / "models" / f"{name}.json").write_text(as_text(make()), encoding="utf-8")


if __name__ == "__main__":
    main()
