"""Trains with a loader and a loss of its own, alone or on several ranks:

    python own_loss.py
    mpirun -n 3 python own_loss.py --zero 3

spikefit runs the forward and backward passes and the optimizer, and shares out its memory.
"""

import argparse
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import spikefit
from numpy.typing import NDArray

BATCH, CLASSES = 32, 4
MODEL = {
    "format": 1,
    "timesteps": 4,
    "input": {"shape": [1, 12, 12]},
    "layers": [
        {"type": "conv2d", "out_channels": 8, "kernel_size": 3, "padding": 1, "bias": False},
        {"type": "batch_norm"},
        {"type": "leaky", "beta": 0.5},
        {"type": "max_pool2d", "kernel_size": 2},
        {"type": "flatten"},
        {"type": "linear", "out_features": CLASSES},
    ],
    "optimizer": {"type": "adam", "lr": 0.01},
}
Floats: TypeAlias = NDArray[np.float32]
Labels: TypeAlias = NDArray[np.int64]


def batches(count: int, world: spikefit.World) -> Iterator[tuple[Floats, Labels]]:
    """This rank's part of each batch: noisy pictures of one pattern for each class."""
    random = np.random.default_rng(0)
    patterns = random.random((CLASSES, 1, 12, 12))
    mine = np.array_split(np.arange(BATCH), world.size)[world.rank]
    for _ in range(count):
        labels = random.integers(CLASSES, size=BATCH)
        images = patterns[labels] + random.normal(0, 0.5, (BATCH, 1, 12, 12))
        yield images[mine].astype(np.float32), labels[mine]


def loss_at_each_step(outputs: Floats, labels: Labels) -> tuple[float, Floats]:
    """This rank's share of the batch's mean cross-entropy over all steps, and its gradient."""
    shifted = outputs - outputs.max(axis=-1, keepdims=True)
    logs = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    wanted = np.eye(CLASSES, dtype=np.float32)[labels, None]
    terms = BATCH * outputs.shape[1]
    return float(-(wanted * logs).sum() / terms), (np.exp(logs) - wanted) / terms


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--zero", default="auto", help="the ZeRO stage, 0 to 3")
    zero = parser.parse_args().zero
    with spikefit.World() as world:
        model = spikefit.Model(MODEL)
        plan = spikefit.Plan(
            model, budget="64MiB", batch=BATCH, step="split", world=world, zero=zero
        )
        net = spikefit.Net(plan, seed=1)
        for images, labels in batches(30, world):
            forward = net.forward(images)
            share, gradient = loss_at_each_step(forward.outputs[0], labels)
            forward.backward([gradient])
            loss = world.gather(share).sum()
            if world.rank == 0:
                print(f"step {net.steps}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
