"""The layers and the networks that sweep.py times."""

from dataclasses import dataclass

from model_file import Spec, find_model, read_model

LAYER_TARGET = 1.0
NETWORK_TARGET = 1.5


@dataclass(frozen=True)
class Layer:
    """The fields are layer_timer's arguments. Only a first layer has no gradient for its input."""

    kind: str
    frames: int
    side: int
    channels: tuple[int, int]
    size: int
    stride: int = 1
    groups: int = 1
    inputs: tuple[str, ...] = ("floats", "spikes")

    @property
    def padding(self) -> int:
        return (self.size - 1) // 2


ALL = ("floats", "spikes", "counts")

LAYERS = {
    "first-3x3": Layer("first", 4, 112, (3, 64), 3, inputs=("floats",)),
    "first-7x7-stride-2": Layer("first", 2, 224, (3, 64), 7, 2, inputs=("floats",)),
    "first-events": Layer("first", 8, 64, (2, 64), 3),
    "3x3-32": Layer("conv", 8, 56, (32, 32), 3),
    "3x3-64": Layer("conv", 4, 56, (64, 64), 3),
    "3x3-256": Layer("conv", 8, 14, (256, 256), 3, inputs=ALL),
    "3x3-stride-2-64": Layer("conv", 8, 56, (64, 128), 3, 2),
    "3x3-stride-2-256": Layer("conv", 16, 14, (256, 512), 3, 2),
    "5x5": Layer("conv", 8, 28, (32, 64), 5),
    "7x7": Layer("conv", 4, 28, (64, 64), 7),
    "1x1-narrow": Layer("conv", 8, 56, (24, 144), 1),
    "1x1-64": Layer("conv", 8, 56, (64, 64), 1),
    "1x1-stride-2": Layer("conv", 16, 28, (128, 256), 1, 2),
    "tokens-96": Layer("conv", 4, 56, (96, 384), 1, inputs=ALL),
    "tokens-256": Layer("conv", 16, 14, (256, 256), 1, inputs=ALL),
    "tokens-384-up": Layer("conv", 8, 14, (384, 1536), 1, inputs=ALL),
    "tokens-384-down": Layer("conv", 8, 14, (1536, 384), 1),
    "depthwise-3x3": Layer("conv", 8, 56, (96, 96), 3, groups=96),
    "depthwise-3x3-stride-2": Layer("conv", 8, 56, (144, 144), 3, 2, groups=144),
    "depthwise-3x3-small": Layer("conv", 32, 7, (960, 960), 3, groups=960),
    "depthwise-5x5": Layer("conv", 8, 28, (240, 240), 5, groups=240),
    "depthwise-7x7": Layer("conv", 8, 28, (192, 192), 7, groups=192),
    "16-groups-of-4": Layer("conv", 8, 56, (64, 64), 3, groups=16),
    "32-groups-of-8": Layer("conv", 8, 28, (256, 256), 3, groups=32),
    "32-groups-of-16": Layer("conv", 16, 14, (512, 512), 3, groups=32),
    "4-groups-of-60": Layer("conv", 16, 28, (240, 240), 1, groups=4),
    "2-groups-of-64": Layer("conv", 4, 28, (128, 128), 3, groups=2),
    "transposed-2x2": Layer("transposed", 8, 28, (128, 64), 2, 2),
    "transposed-3x3": Layer("transposed", 8, 28, (64, 64), 3, 2),
    "transposed-4x4": Layer("transposed", 8, 28, (64, 32), 4, 2),
    "transposed-last": Layer("transposed", 8, 56, (32, 3), 4, 2),
    "max-pool-3x3-stride-2": Layer("max_pool", 8, 56, (64, 64), 3, 2),
    "max-pool-2x2": Layer("max_pool", 8, 56, (64, 64), 2, 2),
}

# Sandler et al., 2018, table 2: expansion, channels, blocks and the first block's stride.
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def mobilenet_v2() -> Spec:
    """With a LIF neuron for each ReLU6."""
    layers: list[Spec] = []

    def add(kind: str, **keys: object) -> str:
        layers.append({"type": kind, "name": f"n{len(layers)}", **keys})
        return str(layers[-1]["name"])

    def conv(out: int, size: int = 1, fires: bool = True, **keys: int) -> str:
        add("conv2d", out_channels=out, kernel_size=size, padding=size // 2, bias=False, **keys)
        norm = add("batch_norm")
        return add("lif", tau=2, decay_input=False) if fires else norm

    channels, x = 32, conv(32, 3, stride=2)
    for expansion, out, blocks, first_stride in MOBILENET_STAGES:
        for stride in [first_stride] + [1] * (blocks - 1):
            if expansion > 1:
                conv(channels * expansion)
            conv(channels * expansion, 3, stride=stride, groups=channels * expansion)
            y = conv(out, fires=False)
            x = add("add", inputs=[x, y]) if stride == 1 and channels == out else y
            channels = out
    conv(1280)
    add("global_avg_pool")
    add("linear", out_features=1000)
    return {
        "format": 1,
        "timesteps": 4,
        "input": {"shape": [3, 224, 224], "encoding": "direct"},
        "layers": layers,
        "loss": {"type": "cross_entropy"},
    }


def pose() -> Spec:
    return read_model(find_model("pose")) | {"timesteps": 8}


# Each model, and its batch.
NETWORKS = {"pose": (pose, 4), "mobilenet-v2": (mobilenet_v2, 2)}
