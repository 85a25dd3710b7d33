"""Turns the conclusion of a comparison into the answer that is printed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from gradtrace_cli.comparing.judging.at_start import lone_weights
from gradtrace_cli.comparing.judging.checks import Check, Trial
from gradtrace_cli.comparing.judging.floors import MARGIN
from gradtrace_cli.comparing.judging.partings import Parting, Spot, weight_in
from gradtrace_cli.comparing.judging.results import Result, norm
from gradtrace_cli.comparing.orders import PLAINER, Side
from gradtrace_cli.comparing.procedure import Conclusion
from gradtrace_cli.comparing.records import Recording, Weight, lone_slot
from gradtrace_cli.findings.alerts.detector import listed
from gradtrace_cli.model.folders import is_in_a_package_folder
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Grad, Trace
from gradtrace_cli.queries.common.describe import TensorInfo
from gradtrace_cli.queries.diff import GradChange, LeafChange, NotCompared
from gradtrace_cli.queries.live_diff import FirstDifference, Largest, LiveDiff
from gradtrace_cli.report.text import plural


def answer_of(found: Conclusion, reference: Side, rtol: float | None) -> LiveDiff:
    trial = found.trial
    gaps = list(_gaps(trial))
    verdict, reason = found.verdict, found.reason
    if verdict in ("identical", "rounding") and gaps:
        verdict, reason = "undecided", f"everything that was compared agrees, but {gaps[0].what} could not be compared."
    ours, theirs = lone_weights(trial.a.first, trial.b.ranks)
    has_floor = verdict == "rounding" and rtol is None
    return LiveDiff(
        Trace(),
        _remarks(found, reference),
        verdict=verdict,
        differs=verdict in ("different", "undecided"),
        rtol=rtol,
        compared=len(trial.checks),
        steps=(trial.a.length, trial.b.length),
        first=None if found.parting is None else _first_of(found.parting, rtol),
        smallest_seen=trial.smallest_seen if has_floor else rtol if verdict == "rounding" else None,
        smallest_seen_in_float32=found.finer.smallest_seen if has_floor and found.finer else None,
        reason=reason,
        not_compared=[*gaps, *found.not_compared, *_left_out(trial)],
        results=[] if found.parting and found.parting.phase == "weights" else list(_largest(trial)),
        leaves=[
            LeafChange(weight.name, side, "no weight could be paired with it")
            for side, weights in (("a", ours), ("b", theirs))
            for weight in weights
        ],
        grads=[
            _grad_change(trial, check) for check in trial.differing if check.key.what == "gradient" and found.parting
        ],
    )


def _info_of(spot: Spot) -> TensorInfo:
    site, label = spot.site, spot.name or spot.module or spot.op or "data"
    library = site.library if site.frames and site.library and is_in_a_package_folder(site.library.file) else None
    return TensorInfo(spot.op, spot.name, spot.module, site.location, None, label, spot.shape, library)


def _first_of(parting: Parting, rtol: float | None) -> FirstDifference:
    a, b = _info_of(parting.a), _info_of(parting.b)
    floor = parting.floor if rtol is None else rtol
    numbers = parting.step + 1, parting.change, floor
    return FirstDifference(
        b, parting.phase, *numbers, a.location, parting.evidence, a, parting.measured, parting.is_lower_bound
    )


def _name_of(trial: Trial, check: Check) -> str | None:
    recording = trial.b.ranks[check.rank]
    if check.key.what == "buffer":
        return recording.buffer_names[str(check.key.which)]
    return weight_in(recording, check.key.which, True).name if check.key.what in ("gradient", "update") else None


def _largest(trial: Trial) -> Iterator[Largest]:
    for (step, what), group in itertools.groupby(trial.checks, lambda check: check.key[:2]):
        checks = list(group)
        worst = max(checks, key=lambda check: (check.floors, not check.is_noise))
        count, differing = (len({check.key for check in some}) for some in (checks, [c for c in checks if c.differs]))
        name = _name_of(trial, worst) if worst.change else None
        yield Largest(step + 1, what, count, differing, name, worst.change, worst.floor if worst.change else None)


def _grad_change(trial: Trial, check: Check) -> GradChange:
    def grad_of(result: Result | None) -> Grad | None:
        if result is None:
            return None
        exact = math.sqrt(result.print.squares) if trial.a.step(check.key.step).settings else norm(result.vector)
        return Grad(exact, result.print.shape)

    weight = weight_in(trial.b.ranks[check.rank], check.key.which, True)
    method = "exact" if all(len(one.vector) >= one.size for one in (check.a, check.b) if one) else "estimate"
    return GradChange(
        _info_of(Spot.of_weight(weight, weight.site)), grad_of(check.a), grad_of(check.b), check.change, method
    )


def _gaps(trial: Trial) -> Iterator[NotCompared]:
    """What is missing from a comparison, so that the sides cannot be called the same."""
    a, b = trial.a, trial.b
    if a.length != b.length:
        steps = _steps_text(trial.length + 1, max(a.length, b.length))
        yield NotCompared(steps, f"A makes {plural(a.length, 'step')}, and B {b.length:,}")
    ours, theirs = lone_weights(a.first, b.ranks)
    for side, weights, recording in (("A", ours, a.first), ("B", theirs, b.first)):
        if trained := [weight.name for weight in weights if _is_trained(weight, recording, trial)]:
            yield NotCompared(
                f"{side}'s {listed(trained)}", "the other side has no weight to pair with; --map A=B can name one"
            )
    lost = [check for check in trial.checks if check.is_lost]
    if lost and not all(check.has_same_bits for check in trial.checks):
        yield NotCompared(
            f"{plural(len(lost), 'tensor')} from step {lost[0].key.step + 1} on", "they are NaN or inf on both sides"
        )
    has_backward = [bool(run.step(0).backward_sites) for run in (a, b)]
    if has_backward[0] != has_backward[1]:
        yield NotCompared("the gradients", f"only {'A' if has_backward[0] else 'B'} calls backward")
    elif not has_backward[0] and len(a.step(0).roots) != len(b.step(0).roots):
        yield NotCompared(
            "all of the outputs", f"A's models give {len(a.step(0).roots)}, and B's {len(b.step(0).roots)}"
        )
    elif has_backward[0] and not any(check.key.what == "gradient" for check in trial.checks):
        is_skipped = any(map(trial.skipped, range(trial.length)))
        yield NotCompared(
            "the gradients", "GradScaler skipped every step; give more --steps" if is_skipped else "no weight got one"
        )


def _is_trained(weight: Weight, recording: Recording, trial: Trial) -> bool:
    """A weight whose gradient is mere rounding, such as a key's bias, may be left out by one side."""
    index = next(at for at, other in enumerate(recording.weights) if other is weight)
    slot = index if recording is trial.a.first else lone_slot(index)
    for step in recording.steps:
        whole = math.sqrt(sum(found.squares for found in step.gradients.values()))
        if (
            slot in step.gradients
            and not math.sqrt(step.gradients[slot].squares) <= MARGIN * trial.floors.epsilon * whole
        ):
            return True
    return False


