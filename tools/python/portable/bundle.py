"""Makes a wheel portable, for tools/wheel: bundle.py WHEEL FOLDER TOOLCHAIN [CUDA]

auditwheel copies the libraries in and checks the result. This does what it cannot: it keeps
libgomp's name, lowers what the libraries need of libstdc++, and adds their licences.
"""

import json
import os
import platform
import re
import shlex
import shutil
import struct
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from elftools.elf.elffile import ELFFile

PLATFORM = f"manylinux_2_28_{platform.machine()}"
FROM_THE_SYSTEM = {"libstdc++.so.6", "libgcc_s.so.1", "libz.so.1"}
NEWEST_PROMISED = {"GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11)}
# Under its own name, so that a process which also has PyTorch loads only one of the two.
OPENMP = "libgomp.so.1"
NEWER_RUNTIME = "libspikefit_newer_runtime.so"


def run(*words: str | Path, **environment: str) -> str:
    return subprocess.check_output(words, text=True, env=os.environ | environment)


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def libraries_of(files: list[Path], toolchain: Path) -> dict[str, Path]:
    """Those of the toolchain that the files load, by the names under which they do."""
    listing = run("ldd", *files, LD_LIBRARY_PATH=str(toolchain / "lib"))
    loaded = {name: Path(path).resolve() for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    return {
        name: path
        for name, path in loaded.items()
        if path.is_relative_to(toolchain.resolve()) and name not in FROM_THE_SYSTEM
    }


def is_too_new(version: str) -> bool:
    family, _, number = version.partition("_")
    if family not in NEWEST_PROMISED or not number[0].isdigit():
        return False
    return tuple(map(int, number.split("."))) > NEWEST_PROMISED[family]


def drop_new_versions(library: Path) -> None:
    """Turns each version that the library asks for, if it is too new, into a copy of an old one.

    patchelf can unversion a symbol, but leaves the request, on which the dynamic linker insists.
    """
    with library.open("r+b") as file:
        section = ELFFile(file).get_section_by_name(".gnu.version_r")
        place, changes = section["sh_offset"], {}
        for need, versions in section.iter_versions():
            at, listed = place + need["vn_aux"], list(versions)
            for version in listed:
                if is_too_new(version.name):
                    old = next(each for each in listed if not is_too_new(each.name))
                    fields = old["vna_hash"], 0, version["vna_other"], old["vna_name"]
                    changes[at] = struct.pack("=IHHI", *fields)
                at += version["vna_next"]
            place += need["vn_next"]
        for at, entry in changes.items():
            os.pwrite(file.fileno(), entry, at)


def lower_runtime(bundled: Path) -> None:
    """Lets the libraries run on an old libstdc++, with NEWER_RUNTIME for what that lacks."""
    libraries, runtime = list(bundled.iterdir()), bundled / NEWER_RUNTIME
    flags = "-O2", "-shared", "-fPIC", "-fexceptions", f"-Wl,-soname,{NEWER_RUNTIME}"
    source = Path(__file__).with_name("newer_runtime.c")
    run(*shlex.split(os.environ["CXX"]), *flags, "-xc", source, "-o", runtime)
    supplied = set(run("nm", "-D", "--defined-only", runtime).split())
    for library in libraries:
        used = re.findall(r"(\S+)@(\S+)", run("nm", "-D", "--undefined-only", library))
        new = {symbol for symbol, version in used if is_too_new(version)}
        if new - supplied:
            sys.exit(f"{library.name} needs {', '.join(new - supplied)}; add it to {source}")
        if new:
            run("patchelf", *(w for name in new for w in ("--clear-symbol-version", name)), library)
            # Each goes to the front. The system's must end up first, or the two call each other.
            run("patchelf", "--remove-needed", "libstdc++.so.6", library)
            run("patchelf", "--add-needed", NEWER_RUNTIME, library)
            run("patchelf", "--add-needed", "libstdc++.so.6", library)
            drop_new_versions(library)


def keep_relative_run_paths(file: Path) -> None:
    paths = run("patchelf", "--print-rpath", file).strip().split(":")
    run("patchelf", "--set-rpath", ":".join(p for p in paths if p.startswith("$ORIGIN")), file)


def package_of(file: Path, prefix: Path) -> dict[str, Any]:
    name = str(file.resolve().relative_to(prefix.resolve()))
    packages = (json.loads(path.read_text()) for path in (prefix / "conda-meta").glob("*.json"))
    return next(package for package in packages if name in package["files"])


def add_licences(folder: Path, files: dict[Path, Path]) -> None:
    """`files` has each bundled file, and the conda environment that it came from."""
    lines = set()
    for file, prefix in files.items():
        package = package_of(file, prefix)
        name = package["name"]
        texts = [prefix / path for path in package["files"] if path.startswith("share/licenses/")]
        texts += Path(package["extracted_package_dir"]).glob("info/licenses/**/*")
        if not texts:
            sys.exit(f"{name}'s licence has gone from the package cache; remove {prefix} and retry")
        (folder / name).mkdir(parents=True, exist_ok=True)
        for text in filter(Path.is_file, texts):
            shutil.copyfile(text, folder / name / text.name)
        lines.add(f"{name} {package['version']} (build {package['build']}): {package['license']}\n")
    heading = "This wheel holds code from these conda-forge packages, each under its own licence.\n"
    (folder / "BUNDLED.txt").write_text(heading + "\n" + "".join(sorted(lines)))


def bundle(wheel: Path, work: Path, toolchain: Path, cuda: Path | None) -> Path:
    run("wheel", "unpack", "--dest", work / "tree", wheel)
    tree = only(work / "tree", "*")
    prefix = tree / "spikefit" / "_prefix"
    ours = [*(prefix / "lib").iterdir(), *(prefix / "bin").iterdir()]
    libraries = libraries_of(ours, toolchain)

    bundled = work / "lib"
    bundled.mkdir()
    for name, path in libraries.items():
        shutil.copy(path, bundled / name)
    lower_runtime(bundled)
    for library in bundled.iterdir():
        run("patchelf", "--remove-rpath", library)
    shutil.copy(bundled / OPENMP, prefix / "lib")
    for file in ours:
        keep_relative_run_paths(file)

    origins = dict.fromkeys(libraries.values(), toolchain)
    if cuda is not None:
        origins[next(cuda.glob("targets/*/lib/libcudart_static.a"))] = cuda
    licences = only(tree, "*.dist-info") / "licenses"
    add_licences(licences, origins)
    # libgomp's package has only the exception to the GPL, and not the GPL itself.
    binutils = Path(package_of(toolchain / "bin" / "ld", toolchain)["extracted_package_dir"])
    shutil.copy(binutils / "info/licenses/COPYING3", licences / "libgomp")

    (work / "packed").mkdir()
    run("wheel", "pack", "--dest-dir", work / "packed", tree)
    # Nothing in it links to Python, which meson-python cannot know.
    retag = "wheel", "tags", "--remove", "--python-tag", "py3", "--abi-tag", "none"
    run(*retag, only(work / "packed", "*.whl"))
    repair = "auditwheel", "repair", "--plat", PLATFORM, "--only-plat", "--exclude", OPENMP
    packed = only(work / "packed", "*.whl")
    run(*repair, "--wheel-dir", work / "repaired", packed, LD_LIBRARY_PATH=str(bundled))
    return only(work / "repaired", "*.whl")


def main(wheel: Path, folder: Path, toolchain: Path, cuda: Path | None = None) -> None:
    with TemporaryDirectory() as work:
        try:
            made = bundle(wheel, Path(work), toolchain, cuda)
        except subprocess.CalledProcessError as error:
            sys.exit(f"cannot bundle the libraries, because {error.cmd[0]} failed")
        print(shutil.move(made, folder / made.name))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
