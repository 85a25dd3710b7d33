"""How a child, or a rank that it has spawned, calls on the parent."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple


class ParentLink(NamedTuple):
    """A child's line to the parent. Each call has its own connection, so any thread or process may make one."""

    address: str
    key: bytes

    def call(self, method: str, *args: Any) -> Any:
        """Calls a method of the object that the parent serves, and gives its result or raises its error."""
        with Client(self.address, authkey=self.key) as connection:
            connection.send((method, args))
            result, error = connection.recv()
        if error is not None:
            raise error
        return result

    def wait_for_parents_end(self) -> None:
        with suppress(OSError, EOFError), Client(self.address, authkey=self.key) as connection:
            connection.recv()  # nothing is ever sent


class Server:
    """The parent's end of the line, which answers each call in a thread."""

    def __init__(self) -> None:
        key = os.urandom(32)
        # On Linux a name that starts with a zero is no file, so the guard and a missing temp folder do not matter.
        address = f"\0gradtrace-{os.urandom(8).hex()}" if sys.platform == "linux" else None
        self._listener = Listener(address, authkey=key, backlog=64)
        self.link = ParentLink(address or str(self._listener.address), key)
        self._accepting: threading.Thread | None = None
        self._is_closing = False

    def serve(self, served: object) -> None:
        self._accepting = _in_thread(self._accept, served)

    def close(self) -> None:
        if self._accepting is not None:
            self._is_closing = True
            Client(self.link.address, authkey=self.link.key).close()  # nothing else wakes a thread that accepts
            self._accepting.join()
        self._listener.close()

    def _accept(self, served: object) -> None:
        while True:
            with suppress(OSError, EOFError, AuthenticationError):  # a child may die at any moment
                _in_thread(_answer, self._listener.accept(), served)
                if self._is_closing:
                    return


def _in_thread(work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread


def _answer(connection: Connection, served: object) -> None:
    with suppress(OSError, EOFError), connection:
        method, args = connection.recv()
        try:
            result = getattr(served, method)(*args)
        except Exception as error:
            connection.send((None, error))
        else:
            connection.send((result, None))
