"""Describes this machine, and runs a program on it while watching its memory."""

import json
import os
import platform
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MIB = 1 << 20
GIB = 1 << 30
HEADROOM = 512 * MIB
CARD_POLL_SECONDS = 0.1


def meminfo(key: str) -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{key}:"))


def available_bytes() -> int:
    limits = [meminfo("MemAvailable")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        path = Path("/sys/fs/cgroup", name)
        if path.exists() and (limit := path.read_text().strip()).isdigit():
            limits.append(int(limit))
    return min(limits)


def describe_cpu() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{name[1] if name else platform.machine()}, {meminfo('MemTotal') / GIB:.1f} GiB"


def ask_card(fields: str) -> str:
    """nvidia-smi's report on the first visible card. Commas divide the fields."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [
        "nvidia-smi",
        f"--id={card}",
        f"--query-gpu={fields}",
        "--format=csv,noheader,nounits",
    ]
    return subprocess.check_output(command, text=True, timeout=60).strip()


def describe_card() -> str:
    memory = int(ask_card("memory.total")) * MIB / GIB
    return f"{ask_card('name')}, {memory:.1f} GiB, driver {ask_card('driver_version')}"


def card_in_use() -> int:
    return int(ask_card("memory.used")) * MIB


def steps_in(run: Path) -> list[dict[str, Any]]:
    """The steps that `spikefit train` has recorded so far in that folder."""
    metrics = run / "metrics.jsonl"
    whole_lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
    return [row for row in map(json.loads, whole_lines) if "step" in row and "seconds" in row]


@dataclass
class Finished:
    status: int  # negative for a signal
    output: str
    resident_bytes: int  # the peak
    card_bytes: int  # the most that the card's use rose by, if it was watched
    seconds: float
    timed_out: bool

    @property
    def out_of_memory(self) -> bool:
        return self.status == -signal.SIGKILL and not self.timed_out


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def run_watched(
    command: Sequence[object],
    timeout: float,
    environment: Mapping[str, str] | None = None,
    watch_card: bool = False,
    enough: Callable[[], bool] = bool,
) -> Finished:
    """Ends the program at the time-out, before it would make the machine swap, or on `enough`."""
    limit = available_bytes() - HEADROOM
    card_before = card_peak = card_in_use() if watch_card else 0
    start, timed_out = time.monotonic(), False
    words = [str(word) for word in command]
    with (
        tempfile.TemporaryFile("w+") as output,
        subprocess.Popen(words, stdout=output, env={**os.environ, **(environment or {})}) as child,
    ):
        try:
            while (ended := os.wait4(child.pid, os.WNOHANG))[0] == 0:
                timed_out = time.monotonic() - start > timeout
                if timed_out or resident_bytes(child.pid) > limit or enough():
                    os.kill(child.pid, signal.SIGKILL)
                if watch_card:
                    card_peak = max(card_peak, card_in_use())
                time.sleep(CARD_POLL_SECONDS if watch_card else 0.02)
        except BaseException:
            child.kill()
            raise
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        output.seek(0)
        peaks = ended[2].ru_maxrss * 1024, card_peak - card_before
        return Finished(
            child.returncode, output.read(), *peaks, time.monotonic() - start, timed_out
        )
