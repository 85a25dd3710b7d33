"""Diverts sqlite and LMDB. They are opened for writing by default, also by scripts that only read a data set.

So a large one is read where it is, with no lock, and is copied only when the script first writes to it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlencode

from gradtrace_cli.run.guard.arguments import Argument
from gradtrace_cli.run.guard.changes import Changes
from gradtrace_cli.run.guard.imports import replace_when_imported
from gradtrace_cli.run.guard.view import View

_BYTES_COPIED_AT_ONCE = 1 << 20  # a smaller database is not worth the wait for a write
_CHANGING = os.O_RDWR | os.O_CREAT
_DATABASE, _FACTORY, _URI = Argument(0, "database"), Argument(5, "factory"), Argument(7, "uri", False)
_PATH, _SUBDIR, _READONLY = Argument(0, "path"), Argument(2, "subdir", True), Argument(3, "readonly", False)
_CREATE, _LOCK = Argument(8, "create", True), Argument(15, "lock", True)
_CONNECTION_SETUP = ("create_function", "create_aggregate", "create_collation", "set_trace_callback")


class Databases:
    """Stands in for `sqlite3.connect` and `lmdb.open`."""

    def __init__(self, view: View, changes: Changes) -> None:
        self._view, self._changes = view, changes

    def install(self) -> None:
        replace_when_imported(
            {
                "sqlite3.dbapi2": {"connect": self._connect, "Connection": self._connect_directly},
                "lmdb": {"open": self._open_lmdb, "Environment": self._open_lmdb},
            }
        )

    def _is_large_and_real(self, name: str) -> bool:
        place = self._view.locate(name)
        is_real = bool(place.mode) and not place.is_copied and not place.is_through
        return is_real and os.path.getsize(name) > _BYTES_COPIED_AT_ONCE

    def _connect_directly(self, original: type, /, *args: Any, **kwargs: Any) -> Any:
        import sqlite3

        return sqlite3.connect(*args, **{"factory": original, **kwargs})

    def _connect(self, original: Callable[..., Any], /, *given: Any, **kwargs: Any) -> Any:
        import sqlite3

        args = list(given)
        name, options = _parsed(os.fsdecode(_DATABASE.value_in(args, kwargs)), _URI.value_in(args, kwargs))
        factory = _FACTORY.value_in(args, kwargs) or sqlite3.Connection
        factory = getattr(factory, "__wrapped__", factory)
        _FACTORY.set_in(args, kwargs, factory)
        if name in ("", ":memory:") or options.get("mode") == "memory":
            return original(*args, **kwargs)
        if not os.path.isdir(os.path.dirname(name) or os.curdir):
            raise sqlite3.OperationalError("unable to open database file")
        _URI.set_in(args, kwargs, True)

        def opened(how: Callable[..., Any], path: str, **more: str) -> Any:
            _DATABASE.set_in(args, kwargs, f"file:{quote(os.fsencode(path))}?{urlencode(options | more)}")
            return how(*args, **kwargs)

        name = self._view.locate(name).path
        # The log of a database that is in use holds rows that its file lacks.
        has_log = any(os.path.isfile(name + end) and os.path.getsize(name + end) for end in ("-wal", "-journal"))
        if (has_log and options.get("mode") != "ro") or not self._is_large_and_real(name):
            return opened(original, self._copy_sqlite(name))
        if has_log:
            return opened(original, self._view.for_reading(name), readonly_shm="1")
        _FACTORY.set_in(args, kwargs, _copying_on_write(factory))
        connection = opened(original, self._view.for_reading(name), mode="ro", immutable="1")
        connection.is_copied = lambda: self._view.locate(name).is_copied
        connection.reopen = lambda: opened(connection.__init__, self._copy_sqlite(name))
        connection.may_write = options.get("mode") != "ro"
        return connection

    def _copy_sqlite(self, name: str) -> str:
        if not self._view.locate(name).is_copied:
            for log in filter(os.path.isfile, (f"{name}-wal", f"{name}-journal")):
                copy = self._changes.for_opening(log, _CHANGING)
                if copy != log:
                    self._view.journal.hide(log)  # sqlite deletes the copy, and the real one must not then show
        return self._changes.for_opening(name, _CHANGING)

    def _open_lmdb(self, original: Callable[..., Any], /, *given: Any, **kwargs: Any) -> Any:
        args = list(given)
        name, is_folder = os.path.abspath(os.fsdecode(_PATH.value_in(args, kwargs))), _SUBDIR.value_in(args, kwargs)
        data, is_readonly = os.path.join(name, "data.mdb") if is_folder else name, _READONLY.value_in(args, kwargs)

        def opened(file: str, in_place: bool = False) -> Any:
            own_args, own_kwargs = list(args), dict(kwargs)
            _PATH.set_in(own_args, own_kwargs, os.path.dirname(file) if is_folder else file)
            if in_place:
                _READONLY.set_in(own_args, own_kwargs, True)
                _LOCK.set_in(own_args, own_kwargs, False)
            return original(*own_args, **own_kwargs)

        def opened_to_write() -> Any:
            return opened(self._changes.for_opening(data, _CHANGING))

        if is_folder and not is_readonly and _CREATE.value_in(args, kwargs) and not os.path.exists(name):
            os.mkdir(name)
        if not os.path.isdir(os.path.dirname(data)):
            return opened(self._view.missing(data))
        place = self._view.locate(data)
        if is_readonly:
            return opened(place.real, in_place=not place.is_copied and not place.is_through)
        if self._is_large_and_real(data):
            return _LmdbCopiedOnWrite(opened(place.real, in_place=True), opened_to_write)
        return opened_to_write()


def _parsed(database: str, is_uri: bool) -> tuple[str, dict[str, str]]:
    if not is_uri or not database.startswith("file:"):
        return database, {}
    path, _, query = database.removeprefix("file:").partition("?")
    return unquote(path.removeprefix("//localhost").removeprefix("//")), dict(parse_qsl(query))


@cache
def _copying_on_write(factory: type) -> type:
    """A kind of connection that opens the copy in place of the real file when a statement turns out to write."""
    import sqlite3

    def run(cursor: Any, method: Callable[..., Any], *args: Any) -> Any:
        connection = cursor.connection
        if connection.reopen is not None and connection.is_copied():  # another connection has written
            connection.move_to_copy()
        try:
            return method(cursor, *args)
        except sqlite3.OperationalError as error:
            if connection.reopen is None or not connection.may_write or "readonly" not in str(error):
                raise
        connection.move_to_copy()
        return method(cursor, *args)

    class Cursor(sqlite3.Cursor):
        def execute(self, *args: Any) -> Any:
            return run(self, sqlite3.Cursor.execute, *args)

        def executemany(self, sql: str, rows: Any) -> Any:
            return run(self, sqlite3.Cursor.executemany, sql, list(rows))  # they may be needed twice

        def executescript(self, script: str) -> Any:
            return run(self, sqlite3.Cursor.executescript, script)

    class Connection(factory):  # type: ignore[misc]
        reopen: Callable[[], None] | None = None
        setup: tuple[Callable[[], None], ...] = ()  # what a connection forgets when it is opened again

        def __getattribute__(self, name: str) -> Any:
            if name in ("execute", "executemany", "executescript"):
                return getattr(self.cursor(), name)
            found = super().__getattribute__(name)
            return partial(self._set_up, found) if name in _CONNECTION_SETUP else found

        def _set_up(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.setup += (partial(method, *args, **kwargs),)
            self.setup[-1]()

        def cursor(self, factory: type = Cursor) -> Any:
            return super().cursor(factory)

        def move_to_copy(self) -> None:
            kept = {name: getattr(self, name) for name in ("row_factory", "text_factory", "isolation_level")}
            kept |= {**vars(self), "reopen": None}  # opening it again clears these too
            was_in_transaction = self.in_transaction
            assert self.reopen is not None
            self.reopen()
            for name, value in kept.items():
                setattr(self, name, value)
            for step in self.setup:
                step()
            if was_in_transaction:
                self.execute("BEGIN")

    return Connection


class _LmdbCopiedOnWrite:
    """Passes for an `lmdb.Environment`, which cannot be subclassed."""

    def __init__(self, real: Any, open_copy: Callable[[], Any]) -> None:
        self._environment = self._real = real  # the script may still have a transaction on the real one
        self._open_copy = open_copy

    def __getattr__(self, name: str) -> Any:
        is_writing = name in ("open_db", "set_mapsize")
        return getattr(self._copy() if is_writing else self._environment, name)

    def begin(self, db: Any = None, parent: Any = None, write: bool = False, buffers: bool = False) -> Any:
        return (self._copy() if write else self._environment).begin(db, parent, write, buffers)

    def __enter__(self) -> _LmdbCopiedOnWrite:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._environment.close()
        self._real.close()

    def _copy(self) -> Any:
        if self._environment is self._real:
            self._environment = self._open_copy()
        return self._environment
