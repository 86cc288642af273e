import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import spikefit

ROOT = Path(__file__).resolve().parents[3]
CLASSES = 3
SMALL = {
    "format": 1,
    "timesteps": 3,
    "input": {"shape": [2, 6, 6]},
    "layers": [
        {"type": "conv2d", "name": "conv", "out_channels": 4, "kernel_size": 3, "bias": False},
        {"type": "batch_norm", "name": "norm"},
        {"type": "leaky", "name": "spikes", "beta": 0.5},
        {"type": "flatten"},
        {"type": "linear", "name": "fc", "out_features": CLASSES},
    ],
    "loss": {"type": "cross_entropy", "over_time": "mean"},
    "optimizer": {"type": "adam", "lr": 0.01, "eps": 1e-3},
}
PLAIN_SGD = {"optimizer": {"type": "sgd", "lr": 0.5}}


def small_plan(overrides=None, **options):
    options = {"budget": "32MiB", "batch": 5, "threads": 1} | options
    return spikefit.Plan(spikefit.Model(SMALL, overrides), **options)


def small_net(overrides=None, **options):
    return spikefit.Net(small_plan(overrides, **options), seed=1)


def batch(seed=0, samples=5):
    random = np.random.default_rng(seed)
    return random.random((samples, 2, 6, 6), np.float32), random.integers(CLASSES, size=samples)


def weights(net):
    return {tensor.name: net.read(tensor.name) for tensor in net.model.tensors}


def assert_same(ours, theirs, tolerance=0.0):
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)


def cross_entropy(outputs, labels, samples):
    """SMALL's loss as a share of the mean over `samples`, and its gradient for the outputs."""
    scores = np.exp(outputs.astype(np.float64).mean(axis=1))
    scores /= scores.sum(axis=1, keepdims=True)
    wanted = np.eye(CLASSES)[labels]
    gradient = np.broadcast_to((scores - wanted)[:, None], outputs.shape) / outputs.shape[1]
    loss = -(wanted * np.log(scores)).sum() / samples
    return loss, np.ascontiguousarray(gradient / samples, np.float32)


def run(*words, **environment):
    return subprocess.run(
        words,
        capture_output=True,
        text=True,
        check=False,
        timeout=300,
        env=os.environ | environment,
    )


def run_python(source, **environment):
    return run(sys.executable, "-c", source, **environment)
