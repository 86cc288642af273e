"""Takes the checks in turn, printing each result and renewing the archive as it goes."""

import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gpu.archive import Archive
from gpu.runner import CommandError, OutOfTimeError, Runner, StoppedError, UnavailableError

Line = tuple[str, str]  # a verdict, in capitals if it is bad, and what was found
Lines = Iterator[Line]

# A rehearsal's figures are not a card's. Only its failures stand.
REHEARSED = ("passed", "met", "MISSED", "measured")


@dataclass(frozen=True)
class Check:
    name: str
    seconds: float
    run: Callable[[], Lines]


@dataclass(frozen=True)
class Stage:
    about: str
    checks: Sequence[Check]
    needs_pytorch: bool = False

    @property
    def seconds(self) -> float:
        return sum(check.seconds for check in self.checks)


def passed(holds: bool, findings: str) -> Line:
    return "passed" if holds else "FAILED", findings


def met(holds: bool, findings: str) -> Line:
    return "met" if holds else "MISSED", findings


@dataclass
class Report:
    runner: Runner
    archive: Archive
    rehearsal: bool
    patience: float  # multiplies each check's limit
    end: float  # of everything, by the monotonic clock

    def __post_init__(self) -> None:
        self.verdicts: Counter[str] = Counter()

    def say(self, text: str) -> None:
        self.runner.write("summary.txt", f"{text}\n")
        try:
            print(text, flush=True)
        except OSError:  # the terminal has gone, but the archive is still wanted
            self.runner.write("summary.txt", "(not shown)\n")

    def run_stage(self, name: str, stage: Stage) -> None:
        self.say(f"\n{name}: {stage.about}")
        start = time.monotonic()
        for check in stage.checks:
            self.runner.start(name, check.name, check.seconds * self.patience, self.end)
            for found, findings in self._lines_of(check):
                verdict = "rehearsed" if self.rehearsal and found in REHEARSED else found
                self.verdicts[verdict] += 1
                self.say(f"  {verdict:11} {check.name}: {findings}")
            self.archive.write(self.runner.logs)
            if self.runner.signal:
                return
        self.say(f"  {name} took {time.monotonic() - start:.0f} s")

    def _lines_of(self, check: Check) -> Lines:
        """One check's failure does not cost the others' results, nor its own earlier ones."""
        try:
            lines = check.run()
            yield next(lines, ("FAILED", "it reported nothing"))
            yield from lines
        except StoppedError:
            yield "STOPPED", "by a signal"
        except UnavailableError as error:
            yield "skipped", str(error)
        except OutOfTimeError as error:
            yield "OUT OF TIME", str(error)
        except (CommandError, OSError) as error:
            yield "FAILED", str(error)
        except Exception as error:  # most likely from output that nobody foresaw
            self.runner.write("checker.log", traceback.format_exc())
            yield "FAILED", f"{error!r}; see checker.log"

    def run(self, stages: dict[str, Stage]) -> int:
        """Returns the exit status."""
        try:
            for name, stage in stages.items():
                if not self.runner.signal:
                    self.run_stage(name, stage)
            counts = ", ".join(f"{count} {verdict}" for verdict, count in self.verdicts.items())
            self.say(f"\n{counts}\nThe archive is {self.archive.path}")
        finally:
            self.archive.write(self.runner.logs)
        if self.runner.signal:
            return 128 + self.runner.signal
        return int(any(verdict.isupper() for verdict in self.verdicts))
