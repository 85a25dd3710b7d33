"""Compares tasks that take turns, each in a process of its own, since some patch torch for good.

A round runs every task once, on one thread. A task's figure is the median over the rounds of its ratio to the first
task in the same round, which cancels most of what else the machine is doing. On a CPU the clock is CPU time.
"""

import importlib
import json
import os
import resource
import select
import statistics
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, field


@dataclass
class Measured:
    seconds: list[float] = field(default_factory=list)  # by round
    peak: int = 0  # bytes, once the task has run for the first time
    failure: str | None = None

    def ratios(self, plain):
        return [own / base for own, base in zip(self.seconds, plain.seconds, strict=True)]

    def ratio(self, plain):
        return statistics.median(self.ratios(plain))

    def time_cell(self, plain):
        return self.failure or f"{self.ratio(plain):.2f}x"

    def spread_cell(self, plain):
        """The middle half of the rounds."""
        low, _, high = statistics.quantiles(self.ratios(plain), method="inclusive")
        return f"{low:.2f} to {high:.2f}"

    def memory_cell(self, plain):
        return self.failure or f"{self.peak / plain.peak:.2f}x"

    def absolute_cell(self):
        return f"{statistics.median(self.seconds):.2f} s, {self.peak / 1e9:.2f} GB"


def verdict(found, target, unit="x"):
    return f"{target:g}{unit}, {'met' if found <= target else 'missed'}"


def print_head(*columns):
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def take_turns(module, workload, tasks, rounds, device="cpu", seconds=60):
    """`module.prepare(workload, task, device)` gives a model and a function, which is timed after `zero_grad`."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    workers = {}
    for task in tasks:
        command = [sys.executable, "-m", "benchmarks.turns", module, workload, task, device]
        workers[task] = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    results = {task: Measured() for task in tasks}
    try:
        for task, worker in workers.items():
            if not worker.stdout.readline():
                sys.exit(f"{task} could not be set up on {workload}.")
        for number in range(1 + rounds):  # the first warms up
            for task, worker in workers.items():
                if results[task].failure is None:
                    _take_turn(worker, results[task], seconds, is_first=not number)
    finally:
        for worker in workers.values():
            worker.kill()
            worker.wait()
    return results


def _take_turn(worker, result, seconds, is_first):
    print(file=worker.stdin, flush=True)
    in_time = select.select([worker.stdout], [], [], seconds)[0]
    answer = json.loads(worker.stdout.readline() or '"crashed"') if in_time else f"over {seconds} s"
    if isinstance(answer, str):
        result.failure = answer
        worker.kill()
    elif is_first:
        result.peak = answer[1]
    else:
        result.seconds.append(answer[0])


def serve(module, workload, task, device):
    """Does the task once for each line that it reads, and answers with a line of JSON."""
    on_cpu = device == "cpu"
    if on_cpu:  # CUDA reserves far more addresses than it uses
        resource.setrlimit(resource.RLIMIT_AS, (10 << 30,) * 2)
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    import torch

    model, perform = importlib.import_module(module).prepare(workload, task, device)
    clock = time.process_time if on_cpu else time.perf_counter
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        model.zero_grad()
        began = clock()
        try:
            perform()
            if not on_cpu:
                torch.cuda.synchronize()
            resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
            answer = [clock() - began, resident if on_cpu else torch.cuda.max_memory_allocated()]
        except Exception as error:
            answer = type(error).__name__
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
