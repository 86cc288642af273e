"""The second half of tools/gpu-pack: compiles the programs, and collects what they need."""

import argparse
import dataclasses
import json
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from gpu import ROOT
from gpu.pack import (
    ARCHIVE,
    BUILD,
    MANIFEST,
    NVIDIA_LIBRARIES,
    Manifest,
    Target,
    digest_of_sources,
)

MOST_MIB = 56  # leaves 8 for the sources

COMMANDS = {"spikefit": "tools/spikefit/spikefit", "memplan": "tools/memplan/memplan"}
FOR_CARDS = COMMANDS | {
    "tests": "tests/cuda/cuda_device_test",
    "ranks_tests": "tests/cuda/cuda_ranks_test",
    "one_card_ranks_tests": "tests/gpu_check/one_card_ranks_test",
    "bandwidth": "tests/cuda/cuda_bandwidth",
    "probe": "tests/gpu_check/gpu_probe",
}
# A program takes a library that lies beside it first, so these commands get the emulated one.
EMULATED = COMMANDS | {
    "libspikefit.so.0": "tests/cuda/libspikefit_emulated.so",
    "tests": "tests/cuda/cuda_emulated_test",
    "ranks_tests": "tests/cuda/cuda_emulated_ranks_test",
    "one_card_ranks_tests": "tests/gpu_check/emulated_one_card_ranks_test",
    "bandwidth": "tests/cuda/cuda_emulated_bandwidth",
    "probe": "tests/gpu_check/emulated_probe",
}
PEERS = ("snntorch", "spikingjelly", "norse", "nir", "nirtorch")
MPI_PROGRAMS = ("mpirun", "prterun", "prted")
MPI_DATA = ("openmpi", "pmix", "prte")
RUN_PATH = "$ORIGIN:$ORIGIN/../lib:$ORIGIN/../nvidia"


def run(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def libraries_of(program: Path, toolchain: Path) -> dict[str, Path]:
    """Those that were built here or came with the toolchain. The rest are glibc's and NVIDIA's."""
    needed = re.findall(r"^\s(\S+) => (/.*) \(0x", run("ldd", program), re.MULTILINE)
    return {
        name: Path(path)
        for name, path in needed
        if {toolchain, BUILD} & set(Path(path).resolve().parents)
        and not name.startswith(NVIDIA_LIBRARIES)
    }


def collect_programs(programs: dict[str, Path], toolchain: Path, folder: Path) -> None:
    libraries = {
        f"lib/{name}": path
        for program in programs.values()
        for name, path in libraries_of(program, toolchain).items()
    }
    for name, source in (programs | libraries).items():
        (folder / name).parent.mkdir(exist_ok=True)
        run("strip", "--strip-unneeded", "-o", folder / name, source)
        run("patchelf", "--set-rpath", RUN_PATH, folder / name)


def fetch_peers() -> Path:
    """Without their dependencies, which a machine with PyTorch has, but for loguru."""
    pins = (ROOT / "tools/peers/requirements.txt").read_text().split()
    wanted = [pin for pin in pins if pin.partition("==")[0] in PEERS]
    folder = BUILD / "-".join(wanted)
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=BUILD) as part:
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
            install += ["--no-compile", "--root-user-action=ignore", "--target", f"{part}/all"]
            run(*install, *wanted, "loguru<1")
            Path(part, "all").rename(folder)
    return folder


def describe_commit() -> str:
    try:
        return run("git", "-C", ROOT, "describe", "--always", "--dirty", "--abbrev=12").strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def compress(folder: Path, path: Path) -> None:
    """Quickly, but with a window so wide that the kernels, which many programs hold, count once."""

    def disown(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        return entry

    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 64 << 20}]
    with lzma.open(path, "wb", filters=filters) as file, tarfile.open(None, "w|", file) as archive:
        archive.add(folder, ".", filter=disown)


def write_archive(programs: dict[str, Path], toolchain: Path) -> None:
    part = ARCHIVE.with_suffix(".part")
    part.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD) as name:
        folder = Path(name)
        collect_programs(programs, toolchain, folder)
        for data in MPI_DATA:
            shutil.copytree(toolchain / "share" / data, folder / "share" / data)
        shutil.copytree(ROOT / "tools/models", folder / "models")
        shutil.copytree(fetch_peers(), folder / "python")
        compress(folder, part)
    size = part.stat().st_size / (1 << 20)
    if size > MOST_MIB:
        part.unlink()
        raise SystemExit(
            f"gpu-pack: the pack would take {size:.0f} MiB, over its limit of {MOST_MIB}; "
            "name fewer --architectures, or leave out --emulator"
        )
    MANIFEST.unlink(missing_ok=True)
    part.rename(ARCHIVE)


def pack(options: argparse.Namespace) -> None:
    architectures = sorted(map(int, options.architectures.split(",")))
    target = Target(options.cuda, architectures, options.emulator)
    # Before compiling, so that a file that is edited meanwhile makes the pack stale.
    origin = describe_commit(), digest_of_sources(), options.toolkit, str(options.toolchain)
    manifest = Manifest(target, *origin)
    built = {f"bin/{name}": path for name, path in FOR_CARDS.items()}
    built |= {f"emulated/{name}": path for name, path in EMULATED.items() if target.emulator}
    if subprocess.call(["ninja", "-C", BUILD, "-j", options.jobs, *built.values()]) != 0:
        raise SystemExit("gpu-pack: compiling failed")

    programs = {name: BUILD / path for name, path in built.items()}
    programs |= {f"bin/{name}": options.toolchain / "bin" / name for name in MPI_PROGRAMS}
    old = Manifest.read()
    same = old is not None and (old.target, old.sources) == (target, manifest.sources)
    contents = [*programs.values(), fetch_peers()]
    if not same or any(path.stat().st_mtime > ARCHIVE.stat().st_mtime for path in contents):
        write_archive(programs, options.toolchain.resolve())
    MANIFEST.write_text(json.dumps(dataclasses.asdict(manifest), indent=2) + "\n")
    print(f"==> {ARCHIVE} has {ARCHIVE.stat().st_size / (1 << 20):.1f} MiB", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--toolkit", "--jobs", "--architectures"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--toolchain", type=Path, required=True)
    parser.add_argument("--cuda", type=int, required=True)
    parser.add_argument("--emulator", action="store_true")
    try:
        pack(parser.parse_args())
    except (OSError, subprocess.CalledProcessError) as error:
        raise SystemExit(f"gpu-pack: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit("gpu-pack: interrupted") from None


if __name__ == "__main__":
    main()
