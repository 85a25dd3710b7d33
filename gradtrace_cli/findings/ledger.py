"""Keeps account of what is in each leaf's `.grad`, and of what each optimizer step used."""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass

from gradtrace_cli.model.evidence import GradEvent, OptimizerFacts
from gradtrace_cli.model.trace import Site

_MOST_KEPT = 512  # steps; a run until the first NaN has no limit


@dataclass
class Step:
    optimizer: OptimizerFacts
    site: Site
    norms: dict[int, float]  # of the gradients that it used, by key
    set_by_hand: set[int]  # the leaves whose gradient the script itself put there
    wiped_at: dict[int, Site]  # those whose gradient from backward was cleared before the step


@dataclass
class _Account:
    norm: float = 0.0
    from_backward: bool = False
    set_by_hand: bool = False
    wiped_at: Site | None = None
    wipes: int = 0  # since the last step


class Ledger:
    def __init__(self) -> None:
        self.steps: deque[Step] = deque(maxlen=_MOST_KEPT)
        self._accounts: dict[int, _Account] = defaultdict(_Account)

    def wipes_of(self, key: int) -> int:
        """How often a gradient from backward was cleared unused, since the leaf's last step."""
        return self._accounts[key].wipes

    def add(self, event: GradEvent) -> Step | None:
        if event.optimizer is not None:
            return self._step(event, event.optimizer)
        for key, norm in event.norms.items():
            account = self._accounts[key]
            account.norm = norm
            if norm == 0 and event.action != "backward":
                if account.from_backward:
                    account.wiped_at = event.site
                    account.wipes += 1
                account.from_backward = account.set_by_hand = False
            elif event.action == "backward":
                account.from_backward = norm != 0
            else:
                account.set_by_hand |= not account.from_backward
        return None

    def _step(self, event: GradEvent, optimizer: OptimizerFacts) -> Step:
        accounts = {key: self._accounts[key] for key in event.norms}
        by_hand = {key for key, account in accounts.items() if account.set_by_hand}
        wiped = {key: account.wiped_at for key, account in accounts.items() if account.wiped_at and not account.norm}
        self._accounts.update({key: _Account(account.norm) for key, account in accounts.items()})
        self.steps.append(Step(optimizer, event.site, event.norms, by_hand, wiped))
        return self.steps[-1]
