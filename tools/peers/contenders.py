"""Measures one contender at a time, each in a process of its own."""

import argparse
import ctypes.util
import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import machine
from jobs import Job
from model_file import ROOT

TIME_PEER = Path(__file__).resolve().with_name("time_peer.py")

PEER_NAMES = {
    "snntorch": "snnTorch",
    "spikingjelly": "SpikingJelly",
    "spikingjelly-compiled": "SpikingJelly compiled",
    "spikingjelly-triton": "SpikingJelly Triton",
    "spikingjelly-triton-compiled": "SpikingJelly Triton compiled",
    "memopt": "SpikingJelly memopt",
    "eager": "PyTorch",
    "compiled": "PyTorch compiled",
}

# No one setting is fair to both a peer's memory and its time. Returning freed pages at once shows
# what it needs; time_peer.py then turns that off, which spares it the page faults of every step.
JEMALLOC = "dirty_decay_ms:0,muzzy_decay_ms:0,thp:always,metadata_thp:auto"
DOES_NOT_FIT = 3


class ContenderError(Exception):
    pass


class BudgetError(ContenderError):
    pass


@dataclass
class Result:
    name: str
    peer: bool
    batch: int
    timesteps: int
    seconds: list[float] = field(default_factory=list)  # of each timed step, or whole process
    peak_bytes: int = 0
    peak_batch: int = 0
    accuracy: float | None = None  # after a whole epoch
    notes: str = ""
    card_bytes: int = 0  # the most that nvidia-smi showed it taking

    @property
    def time(self) -> float:
        """A peer's best, since its first timed step still touches new pages; our median."""
        return min(self.seconds) if self.peer else statistics.median(self.seconds)

    def note_peak(self, peak_bytes: int, batch: int) -> None:
        if (batch, peak_bytes) > (self.peak_batch, self.peak_bytes):
            self.peak_batch, self.peak_bytes = batch, peak_bytes


def say(message: str) -> None:
    print(f"==> {message}", file=sys.stderr, flush=True)


def shared_flags(options: argparse.Namespace, job: Job, batch: int) -> list[str]:
    """The flags that `spikefit train` and time_peer.py have in common."""
    flags = [f"--device={options.device}", f"--threads={options.threads}", f"--batch={batch}"]
    return [*flags, f"--precision={job.precision}", f"--timesteps={job.timesteps}"]


def peer_environment(options: argparse.Namespace) -> dict[str, str]:
    # Compiled kernels are kept, so only a first run waits for them.
    cache = os.environ.get("TORCHINDUCTOR_CACHE_DIR", str(ROOT / ".cache" / "torchinductor"))
    environment = {"TORCHINDUCTOR_CACHE_DIR": cache}
    conda = Path(os.environ.get("SPIKEFIT_ENV_DIR", ROOT / ".env")).glob("*/lib/libjemalloc.so.2")
    library = ctypes.util.find_library("jemalloc") or next(conda, None)
    if library and options.device == "cpu":
        environment |= {"LD_PRELOAD": str(library), "MALLOC_CONF": JEMALLOC}
    return environment


def failure(run: machine.Finished) -> ContenderError:
    if run.timed_out:
        return ContenderError(f"it was stopped after {run.seconds:.0f} s; raise --timeout")
    return ContenderError(f"it ended with status {run.status}")


def run_peer(options: argparse.Namespace, job: Job, peer: str, batch: int) -> machine.Finished:
    command = [sys.executable, TIME_PEER, job.model, f"--peer={peer}"]
    command += [*shared_flags(options, job, batch), f"--warm-up={job.warm_up}"]
    command += [f"--steps={job.steps}"]
    on_card = options.device == "cuda"
    if job.whole_epoch or job.images:
        command += [f"--{'epoch' if job.whole_epoch else 'images'}={job.data}"]
    if on_card:
        command += [f"--card-in-use={machine.card_in_use()}"]
        command += ["--device=cpu", "--trace-only"] if options.peers_on_cpu else []
    return machine.run_watched(command, options.timeout, peer_environment(options), on_card)


def measure_peer(options: argparse.Namespace, job: Job, peer: str) -> Result:
    """Halves the batch until the peer fits. Its memory is that of the largest batch that ran."""
    result = Result(PEER_NAMES[peer], True, options.peer_batch or job.batch, job.timesteps)
    while result.batch > 0:
        run = run_peer(options, job, peer, result.batch)
        lines = [json.loads(line) for line in run.output.splitlines() if line.startswith('{"')]
        latest = {key: value for line in lines for key, value in line.items()}
        if "peak_bytes" in latest:
            result.note_peak(latest["peak_bytes"], result.batch)
        if run.out_of_memory or "out_of_memory" in latest:
            say(f"{result.name} ran out of memory at batch {result.batch}")
            result.batch //= 2
            continue
        result.seconds = [line["seconds"] for line in lines if "seconds" in line]
        if run.status != 0 and not (run.timed_out and result.seconds and result.peak_bytes):
            raise failure(run)
        result.seconds = [run.seconds] if job.whole_epoch else result.seconds
        result.accuracy, result.notes = latest.get("accuracy"), latest["notes"]
        result.card_bytes = run.card_bytes
        if run.timed_out:
            result.notes += f"; stopped by --timeout after {len(result.seconds)} timed step(s)"
        return result
    raise ContenderError("not even one sample fits in memory")


def spikefit_name(budget: str | None) -> str:
    return f"spikefit {budget}" if budget else "spikefit"


def measure_spikefit(options: argparse.Namespace, job: Job, budget: str | None) -> Result:
    on_card = options.device == "cuda"
    with tempfile.TemporaryDirectory(dir=options.scratch) as out:
        command = [options.program, "train", job.model, "--data", job.data, "--out", out]
        command += shared_flags(options, job, job.batch)
        command += ["--epochs=1" if job.whole_epoch else f"--steps={job.warm_up + job.steps}"]
        command += ["--budget", budget] if budget else []

        def has_its_steps() -> bool:
            """On a card it is ended there, since saving gigabytes would take longer than they."""
            count = len(machine.steps_in(Path(out))) if on_card and not job.whole_epoch else 0
            return count >= job.warm_up + job.steps

        run = machine.run_watched(command, options.timeout, None, on_card, has_its_steps)
        if run.status == DOES_NOT_FIT:
            raise BudgetError("no plan fits that budget")
        if run.status != 0 and not has_its_steps():
            raise failure(run)
        steps = machine.steps_in(Path(out))
        last_line = Path(out, "metrics.jsonl").read_text().splitlines()[-1]
    result = Result(spikefit_name(budget), False, job.batch, job.timesteps, [run.seconds])
    result.note_peak(run.card_bytes if on_card else run.resident_bytes, job.batch)
    result.card_bytes = run.card_bytes
    if job.whole_epoch:
        result.accuracy = json.loads(last_line).get("val_accuracy")
        return result
    result.seconds = [step["seconds"] for step in steps][job.warm_up :]
    if len(result.seconds) != job.steps:
        raise ContenderError(f"it timed {len(result.seconds)} steps of {job.steps}")
    return result
