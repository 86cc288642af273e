"""Worlds: the ranks that train one model together."""

import atexit
import ctypes
import os
import socket
import sys
import threading
import time
import weakref
from dataclasses import dataclass
from hashlib import sha256
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._devices import Device, device_number
from ._errors import BY_STATUS, Error, InvalidInput, Unsupported
from ._library import call, check, constant, describe, encode, library, new, plain, record

if TYPE_CHECKING:
    from ._runner import Runner

_MOST_CORES = 4096
_NO_MPI = (
    "cannot run on several ranks: this build has no MPI, as is so for the portable wheel. Install "
    "Open MPI, and then spikefit from its sources: pip install . -Csetup-args=-Dmpi=enabled"
)


@dataclass(frozen=True)
class _Share:
    """What every rank can have of its machine."""

    threads: int
    free_bytes: int


def _status_of(failure: BaseException) -> int:
    names = [name for name, kind in BY_STATUS.items() if isinstance(failure, kind)]
    return constant(names[0] if names else "SFIT_INVALID")


class World:
    """The ranks that mpirun or srun started, or else this process alone.

    Use it in a `with` statement: the other ranks then learn of an exception at once. `ranks`
    refuses a world of another size. `timeout` is the seconds to wait for a rank that is absent,
    silent or hung. `communicator` is an mpi4py communicator to use in place of COMM_WORLD.
    """

    def __init__(
        self, *, ranks: int | None = None, timeout: float | None = None, communicator: Any = None
    ) -> None:
        self._runners: weakref.WeakSet[Runner] = weakref.WeakSet()
        self._left = False
        self._process = os.getpid()
        self._address = ctypes.POINTER(library.header.types["sfit_world"])()
        self._timeout = timeout or self._describe().timeout_seconds
        self._on_lost = library.header.types["sfit_lost_callback"](self._lost)
        handle = None if communicator is None else ctypes.c_void_p(communicator.handle)
        options = new(
            "sfit_world_options",
            ranks=ranks,
            timeout_seconds=timeout,
            on_lost=self._on_lost,
            mpi_communicator=None if handle is None else ctypes.addressof(handle),
        )
        try:
            call(library.sfit_world_join, options, self._address)
        except Error as error:
            self._left = True
            if isinstance(error, Unsupported) and not self._describe().built:
                raise Unsupported(_NO_MPI) from None
            raise
        atexit.register(self._leave_at_exit)
        info = self._describe()
        self.rank: int = info.rank
        self.size: int = info.size
        self.local_rank: int = info.local_rank  # among the ranks on this machine
        self.local_size: int = info.local_size

    def _describe(self) -> Any:
        return describe(library.sfit_world_describe, "sfit_world_info", self._address)

    def _handle(self) -> Any:
        if self._left:
            raise InvalidInput("this process has left the world")
        return self._address

    def _lost(self, _context: int, _status: int, message: bytes, _found_here: bool) -> None:
        threading.Thread(target=self._end_if_stuck, args=[plain(message)], daemon=True).start()

    def _end_if_stuck(self, message: str) -> None:
        """A rank that hangs, in MPI or in its own code, would hold its job's nodes for ever."""
        time.sleep(self._timeout)
        if not self._left:
            print(f"spikefit: {message}; ending this rank", file=sys.stderr, flush=True)
            os._exit(1)

    def describe_device(self, device: str) -> Device:
        """As `spikefit.describe_device`, but of the GPU that this rank uses."""
        subject = self._handle(), device_number(device)
        info = describe(library.sfit_world_describe_device, "sfit_device_info", *subject)
        return record(Device, info)

    def gather(self, values: ArrayLike) -> NDArray[Any]:
        """Each rank's small array of numbers, stacked in rank order. All must have one shape."""
        mine = np.array(values, order="C")
        if mine.dtype.kind not in "biuf":
            raise InvalidInput(f"only numbers can be gathered, not {mine.dtype}")
        self.agree(f"{mine.dtype} {mine.shape}", "the type and shape of what is gathered")
        gathered = np.empty((self.size, *mine.shape), mine.dtype)
        arguments = mine.ctypes.data, mine.nbytes, gathered.ctypes.data, b"gathering"
        call(library.sfit_world_gather, self._handle(), *arguments)
        return gathered

    def agree(self, value: bytes | str, what: str) -> None:
        """Raises RanksDiffer on every rank, naming `what`, unless all give the same value."""
        data = value.encode() if isinstance(value, str) else bytes(value)
        call(library.sfit_world_agree, self._handle(), data, len(data), encode(what))

    def progress(self) -> None:
        """Shows that this rank is alive. Call it if the rank may sleep for a whole time-out."""
        call(library.sfit_world_progress, self._handle())

    def _share(self, device: str) -> _Share:
        """A launcher may bind each rank to its own cores, several to one socket, or none at all."""
        own = np.zeros(_MOST_CORES, bool)
        own[[core % _MOST_CORES for core in os.sched_getaffinity(0)]] = True
        host = np.frombuffer(sha256(socket.gethostname().encode()).digest(), np.uint8)
        neighbours = (self.gather(host) == host).all(axis=1)
        sharers = int((self.gather(own) & own).any(axis=1)[neighbours].sum())
        threads = max(self.describe_device("cpu").threads // sharers, 1)
        free = self.describe_device(device).available_bytes
        free //= self.local_size if device == "cpu" else 1
        return _Share(*self.gather([threads, free]).min(axis=0).tolist())

    def leave(self, failure: BaseException | None = None) -> None:
        """Closes the world's nets and waits for the other ranks, which learn of a `failure`.

        Raises another rank's failure, unless this one has its own.
        """
        if self._left or os.getpid() != self._process:
            return
        atexit.unregister(self._leave_at_exit)
        for runner in list(self._runners):
            runner.close()
        error = new("sfit_error")
        if failure is not None:
            text = str(failure) if isinstance(failure, Error) else repr(failure)
            error.message = text.encode(errors="replace")[: ctypes.sizeof(error) - 1]
        status = 0 if failure is None else _status_of(failure)
        status = library.sfit_world_leave(self._address, status, error)
        self._left = True
        if failure is None:
            check(status, error)

    def _leave_at_exit(self) -> None:
        self.leave(getattr(sys, "last_value", None))

    def __enter__(self) -> "World":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        failure: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.leave(None if isinstance(failure, SystemExit) and not failure.code else failure)

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a spikefit.World belongs to its process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        return f"<spikefit.World: rank {self.rank} of {self.size}>"