def _left_out(trial: Trial) -> Iterator[NotCompared]:
    """What was not compared, and is no part of what the verdict says."""
    steps = [step for run in (trial.a, trial.b) for step in run.first.steps]
    if not any(step.backward_sites for step in steps):
        yield NotCompared("gradients and updates", "neither side calls backward")
    elif not any(step.is_update for step in steps):
        yield NotCompared("updates", "neither side changes its weights")
    for number in range(trial.length):
        if sides := trial.skipped(number):
            later = ", and later updates" if len(sides) == 1 else ""
            yield NotCompared(f"step {number + 1}{later}", f"GradScaler skipped it in {' and '.join(sides)}")
    if any(step.idle_passes for step in steps):
        yield NotCompared("passes that no loss depends on, such as an evaluation", "only training is compared")
    if idle := list(dict.fromkeys(name for run in (trial.a, trial.b) for name in run.first.idle_models)):
        yield NotCompared(f"the weights of {listed(idle)}", "no step uses them")
    if any(step.is_cut_short for step in steps):
        yield NotCompared("the later values of a step", "there are too many to record; the gradients were compared")


def _steps_text(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first} to {last}"


def _remarks(found: Conclusion, reference: Side) -> Remarks:
    trial, remarks = found.trial, Remarks()
    for remark in (*trial.a.first.remarks, *trial.b.first.remarks):
        remarks.add(remark)
    for way in reference.plainer:
        if PLAINER[way] and way not in trial.a.first.altered:
            remarks.add(f"--against {way} changed nothing: in these steps the script {PLAINER[way]}.")
    redrawn = [link for link in trial.b.first.links if link.start == "redrawn"]
    if redrawn and trial.b.order.links is not None:
        remarks.add(
            f"The sides draw {plural(len(redrawn), 'initial weight')} differently from the same distribution, "
            "so B was given those of A."
        )
    if any(recording.was_given_draws for recording in trial.b.ranks):
        remarks.add("A and B draw different random numbers, as for dropout, so B was given those of A.")
    if any(check.is_lost for check in trial.checks):
        remarks.add("Both sides have numbers that are not finite. `gradtrace check` finds where they begin.")
    for side in "AB":
        lost = [
            c for c in trial.checks if c.key.what == "update" and not c.differs and getattr(c, side.lower()) is None
        ]
        if lost and trial.floors.is_half:
            names = listed(list(dict.fromkeys(str(_name_of(trial, check)) for check in lost)))
            remarks.add(f"In {side}, the whole update of {names} is lost to rounding. `gradtrace check` says more.")
    for remark in found.remarks:
        remarks.add(remark)
    return remarks
