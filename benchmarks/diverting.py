"""What diverting adds to `check` on a script that reads 10,000 small files, against the same command with --write.

The script first writes a log. Until something is written, a read passes by the diverting almost for free.
"""

import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.processes import GRADTRACE, run_python
from benchmarks.turns import verdict

ROUNDS, TARGET = 13, 1.05
SCRIPT = """\
import pathlib, torch
log = open("log.txt", "w")
files = sorted(path for path in pathlib.Path("data").rglob("*.bin") if path.is_file())
rows = torch.tensor([list(path.read_bytes()) for path in files]).float() / 255
assert len(rows) == 10_000
model = torch.nn.Linear(16, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for batch in rows.split(100):
    optimizer.zero_grad()
    (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for number in range(10_000):
            path = Path("data", str(number % 100), f"{number}.bin")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(16))
        Path("train.py").write_text(SCRIPT)

        def seconds(*options):
            return run_python(*GRADTRACE, "check", "train.py", *options).seconds

        def ratio():
            """In this order, a machine that is slowing down or speeding up favours neither."""
            first, plain, plain_again, last = seconds(), seconds("--write"), seconds("--write"), seconds()
            return (first + last) / (plain + plain_again)

        ratios = [ratio() for _ in range(ROUNDS)]
    low, median, high = statistics.quantiles(ratios)
    print("| what | time | middle half | target |\n|---|--:|--:|--:|")
    print(f"| Diverting, 10,000 files | {median:.3f}x | {low:.2f} to {high:.2f} | {verdict(median, TARGET)} |")


if __name__ == "__main__":
    main()
