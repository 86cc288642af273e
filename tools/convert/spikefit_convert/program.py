"""The `spikefit` program, and the scratch folder in which a conversion runs it."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .graph import ConversionError

SCRATCH = ".convert-"


def _packaged_program() -> Path | None:
    with suppress(ImportError, OSError):
        from spikefit._files import program

        return program("spikefit")
    return None


def find_program(given: str | os.PathLike[str] | None) -> str:
    """The one given, or else the package's, the one on the PATH, or the one built beside this."""
    built = Path(__file__).resolve().parent / "../../../build/tools/spikefit/spikefit"
    given = given or os.environ.get("SPIKEFIT")
    for place in [given] if given else [_packaged_program(), "spikefit", built]:
        if place and (found := shutil.which(place)):
            return str(found)
    raise ConversionError(
        f"{given or 'spikefit'} was not found, and the result is checked with it; run "
        "tools/build, or name the program in spikefit= or the variable SPIKEFIT"
    )


@dataclass
class Scratch:
    path: Path
    lifeline: int  # the folder is removed once no process has this descriptor open

    def run(self, program: str, command: str, *flags: str | Path) -> None:
        """Alone, also inside a torchrun worker or a Slurm step."""
        words = [program, command, *flags, "--device", "cpu", "--ranks", "1"]
        done = subprocess.run(
            words, capture_output=True, text=True, check=False, pass_fds=[self.lifeline]
        )
        if done.returncode != 0:
            raise ConversionError(f"spikefit {command} failed on the result: {done.stderr.strip()}")


@contextmanager
def _swept(folder: Path) -> Iterator[None]:
    """Removes what earlier conversions left, unless another is at work in the folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for leftover in folder.glob(f"{SCRATCH}????????"):
                shutil.rmtree(leftover, ignore_errors=True)
        with suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Scratch]:
    """A hidden folder. A process of its own removes it, so that it goes even after SIGKILL."""
    folder.mkdir(parents=True, exist_ok=True)
    with _swept(folder), tempfile.TemporaryDirectory(prefix=SCRATCH, dir=folder.absolute()) as path:
        remover = subprocess.Popen(
            ["sh", "-c", 'read -r _; rm -rf -- "$0"', path],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        assert remover.stdin is not None
        try:
            yield Scratch(Path(path), remover.stdin.fileno())
        finally:
            remover.communicate(b"\n")
