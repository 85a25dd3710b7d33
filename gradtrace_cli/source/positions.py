"""Places in the source: recorded cheaply as they run, and looked up only when a trace is built."""

from __future__ import annotations

import ast
import dis
import linecache
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, TypeVar

import executing
import torch

from gradtrace_cli.model.folders import INSTALLED_FOLDERS, OUR_FOLDER, folder_prefix, is_in_a_package_folder
from gradtrace_cli.model.trace import NOWHERE, Location, Site
from gradtrace_cli.source.abbreviations import abbreviated

# Kinds of code. Among the frames below the user's, the highest kind is shown as the library's line.
OURS, TORCH, LIBRARY, USER, BOUNDARY = range(5)

_STORES = {"STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL", "DELETE_FAST", "STORE_FAST_STORE_FAST"}

T = TypeVar("T")


def run_user_code(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Stack walks end here, so whatever started gradtrace is never taken for the user's code."""
    return function(*args, **kwargs)


_TORCH_FOLDER = folder_prefix(os.path.dirname(torch.__file__))


def shown_path(file: str) -> str:
    """A notebook's cell is a temporary file, which its user knows as In[4]."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell.compile.format_code_name(file) if shell and hasattr(shell.compile, "format_code_name") else None
    return str(cell[1]) if cell else file if file.startswith("<") else os.path.abspath(file)


class Code:
    """A code object, with what is worked out once for it: whose it is, its lines and its assignments."""

    def __init__(self, frame: FrameType, kind: int) -> None:
        self.code: CodeType = frame.f_code
        self.globals = frame.f_globals
        self.kind = kind
        self.loops: list[tuple[int, int]] = []
        self._stores: list[tuple[int, str]] | None = None
        self._locations: dict[int, Location] = {}  # by offset
        self._stored: dict[tuple[int, int], tuple[tuple[int, str], ...]] = {}

    @cached_property
    def function(self) -> str:
        code = self.code
        if code.co_name == "<module>":
            stem = os.path.splitext(os.path.basename(code.co_filename))[0]
            return stem if stem.isidentifier() else "main"
        name: str = getattr(code, "co_qualname", None) or executing.Source.for_filename(
            code.co_filename, self.globals
        ).code_qualname(code)
        return name.replace("<locals>.", "")

    @cached_property
    def names(self) -> frozenset[str]:
        """Of the variables and attributes that it mentions."""
        code = self.code
        return frozenset([*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars])

    def stored_between(self, start: int, end: int) -> tuple[tuple[int, str], ...]:
        """The variables that may have been assigned on the way from one instruction to another, each with the
        offset of its assignment. From -1, the arguments come first, at offset -1."""
        found = self._stored.get((start, end))
        if found is None:
            stores = self._read_stores()
            if start < end:
                passed = [store for store in stores if start <= store[0] < end]
            else:
                around = [loop for loop in self.loops if loop[0] <= end and start <= loop[1]]
                first, last = min((a for a, _ in around), default=end), max((b for _, b in around), default=start)
                passed = [store for store in stores if start < store[0] <= last]
                passed += [store for store in stores if first <= store[0] < end]
            found = self._stored[start, end] = tuple((at, name) for name, at in {n: a for a, n in passed}.items())
        return found

    def _read_stores(self) -> list[tuple[int, str]]:
        if self._stores is None:
            code = self.code
            self._stores = [(-1, name) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
            for instruction in dis.get_instructions(code):
                value = instruction.argval
                if instruction.opname in _STORES:
                    names = value if isinstance(value, tuple) else (value,)
                    self._stores += [(instruction.offset, name) for name in names]
                elif instruction.opname == "STORE_FAST_LOAD_FAST":
                    self._stores.append((instruction.offset, value[0]))
                elif "JUMP" in instruction.opname and isinstance(value, int) and value <= instruction.offset:
                    self.loops.append((value, instruction.offset))
        return self._stores

    def line_at(self, offset: int) -> int:
        for start, end, line in self.code.co_lines():
            if start <= offset < end and line:
                return line
        return self.code.co_firstlineno

    def location_at(self, offset: int) -> Location:
        if offset not in self._locations:
            self._locations[offset] = self.location(self.line_at(offset))
        return self._locations[offset]

    def location(self, line: int) -> Location:
        file = self.code.co_filename
        text = linecache.getline(file, line, self.globals).strip()
        return Location(shown_path(file), line, self.function, text)


class CodePosition:
    """An instruction of the user's, under the chain of user calls that led to it. Equal ones are one object."""

    __slots__ = ("_site", "children", "code", "library", "library_offset", "offset", "outer")

    def __init__(
        self,
        outer: CodePosition | None = None,
        code: Code | None = None,
        offset: int = 0,
        library: Code | None = None,
        library_offset: int = 0,
        site: Site | None = None,
    ) -> None:
        self.outer = outer
        self.code = code
        self.offset = offset
        self.library = library
        self.library_offset = library_offset
        self.children: dict[object, CodePosition] = {}
        self._site = site

    def child(
        self, code: Code | None, offset: int, library: Code | None = None, library_offset: int = 0
    ) -> CodePosition:
        key = (code, offset, library, library_offset)
        where = self.children.get(key)
        if where is None:
            where = self.children[key] = CodePosition(self, code, offset, library, library_offset)
        return where

    def below(self, frames: tuple[Location, ...], library: Location | None = None) -> CodePosition:
        """A position for lines that no Python frame runs: a decorator's, or a model file's original source."""
        key = (frames, library)
        if key not in self.children:
            self.children[key] = CodePosition(self, site=Site(frames + self.site.frames, library))
        return self.children[key]

    @property
    def syntax(self) -> ast.AST | None:
        """The expression being evaluated, if its source can be found."""
        if self.code is None or self.offset < 0:
            return None
        code = self.code
        frame = SimpleNamespace(
            f_code=code.code, f_lasti=self.offset, f_lineno=code.line_at(self.offset), f_globals=code.globals
        )
        try:
            found = executing.Source.executing(frame)  # type: ignore[arg-type]
        except Exception:  # the file may have changed, or never existed
            return None
        if found.node is None and dis.opname[code.code.co_code[self.offset]].startswith("INPLACE_"):
            # On Python 3.10 `total += term` is an instruction of its own, which `executing` does not find.
            statements = [statement for statement in found.statements or () if isinstance(statement, ast.AugAssign)]
            return statements[0] if len(statements) == 1 else None
        return found.node

    @property
    def site(self) -> Site:
        if self._site is None:
            frames = []
            where: CodePosition | None = self
            while where is not None:
                if where.code is not None:
                    frames.append(where.code.location_at(where.offset))
                where = where.outer
            library = self.library.location_at(self.library_offset) if self.library else None
            self._site = Site(tuple(frames), library, self._expression()) if frames or library else NOWHERE
        return self._site

    def _expression(self) -> str | None:
        # A call into a library makes many nodes, and its text would name none of them in particular.
        if self.library is not None and self.library.kind == LIBRARY:
            return None
        syntax = self.syntax
        text = abbreviated(syntax) if isinstance(syntax, ast.expr) else None
        return text if text and "#" not in text else None


class Positions:
    """The table of a run's code and positions. It tells the user's code from libraries, and locates frames."""

    def __init__(self) -> None:
        self.top = CodePosition()
        self.codes: dict[int, Code] = {}  # by id, because hashing a code object is slow
        self._user_paths: tuple[str, ...] = ()
        self._real_path = cache(os.path.realpath)  # it asks the system about every folder on the way

    def adopt(self, path: str) -> None:
        """Count a file or package as the user's although it is installed."""
        self._user_paths += (os.path.realpath(path),)

    def code_of(self, frame: FrameType) -> Code:
        code = self.codes.get(id(frame.f_code))
        if code is None:
            if frame.f_code is run_user_code.__code__:
                kind = BOUNDARY
            elif frame.f_code.co_filename == "<string>" and frame.f_globals.get("__name__") == "__main__":
                kind = USER
            else:
                kind = self.kind_of_file(frame.f_code.co_filename)
            code = self.codes[id(frame.f_code)] = Code(frame, kind)
        return code

    def kind_of_file(self, file: str) -> int:
        if file.startswith("<"):
            return USER if file.startswith(("<ipython", "<stdin", "<python-input")) else OURS
        path = self._real_path(file)
        if path.startswith(OUR_FOLDER):
            return OURS
        if path.startswith(_TORCH_FOLDER) or f"{os.sep}site-packages{os.sep}torch{os.sep}" in path:
            return TORCH
        if path.startswith(self._user_paths):
            return USER
        if is_in_a_package_folder(path):
            return LIBRARY
        return TORCH if path.startswith(INSTALLED_FOLDERS) else USER

    def from_model_file(self, caller: CodePosition, frames: tuple[Location, ...]) -> CodePosition:
        """The position of a stack, innermost first, that a TorchScript file or an export remembers."""
        if frames not in caller.children:
            kinds = [self.kind_of_file(frame.file) for frame in frames]
            below = kinds[: kinds.index(USER)] if USER in kinds else kinds
            library = frames[below.index(max(below))] if below and max(below) > OURS else None
            users = tuple(frame for frame, kind in zip(frames, kinds, strict=True) if kind == USER)
            caller.children[frames] = caller.below(users, library)
        return caller.children[frames]

    def innermost(self, frame: FrameType | None) -> tuple[FrameType | None, Code | None, Code | None, int]:
        """The nearest user frame and its code, and the library code and instruction to show beside it."""
        codes = self.codes
        library, library_offset, library_kind = None, 0, OURS
        while frame is not None:
            code = codes.get(id(frame.f_code)) or self.code_of(frame)
            kind = code.kind
            if kind > library_kind:
                if kind == USER:
                    return frame, code, library, library_offset
                if kind == BOUNDARY:
                    break
                library, library_offset, library_kind = code, frame.f_lasti, kind
            frame = frame.f_back
        return None, None, library, library_offset

    def user_frames(self, frame: FrameType | None) -> list[FrameType]:
        """Innermost first."""
        frames = []
        while (frame := self.innermost(frame)[0]) is not None:
            frames.append(frame)
            frame = frame.f_back
        return frames

    def locate(self, frame: FrameType | None) -> CodePosition:
        user, code, library, library_offset = self.innermost(frame)
        where = self.top
        for outer in reversed(self.user_frames(user.f_back) if user else []):
            where = where.child(self.code_of(outer), outer.f_lasti)
        return where.child(code, user.f_lasti if user else 0, library, library_offset)

    def source_lines(self, pattern: str) -> Iterator[Location]:
        """The lines of the user's files that match, comments aside."""
        for file in dict.fromkeys(code.code.co_filename for code in list(self.codes.values()) if code.kind == USER):
            for line, text in enumerate(linecache.getlines(file), 1):
                if re.search(pattern, text.partition("#")[0]):
                    yield Location(shown_path(file), line, "", text.strip())
