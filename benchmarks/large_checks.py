"""`check --steps 3` on a long graph and on many parameters, as a ratio to plain python on the same three steps.

Whole processes are timed, in CPU time.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.processes import GRADTRACE, run_python
from benchmarks.turns import print_head, print_row, verdict

TARGET = 3
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(3):
    optimizer.zero_grad()
    loss = loss_of(model)
    loss.backward()
    optimizer.step()
"""
# Each turn of the loop makes four nodes, and each layer has two parameters.
LONG_GRAPH = """
model = torch.nn.Linear(16, 16)
def loss_of(cell):
    h = torch.zeros(4, 16)
    for x in torch.randn({count} // 4, 4, 16):
        h = torch.tanh(cell(h) + x)
    return (h - torch.randn(4, 16)).square().mean()
"""
MANY_PARAMETERS = """
model = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range({count} // 2))
def loss_of(layers):
    h = torch.randn(4, 16)
    for layer in layers:
        h = h + torch.tanh(layer(h)) / len(layers)
    return (h - torch.randn(4, 16)).square().mean()
"""
MOSTLY_UNUSED = MANY_PARAMETERS.replace("in layers:", "in layers[::20]:")  # as most experts are, in any one step
WORKLOADS = {
    "nodes": (LONG_GRAPH, 100_000),
    "parameters": (MANY_PARAMETERS, 10_000),
    "parameters, mostly unused": (MOSTLY_UNUSED, 10_000),
}


def source_of(workload, times=1):
    model, count = WORKLOADS[workload]
    return f"import torch\ntorch.manual_seed(0){model.format(count=int(count * times))}{TRAINING}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times", type=float, nargs="+", default=[1], help="factors on each size")
    options = parser.parse_args()
    print_head("Work", "Plain", "`check --steps 3`", "Target", "Memory")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        for workload, (_, count) in WORKLOADS.items():
            for times in options.times:
                script.write_text(source_of(workload, times))
                rounds = [
                    (run_python(script), run_python(*GRADTRACE, "check", script, "--steps", 3, codes=(0, 1)))
                    for _ in range(options.rounds)
                ]
                ratio = statistics.median(ours.cpu_seconds / plain.cpu_seconds for plain, ours in rounds)
                plain, ours = rounds[-1]
                print_row(
                    f"{count * times:,.0f} {workload}",
                    f"{plain.cpu_seconds:.1f} s, {plain.peak / 1e9:.2f} GB",
                    f"**{ratio:.2f}x**",
                    verdict(ratio, TARGET),
                    f"{ours.peak / plain.peak:.2f}x",
                )


if __name__ == "__main__":
    main()
