"""Runs the ranks of `torch.multiprocessing.spawn` as torchrun's are run: each under the same command."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gradtrace_cli.run.children import RunOnArrival, send_to_new_children
from gradtrace_cli.targets import script
from gradtrace_cli.targets.options import Host, SpawnedRank
from gradtrace_cli.torch_compat.patches import Patches

_SECONDS_TO_LINGER = 10.0


class Spawning:
    def __init__(self, host: Host, seed: int | None, finish: Callable[[int], None]) -> None:
        """`finish` gets the exit code, once the ranks have answered. If it returns, the script goes on."""
        self._host, self._seed, self._finish = host, seed, finish
        self._first_folder = os.getcwd()

    def install(self, patches: Patches) -> None:
        for owner in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
            patches.wrap(owner, "start_processes", self._start)

    def _start(
        self,
        original: Callable[..., Any],
        fn: Callable[..., object],
        args: Sequence[object] = (),
        nprocs: int = 1,
        join: bool = True,
        daemon: bool = False,
        start_method: str = "spawn",
        **others: Any,
    ) -> Any:
        if not join or start_method == "fork":  # these are refused if they train
            return original(fn, args, nprocs, join, daemon, start_method, **others)
        with tempfile.TemporaryDirectory() as folder, Patches() as patches:
            if self._seed is not None:
                send_to_new_children(patches, RunOnArrival(script.seed_generators, (self._seed,)))
            rank = partial(_run_rank, self._host.run_as_rank, self._first_folder, Path(folder), fn)
            processes = original(rank, args, nprocs, False, daemon, start_method, **others).processes
            codes = _exit_codes(processes)
            result = Path(folder, "0").read_text(encoding="utf-8") if Path(folder, "0").exists() else ""
        if result or any(codes):
            self._host.write(result)
            self._finish(max(code if code >= 0 else 3 for code in codes))
        return None


def _exit_codes(processes: Sequence[Any]) -> list[int]:
    """The first rank talks. Once it has failed or answered, another may be stuck in a collective."""
    try:
        processes[0].join()
        for process in processes[1:]:
            process.join(_SECONDS_TO_LINGER if processes[0].exitcode else None)
        return [process.exitcode for process in processes if process.exitcode is not None]
    finally:
        for process in processes:
            process.kill()


def _run_rank(
    run: Callable[[SpawnedRank], object], start: str, results: Path, fn: Callable[..., object], rank: int, *args: object
) -> None:
    work = script.working_in(os.getcwd())(partial(fn, rank, *args))
    os.chdir(start)
    run(SpawnedRank(rank, work, results / str(rank)))
