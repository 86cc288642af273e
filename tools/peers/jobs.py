"""What the benchmark runs: a job for one contender, and the cases that have targets."""

from dataclasses import dataclass
from pathlib import Path

from model_file import Spec


@dataclass(frozen=True)
class Job:
    model: Path
    precision: str
    batch: int
    timesteps: int
    warm_up: int
    steps: int
    data: Path
    images: bool = False  # `data` is an image folder, which a peer can read as well
    whole_epoch: bool = False  # the process is timed, not its steps


@dataclass(frozen=True)
class Case:
    model: str
    precision: str = "fp32"
    batch: int = 8
    # spikefit runs once for each. The target is the first one's.
    budgets: tuple[str | None, ...] = (None,)
    peer_share: float | None = None  # instead, the budget is this much of the fastest peer's memory
    speed_up: float | None = None  # the least, against the fastest peer
    whole_epoch: bool = False
    scaling: bool = False  # spikefit alone, and again with SCALE times the timesteps or the batch
    peers: tuple[str, ...] | None = None  # by default, in place of the device's usual ones
    # It takes the place of the model's neurons, and spikefit is timed with those too.
    neuron: Spec | None = None


SCALE = 10
MOST_GROWTH = 0.15  # of the time per sample and timestep
MOST_SLOWDOWN = 1.3  # of a neuron written as equations, against a built-in one
PLAIN_PEERS = ("eager", "compiled")

# A leaky neuron whose threshold rises with each spike, and decays back.
ADAPTIVE_NEURON = {
    "type": "neuron",
    "state": {"v": 0, "a": 0},
    "step": [
        "h = 0.25 * v + x",
        "s = spike(h - (1 + 0.5 * a))",
        "v = h * (1 - detach(s))",
        "a = 0.9 * a + 0.1 * s",
    ],
    "output": "s",
}

CASES = {
    "vgg16": Case("vgg16", budgets=("3GiB", "12GiB"), speed_up=2),
    "vgg16-bf16": Case("vgg16", "bf16", budgets=("3GiB",), speed_up=1.5),
    "dvs-vgg": Case("dvs-vgg", peer_share=0.25, speed_up=1.5),
    "sew-resnet34": Case("sew-resnet34", peer_share=0.25, speed_up=1.5),
    "spikformer-ti": Case("spikformer-ti", budgets=("400MiB",), speed_up=2),
    "qkformer-384": Case("qkformer-384", budgets=("1.25GiB",), speed_up=2),
    "adaptive": Case(
        "dvs-vgg", budgets=("1GiB",), speed_up=2, peers=PLAIN_PEERS, neuron=ADAPTIVE_NEURON
    ),
    "fashion": Case("fashion", batch=64, speed_up=4, whole_epoch=True),
    "scaling": Case("dvs-vgg", budgets=("12GiB",), scaling=True),
}
