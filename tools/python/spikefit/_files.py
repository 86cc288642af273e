"""Where the library, its header, the programs and the models are."""

import os
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_PREFIX = _PACKAGE / "_prefix"  # in a wheel: laid out like any other installation


def _find(installed: str, built: str) -> Path:
    """A package that runs from the source tree uses the build folder in SPIKEFIT_BUILD."""
    if _PREFIX.is_dir():
        return _PREFIX / installed
    default = _PACKAGE.parents[2] / "build"
    editable = default / f"cp{sys.version_info.major}{sys.version_info.minor}{sys.abiflags}"
    default = editable if editable.is_dir() else default  # where `pip install -e` builds
    path = Path(os.environ.get("SPIKEFIT_BUILD") or default).resolve() / built
    if not path.exists():
        raise ImportError(
            f"spikefit is running from its sources, and {path} has not been built: run "
            "`pip install .`, or tools/build, or set SPIKEFIT_BUILD to a build folder"
        )
    return path


def library() -> Path:
    return _find("lib/libspikefit.so.0", "src/libspikefit.so.0")


def header() -> Path:
    folder = _PREFIX / "include" if _PREFIX.is_dir() else _PACKAGE.parents[2] / "src"
    return folder / "spikefit.h"


def program(name: str) -> Path:
    return _find(f"bin/{name}", f"tools/{name}/{name}")


def models() -> Path:
    return _find("share/spikefit/models", "tools/models")
