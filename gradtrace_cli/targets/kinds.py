"""Tells what a target is from its content, without importing torch or unpickling anything."""

from __future__ import annotations

import ast
import importlib.util
import os
import pickletools
import re
import zipfile
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.model.formats.header import looks_like_trace
from gradtrace_cli.targets.options import Invocation

_LEGACY_SAVE = bytes.fromhex("80028a0a6cfc9c46")
_BINARY_SUFFIXES = (".pt", ".pth", ".pt2", ".ckpt", ".bin", ".ts", ".safetensors", ".onnx", ".npy", ".npz")
_FILE_SUFFIXES = (".py", ".ipynb", ".gtrace", *_BINARY_SUFFIXES)
_OBJECT = re.compile(r"(?P<where>.+?):(?P<name>[^\W\d][\w.]*)\s*(?P<call>\(.*)?", re.DOTALL)


class TargetKind(Enum):
    """What sort of thing a target is."""

    SCRIPT = auto()  # a file of Python, or a notebook
    MODULE = auto()
    OBJECT = auto()  # a class, instance or factory
    TORCHSCRIPT = auto()
    EXPORT = auto()
    PICKLED = auto()
    TRACE = auto()


@dataclass
class Target:
    """What the user named, once its kind is known. An object comes with the arguments that it is called with."""

    kind: TargetKind
    where: str  # a path, or the name of a module
    name: str = ""
    called: bool = False
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)


def identify(invocation: Invocation, unpickle: bool = False) -> Target:
    text = invocation.target
    if invocation.is_module:
        return Target(TargetKind.MODULE, text)
    match = None if os.path.lexists(text) else _OBJECT.fullmatch(text)
    if match is None:
        return Target(_kind_of_file(Path(text), unpickle), text)
    if match["where"].endswith(".py") or is_notebook(match["where"]) or os.sep in match["where"]:
        _check_is_file(Path(match["where"]))
    elif match["where"].endswith(_BINARY_SUFFIXES) and os.path.isfile(match["where"]):
        raise GradtraceError(f"{match['where']} is not Python source, so it has no classes to name. Give it alone.")
    target = Target(TargetKind.OBJECT, match["where"], match["name"], bool(match["call"]))
    if match["call"]:
        try:
            call = ast.parse(f"f{match['call']}", mode="eval").body
            if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
                raise ValueError("not one call")
            target.args = [ast.literal_eval(argument) for argument in call.args]
            target.kwargs = {keyword.arg or "": ast.literal_eval(keyword.value) for keyword in call.keywords}
        except (SyntaxError, ValueError, TypeError, RecursionError) as error:
            raise GradtraceError(
                f"The arguments in '{text}' must be literals, as in Net(64, act='relu'). "
                "For anything else, write a function that builds the model, and name that."
            ) from error
    return target


def is_notebook(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".ipynb"


def _check_is_file(path: Path) -> None:
    if os.path.isdir(path):
        raise GradtraceError(f"{path} is a folder. Name a script or model file in it, or run a package with -m.")
    if not os.path.exists(path):
        dotted = re.fullmatch(r"\w+(\.\w+)+", str(path)) and path.suffix not in _FILE_SUFFIXES
        hint = f"To run a module, use -m {path}." if dotted else f"Check the path; this folder is {Path.cwd()}."
        raise GradtraceError(f"There is no file {path}. {hint}")
    if is_notebook(path) and not all(map(importlib.util.find_spec, ("IPython", "nbformat"))):
        raise GradtraceError(f"{path} is a notebook, and running one takes `pip install ipython nbformat`.")


def _kind_of_file(path: Path, unpickle: bool) -> TargetKind:
    _check_is_file(path)
    try:
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise GradtraceError(f"Cannot read {path}: {error.strerror}.") from error
    if not head:
        raise GradtraceError(f"{path} is empty. Save or copy it again.")
    if looks_like_trace(head) or path.suffix == ".gtrace":
        return TargetKind.TRACE
    if head.startswith((b"PK\3\4", b"PK\5\6")):
        return _kind_of_archive(path, unpickle)
    if head.startswith(_LEGACY_SAVE):
        holds_module = b"torch.nn.modules" in head or b"__main__" in head
        return _kind_of_pickle(path, holds_module, unpickle)
    if head[8:9] == b"{" and b"\0" in head[:8]:  # safetensors: a length of eight bytes, then JSON
        raise _only_weights(path)
    if is_notebook(path):
        return TargetKind.SCRIPT
    if b"\0" in head or path.suffix in _BINARY_SUFFIXES:
        lfs = " It is a Git LFS pointer: run `git lfs pull`." if head.startswith(b"version https://git-lfs") else ""
        raise GradtraceError(f"{path} is not a Python script, TorchScript file, torch.export file or trace.{lfs}")
    return TargetKind.SCRIPT


def _kind_of_archive(path: Path, unpickle: bool) -> TargetKind:
    try:
        with zipfile.ZipFile(path) as archive:
            entries = {name.partition("/")[2] or name: name for name in archive.namelist()}
            if "archive_format" in entries or "serialized_exported_program.json" in entries:
                return TargetKind.EXPORT
            if "constants.pkl" in entries:
                return TargetKind.TORCHSCRIPT
            if "data.pkl" not in entries:
                raise GradtraceError(f"{path} is a zip archive, but not one that PyTorch saved.")
            words = {word for _, word, _ in pickletools.genops(archive.read(entries["data.pkl"])) if type(word) is str}
    except (zipfile.BadZipFile, ValueError, EOFError, OSError) as error:
        raise GradtraceError(f"{path} is truncated or damaged ({error}). Save or copy it again.") from error
    return _kind_of_pickle(path, {"_modules", "_parameters"} <= words, unpickle)


def _kind_of_pickle(path: Path, holds_module: bool, unpickle: bool) -> TargetKind:
    if not holds_module:
        raise _only_weights(path)
    if not unpickle:
        raise GradtraceError(
            f"{path} is a pickled module, and unpickling runs whatever code is in it. If you trust it, add "
            "--unpickle. Or name the class and its weights: model.py:Net --weights state.pt."
        )
    return TargetKind.PICKLED


def _only_weights(path: Path) -> GradtraceError:
    return GradtraceError(
        f"{path} holds only weights (a state dict). Name the model too: model.py:Net --weights {path}"
    )
