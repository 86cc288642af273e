"""The pack: programs that were built beforehand, and whether they suit this machine."""

import hashlib
import json
import platform
import shutil
import tarfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpu import ROOT

ARCHIVE = ROOT / ".gpu-pack" / f"linux-{platform.machine()}.tar.xz"
MANIFEST = ARCHIVE.with_name(f"linux-{platform.machine()}.json")
BUILD = ROOT / "build-gpu-pack"

COMPILED = ("src", "kernels", "memplan", "tests", "tools/common", "tools/spikefit", "tools/memplan")
SOURCE_SUFFIXES = (".c", ".h", ".cpp", ".cu", ".cuh", ".build")
# Never packed, for their size. Those of one family have to come from one place.
NVIDIA_LIBRARIES = ("libcublas", "libcudnn", "libnccl", "libnvrtc", "libnvJitLink")
OLDEST_DRIVERS = {12: 525, 13: 580}
OLDEST_CARD_OF_CUDA_13 = 75


@dataclass(frozen=True)
class Target:
    """What a pack is built for."""

    cuda: int
    architectures: Sequence[int]
    emulator: bool

    @staticmethod
    def for_card(capability: int, driver: int) -> "Target":
        recent = capability >= OLDEST_CARD_OF_CUDA_13 and driver >= OLDEST_DRIVERS[13]
        return Target(13 if recent else 12, [capability], emulator=False)

    def suits(self, capability: int, driver: int) -> bool:
        """Code serves the later cards of its generation, and the last one's PTX all later cards."""
        native = any(a <= capability and a // 10 == capability // 10 for a in self.architectures)
        has_code = native or capability >= self.architectures[-1]
        return has_code and driver >= OLDEST_DRIVERS[self.cuda]

    def flags(self) -> list[str]:
        """Of tools/gpu-pack."""
        listed = ",".join(map(str, self.architectures))
        return [
            "--cuda",
            str(self.cuda),
            "--architectures",
            listed,
            *["--emulator"] * self.emulator,
        ]


@dataclass(frozen=True)
class Manifest:
    target: Target
    commit: str
    sources: str  # their digest
    toolkit: str
    toolchain: str  # which the programs name in their messages

    @staticmethod
    def read() -> "Manifest | None":
        if not (ARCHIVE.exists() and MANIFEST.exists()):
            return None
        fields = json.loads(MANIFEST.read_text())
        return Manifest(**fields | {"target": Target(**fields["target"])})


def digest_of_sources() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for folder in COMPILED for path in (ROOT / folder).rglob("*")):
        if path.suffix in SOURCE_SUFFIXES and path.is_file():
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def unpack(folder: Path) -> None:
    """Does nothing if the folder already has this very pack."""
    stamp, digest = folder / "digest", hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        with tarfile.open(ARCHIVE, "r|xz") as archive:
            archive.extractall(folder)
    except (tarfile.TarError, EOFError) as error:
        raise OSError(f"{ARCHIVE} is damaged ({error}); copy or make it again") from error
    stamp.write_text(digest)


def link_nvidia_libraries(folder: Path, cuda: int, places: Sequence[Sequence[Path]]) -> None:
    """Fills the folder in which the programs look, from the first places that are for this CUDA.

    A place is a toolkit's one folder, or all those of PyTorch's wheels. One with no cuBLAS, such
    as a cuDNN that was installed apart, cannot be told to be for another CUDA, and is taken.
    """
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    wanted = set(NVIDIA_LIBRARIES)
    for place in places:
        files = {file.name: file for part in place for file in part.glob("lib*.so.*")}
        if f"libcublas.so.{cuda}" not in files and any("libcublas.so" in name for name in files):
            continue
        offered = tuple(family for family in wanted if any(n.startswith(family) for n in files))
        for name, file in files.items():
            if name.startswith(offered):
                (folder / name).symlink_to(file.resolve())
        wanted -= set(offered)
