"""What a torch.export file and its graph hold."""

from __future__ import annotations

import io
import re
import zipfile
from pathlib import Path

from torch import fx

from gradtrace_cli.model.trace import Location

_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)\n?((?!\s*File ").*)')
_CUDA_IN_JSON = re.compile(rb'\{"type": ?"cuda"(, ?"index": ?\w+)?\}')


def is_exported(module: fx.GraphModule) -> bool:
    return any("val" in node.meta for node in module.graph.nodes)


def is_described(node: fx.Node) -> bool:
    return node.op == "call_function" and bool(node.meta.get("nn_module_stack"))


def runs_block(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", "") in ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def stack_of(node: fx.Node) -> tuple[Location, ...]:
    """Innermost first."""
    stack = _FRAME.findall(node.meta.get("stack_trace") or "")
    return tuple(Location(file, int(line), name, text.strip()) for file, line, name, text in reversed(stack))


def modules_around(node: fx.Node) -> dict[str, tuple[str, str]]:
    """The path and class of each, outermost first, under a key that differs from call to call."""
    stack = node.meta["nn_module_stack"].items()
    return {key: (path, getattr(kind, "__name__", str(kind)).rsplit(".", 1)[-1]) for key, (path, kind) in stack if path}


def with_cpu_for_cuda(path: str) -> io.BytesIO:
    """torch.export.load has no map_location."""
    with zipfile.ZipFile(path) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if name.endswith(".json")}
        if not any(map(_CUDA_IN_JSON.search, texts.values())):
            return io.BytesIO(Path(path).read_bytes())  # given a path, torch insists on the suffix .pt2
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as rewritten:
            for name in archive.namelist():
                content = _CUDA_IN_JSON.sub(b'{"type": "cpu", "index": null}', texts[name]) if name in texts else None
                rewritten.writestr(name, archive.read(name) if content is None else content)
    copy.seek(0)
    return copy
