"""Writes fixtures/0.1.0: small runs that release 0.1.0 began, and how it finished them.

Usage: make_released_runs.py PROGRAM, where PROGRAM is the `spikefit` built from that release.
"""

import json
import math
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from random import Random

FIXTURES = Path(__file__).resolve().parent / "fixtures" / "0.1.0"
MODEL = {
    "timesteps": 3,
    "input": {"shape": [4], "scale": 0.01},
    "layers": [
        {"type": "linear", "name": "body", "out_features": 8},
        {"type": "lif", "name": "spikes"},
        {"type": "linear", "name": "fc", "out_features": 2},
    ],
    "optimizer": {"lr": 0.05},
}
NARROW_VGG = " ".join(f"--set layers.conv{i}.out_channels=2" for i in range(8))
RUNS = {
    # That release took the test file for one more shard of the training data.
    "shards": "flat.json --data parts --timesteps 5 --set layers.spikes.v_threshold=0.1",
    # Its dvs-vgg did not resize frames.
    "installed": f"dvs-vgg --data frames.safetensors --timesteps 2 {NARROW_VGG} "
    "--set input.shape=[2,16,16]",
    # It counted annotations as samples, in the split too.
    "annotated": "flat.json --data notes --val-split 0.5",
}

random = Random(0)


def write_samples(path: str, shape: list[int]) -> None:
    count, size = shape[0], math.prod(shape)
    header = {
        "inputs": {"dtype": "U8", "shape": shape, "data_offsets": [0, size]},
        "labels": {"dtype": "U8", "shape": [count], "data_offsets": [size, size + count]},
    }
    text = json.dumps(header).encode()
    labels = bytes(i % 2 for i in range(count))
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + random.randbytes(size) + labels)


def write_annotated(folder: Path) -> None:
    folder.mkdir(parents=True)
    header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (4,), }\n"
    start = b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header
    for i in range(4):
        (folder / f"{i}.npy").write_bytes(start + random.randbytes(4))
    (folder / "0.xml").write_text("<annotation/>\n")


def main() -> None:
    program = str(Path(sys.argv[1]).resolve())
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    os.chdir(FIXTURES)
    Path("flat.json").write_text(json.dumps(MODEL) + "\n")
    write_samples("parts/train.safetensors", [8, 4])
    write_samples("parts/test.safetensors", [4, 4])
    write_samples("frames.safetensors", [4, 2, 2, 16, 16])
    write_annotated(Path("notes/a"))
    write_annotated(Path("notes/b"))
    for name, flags in RUNS.items():
        arguments = f"train {flags} --device cpu --threads 1 --batch 4"
        for out, steps in ((name, 2), ("whole", 6)):
            words = f"{arguments} --out {out} --steps {steps}".split()
            subprocess.run([program, *words], check=True)
        Path(name, "checkpoint.previous.safetensors").unlink(missing_ok=True)
        Path(f"{name}.arguments").write_text(arguments)
        Path(f"{name}-whole").mkdir()
        shutil.move("whole/metrics.jsonl", f"{name}-whole")
        shutil.rmtree("whole")


if __name__ == "__main__":
    main()
