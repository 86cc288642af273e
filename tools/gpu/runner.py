"""Runs commands against a deadline, logs them, and watches the card meanwhile."""

import contextlib
import math
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import machine

from gpu import ROOT

MOST_LOGGED = 1 << 20  # characters at each end of a command's output
CARD_FIELDS = "memory.used,utilization.gpu,clocks.sm,power.draw,temperature.gpu"
WAIT_VARIABLE = "SPIKEFIT_GPU_TIMEOUT"


class OutOfTimeError(Exception):
    pass


class StoppedError(Exception):
    pass


class UnavailableError(Exception):
    """This machine cannot run the check."""


class CommandError(Exception):
    pass


@dataclass
class Finished:
    status: int  # negative for a signal
    output: str
    errors: str
    late: bool
    card_bytes: int  # the most that the card's use rose by

    def complaint(self) -> str:
        ending = f"signal {-self.status}" if self.status < 0 else f"status {self.status}"
        said = (self.errors.strip() or self.output).splitlines()
        last_words = next((line for line in reversed(said) if any(map(str.isalpha, line))), "")
        return f"{ending}: {last_words.strip()[:400]}"

    def require_success(self) -> None:
        if self.late:
            raise OutOfTimeError("it was stopped at its limit")
        if self.status != 0:
            raise CommandError(self.complaint())


class Runner:
    """`start` gives it a log and a deadline. Then any thread may run commands."""

    def __init__(self, logs: Path) -> None:
        self.logs = logs
        self.signal = 0
        self._lock = threading.Lock()
        self._readings: list[int] = []
        self.start("setup", "setup", math.inf)

    def start(self, log: str, check: str, seconds: float, end: float = math.inf) -> None:
        """A check gets `seconds`, but no time beyond the monotonic clock's `end`."""
        self._log, self._check = f"{log}.log", check
        self._deadline = min(time.monotonic() + seconds, end)
        # A hung card is then reported by the back end, in words, before the check is stopped.
        self._wait = min(seconds / 3, float(os.environ.get(WAIT_VARIABLE) or 600))

    def stop(self, signal_number: int, _frame: object) -> None:
        """A signal handler. The commands are outside the terminal's group, so they got none."""
        self.signal = signal_number

    def write(self, name: str, text: str) -> None:
        with self._lock, (self.logs / name).open("a") as file:
            file.write(text)

    @contextlib.contextmanager
    def watching_card(self) -> Iterator[None]:
        done = threading.Event()

        def poll() -> None:
            while not done.wait(machine.CARD_POLL_SECONDS):
                self._read_card()

        self.write("card.csv", f"seconds,check,{CARD_FIELDS}\n")
        threading.Thread(target=poll, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _read_card(self) -> None:
        # A reading that fails is left out. With none at all, a command's rise is 0.
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            fields = machine.ask_card(CARD_FIELDS).split(", ")
            self._readings.append(int(fields[0]) * machine.MIB)
            self.write("card.csv", f'{time.monotonic():.2f},"{self._check}",{",".join(fields)}\n')

    def run(self, command: Sequence[object], **variables: str) -> str:
        """The standard output of a command that has to succeed in time."""
        finished = self.attempt(command, **variables)
        finished.require_success()
        return finished.output

    def attempt(
        self, command: Sequence[object], enough: Callable[[], bool] = bool, /, **variables: str
    ) -> Finished:
        """The command is killed, with all that it has started, once `enough` says so."""
        if self.signal:
            raise StoppedError
        if time.monotonic() >= self._deadline:
            raise OutOfTimeError("no time was left to start it")
        words = [str(word) for word in command]
        environment = os.environ | {WAIT_VARIABLE: f"{self._wait:g}"} | variables
        self._read_card()
        first, start = max(len(self._readings) - 1, 0), time.monotonic()
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            child = subprocess.Popen(
                words,
                cwd=ROOT,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
            status, late = self._wait_for(child, enough)
            output.seek(0)
            errors.seek(0)
            texts = output.read().decode(errors="replace"), errors.read().decode(errors="replace")
        seen = self._readings[first:] or [0]
        finished = Finished(status, *texts, late, max(seen) - seen[0])
        shown = [*(f"{name}={value}" for name, value in variables.items()), *words]
        ending = f"status {status} after {time.monotonic() - start:.1f} s"
        ending += f"; the card's use rose by {finished.card_bytes // machine.MIB} MiB"
        self.write(self._log, f"$ {shlex.join(shown)}\n{shortened(''.join(texts))}[{ending}]\n\n")
        if self.signal:
            raise StoppedError
        return finished

    def _wait_for(
        self, child: "subprocess.Popen[bytes]", enough: Callable[[], bool]
    ) -> tuple[int, bool]:
        late = False
        try:
            while child.poll() is None and not (late or self.signal or enough()):
                time.sleep(0.02)
                late = time.monotonic() > self._deadline
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
        try:
            return child.wait(10), late
        except subprocess.TimeoutExpired:  # a process inside a hung driver cannot be killed
            return -signal.SIGKILL, True


def shortened(text: str) -> str:
    if len(text) <= 2 * MOST_LOGGED:
        return text
    return f"{text[:MOST_LOGGED]}\n[some output is left out]\n{text[-MOST_LOGGED:]}"
