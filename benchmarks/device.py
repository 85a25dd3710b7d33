"""What the commands ask of a device, beside plain python: kernels, waits and peak memory.

These are counts on the simulated devices in tests/simulated_cuda. They say nothing about time on a GPU.
"""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.turns import verdict
from tests.simulated_cuda.build import why_unavailable

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "benchmarks" / "device_cost.py"
STEPS = 4
MOST_WAITS = {"leaves": None, "flow": 20, "paths --from x": 20, "check": 50}
MOST_LATER_WAITS = 10


class Cost(NamedTuple):
    kernels: int
    waits: int
    peak: int


def costs(command, *arguments):
    """The cost of each step of the script, under a command of gradtrace's or, with none, under plain python."""
    program = ["benchmarks.device_command", *command.split(), SCRIPT, "--"] if command else [SCRIPT]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    words = [sys.executable, "-m", "simulated_cuda", *map(str, (*program, *arguments))]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stdout}{done.stderr[-2000:]}")
    lines = [line.split()[1:] for line in done.stderr.splitlines() if line.startswith("counters ")]
    totals = [Cost(*map(int, line)) for line in lines]
    return [Cost(b.kernels - a.kernels, b.waits - a.waits, b.peak) for a, b in itertools.pairwise(totals)]


def print_row(name, cost, plain, most_waits=None):
    kernels = f"{cost.kernels:,} ({cost.kernels / plain.kernels:.1f}×)"
    peak = f"{cost.peak / 1e6:.1f} MB ({cost.peak / plain.peak:.1f}×)"
    target = verdict(cost.waits, most_waits, unit="") if most_waits else ""
    print(f"| {name} | {kernels} | {cost.waits:,} | {target} | {peak} |", flush=True)


def main():
    if (reason := why_unavailable()) is not None:
        print(f"Skipped: {reason}.")
        return
    print("| | kernels | waits | target | peak memory |\n|---|--:|--:|--:|--:|")
    (plain,) = costs("", 1)
    print_row("python", plain, plain)
    for command, most_waits in MOST_WAITS.items():
        print_row(f"`{command}`", costs(command, 1)[0], plain, most_waits)
    # The experiments run at the first call alone. The last one includes the look at the end of the program.
    first, *_, later, _ = costs(f"check --steps {STEPS}", STEPS)
    print_row("`check`, first of several calls", first, plain, MOST_WAITS["check"])
    print_row("`check`, a later call", later, plain, MOST_LATER_WAITS)
    stepping = costs("", STEPS, "sgd")[-2]
    print_row("python, with an SGD step", stepping, stepping)
    later = costs(f"check --steps {STEPS}", STEPS, "sgd")[-2]
    print_row("`check`, a later call with an SGD step", later, stepping, MOST_LATER_WAITS)


if __name__ == "__main__":
    main()
