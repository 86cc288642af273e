"""Finds the card, the pack and a Python with PyTorch, making the last two if they are missing."""

import importlib.util
import json
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import machine

from gpu import ROOT
from gpu.pack import BUILD, Manifest, Target, digest_of_sources, link_nvidia_libraries, unpack
from gpu.workplace import Row, Workplace

PEERS_NEED = ("torch", "torchvision", "skimage")
RECORDED_VARIABLES = ("SPIKEFIT_GPU_", "SJ_", "CUDA_MODULE_LOADING", "NVIDIA_TF32_OVERRIDE")

ASK_PYTHON = """
import importlib.metadata, importlib.util, json, platform, sys
names = {"torch", "triton", "snntorch", "spikingjelly"}
found = [(d.name, d.version) for d in importlib.metadata.distributions() if d.name in names]
wheels = importlib.util.find_spec("nvidia")
print(json.dumps({
    "versions": {"python": platform.python_version(), **dict(reversed(found))},
    "prefix": sys.prefix,
    "wheels": list(wheels.submodule_search_locations) if wheels else [],
}))
"""


def give_up(message: str) -> NoReturn:
    raise SystemExit(f"gpu-check: {message}")


def find_card() -> tuple[int, int]:
    """Its compute capability, such as 90, and the driver's major version."""
    try:
        capability, driver = machine.ask_card("compute_cap,driver_version").split(", ")
        return int(capability.replace(".", "")), int(driver.split(".")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        give_up("nvidia-smi finds no GPU with a driver for CUDA 12 or later; try --rehearse")


def make_pack(target: Target) -> Manifest:
    command = ["tools/gpu-pack", *target.flags()]
    print(f"==> {shlex.join(command)}", file=sys.stderr)
    failed = subprocess.run(command, cwd=ROOT, check=False).returncode != 0
    manifest = Manifest.read()
    if failed or manifest is None:
        give_up(f"building failed. If this machine has no network, {bring(target)}")
    return manifest


def bring(target: Target) -> str:
    return f"run 'tools/gpu-pack {' '.join(target.flags())}' elsewhere, and copy .gpu-pack/ here"


def find_pack(place: Workplace, driver: int, build: bool) -> Manifest:
    """A pack that was made on this machine is kept up to date. One that was brought is used."""
    found = Manifest.read()
    if place.rehearsal:
        cuda, architectures = (
            (found.target.cuda, found.target.architectures) if found else (13, [80])
        )
        wanted = Target(cuda, architectures, emulator=True)
    elif found and found.target.suits(place.capability, driver) and not build:
        wanted = found.target
    else:
        wanted = Target.for_card(place.capability, driver)
    if found is None or build:
        return make_pack(wanted)
    if (BUILD / "build.ninja").exists():
        current = (found.target, found.sources) == (wanted, digest_of_sources())
        return found if current else make_pack(wanted)
    if found.target != wanted:
        give_up(
            f"the pack was made with '{' '.join(found.target.flags())}', which will not do here. "
            f"With a network, add --build. Without one, {bring(wanted)}"
        )
    return found


def find_python() -> str:
    if os.environ.get("SPIKEFIT_PYTHON") or all(map(importlib.util.find_spec, PEERS_NEED)):
        return sys.executable
    script = 'source tools/lib/peers.sh && install_peers && printf %s "$python"'
    try:
        return subprocess.check_output(["bash", "-c", script, "gpu-check"], cwd=ROOT, text=True)
    except subprocess.CalledProcessError:
        give_up(f"some of these stages need a Python with {', '.join(PEERS_NEED)}; see --list")


def install_pack(place: Workplace, manifest: Manifest) -> Row:
    """Returns what the Python says of itself."""
    unpack(place.pack)
    os.environ["PYTHONPATH"] += f"{os.pathsep}{place.pack / 'python'}"
    python: Row = json.loads(subprocess.check_output([place.python, "-c", ASK_PYTHON], timeout=120))
    # PyTorch's wheels come early: on most machines nothing else has cuDNN.
    places = [
        [Path(folder)] for folder in os.environ.get("LD_LIBRARY_PATH", "").split(":") if folder
    ]
    places += [[lib for top in python["wheels"] for lib in Path(top).glob("*/lib")]]
    for home in filter(None, [manifest.toolkit, os.environ.get("CUDA_HOME"), "/usr/local/cuda"]):
        places += [[Path(home, "lib64"), Path(home, "lib")]]
    link_nvidia_libraries(place.pack / "nvidia", manifest.target.cuda, places)
    started = subprocess.run(
        [place.pack / "bin/spikefit", "--version"], capture_output=True, text=True, check=False
    )
    if started.returncode != 0:
        give_up(f"the pack's programs do not start: {started.stderr.strip()}. They need glibc 2.28")
    return python


def describe(place: Workplace, manifest: Manifest, python: Row) -> list[str]:
    stale = manifest.sources != digest_of_sources()
    variables = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(RECORDED_VARIABLES)]
    lines = [
        f"Card: {machine.describe_card()}, compute capability {place.capability / 10}",
        f"Host: {machine.describe_cpu()}, {len(os.sched_getaffinity(0))} cores, "
        f"Linux {platform.release().partition('-')[0]}, glibc {platform.libc_ver()[1]}",
        f"Commit: {manifest.commit}{'; THE SOURCES HAVE CHANGED since it was packed' * stale}",
        f"Pack: {' '.join(manifest.target.flags())}",
        f"Versions: {', '.join(map(' '.join, python['versions'].items()))}",
        f"Switches: {' '.join(sorted(variables)) or 'none'}",
    ]
    if place.rehearsal:
        lines.append("A rehearsal, with small shapes on the emulator. No figure is a card's.")
    return lines
