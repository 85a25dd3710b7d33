"""What `paths` and `flow` cost on GPT-2 small with 1 x 128 tokens, as ratios to a plain forward and backward pass.

A command's time runs from parsing its arguments to printing its table, so it includes the traced forward pass, and
leaves out only importing torch and loading the weights.
"""

import argparse
import contextlib
import functools
import io
import os
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.turns import print_head, print_row, take_turns, verdict

TARGETS = {"paths --from ids --top 10": (2.2, None), "flow": (1.7, 1.2)}  # time and memory
SCRIPT = """\
from benchmarks.accounting import gpt2

model, ids = gpt2()
loss = model(ids, labels=ids, use_cache=False).loss
loss.backward()
"""


@functools.cache
def gpt2():
    from benchmarks.workloads import build

    with_loss, ids = build("gpt2", "cpu")
    return with_loss.model, ids


def run_command(command, source=SCRIPT):
    from tests.in_process import run

    said = io.StringIO()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        script = Path(folder, "train.py")
        script.write_text(source)
        os.environ["XDG_CACHE_HOME"] = folder  # or this script would become the remembered target
        code = run([*shlex.split(command), str(script)])
    if code or "Warning" in said.getvalue():
        sys.exit(f"`gradtrace {command}` failed:\n{said.getvalue()}")
    return said.getvalue()


def prepare(workload, task, device):
    if task == "plain":
        return gpt2()[0], lambda: exec(SCRIPT, {})
    return gpt2()[0], functools.partial(run_command, task)


def print_table(targets, rounds):
    found = take_turns("benchmarks.accounting", "gpt2", ["plain", *targets], rounds)
    base = found.pop("plain")
    print_head(f"Against {base.absolute_cell()}", "Time", "Middle half", "Target", "Peak memory", "Target")
    for command, own in found.items():
        if own.failure:
            sys.exit(f"`gradtrace {command}`: {own.failure}")
        time_target, memory_target = targets[command]
        print_row(
            f"`{command}`",
            f"**{own.time_cell(base)}**",
            own.spread_cell(base),
            verdict(own.ratio(base), time_target) if time_target else "",
            own.memory_cell(base),
            verdict(own.peak / base.peak, memory_target) if memory_target else "",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commands", nargs="*", metavar="COMMAND", help="others to time, such as 'flow --from ids'")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print_table(
        {command: TARGETS.get(command, (None, None)) for command in options.commands or TARGETS}, options.rounds
    )


if __name__ == "__main__":
    main()
