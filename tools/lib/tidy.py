"""Runs clang-tidy for tools/lint: tidy.py CLANG_TIDY BUILD_FOLDER JOBS quick|thorough FILE...

Each source is checked once, with the flags of the first command that compiles it. A header, or a
CUDA kernel that the tests compile for the host, is checked through a source that includes it.
A quick run checks the sources of a test program as one, which is how Meson compiles them.
A source that has passed is not checked again until it, a header of the project's that it reads, its
flags, the checks or clang-tidy change. The build folder remembers that in `tidy-passed`.
"""

import hashlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT_FOLDERS = [ROOT / name for name in ("src", "kernels", "memplan", "tests", "tools", "docs")]
INCLUDE = re.compile(r'^\s*#\s*include\s+["<]([^">]+)', re.MULTILINE)
HEADER_IN_FLAG = re.compile(r'[^="]+\.h(?="?$)')  # after -include, or as a macro's value
FLAGS_WITH_OUTPUT = {"-o", "-c", "-MQ", "-MF"}
UNITY_MEMBER = re.compile(r"^#include ?<(.+)>$", re.MULTILINE)
# The analyzer explores each function's paths until this budget is spent. Its default, 225,000,
# would take half of the time that the whole test command may.
ANALYZER_NODES = {"quick": 8000, "thorough": 40000}


@dataclass(frozen=True)
class Unit:
    """One source and how it is compiled."""

    source: Path
    compiler: str
    flags: tuple[str, ...]
    companions: tuple[Path, ...] = ()  # sources that are read before it


def is_ours(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in PROJECT_FOLDERS)


def parse_command(command: str, source: Path, build: Path) -> Unit:
    words = iter(word for word in shlex.split(command) if Path(word).name != "ccache")
    compiler = next(words)
    flags = []
    for word in words:
        if word in FLAGS_WITH_OUTPUT:
            next(words)
        elif word.startswith("-I"):
            folder = (build / (word[2:] or next(words))).resolve()
            flags.append(f"{'-I' if folder == ROOT or is_ours(folder) else '-isystem'}{folder}")
        elif word != "-MD" and not word.startswith(("-W", "-fdiagnostics-color")):
            flags.append(word)
    return Unit(source, compiler, tuple(flags))


def read_units(build: Path) -> list[Unit]:
    units: dict[Path, Unit] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = (build / entry["file"]).resolve()
        unit = parse_command(entry["command"], source, build)
        if Path(unit.compiler).name != "nvcc":
            units.setdefault(source, unit)
    return list(units.values())


def without_unity(unit: Unit, together: bool) -> list[Unit]:
    """Puts the real sources in the place of a file in which Meson has joined them."""
    if "-unity" not in unit.source.name:
        return [unit]
    *others, last = (Path(name).resolve() for name in UNITY_MEMBER.findall(unit.source.read_text()))
    if together:
        return [replace(unit, source=last, companions=tuple(others))]
    return [replace(unit, source=source) for source in [*others, last]]


def generate_sources(build: Path) -> None:
    """Brings the build folder's commands and generated sources up to date, compiling nothing."""
    ninja = ["ninja", "-C", str(build), "--quiet"]
    subprocess.run([*ninja, "build.ninja"], check=True, stdout=subprocess.DEVNULL)
    targets = json.loads((build / "meson-info/intro-targets.json").read_text())
    outputs = [Path(name) for target in targets for name in target["filename"]]
    sources = [unit.source for unit in read_units(build) if "-unity" not in unit.source.name]
    outputs += [source for source in sources if source.is_relative_to(build)]
    generated = [path for path in outputs if path.suffix in {".h", ".inc", ".c", ".cc", ".cpp"}]
    if generated:
        names = [str(path.relative_to(build)) for path in generated]
        subprocess.run([*ninja, *names], check=True, stdout=subprocess.DEVNULL)


@cache
def included_names(path: Path) -> list[str]:
    return INCLUDE.findall(path.read_text(errors="replace"))


def files_read_by(unit: Unit) -> set[Path]:
    folders = [Path(flag[2:]) for flag in unit.flags if flag.startswith("-I")]
    named = [ROOT / name for flag in unit.flags for name in HEADER_IN_FLAG.findall(flag)]
    pending = [unit.source, *unit.companions, *filter(Path.is_file, named)]
    found: set[Path] = set()
    while pending:
        path = pending.pop()
        if path not in found:
            found.add(path)
            for name in included_names(path):
                candidates = (folder / name for folder in [path.parent, *folders])
                pending += [each.resolve() for each in candidates if each.is_file()][:1]
    return found


