"""Converts a small SpikingJelly Spikformer, trains it on Fashion-MNIST with `spikefit train`, and
loads the weights back. Prints the test set's score in spikefit and in SpikingJelly's class.

Fails unless the accuracy is at least 90%, and the two agree on all but a few images.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch
from idx import read_images
from safetensors.torch import load_file
from spikingjelly.activation_based import functional, neuron, surrogate
from spikingjelly.activation_based.model.spikformer import Spikformer
from torch import Tensor, nn

sys.path.append(str(Path(__file__).resolve().parents[1] / "convert"))

from spikefit_convert import convert, load_trained
from spikefit_convert.program import find_program

TARGET = 0.9
MOST_DIFFERING = (
    10  # of 10,000 images: rounding now and then tips a spike, and with it a close call
)
INPUT = {"shape": [1, 28, 28], "mean": 0.286, "std": 0.353}
RECIPE = {
    "input": INPUT,
    "loss": {"label_smoothing": 0.05},
    "optimizer": {"type": "adamw", "lr": 0.004, "weight_decay": 0.05},
    "schedule": {"type": "cosine", "warmup": 0.1},
}


def small_spikformer() -> nn.Module:
    sizes = {"embed_dims": 64, "num_heads": 2, "mlp_ratio": 2, "depths": 1, "patch_size": 4}
    cell = {"spiking_neuron": neuron.IFNode, "surrogate_function": surrogate.ATan()}
    return Spikformer(2, 1, 28, 28, num_classes=10, detach_reset=True, **sizes, **cell)


def scores_of(net: nn.Module, images: Tensor) -> Tensor:
    functional.reset_net(net)
    with torch.no_grad():
        return net(images).mean(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the model and the run")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()

    def spikefit(*words: object) -> str:
        shared = ["--data", options.data, "--batch=64", f"--threads={options.threads}"]
        command = list(map(str, [find_program(None), *words, *shared]))
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    images, labels = read_images({"input": INPUT}, options.data, "t10k")
    net, run = small_spikformer(), options.out / "run"
    files = convert(net, images[:4], options.out, settings=RECIPE)
    start = [files.model_path, "--weights", files.weights_path]
    spikefit("train", *start, "--out", run, f"--epochs={options.epochs}")

    spikefit("predict", run, "--out", options.out / "scores.safetensors")
    ours = load_file(options.out / "scores.safetensors")["outputs"].mean(1).argmax(1)
    load_trained(net.eval(), run / "model.safetensors")
    theirs = torch.cat([scores_of(net, batch) for batch in images.split(100)]).argmax(1)
    found = {
        "parameters": sum(parameter.numel() for parameter in net.parameters()),
        "spikefit": int((ours == labels).sum()) / len(labels),
        "spikingjelly": int((theirs == labels).sum()) / len(labels),
        "images_that_differ": int((ours != theirs).sum()),
    }
    print(json.dumps(found))
    sys.exit(found["spikefit"] < TARGET or found["images_that_differ"] > MOST_DIFFERING)


if __name__ == "__main__":
    main()
