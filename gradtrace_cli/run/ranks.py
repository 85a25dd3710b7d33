"""Lets the ranks of a torchrun job end together and talk with one voice.

They meet in the job's key-value store and not in a collective, which a rank that is stuck or dead would never join.
"""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Any

import torch

from gradtrace_cli.torch_compat.wrappers import process_group_store

# A rank that waits for ever would keep another stuck in an all-reduce; leaving closes its sockets and frees it.
_SECONDS_TO_LINGER = 5.0
_SECONDS_TO_COLLECT = 60.0


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = 0, 1
        self._store: Any = None

    def notice(self) -> None:
        """Call while the process group lives: the script may destroy it before it ends."""
        if self._store is None and torch.distributed.is_available() and torch.distributed.is_initialized():
            self.rank, self.count = torch.distributed.get_rank(), torch.distributed.get_world_size()
            self._store = process_group_store()

    def gather(self, message: str = "", patient: bool = False) -> dict[int, str]:
        """Every rank's message, or those that came in time."""
        messages = {self.rank: message}
        if self.count > 1:
            deadline = time.monotonic() + (_SECONDS_TO_COLLECT if patient else _SECONDS_TO_LINGER)
            with suppress(RuntimeError):  # the store went with the rank that hosted it
                self._store.set(f"gradtrace/{self.rank}", message)
                while len(messages) < self.count and time.monotonic() < deadline:
                    for rank in set(range(self.count)).difference(messages):
                        if self._store.check([f"gradtrace/{rank}"]):
                            messages[rank] = self._store.get(f"gradtrace/{rank}").decode()
                    time.sleep(0.01)
        return dict(sorted(messages.items()))
