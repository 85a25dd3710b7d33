"""What a step costs after `check`'s close look, as a ratio to the same step under `python` and under `watch`."""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.turns import print_head, print_row

WORKLOADS = {"Four blocks of width 128, 16 x 64": 40, "MLP, first 500 steps": 400}  # with the steps that are timed
LAUNCHERS = {"plain": [], "watch": ["-m", "gradtrace_cli", "watch"], "check": ["-m", "gradtrace_cli", "check"]}
SCRIPT = """
import statistics, sys, time, torch
sys.path.insert(0, {root!r})
from benchmarks.watch import build
torch.set_num_threads(1)
model, loss_of = build({workload!r})
optimizer, seconds = torch.optim.AdamW(model.parameters(), 1e-4), []
for step in range(40 + {steps}):
    began = time.process_time()
    optimizer.zero_grad()
    loss_of().backward()
    optimizer.step()
    seconds.append(time.process_time() - began)
print("seconds", statistics.mean(seconds[40:]), file=sys.stderr)
"""


def seconds_for_a_step(script, launcher):
    done = subprocess.run([sys.executable, *launcher, script.name], cwd=script.parent, capture_output=True, text=True)
    return next(float(line.split()[1]) for line in done.stderr.splitlines() if line.startswith("seconds "))


def main():
    print_head("Workload", "Plain step", "watch", "check")
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "train.py")
        for workload, steps in WORKLOADS.items():
            script.write_text(SCRIPT.format(root=str(Path(__file__).parents[1]), workload=workload, steps=steps))
            plain, *others = (seconds_for_a_step(script, launcher) for launcher in LAUNCHERS.values())
            print_row(workload, f"{1000 * plain:.2f} ms", *(f"{seconds / plain:.2f}" for seconds in others))


if __name__ == "__main__":
    main()
