"""Hears Ctrl-C while the library has the main thread.

Python runs a signal's handler only once the call has returned. But it writes the signal's number
to a pipe at once, so another thread can read it there and cancel the step.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress


def _listen(pipe: int, previous: int, cancel: Callable[[], None]) -> None:
    while numbers := os.read(pipe, 64):
        if signal.SIGINT in numbers:
            cancel()
        if previous != -1:  # an event loop is waiting for them too
            with suppress(OSError):
                os.write(previous, numbers)


def _start_listening(stack: ExitStack, cancel: Callable[[], None]) -> None:
    reader, writer = os.pipe()
    stack.callback(os.close, reader)
    with ExitStack() as writing:
        writing.callback(os.close, writer)
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer)
        writing.callback(signal.set_wakeup_fd, previous)
        listener = threading.Thread(target=_listen, args=(reader, previous, cancel), daemon=True)
        listener.start()
        stack.callback(listener.join)
        stack.push(writing.pop_all())


@contextmanager
def deferred(cancel: Callable[[], None] | None) -> Iterator[None]:
    """On Ctrl-C, calls `cancel` from another thread, and raises KeyboardInterrupt at the end.

    It is never raised inside a callback, where ctypes would drop it. A program that has a handler
    of its own, perhaps to finish the step and save, is left to it.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    heard = []
    try:
        with ExitStack() as stack:
            stack.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, lambda *_: heard.append(True))
            if cancel is not None:
                _start_listening(stack, cancel)
            yield
    finally:
        if heard:
            raise KeyboardInterrupt from None
