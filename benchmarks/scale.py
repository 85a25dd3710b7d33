"""What each further node costs: `gradtrace leaves` on the RNN sample, beside plain python on the same script.

Whole processes are timed, in CPU time. The figures leave out what a run with a graph of a few nodes also costs.
"""

import argparse

from benchmarks.processes import GRADTRACE, SAMPLES, run_python
from benchmarks.turns import print_head, print_row, verdict

NODES_PER_STEP = 6
FLOORS, KILOBYTES = 1.5, 1  # the targets
SCRIPT = SAMPLES / "rnn.py"
FLOOR = """\
import gc, os, runpy, sys, torch
from benchmarks.floor import backward_measured, forward_seen
gc.disable()
model, sequence = runpy.run_path(sys.argv[1])["RNN"](), torch.randn(int(sys.argv[2]), 4, 4)
with forward_seen():
    loss = torch.nn.functional.mse_loss(model(sequence), sequence[0, :, :1])
nodes = backward_measured(loss, keep_graph=False)
os._exit(0)
"""


def measure(nodes):
    length = max(1, nodes // NODES_PER_STEP)
    return {
        "plain": run_python(SCRIPT, "--length", length),
        "gradtrace": run_python(*GRADTRACE, "leaves", SCRIPT, "--", "--length", length),
        "floor": run_python("-c", FLOOR, SCRIPT, length),
    }


def for_each_node(large, small, nodes):
    """By tool, microseconds and kilobytes."""
    return {
        tool: ((run.cpu_seconds - small[tool].cpu_seconds) * 1e6 / nodes, (run.peak - small[tool].peak) / 1e3 / nodes)
        for tool, run in large.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, nargs="+", default=[300_000])
    sizes = parser.parse_args().nodes
    run_python(*GRADTRACE, "leaves", SCRIPT)  # warms the file cache
    small = measure(0)
    print_head("Each further node, at", "Plain", "Extra time", "Target", "Floor", "Extra memory", "Target", "Floor")
    for nodes in sizes:
        costs = for_each_node(measure(nodes), small, nodes)
        plain_time, plain_memory = costs.pop("plain")
        (time, memory), (floor_time, floor_memory) = ((t - plain_time, m - plain_memory) for t, m in costs.values())
        print_row(
            f"{nodes:,} nodes",
            f"{plain_time:.0f} µs, {plain_memory:.2f} kB",
            f"**{time:.0f} µs, {time / floor_time:.2f}x the floor**",
            verdict(time / floor_time, FLOORS),
            f"{floor_time:.0f} µs",
            f"**{memory:.2f} kB**",
            verdict(memory, KILOBYTES, " kB"),
            f"{floor_memory:.2f} kB",
        )


if __name__ == "__main__":
    main()
