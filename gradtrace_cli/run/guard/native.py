"""The library functions that open a path in native code. Each is given the path that stands for the script's."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from enum import Enum, auto
from functools import partial
from pathlib import Path
from stat import S_ISDIR
from typing import Any, NamedTuple

from gradtrace_cli.run.guard.arguments import Argument
from gradtrace_cli.run.guard.changes import Changes
from gradtrace_cli.run.guard.imports import replace_when_imported
from gradtrace_cli.run.guard.view import View


class Use(Enum):
    """What a function does with its path."""

    READ = auto()  # a file or a folder
    REPLACE = auto()
    UPDATE = auto()  # changes part of a file, which is made if it is missing
    FILL = auto()  # makes files in a folder


class PathArgument(NamedTuple):
    """An argument of a native function that is a path. Another argument, the `mode`, may decide its use."""

    path: Argument
    use: Use
    mode: Argument | None = None
    by_mode: Mapping[object, Use] = {}


def reads(position: int | None, keyword: str = "") -> PathArgument:
    return PathArgument(Argument(position, keyword), Use.READ)


def replaces(position: int | None, keyword: str = "") -> PathArgument:
    return PathArgument(Argument(position, keyword), Use.REPLACE)


def updates(position: int, keyword: str = "") -> PathArgument:
    return PathArgument(Argument(position, keyword), Use.UPDATE)


def fills(position: int, keyword: str = "") -> PathArgument:
    return PathArgument(Argument(position, keyword), Use.FILL)


def opens(position: int, keyword: str) -> PathArgument:
    """With a mode after the path, as `open` has."""
    by_mode: dict[object, Use] = dict.fromkeys(("r", "rb"), Use.READ) | dict.fromkeys(("w", "wb"), Use.REPLACE)
    return PathArgument(Argument(position, keyword), Use.UPDATE, Argument(position + 1, "mode", "r"), by_mode)


_MAPS = PathArgument(Argument(0, "filename"), Use.READ, Argument(1, "shared"), {True: Use.UPDATE})

# By module, and by the name in it. A library that opens its files through Python needs no entry.
FUNCTIONS: dict[str, dict[str, list[PathArgument]]] = {
    "_gdbm": {"open": [opens(0, "filename")]},
    "_winapi": {"CopyFile2": [reads(0), replaces(1)]},
    "cv2": {
        **{name: [reads(0, "filename")] for name in ("imread", "imreadmulti", "VideoCapture")},
        **{name: [replaces(0, "filename")] for name in ("imwrite", "imwritemulti", "VideoWriter")},
    },
    "h5py": {"File.__init__": [opens(1, "name")]},
    "huggingface_hub.file_download": {"xet_get": [replaces(None, "incomplete_path")]},
    "PIL._imagingft": {"getfont": [reads(0, "filename")]},
    "pyarrow": {
        "OSFile": [opens(0, "path")],
        "memory_map": [opens(0, "path")],
        "create_memory_map": [replaces(0, "path")],
        "input_stream": [reads(0, "source")],
        "output_stream": [replaces(0, "source")],
        **{f"ipc.RecordBatch{kind}Reader.__init__": [reads(1, "source")] for kind in ("File", "Stream")},
        **{f"ipc.RecordBatch{kind}Writer.__init__": [replaces(1, "sink")] for kind in ("File", "Stream")},
    },
    "pyarrow.csv": {
        **{name: [reads(0, "input_file")] for name in ("read_csv", "open_csv")},
        "write_csv": [replaces(1, "output_file")],
        "CSVWriter": [replaces(0, "sink")],
    },
    "pyarrow.dataset": {"dataset": [reads(0, "source")], "write_dataset": [fills(1, "base_dir")]},
    "pyarrow.feather": {"read_table": [reads(0, "source")], "write_feather": [replaces(1, "dest")]},
    "pyarrow.json": {"read_json": [reads(0, "input_file")]},
    "pyarrow.parquet": {
        "ParquetDataset.__init__": [reads(1, "path_or_paths")],
        "ParquetFile.__init__": [reads(1, "source")],
        "ParquetWriter.__init__": [replaces(1, "where")],
        "write_to_dataset": [fills(1, "root_path")],
    },
    "safetensors": {"safe_open": [reads(0, "filename")], "serialize_file": [replaces(1, "filename")]},
    "sentencepiece": {"SentencePieceProcessor.LoadFromFile": [reads(1, "arg")]},
    "soundfile": {"SoundFile.__init__": [opens(1, "file")]},
    # It writes through TensorFlow where that is installed.
    "tensorboard.summary.writer.event_file_writer": {"EventFileWriter.__init__": [fills(1, "logdir")]},
    "tokenizers": {
        "Tokenizer.from_file": [reads(0, "path")],
        "Tokenizer.save": [replaces(1, "path")],
        "Tokenizer.train": [reads(1, "files")],
        "models.Model.save": [fills(1, "folder")],
        **{f"models.BPE.{name}": [reads(0, "vocab"), reads(1, "merges")] for name in ("from_file", "read_file")},
        **{f"models.WordPiece.{name}": [reads(0, "vocab")] for name in ("from_file", "read_file")},
    },
    "torch": {
        "_C.PyTorchFileReader.__init__": [reads(1)],
        "_C.PyTorchFileWriter.__init__": [replaces(1)],
        "_C.import_ir_module": [reads(1)],
        "_C.ScriptFunction.save": [replaces(1, "filename")],
        "_C.ScriptModule.save": [replaces(1, "filename")],
        "_C.ScriptModule._save_for_mobile": [replaces(1, "filename")],
        "_C._autograd._ProfilerResult.save": [replaces(1)],
        "_C._distributed_c10d.FileStore.__init__": [updates(1, "file_name")],
        "UntypedStorage.from_file": [_MAPS],
        "from_file": [_MAPS],
    },
    "torchvision.io.image": {
        "read_file": [reads(0, "path")],
        "write_file": [replaces(0, "filename")],
    },
}


class NativeCalls:
    """Hands the functions of FUNCTIONS their paths."""

    def __init__(self, view: View, changes: Changes) -> None:
        self._view, self._changes = view, changes

    def install(self) -> None:
        replace_when_imported(
            {
                module: {name: partial(self._call, paths) for name, paths in functions.items()}
                for module, functions in FUNCTIONS.items()
            }
        )

    def _call(self, paths: list[PathArgument], original: Callable[..., Any], /, *given: Any, **kwargs: Any) -> Any:
        args = list(given)
        is_remote = getattr(kwargs.get("filesystem"), "type_name", "local") != "local"  # pyarrow's
        for argument in () if is_remote else paths:
            use = argument.use
            if argument.mode is not None:
                use = argument.by_mode.get(argument.mode.value_in(args, kwargs), use)
            value = argument.path.value_in(args, kwargs)
            if (diverted := self._diverted(value, use)) is not value:
                argument.path.set_in(args, kwargs, diverted)
        return original(*args, **kwargs)

    def _diverted(self, value: Any, use: Use) -> Any:
        """What is no path, such as an open file or a URL, stays as it is."""
        if isinstance(value, list):
            return [self._diverted(item, use) for item in value]
        if not isinstance(value, (str, os.PathLike)):
            return value
        name = os.fsdecode(value).removeprefix("file://")
        if not name or "://" in name:
            return value
        try:
            path = self.path_for(name, use)
        except (FileNotFoundError, NotADirectoryError):
            path = self._view.missing(name)  # the library then fails in its own way
        if path == name:
            return value
        return Path(path) if isinstance(value, Path) else path

    def path_for(self, name: str, use: Use) -> str:
        if use is Use.FILL:
            return self._changes.for_filling(name)
        if use is not Use.READ:
            return self._changes.for_opening(name, os.O_RDWR | os.O_CREAT | (os.O_TRUNC if use is Use.REPLACE else 0))
        if self._view.is_unchanged:
            return name
        place = self._view.locate(name)
        if S_ISDIR(place.mode) and not self._view.folder(name).is_through:
            return name if self._view.folder(name).is_untouched else self._linked_tree(name)
        return name if place.is_plain else place.real

    def _linked_tree(self, name: str) -> str:
        """No one folder has both the real files and those that the script wrote, so one is made, of links."""
        tree = tempfile.mkdtemp()
        for folder, _, files in os.walk(name, followlinks=True):
            mirror = os.path.join(tree, os.path.relpath(folder, name))
            os.makedirs(mirror, exist_ok=True)
            for file in files:
                os.symlink(self._view.locate(os.path.join(folder, file)).real, os.path.join(mirror, file))
        return tree
