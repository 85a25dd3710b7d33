"""What a picture costs, beside torchviz: `python -m benchmarks.pictures`.

Each case runs in a process of its own under a memory cap. "Adds" is the time to draw once the gradients are recorded
(for torchviz, once the forward pass is done), including the layout, over the time that `import torch` took in that
same process.
"""

import argparse
import json
import os
import re
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLES = Path(__file__).resolve().parent.parent / "sample_models"
MODELS = {
    "GPT-2": ["gpt2.py"],
    "ResNet-50": ["resnet50.py"],
    "RNN, 10,000 nodes": ["rnn.py", "--length", "1700"],
}
TOOLS = ("gradtrace .svg", "gradtrace .html", "torchviz .svg")
BUDGET = 2.0  # times `import torch`


def draw_with_gradtrace(script: list[str], path: Path) -> float:
    from gradtrace_cli.report import pictures
    from tests.in_process import run

    draw, began = pictures.draw, []

    def timed_draw(subject, *arguments):
        subject.measure(all_cosines=True)
        began.append(time.perf_counter())
        return draw(subject, *arguments)

    pictures.draw = timed_draw
    if run(["render", script[0], "-o", str(path), "--", *script[1:]]):
        raise SystemExit("gradtrace failed")
    return time.perf_counter() - began[0]


def draw_with_torchviz(script: list[str], path: Path) -> float:
    """Laid out by the same Graphviz as gradtrace's pictures, so that none need be installed."""
    import pygraphviz
    import torch
    import torchviz

    torch.Tensor.backward = lambda *_: None
    sys.argv = script
    sys.setrecursionlimit(1_000_000)  # torchviz recurses over the graph
    scope = runpy.run_path(script[0], run_name="__main__")
    began = time.perf_counter()
    source = torchviz.make_dot(scope["loss"], dict(scope["model"].named_parameters()))
    source.graph_attr.pop("size", None)  # else the drawing is shrunk to fit, and its true size is lost
    pygraphviz.AGraph(string=source.source).draw(str(path), prog="dot")
    return time.perf_counter() - began


def measure_here(model: str, tool: str, gigabytes: float) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (int(gigabytes * 2**30),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    began = time.perf_counter()
    import torch  # noqa: F401

    importing = time.perf_counter() - began
    name, suffix = tool.split()
    path, script = Path(f"graph{suffix}"), [str(SAMPLES / MODELS[model][0]), *MODELS[model][1:]]
    seconds = (draw_with_gradtrace if name == "gradtrace" else draw_with_torchviz)(script, path)
    found = {"seconds": seconds, "ratio": seconds / importing, "bytes": path.stat().st_size}
    if suffix == ".svg":
        text = path.read_text(encoding="utf-8")
        found["boxes"] = text.count('class="node"')
        found["points"] = " × ".join(re.search(r'width="(\d+)pt" height="(\d+)pt"', text).groups())
    Path("result.json").write_text(json.dumps(found))


def measure(model: str, tool: str, gigabytes: float, seconds: float) -> dict | str:
    """The figures, or why there are none."""
    command = [sys.executable, __file__, "--case", model, tool, "--gigabytes", str(gigabytes)]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True,
            start_new_session=True,
        ) as child:  # fmt: skip
            try:
                errors = child.communicate(timeout=seconds)[1]
            except subprocess.TimeoutExpired:
                return f"no picture in {seconds:g} s"
            finally:
                if child.poll() is None:
                    os.killpg(child.pid, signal.SIGKILL)
        if child.returncode:
            return f"failed under {gigabytes:g} GB: {(errors.strip().splitlines() or [child.returncode])[-1]}"
        return json.loads(Path(folder, "result.json").read_text())


def main(arguments: list[str] | None = None) -> int:
    """Gives 1 if gradtrace failed or went over its budget."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="the cap on each process's address space")
    parser.add_argument("--seconds", type=float, default=90, help="the limit for each case")
    parser.add_argument("--only", default="", help="only the models whose name has this in it")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.case:
        measure_here(*options.case, options.gigabytes)
        return 0
    missed = False
    print("| Model | Tool | Adds | × `import torch` | Boxes | Points | File |\n|---|---|---|---|---|---|---|")
    for model in (model for model in MODELS if options.only.lower() in model.lower()):
        for tool in TOOLS:
            found = measure(model, tool, options.gigabytes, options.seconds)
            if isinstance(found, str):
                cells = [found, "", "", "", ""]
            else:
                cells = [f"{found['seconds']:.2f} s", f"{found['ratio']:.2f}", found.get("boxes", "")]
                cells += [found.get("points", ""), f"{found['bytes'] / 1e6:.2f} MB"]
            missed |= tool.startswith("gradtrace") and (isinstance(found, str) or found["ratio"] > BUDGET)
            print("|", " | ".join(map(str, [model, tool, *cells])), "|", flush=True)
    print(f"\ngradtrace {'missed' if missed else 'kept'} its budget of {BUDGET:g} × `import torch`.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
