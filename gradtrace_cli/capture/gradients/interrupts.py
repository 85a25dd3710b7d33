"""Lets Ctrl-C end a backward pass that runs on a device.

Python handles a signal only on the main thread, and that one sleeps inside the engine until the device's thread is
done. But the signal's number is written to the wakeup socket at once, where a hook on any thread can find it.
"""

from __future__ import annotations

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from gradtrace_cli.model.trace import Trace

_NO_SOCKET = -1
_MOST_SIGNALS = 4096


@contextmanager
def interruptible(trace: Trace) -> Iterator[Callable[[], None]]:
    """Yields a function for hooks to call. It raises KeyboardInterrupt once Ctrl-C has been pressed."""
    on_device = any(tensor.device not in ("cpu", "") for tensor in trace.tensors)
    if not on_device or threading.current_thread() is not threading.main_thread() or not _interrupt_ends_program():
        yield lambda: None
        return
    reader, writer = socket.socketpair()
    arrived = bytearray()

    def read() -> None:
        with suppress(OSError):  # nothing has come
            arrived.extend(reader.recv(_MOST_SIGNALS))

    def check() -> None:
        read()
        if signal.SIGINT in arrived:
            raise KeyboardInterrupt

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        earlier = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield check
        finally:
            signal.set_wakeup_fd(earlier)
            read()
            if arrived and earlier != _NO_SOCKET:  # an event loop learns of signals in the same way
                with suppress(OSError):
                    os.write(earlier, arrived)


def _interrupt_ends_program() -> bool:
    """A handler of the script's own may want the step to finish first."""
    handler = signal.getsignal(signal.SIGINT)
    is_ours = getattr(handler, "__module__", "").startswith("gradtrace_cli.")
    return is_ours or handler is signal.default_int_handler
