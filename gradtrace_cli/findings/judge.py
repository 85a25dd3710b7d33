"""Follows a run call by call and step by step, and decides in the end what is a fault and what is a choice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from gradtrace_cli.findings import crashes, verdicts
from gradtrace_cli.findings.common import about, merged, related
from gradtrace_cli.findings.cuts import constant_terms, makes_a_target, partly_cut
from gradtrace_cli.findings.history import History
from gradtrace_cli.findings.lost import absent_finding, frozen_finding, rootless_findings
from gradtrace_cli.findings.nonfinite import nonfinite_finding
from gradtrace_cli.findings.zeros import ZeroOrigin, find_zero_origins, will_pass, zero_finding
from gradtrace_cli.model.evidence import Accumulator, Observation, OptimizerFacts, OptimizerStep
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.queries.common.absence import cuts_after, likeliest

_CALLS_TO_SEE_GROWTH = 3


class Judge:
    def __init__(self) -> None:
        self.calls = self.steps = 0
        self.poisoned = False  # after the first NaN, everything else is its echo
        self.crash_explained = False
        self._found: list[Finding] = []
        self._histories: dict[int, History] = {}
        self._optimizers: dict[int, OptimizerFacts] = {}
        self._stepped: set[int] = set()
        self._stepped_since_call: set[int] = set()
        self._graph_sizes: list[int] = []
        self._totals: dict[str, Accumulator] = {}
        self._never_stepped: set[int] = set()
        self._scaled = False

    def observe(self, seen: Observation) -> None:
        if self.poisoned:
            return
        trace = seen.trace
        self._optimizers.update((optimizer.key, optimizer) for optimizer in seen.optimizers)
        optimized = {key for optimizer in seen.optimizers for key in optimizer.keys}
        learning = {
            i
            for i in seen.states
            if (f := trace.tensors[i].facts) and (f.key in optimized or (not optimized and not f.cuts))
        }
        crashed = list(self._crashes(seen, learning))
        self.crash_explained |= bool(crashed)
        found = [*crashed, *self._leftovers(seen)]
        if trace.roots:
            self.calls += 1
            self._stepped_since_call.clear()
        nonfinite = nonfinite_finding(seen, trace.leaves) if seen.ran or seen.root_nonfinite else None
        if nonfinite is not None:
            self.poisoned = nonfinite.severity != "note"
            self.crash_explained |= self.poisoned and seen.error is not None
            nonfinite.evidence += [f"This is backward call {self.calls}."] if self.calls > 1 and self.poisoned else []
            found.append(nonfinite)
        if seen.ran:
            self._never_stepped |= seen.never_stepped
            self._scaled = seen.scaled
            found += [*constant_terms(trace, learning), *partly_cut(trace, learning)]
            self._follow_leaves(seen)
        self._found = merged([*self._found, *found])

    def step(self, step: OptimizerStep) -> None:
        self.steps += 1
        self._optimizers[step.optimizer.key] = step.optimizer
        self._stepped.add(step.optimizer.key)
        self._stepped_since_call.update(step.optimizer.keys)
        for key in step.optimizer.keys:
            history = self._histories.get(key)
            if history is not None and not self.poisoned:
                if history.live and key in step.cleared:
                    at = step.cleared[key].location
                    message, fix = (
                        "zero_grad() wipes the gradients after backward and before the step.",
                        "Call it before backward, or after the step.",
                    )
                    history.live, history.cause = (
                        False,
                        Finding("zero", "error", message, at, [], fix, [], related(("the step", step.site.location))),
                    )
                history.live |= key in step.by_hand
                history.close_step()

    def lacks_gradient(self, key: int) -> bool:
        """Whether backward never reaches a leaf. One that it reaches with rounding noise has a .grad from that."""
        history = self._histories.get(key)
        return history is not None and not history.live_calls and not (history.cause and history.cause.kind == "zero")

    def findings(self, ended: bool = False) -> list[Finding]:
        """`ended`: the script ran to its end, so an optimizer that has not stepped never will."""
        found = merged(
            [*self._found, *map(crashes.accumulator_finding, self._totals.values()), *self._about_leaves(ended)]
        )
        # A tensor that should have been a leaf breaks in several ways, all from one line.
        not_leaves = {finding.location for finding in found if finding.kind == "not_leaf"}
        return [f for f in found if f.kind == "not_leaf" or f.location not in not_leaves]

    def _crashes(self, seen: Observation, learning: set[int]) -> Iterator[Finding]:
        trace = seen.trace
        for root in trace.roots:
            if trace.tensors[root].node is None:
                yield from rootless_findings(seen, root, learning)
        if seen.overwrite is not None:
            yield crashes.overwrite_finding(trace, seen.overwrite)
            looped = [carried for carried in seen.carried if carried.same_line and not carried.made_once]
            if looped:
                yield crashes.growing_finding(
                    trace,
                    crashes.carrier_of(trace, looped),
                    "That is why backward meets weights that have been stepped since.",
                )
        elif trace.roots and "a second time" in (seen.error or ""):
            yield crashes.freed_finding(seen, self._stepped_since_call)
        elif seen.stuck_at is not None:
            location = trace.nodes[seen.stuck_at].site.location
            yield Finding(
                "cut",
                "error",
                "This operation has no derivative.",
                location,
                [],
                "Use a differentiable one, or detach its input.",
                [seen.error or ""],
            )
        elif seen.failure is not None:
            yield from crashes.failure_findings(trace, seen.failure, learning)
        elif seen.asked and "not have been used" in (seen.error or ""):
            for index in seen.asked:
                if trace.tensors[index].node is None:
                    yield about(absent_finding(trace, index), trace.name_of(index), severity="error")
        for tensor, site in seen.grad_reads:
            yield crashes.not_leaf_finding(trace, tensor, "its .grad stays None", site)

    def _leftovers(self, seen: Observation) -> Iterator[Finding]:
        trace = seen.trace
        # A sum over inner steps that then goes into a backward call of its own was meant to keep its graphs.
        in_use = {name for name, index in trace.names.variables.items() if trace.tensors[index].node is not None}
        kept = {
            name: found
            for name, found in self._totals.items()
            if name not in in_use and (found.certain or not trace.roots)
        }
        self._totals = {**kept, **{found.name: found for found in seen.accumulators}}
        looped = [carried for carried in seen.carried if carried.same_line and not carried.made_once]
        if seen.ran:
            sizes = self._graph_sizes = [
                *(self._graph_sizes[1 - _CALLS_TO_SEE_GROWTH :] if looped else []),
                len(trace.nodes),
            ]
            if len(sizes) == _CALLS_TO_SEE_GROWTH and sizes == sorted(set(sizes)):
                evidence = f"The graph had {', then '.join(f'{size:,}' for size in sizes)} nodes."
                yield crashes.growing_finding(trace, crashes.carrier_of(trace, looped), evidence)

    def _follow_leaves(self, seen: Observation) -> None:
        trace, origins = seen.trace, find_zero_origins(seen.trace, seen.trace.leaves) if seen.asked is None else {}
        held = {key for optimizer in self._optimizers.values() for key in optimizer.keys}
        histories = {key: history for key, history in self._histories.items() if key in held}
        zeros: dict[ZeroOrigin, Finding] = {}
        for index, state in seen.states.items():
            tensor = trace.tensors[index]
            assert tensor.facts is not None
            history = self._histories.get(tensor.facts.key) or History(
                tensor.name, tensor.facts, state, state.fingerprint
            )
            histories[tensor.facts.key] = history
            history.name, history.facts, history.state = tensor.name or history.name, tensor.facts, state
            if seen.asked is not None and index not in seen.asked:
                continue
            history.rewrapped |= any(cut.site.location == tensor.facts.site.location for cut in trace.cuts)
            history.asked_for |= seen.asked is not None
            if not tensor.facts.requires_grad:
                history.missed(frozen_finding(trace, index, state))
            elif tensor.node is None:
                history.missed(absent_finding(trace, index))
                cut = likeliest(cuts_after(trace, index))
                history.as_target = cut is not None and makes_a_target(trace, cut)
                history.copied = cut is not None and cut.kind == "copy"
            elif index in origins:
                origin = origins[index]
                finding = zeros[origin] = zeros.get(origin) or zero_finding(seen, origin)
                history.passing = will_pass(trace, origin)
                history.missed(
                    about(finding, severity="note") if self._is_harmless_zero(seen, index, origins) else finding
                )
            elif tensor.grad is not None:
                self._note_live(seen, index, history)
        self._histories = histories

    def _is_harmless_zero(self, seen: Observation, index: int, origins: dict[int, ZeroOrigin]) -> bool:
        """A loss of zero has nothing left to teach, and a bias just before a normalisation has nothing to learn."""
        trace, name = seen.trace, seen.trace.name_of(index)
        weight = trace.names.parameters.get(name.removesuffix("bias") + "weight") if name.endswith("bias") else None
        learned = any(history.good_steps for history in self._histories.values())
        return (seen.root_is_zero and learned) or (
            weight is not None and weight not in origins and not trace.nodes[origins[index].node].custom
        )

    def _note_live(self, seen: Observation, index: int, history: History) -> None:
        trace = seen.trace
        history.live, history.live_calls = True, history.live_calls + 1
        users = [trace.edges[edge].consumer for edge in trace.uses[index]]
        history.first_position, history.last_position = min(users, default=0), max(users, default=0)
        made = index
        while trace.tensors[made].name is None and len(trace.uses[made]) == 1:
            consumer = trace.edges[trace.uses[made][0]].consumer
            if (
                len(trace.inputs[consumer]) > 1
                or trace.nodes[consumer].site.frames[:1] != history.facts.site.frames[:1]
            ):
                break
            made = trace.outputs[consumer][0]
        if made != index and trace.tensors[made].name and history.facts.parameter and history.not_leaf is None:
            history.not_leaf = crashes.not_leaf_finding(
                trace, made, "its module does not register it and it is never trained"
            )

    def _about_leaves(self, ended: bool) -> list[Finding]:
        histories = {key: replace(history) for key, history in self._histories.items()}
        optimizers = list(self._optimizers.values())
        if not optimizers:
            found = list(verdicts.without_optimizer(histories))
        else:
            found = list(verdicts.with_optimizers(histories, optimizers, self._stepped))
        if self.poisoned or self.crash_explained:
            # Too few steps ran to tell these from a first state of zeros, or from a side effect of the crash.
            return [f for f in found if f.kind != "zero" and (f.kind != "not_optimized" or f.severity == "error")]
        # A script can end before a GAN's generator gets its turn, or with GradScaler still skipping steps.
        given_up = ended and not self._stepped and not self._scaled
        updated = {key for optimizer in optimizers if optimizer.key in self._stepped for key in optimizer.keys}
        idle = [optimizer for optimizer in optimizers if given_up or optimizer.key in self._never_stepped]
        return [*found, *verdicts.never_stepped(histories, idle, updated)]