def choose_units(units: list[Unit], files: set[Path]) -> tuple[list[Unit], set[Path]]:
    """Returns the units that cover the files, and the files that no unit reads."""
    chosen = [unit for unit in units if unit.source in files]
    left = files.difference(*map(files_read_by, chosen))
    # C first: it is quicker to check than the tests, and gets more checks.
    for unit in sorted(units, key=lambda unit: unit.source.suffix != ".c"):
        if covered := left and left & files_read_by(unit):
            chosen.append(unit)
            left -= covered
    return chosen, left


@cache
def toolchain_flags(compiler: str) -> list[str]:
    """Leads clang to the headers of a GCC that brings its own C library, as conda-forge's does."""

    def ask(question: str) -> str:
        answer = subprocess.run([compiler, question], capture_output=True, text=True, check=False)
        return answer.stdout.strip()

    sysroot = ask("-print-sysroot")
    if sysroot in {"", "/"}:
        return []
    prefix = Path(compiler).parent.parent
    return [f"--target={ask('-dumpmachine')}", f"--sysroot={sysroot}", f"--gcc-toolchain={prefix}"]


@cache
def version_of(clang_tidy: str) -> bytes:
    return subprocess.check_output([clang_tidy, "--version"])


def digest_of(command: list[str], unit: Unit) -> str:
    settings = {folder / ".clang-tidy" for folder in [ROOT, *unit.source.parents]}
    digest = hashlib.sha256(version_of(command[0]) + shlex.join(command).encode())
    for path in sorted(files_read_by(unit) | set(filter(Path.is_file, settings))):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def check(clang_tidy: str, build: Path, depth: str, unit: Unit) -> subprocess.CompletedProcess[str]:
    command = [clang_tidy, "--quiet", str(unit.source)]
    if not is_ours(unit.source):
        command.append(f"--config-file={ROOT / '.clang-tidy'}")
    command += ["--", *unit.flags, *toolchain_flags(unit.compiler), "-w"]
    command += ["-Xclang", "-analyzer-config", "-Xclang", f"max-nodes={ANALYZER_NODES[depth]}"]
    command += [f"-include{companion}" for companion in unit.companions]
    passed = build / "tidy-passed" / digest_of(command, unit)
    if passed.exists():
        return subprocess.CompletedProcess(command, 0)
    result = subprocess.run(command, cwd=build, capture_output=True, text=True, check=False)
    if result.returncode == 0 and digest_of(command, unit) == passed.name:  # not edited meanwhile
        passed.parent.mkdir(exist_ok=True)
        passed.touch()
    return result


def new_findings(output: str, seen: set[str]) -> list[str]:
    """Splits clang-tidy's output into findings, leaving out a header's that were shown before."""
    findings = re.split(r"^(?=\S.*: (?:error|warning): )", output, flags=re.MULTILINE)
    fresh = [finding for finding in findings if finding not in seen]
    seen.update(fresh)
    return fresh


def main(clang_tidy: str, build: Path, jobs: int, depth: str, files: set[Path]) -> int:
    generate_sources(build)
    units = [each for unit in read_units(build) for each in without_unity(unit, depth == "quick")]
    units, unread = choose_units(list({unit.source: unit for unit in units[::-1]}.values()), files)
    for path in sorted(unread):
        print(f"clang-tidy skips {path.relative_to(ROOT)}: {build} does not compile it")
    # The longest first, so that no core is left alone with one at the end.
    units.sort(key=lambda unit: (unit.source.suffix == ".c", -len(unit.companions)))
    seen: set[str] = set()
    status = 0
    with ThreadPoolExecutor(jobs) as pool:
        for result in pool.map(lambda unit: check(clang_tidy, build, depth, unit), units):
            if result.returncode != 0:
                status = 1
                findings = new_findings(result.stdout, seen) if result.stdout else [result.stderr]
                print(*findings, sep="", end="", flush=True)
    return status


if __name__ == "__main__":
    named = {Path(name).resolve() for name in sys.argv[5:]}
    sys.exit(main(sys.argv[1], Path(sys.argv[2]).resolve(), int(sys.argv[3]), sys.argv[4], named))
