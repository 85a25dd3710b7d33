"""Keeps account of which backward calls are in each leaf's `.grad`, and of what each optimizer step used.

A call that is in two steps, or in none, is the symptom of a fault between backward and the step.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace

from gradtrace_cli.model.evidence import OptimizerFacts
from gradtrace_cli.model.trace import Site
from gradtrace_cli.model.updates import GradEvent

_MOST_KEPT = 512  # a run until the first NaN has no limit


@dataclass(eq=False)
class Deposit:
    """What one backward call added to `.grad`."""

    site: Site
    scale: float
    is_watched: bool
    cleared_before: Site | None = None  # a clearing of other leaves that came right before it
    used_by: set[int] = field(default_factory=set)  # optimizers
    was_read: bool = False


@dataclass(eq=False)
class Clip:
    """One call that clips gradients, and whether anything used the result."""

    site: Site
    limit: float
    state: str  # of the gradients that it met: "no parameters", "empty", "used" by a step already, or "fresh"
    scale: float = 1.0  # the factor that they still had
    took_effect: bool = False
    was_added_to: bool = False  # another backward call came after it


@dataclass
class Account:
    """What is in one leaf's `.grad`, and what has been done to it since the last step."""

    norm: float = 0.0
    deposits: list[Deposit] = field(default_factory=list)  # since it was last stepped or cleared
    left_over: float = 0.0  # the norm of what a step had used, and nothing has cleared since
    left_by: LedgerStep | None = None
    scale: float = 1.0  # GradScaler's factor, until that is divided out
    clips: list[Clip] = field(default_factory=list)
    read_at: Site | None = None
    set_by_hand: bool = False
    discarded: list[tuple[Deposit, Site]] = field(default_factory=list)  # cleared since the last step, and where
    needless_unscale: Site | None = None


@dataclass
class LedgerStep:
    """One optimizer step, with what was in each `.grad` that it used."""

    optimizer: OptimizerFacts
    site: Site
    accounts: dict[int, Account]  # as it found them, by key
    calls_before: int = 0


class Ledger:
    """The account of which backward calls are in each `.grad`, and of what each step used."""

    def __init__(self) -> None:
        self.steps: deque[LedgerStep] = deque(maxlen=_MOST_KEPT)
        self.clips: deque[Clip] = deque(maxlen=_MOST_KEPT)
        self.accounts: dict[int, Account] = defaultdict(Account)
        self.calls = 0
        self._last_clear: Site | None = None

    def add(self, event: GradEvent) -> LedgerStep | None:
        if event.optimizer is not None:
            return self._step(event, event.optimizer)
        accounts = [self.accounts[key] for key in event.norms]
        if event.action == "backward":
            self._backward(event, accounts)
        elif event.action == "clear":
            self._clear(event)
        elif event.action == "clip":
            self._clip(event, accounts)
        elif event.action == "unscale":
            self._unscale(event, accounts)
        else:
            self._by_hand(event)
        for key, norm in event.norms.items():
            self.accounts[key].norm = norm
        return None

    def _backward(self, event: GradEvent, accounts: list[Account]) -> None:
        self.calls += 1
        deposit = Deposit(event.site, event.amount, event.is_watched, self._last_clear)
        for account in accounts:
            account.deposits = [*account.deposits[-_MOST_KEPT:], deposit]
            account.scale, account.read_at = event.amount, None
            for clip in account.clips:
                clip.was_added_to = True
            account.clips = []
        self._last_clear = None

    def _clear(self, event: GradEvent) -> None:
        for key, norm in event.norms.items():
            account = self.accounts[key]
            if norm == 0:
                lost = [(deposit, event.site) for deposit in account.deposits if account.norm]
                self.accounts[key] = Account(discarded=[*account.discarded[-_MOST_KEPT:], *lost])
        self._last_clear = event.site

    def _clip(self, event: GradEvent, accounts: list[Account]) -> None:
        fresh = [account for account in accounts if account.deposits or account.set_by_hand]
        if fresh:
            state = "fresh"
        elif any(account.norm for account in accounts):
            state = "used"
        else:
            state = "empty" if accounts else "no parameters"
        clip = Clip(event.site, event.amount, state, max((account.scale for account in fresh), default=1.0))
        self.clips.append(clip)
        for account in fresh:
            account.clips.append(clip)
            _mark_read(account)  # the norm that it returns may decide that the step is skipped

    def _unscale(self, event: GradEvent, accounts: list[Account]) -> None:
        for account in accounts:
            if account.deposits and all(deposit.scale == 1 for deposit in account.deposits) and event.amount != 1:
                account.needless_unscale = event.site
            account.left_over /= account.scale
            account.scale = 1.0
            _mark_read(account)

    def _by_hand(self, event: GradEvent) -> None:
        for key, norm in event.norms.items():
            account = self.accounts[key]
            account.read_at = event.site
            _mark_read(account)
            for clip in account.clips:
                clip.took_effect = True
            if event.action == "read":
                continue
            if event.action == "replaced" or not account.deposits:  # whatever was left over is now the script's choice
                account.left_over, account.left_by = 0.0, None
            account.set_by_hand |= not account.deposits
            if norm * math.sqrt(account.scale) < account.norm:  # it has divided the factor out itself
                account.scale = 1.0

    def _step(self, event: GradEvent, optimizer: OptimizerFacts) -> LedgerStep:
        step = LedgerStep(optimizer, event.site, {key: self.accounts[key] for key in event.norms}, self.calls)
        summary = replace(step, accounts={})  # or each step would keep all the earlier ones alive
        for key, account in step.accounts.items():
            account.norm = event.norms[key]
            for deposit in account.deposits:
                deposit.used_by.add(optimizer.key)
            for clip in account.clips:
                clip.took_effect = True
            self.accounts[key] = Account(account.norm, left_over=account.norm, left_by=summary)
        self.steps.append(step)
        self._last_clear = None
        return step


def _mark_read(account: Account) -> None:
    for deposit in account.deposits:
        deposit.was_read = True
