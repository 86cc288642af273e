"""Python functions that the library calls. C cannot unwind, so their exceptions wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from . import _interrupts


class Callbacks:
    def __init__(self) -> None:
        self._any = False
        self._failure: BaseException | None = None
        self._stop: Callable[[], None] | None = None

    def wrap(self, kind: Any, function: Callable[..., Any] | None, failed: Any = None) -> Any:
        """A C function of type `kind`, which returns `failed` once there has been an exception."""
        if function is None:
            return None

        def guarded(_context: int, *arguments: Any) -> Any:
            try:
                return function(*arguments) if self._failure is None else failed
            except BaseException as failure:
                self._failure = failure
                if self._stop is not None:
                    self._stop()
                return failed

        self._any = True
        return kind(guarded)

    @contextmanager
    def raising(self, stop: Callable[[], None] | None = None, long: bool = False) -> Iterator[None]:
        """Around a call: raises a callback's exception, or Ctrl-C's, when it has returned.

        `stop` cuts the call short after an exception and, if the call is `long`, after Ctrl-C.
        """
        self._stop = stop
        cancel = stop if long else None
        try:
            with _interrupts.deferred(cancel) if cancel or self._any else nullcontext():
                yield
        finally:
            failure, self._failure, self._stop = self._failure, None, None
            if failure is not None:
                raise failure from failure.__cause__
