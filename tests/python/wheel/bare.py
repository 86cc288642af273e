"""Trains from Python and by the command, on a system with none of the project's dependencies."""

import json
import os
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import spikefit
from safetensors.numpy import save_file

assert os.confstr("CS_GNU_LIBC_VERSION") == "glibc 2.28"
assert not os.path.exists("/usr/lib")

random = np.random.default_rng(0)
labels = np.arange(32) % 4
images = (random.random((4, 1, 28, 28))[labels] + random.normal(0, 0.2, (32, 1, 28, 28))).astype(
    "f"
)
net = spikefit.Net(spikefit.Plan(spikefit.Model("fashion"), budget="64MiB", batch=32))
losses = [net.train(images, labels).loss for _ in range(10)]
assert losses[-1] < losses[0] / 4, losses

maps = Path("/proc/self/maps").read_text().split()
for name in ["libdnnl", "libgomp", "libjansson", "libjpeg", "libtiff"]:
    found = {path for path in maps if name in path}
    assert len(found) == 1 and found.pop().startswith(sys.prefix), (name, found)
assert any(path.startswith("/lib64/libstdc++") for path in maps)

os.chdir("/tmp")
save_file({"inputs": images, "labels": labels}, "data.safetensors")
subprocess.run(["spikefit", "doctor"], check=True)
train = "spikefit train fashion --data data.safetensors --out run --steps 4 --device cpu"
subprocess.run(train.split(), check=True)
net.load("run/model.safetensors")
assert json.loads(subprocess.check_output(["memplan", "vgg16", "--card", "v100-32gb", "--json"]))[
    "fits"
]

installed = distribution("spikefit")
assert "Tag: py3-none-manylinux_2_28" in installed.read_text("WHEEL")
licensed = {path.parts[2] for path in installed.files if path.parts[1:2] == ("licenses",)}
assert {"onednn", "libgomp", "jansson", "libtiff"} <= licensed, licensed
print("trained from", f"{losses[0]:.2f} to {losses[-1]:.2f}", "in Python", sys.version.split()[0])
