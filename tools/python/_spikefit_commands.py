"""The commands that pip installs. Each replaces this process with the C program of its name.

This is outside the package so that it need not import NumPy, whose memory would count towards the
program's peak.
"""

import os
import signal
import sys
from importlib.util import find_spec
from runpy import run_path
from typing import NoReturn


def _become(name: str) -> NoReturn:
    package = find_spec("spikefit")
    if package is None or package.origin is None:
        sys.exit(f"{name}: the package spikefit is incomplete; install it again")
    files = run_path(os.path.join(os.path.dirname(package.origin), "_files.py"))
    # Python ignores these, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(files["program"](name), [name, *sys.argv[1:]])
    except (ImportError, OSError) as error:
        sys.exit(f"{name}: {error}")


def spikefit() -> NoReturn:
    _become("spikefit")


def memplan() -> NoReturn:
    _become("memplan")
