"""One exception for each status of the C library."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._plan import Plan


class Error(Exception):
    """Any failure of spikefit's. The message gives the cause and, where there is one, the fix."""


class InvalidInput(Error, ValueError):
    """A bad argument, array, model or weights file."""


class Unsupported(Error):
    """Valid, but not with this build, version or device."""


@dataclass(frozen=True)
class Remedy:
    """One change with which the step fits. It has been planned."""

    change: str  # such as "batch"
    value: str  # such as "4"
    setting: str  # the two together
    note: str
    peak_bytes: int


class DoesNotFit(Error):
    """No plan fits the budget, or the device has less memory free than the plan needs.

    `min_budget` is the least budget that the step fits, in bytes, and `remedies` has the least
    disruptive change first. `plan` is the plan that was refused. Both are None if there was no
    memory to plan with, and `plan` is not pickled.
    """

    def __init__(
        self,
        message: str,
        min_budget: int | None = None,
        remedies: tuple[Remedy, ...] = (),
        plan: "Plan | None" = None,
    ) -> None:
        super().__init__(message)
        self.min_budget = min_budget
        self.remedies = remedies
        self.plan = plan

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.min_budget, self.remedies)


class OutOfMemory(Error, MemoryError):
    """An allocation on the host failed."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class DeviceError(Error):
    """A device or one of its libraries failed."""


class InternalError(Error):
    """A bug in spikefit."""


class RankLost(Error):
    """Another rank died, stalled or failed. MPI cannot recover, so the process should end."""


class RanksDiffer(Error):
    """The ranks disagree about something that they must share."""


class Cancelled(Error):
    """The batch was stopped by `Net.cancel`, and the net is as it was before."""


class StalePass(Error):
    """A backward pass whose forward pass the net no longer holds."""


BY_STATUS: dict[str, type[Error]] = {
    "SFIT_INVALID": InvalidInput,
    "SFIT_UNSUPPORTED": Unsupported,
    "SFIT_DOES_NOT_FIT": DoesNotFit,
    "SFIT_NO_MEMORY": OutOfMemory,
    "SFIT_IO": FileError,
    "SFIT_DEVICE": DeviceError,
    "SFIT_INTERNAL": InternalError,
    "SFIT_RANK_LOST": RankLost,
    "SFIT_RANKS_DIFFER": RanksDiffer,
    "SFIT_CANCELLED": Cancelled,
    "SFIT_STALE": StalePass,
}

for _kind in (Error, *BY_STATUS.values()):
    _kind.__module__ = "spikefit"  # as tracebacks should name them
