"""Decides which runs a comparison needs, and comes to its verdict.

Two runs are enough if the bits agree. A third, with jittered weights, gives the floors. A difference that rounding
could still explain, as through a flipped ReLU, is then tested in higher precision, and one in compiled code
is narrowed down.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gradtrace_cli.comparing.judging.at_start import parting_at_start
from gradtrace_cli.comparing.judging.checks import Trial
from gradtrace_cli.comparing.judging.floors import MARGIN, Floors
from gradtrace_cli.comparing.judging.kinks import has_jumps, has_kinks
from gradtrace_cli.comparing.judging.locating import parting_of
from gradtrace_cli.comparing.judging.partings import Parting
from gradtrace_cli.comparing.judging.results import FLOAT32_EPSILON
from gradtrace_cli.comparing.orders import Jitter, Order, Side
from gradtrace_cli.comparing.records import Link, Part
from gradtrace_cli.comparing.runs import Run, Runs
from gradtrace_cli.model.errors import GradtraceError
from gradtrace_cli.queries.diff import NotCompared, Verdict

_BEYOND_DOUBT = 300.0  # floors. Only a kink, or rounding that no weight has a part in, can look larger than this.
_BLUNT = 0.01  # if a change of this size could be missed, the sides are also compared in higher precision
_KINK_JITTER = 16  # epsilons. One way or the other, that moves across every kink that rounding could.
_UNDECIDED = {
    "dropout": "A and B make their dropout masks in different ways, and B could not be given A's.",
    "draws": "A and B draw their random numbers in different ways, and B could not be given A's.",
    "pairing": "some weights could not be paired, and the runs first differ where those are used. "
    "Pair them with --map A=B.",
}


@dataclass
class Conclusion:
    """A verdict, with the trial that it rests on."""

    verdict: Verdict
    trial: Trial
    parting: Parting | None = None
    reason: str | None = None  # for `undecided`
    finer: Trial | None = None  # with `rounding`, the trial in higher precision that bore it out
    remarks: list[str] = field(default_factory=list)
    not_compared: list[NotCompared] = field(default_factory=list)


class _DropoutDiffers(Exception):
    """The masks of the two sides cannot be made the same."""


class Procedure:
    """One comparison of two sides."""

    def __init__(self, runs: Runs, first: Order, second: Side, rtol: float | None) -> None:
        """`first` is the order for A, whose settings the others share."""
        self._runs, self._first, self._second, self._rtol = runs, first, second, rtol
        self._led: list[Run] = []

    def conclude(self) -> Conclusion:
        try:
            return self._from_start(self._first)
        except _DropoutDiffers:
            for run in self._led:
                self._runs.discard(run)
        purpose = "with a constant in place of each dropout"
        found = self._from_start(replace(self._first, purpose=purpose, has_steady_dropout=True))
        reason = (
            "A and B make them in ways that cannot be matched, so each dropout was replaced by a factor of 1 - p / 2"
        )
        found.not_compared.append(NotCompared("the masks of dropout", reason))
        return found

    def _from_start(self, order: Order) -> Conclusion:
        a = self._lead(order)
        following = replace(order, side=self._second, leader=a.order.folder)
        b = self._follow(following)
        found = self._judge(a, b)
        if found.verdict == "different" and b.first.has_other_pairing:
            other = self._follow(
                replace(following, pairs_by_values=False, purpose="with its weights paired by where they are used")
            )
            if (second := self._judge(a, other)).verdict in ("identical", "rounding"):
                return second
        if found.parting is not None and found.verdict == "different":
            self._narrow(found)
        return found

    def _lead(self, order: Order) -> Run:
        run = self._made_steps(self._runs.make(order))
        self._led.append(run)
        return run

    def _follow(self, order: Order) -> Run:
        run = self._made_steps(self._runs.make(order))
        starts = {link.start for link in run.first.links}
        if "redrawn" in starts and starts.isdisjoint(("different", "rearranged")) and order.shares_draws:
            return self._again(run, "with the initial weights of A")
        return run

    def _made_steps(self, run: Run) -> Run:
        if not run.length:
            side = run.order.side
            raise GradtraceError(
                f"{side.name} ({side}) ran no model and made no backward call, so there is nothing to compare. If it "
                f"needs arguments, they go after -- or in --{side.name.lower()}-args."
            )
        return run

    def _again(self, run: Run, purpose: str, leader: Run | None = None, **changes: object) -> Run:
        """A side once more, as a follower whose weights are paired as they were."""
        links = (
            run.first.links
            if run.order.leader
            else [Link([Part(at)], [Part(at)]) for at, weight in enumerate(run.first.weights) if not weight.is_stray]
        )
        led_by = leader.order.folder if leader else run.order.leader or run.order.folder
        order = replace(run.order, purpose=purpose, leader=led_by, links=links, weights=run.first.weights)
        again = self._made_steps(self._runs.make(replace(order, **changes)))  # type: ignore[arg-type]
        again.first.has_other_pairing = run.first.has_other_pairing
        return again

    def _judge(self, a: Run, b: Run) -> Conclusion:
        trial = Trial(a, b, Floors(max(a.epsilon, b.epsilon) or FLOAT32_EPSILON, self._rtol))
        refused = ("different",) if b.order.shares_draws else ("different", "redrawn")
        starts = [link for recording in b.ranks for link in recording.links if link.start in refused]
        if starts := [link for link in starts if self._rtol is None or link.change > self._rtol]:
            return Conclusion("different", trial, parting_at_start(trial, starts))
        if any(link.start == "rearranged" for link in b.first.links):
            reason = (
                "a fused weight holds the same values as the separate ones, in an order that gradtrace does not know."
            )
            return Conclusion("undecided", trial, reason=reason)
        if all(check.has_same_bits for check in trial.checks) and b.first.links:
            return Conclusion("identical", trial)
        if self._rtol is not None or not b.first.links:
            return self._as_it_stands(trial)
        trial = self._with_jitter(trial, [(_coarser(trial), 1)])
        found = self._as_it_stands(trial)
        return self._tested_in_float32(found) if trial.floors.is_half else self._tested_in_float64(found)

    def _as_it_stands(self, trial: Trial) -> Conclusion:
        if not trial.differing and trial.b.first.links:
            return Conclusion("rounding", trial)
        if not trial.differing:
            raise GradtraceError(
                "The two models have nothing in common: no weight of B has the shape of one of A, whole or in parts."
            )
        parting = parting_of(trial)
        if parting.doubt == "dropout" and not trial.b.order.has_steady_dropout and trial.b.order.shares_draws:
            raise _DropoutDiffers
        if parting.doubt is not None and trial.b.order.shares_draws:
            return Conclusion("undecided", trial, parting, _UNDECIDED[parting.doubt])
        return Conclusion("different", trial, parting)

    def _with_jitter(self, trial: Trial, sizes: Sequence[tuple[Run, float]]) -> Trial:
        """Each size is in epsilons. One that is negative undoes the jitter before it."""
        floors = trial.floors
        for run, size in sizes:
            seed = len(floors.jittered) - (size < 0)
            try:
                purpose = "with tiny changes to its weights, to measure rounding"
                floors.measure(run, self._again(run, purpose, jitter=Jitter(size * floors.epsilon, seed)))
            except GradtraceError:  # a script may check its weights
                continue
        return Trial(trial.a, trial.b, floors)

    def _in(self, precision: str, trial: Trial, epsilon: float) -> tuple[Run, Run] | None:
        """Both sides in higher precision. None if one of them cannot run so."""
        purpose, a = f"in {precision}", trial.a
        try:
            if a.epsilon > epsilon:
                a = self._lead(replace(a.order, side=_made(a.order.side, precision), purpose=purpose))
            b = self._again(trial.b, purpose, a, side=_made(trial.b.order.side, precision))
        except GradtraceError:
            return None
        is_whole = min(a.length, b.length) >= trial.length
        return (a, b) if is_whole and max(a.epsilon, b.epsilon) <= epsilon else None

    def _tested_in_float32(self, found: Conclusion) -> Conclusion:
        """Half precision hides small faults, and makes large differences of its own."""
        trial = found.trial
        runs = self._in("float32", trial, FLOAT32_EPSILON)
        finer = None if runs is None else self._judge(*runs)
        if finer is not None and finer.parting is not None and not _is_rounded_input(finer.parting, trial):
            finer.remarks.append("This was found with both sides in float32, where it shows more plainly.")
            return finer
        if found.verdict == "different":
            found = self._as_it_stands(self._with_jitter(trial, [(_coarser(trial), 1), (_coarser(trial), -1)]))
        agrees = finer is not None and finer.verdict in ("identical", "rounding")
        if found.verdict == "rounding" and finer is not None and agrees:
            found.finer = finer.finer or finer.trial
        elif found.verdict == "rounding" and (found.trial.smallest_seen or 0.0) >= 1:
            reason = "rounding in half precision is as large as the gradients, and the sides do not run in float32."
            return Conclusion("undecided", found.trial, reason=reason)
        elif found.verdict == "different" and agrees:
            found.remarks.append(
                "With both sides in float32 they agree, so the difference arises only in half precision."
            )
            if has_jumps(trial) and _most_floors(found.trial) < 4 * MARGIN:
                reason = "the sides agree in float32, and in half precision differ by a little more than rounding."
                return replace(found, verdict="undecided", reason=reason)
        return found

    def _tested_in_float64(self, found: Conclusion) -> Conclusion:
        trial = found.trial
        is_blunt = found.verdict == "rounding" and (trial.smallest_seen or 0.0) > _BLUNT
        if not is_blunt and not (found.verdict == "different" and _may_be_rounding(found)):
            return found
        is_finest = trial.floors.epsilon < FLOAT32_EPSILON
        runs = None if is_finest else self._in("float64", trial, FLOAT32_EPSILON / 2)
        wide = None if runs is None else Trial(*runs, trial.floors.in_float64())
        if wide is None or _is_spoilt_by_widening(wide, trial):
            return found if is_blunt else self._with_more_jitter(found)
        finer = self._as_it_stands(wide)
        if finer.verdict != "rounding":
            finer.remarks.append(
                "The difference remains with both sides in float64, and these numbers are from those runs."
            )
            return finer
        if not is_blunt:
            finer.remarks.append(
                f"In float32 the sides differ by up to {_most_floors(trial):,.0f} times the usual rounding. "
                "With both in float64 "
                "they agree, so that was rounding. "
                "The numbers are from float64."
            )
        return finer

    def _with_more_jitter(self, found: Conclusion) -> Conclusion:
        """For sides that cannot run in higher precision."""
        trial = found.trial
        other = trial.a if _coarser(trial) is trial.b else trial.b
        size = _KINK_JITTER if has_kinks(trial) else 1
        found = self._as_it_stands(self._with_jitter(trial, [(other, size), (other, -size)]))
        if (
            found.verdict == "different"
            and not found.trial.floors.jittered
            and found.parting
            and found.parting.change < _BLUNT
        ):
            reason = "neither script runs once its weights are changed slightly, so rounding could not be measured."
            return replace(found, verdict="undecided", reason=reason)
        return found

    def _narrow(self, found: Conclusion) -> None:
        """A difference in compiled code is the source's, and an eager run finds its line, or it is the compiler's."""
        parting, trial = found.parting, found.trial
        assert parting is not None
        if not (parting.a.is_compiled or parting.b.is_compiled):
            return
        plain = replace(trial.floors, jittered=[])
        try:
            if "eager" not in self._first.side.plainer:
                eager = self._rerun_both(trial, "without torch.compile", parting, plainer="eager")
                if (in_source := Trial(*eager, plain)).differing:
                    found.parting = parting_of(in_source)
                    found.remarks.append("The line was found without torch.compile, where the runs differ too.")
                    return
            parting.evidence.append("Without torch.compile the sides agree.")
            if parting.phase == "forward":
                tapped = Trial(*self._rerun_both(trial, "to see the modules in compiled code", parting), plain)
                closer = parting_of(tapped) if tapped.differing else None
                if closer is not None and closer.phase == "forward" and closer.doubt is None:
                    closer.evidence, found.parting = parting.evidence, closer
        except GradtraceError:
            found.remarks.append("The difference could not be narrowed down within the compiled code.")

    def _rerun_both(self, trial: Trial, purpose: str, parting: Parting, plainer: str | None = None) -> tuple[Run, Run]:
        def changes(run: Run) -> dict[str, object]:
            how = {"side": _made(run.order.side, plainer)} if plainer else {"taps_compiled_modules": True}
            return {"steps": parting.step + 1, **how}

        a = trial.a
        if parting.a.is_compiled:
            a = self._lead(replace(a.order, purpose=purpose, **changes(a)))  # type: ignore[arg-type]
        return a, self._again(trial.b, purpose, a, **changes(trial.b))


def _made(side: Side, plainer: str) -> Side:
    return replace(side, plainer=(*side.plainer, plainer))


def _coarser(trial: Trial) -> Run:
    return trial.a if trial.a.epsilon > trial.b.epsilon else trial.b


def _most_floors(trial: Trial) -> float:
    return max(check.floors for check in trial.checks)


def _may_be_rounding(found: Conclusion) -> bool:
    trial, parting = found.trial, found.parting
    assert parting is not None
    if parting.phase in ("data", "weights") and parting.change > _BLUNT:
        return False
    if not trial.floors.jittered or max(check.floors for check in trial.differing) < _BEYOND_DOUBT:
        return True
    if not parting.is_learned and parting.change < _BLUNT:
        return True
    if parting.phase == "forward":
        is_marginal = parting.change < _BEYOND_DOUBT * parting.floor
        return has_jumps(trial) or (is_marginal and has_kinks(trial))
    return parting.phase != "update" and not parting.is_outside_passes and has_kinks(trial)


def _is_spoilt_by_widening(wide: Trial, usual: Trial) -> bool:
    """Precision only takes differences away. One that is new and large is our doing, as when a hook is lost."""
    before = {(check.key, check.rank): max(check.change, check.floor) for check in usual.checks}
    changes = ((check.change, before.get((check.key, check.rank), 1.0)) for check in wide.differing)
    return any(now > max(_BLUNT, _BEYOND_DOUBT * then) for now, then in changes)


def _is_rounded_input(parting: Parting, coarse: Trial) -> bool:
    """Data or a table that one side reads in half precision stays rounded, whatever it then computes in."""
    return parting.phase in ("data", "weights") and parting.change <= coarse.floors.epsilon
