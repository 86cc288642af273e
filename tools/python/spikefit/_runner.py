"""The calls on one C net: one at a time, open to Ctrl-C, and with callbacks that may raise."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ._callbacks import Callbacks
from ._errors import Cancelled, InvalidInput
from ._library import Handle, call, library
from ._plan import Plan

# A step that is planned to be shorter than this ends before anyone could mind.
_WORTH_CANCELLING_SECONDS = 0.02


class Runner:
    def __init__(self, plan: Plan, handle: Handle, callbacks: Callbacks, *kept: object) -> None:
        self._handle = handle
        # Here and not with the handle, so that a callback that refers to its net is no leak.
        self._kept = kept
        self._callbacks = callbacks
        self._busy = threading.Lock()
        self._closing = threading.RLock()  # `cancel` may come from a signal handler
        # Elsewhere the library cannot stop a batch that has begun.
        self._stoppable = plan.device == "cpu" and plan.ranks == 1
        self._long = plan.seconds > _WORTH_CANCELLING_SECONDS
        self._asked = False  # the caller's cancellation has yet to stop a batch
        self.held: int | None = None  # the ticket of the forward pass that the net holds

    @contextmanager
    def using(self) -> Iterator[Handle]:
        if not self._busy.acquire(blocking=False):
            raise InvalidInput(
                "the net is in use, by another thread or by the call that this callback runs in; "
                "only cancel() may be called on it now"
            )
        try:
            self._handle.check_open()
            yield self._handle
        finally:
            self._busy.release()

    def call(self, function: Any, *arguments: Any) -> None:
        with self.using() as handle:
            call(function, handle, *arguments)

    def change(self, function: Any, *arguments: Any) -> None:
        """A call that changes weights, which ends the forward pass that the net held."""
        self.call(function, *arguments)
        self.held = None

    def run(self, function: Any, *arguments: Any) -> None:
        """A call that computes. It ends the forward pass that the net held."""
        with self.using():
            self.held = None
            try:
                self._run(function, arguments)
            except Cancelled:
                self._asked, asked = False, self._asked
                if asked or not self._stoppable:
                    raise
                # Our own cancellation came too late for the call that it was meant for.
                self._run(function, arguments)

    def _run(self, function: Any, arguments: tuple[Any, ...]) -> None:
        stop = self._stop if self._stoppable else None
        with self._callbacks.raising(stop, long=self._long):
            call(function, self._handle, *arguments)

    def _stop(self) -> None:
        library.sfit_net_cancel(self._handle)

    def cancel(self) -> None:
        with self._closing:
            if self._handle.close.alive:
                self._asked = True
                library.sfit_net_cancel(self._handle)

    def close(self) -> None:
        if self._handle.close.alive:
            with self.using(), self._closing:
                self.held = None
                self._handle.close()
