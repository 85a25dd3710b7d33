"""cut: a value left the graph, and so something that is meant to learn gets no gradient, or a term trains nothing.

features = encoder(x).detach()
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from gradtrace_cli.findings.common import (
    about,
    in_frozen_optimizers,
    lacking_history,
    library_line,
    related,
    unreached_inputs,
)
from gradtrace_cli.findings.coverage import Coverage
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Miss, Timeline
from gradtrace_cli.model import operations
from gradtrace_cli.model.confirmations import CutTrial
from gradtrace_cli.model.corridor import downstream, in_history, loss_terms
from gradtrace_cli.model.evidence import Backward, LeafState
from gradtrace_cli.model.suspects.constant_terms import is_only_added
from gradtrace_cli.model.trace import Cut, Finding, Location, Trace
from gradtrace_cli.queries.common.absence import blamed_line, cuts_after, cuts_behind, is_bad_update, likeliest
from gradtrace_cli.queries.common.describe import names_of_roots

# For each kind of cut: what it does, and the fix.
_WORDING = {
    "detach": (
        "{how} takes this tensor out of the autograd graph, so no gradient flows back through it",
        "Compute this loss from the tensor itself, without {how}.",
    ),
    "data": (
        ".data takes this tensor out of the autograd graph, so no gradient flows back through it",
        "Use the tensor itself, without .data.",
    ),
    "number": (
        "{how} takes the value out of the autograd graph, so no gradient flows back through it",
        "Keep it a tensor, and use torch's functions on it (torch.exp for math.exp, torch.stack for a list).",
    ),
    "numpy": (
        "{how} takes the values out of PyTorch, so no gradient flows back through them",
        "Do this computation with torch's functions.",
    ),
    "rebuild": (
        "{how} makes a new tensor that is not connected to the graph, so no gradient flows back through it",
        "Use the computed tensor as it is. To put several together, use torch.stack or torch.cat.",
    ),
    "copy": (
        "{how} copies only the values, so no gradient flows back to where they came from",
        "Use the computed tensor directly. To run a module with computed weights, use torch.func.functional_call.",
    ),
    "discrete": (
        "{how} gives integers or booleans, which have no gradient",
        "Compute the loss from the continuous values, or use a smooth stand-in such as softmax or sigmoid.",
    ),
    "sample": (
        "{how} draws a sample that cannot be differentiated",
        "Use .rsample() or gumbel_softmax, or train through log_prob as REINFORCE does.",
    ),
    "grad_mode": (
        "{how} stops autograd from recording these operations, so no gradient flows back through them",
        "Run this part of the forward pass outside it, or under torch.enable_grad().",
    ),
    "checkpoint": (
        "A checkpoint with use_reentrant=True passes no gradient when none of its inputs requires grad",
        "Pass use_reentrant=False.",
    ),
    "checkpoint_list": (
        "A checkpoint with use_reentrant=True does not look for inputs inside a list or dict, "
        "so it passes no gradient here",
        "Pass each tensor as an argument of its own, or pass use_reentrant=False.",
    ),
    "checkpoint_result": (
        "A checkpoint with use_reentrant=True passes gradients only for tensors that it returns alone or in a tuple, "
        "and this one is in a list or dict, or is stored elsewhere",
        "Return that tensor in a tuple, or pass use_reentrant=False.",
    ),
    "truncated": (
        "{how} truncates the values, and no gradient flows back through them",
        "Give the tensor that is written to a floating-point dtype.",
    ),
    "derivative": ("{how} gives derivatives that cannot be differentiated again", "Pass create_graph=True."),
    "no_create_graph": ("{how} gives gradients that cannot be differentiated again", "Pass create_graph=True."),
}
_LAYERS = operations.MATRIX_PRODUCTS | operations.RECURRENT_LAYERS


class CutHistory(Rule):
    """The rule for a value that left the graph, so that something gets no gradient."""

    kind = "cut"
    needs = (LeafState,)
    helped_by = (CutTrial,)

    def __init__(self) -> None:
        self._trials: dict[Location | None, CutTrial] = {}

    def explain_miss(self, seen: Backward, tensor: int) -> Miss | None:
        trace = seen.trace
        if in_history(trace, tensor):
            return None
        facts = trace.tensors[tensor].facts
        if facts is not None and not facts.requires_grad and (finding := _without_history(trace, tensor, ())):
            return Miss(self.kind, finding)
        cuts = cuts_after(trace, tensor)
        cut = likeliest(cuts)
        if cut is None:
            return None
        return Miss(
            self.kind, _finding(trace, cut, cuts), as_target=_makes_a_target(trace, cut), copied=cut.kind == "copy"
        )

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        trace = seen.trace
        for tensor, consequence in lacking_history(seen):
            # With a whole optimizer frozen, a cut behind the loss may be innocent, as a GAN's fake.detach() is.
            finding = None if in_frozen_optimizers(seen) else _without_history(trace, tensor, seen.learning)
            if finding is not None:
                finding.related += related(consequence, besides=finding.location)
                yield finding
        for tensor in unreached_inputs(seen):
            if (miss := self.explain_miss(seen, tensor)) is not None:
                yield about(miss.finding, trace.name_of(tensor))
        stuck = [node for node in trace.nodes if node.op == "not_implemented"]
        if stuck and seen.error is not None and seen.raised("no_derivative"):
            message, fix = "This operation has no derivative.", "Use a differentiable one, or detach its input."
            yield Finding(self.kind, "error", message, stuck[-1].site.location, [], fix, [seen.error.text])

    def at_backward(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        self._trials.update((trial.site.location, trial) for trial in seen.all(CutTrial))
        if seen.ran and any(cut.feeds_root for cut in seen.trace.cuts):
            yield from map(self._with_trial, _constant_terms(seen.trace, seen.learning))
            yield from _partly_cut(seen.trace, seen.learning)

    def at_end(self, timeline: Timeline) -> Iterator[Finding]:
        coverage = Coverage(timeline)
        for leaf, miss in coverage.starved(self.kind):
            like_a_teacher = miss.as_target or not leaf.state.training
            is_fault = coverage.should_learn(leaf) or not coverage.models_with_gradients or not like_a_teacher
            yield self._with_trial(leaf.reported(miss, is_fault))

    def _with_trial(self, finding: Finding) -> Finding:
        trial = self._trials.get(finding.location)
        if trial is None or trial.leaf not in finding.tensors:
            return finding
        gain = f"{trial.leaf} gets a gradient of norm {trial.gain:.3g}"
        if trial.norm_before:
            gain += f" in addition to the one that it has, of norm {trial.norm_before:.3g}"
        return replace(finding, confirmed=f"In a rerun with the graph kept connected here, {gain}.")


def _finding(trace: Trace, cut: Cut, others: Collection[Cut] = ()) -> Finding:
    what, fix = (text.format(how=cut.how) for text in _WORDING.get(cut.kind, _WORDING["rebuild"]))
    location, evidence = blamed_line(cut), []
    if is_bad_update(cut):
        what = "This replaces a trainable tensor with a new one that does not require grad"
        fix = "Update it in place, as in `w -= lr * w.grad` under torch.no_grad()."
    if cut.view:
        evidence.append(
            "A view made while grad mode is off (a slice, expand, view or transpose) reports requires_grad=True, but "
            "has no grad_fn. Whatever is computed from it reports False, though that operation is not at fault."
        )
    lines = [library_line(cut.site), ("computed here", cut.op_site.location)]
    if cut.consumers:
        lines.append(("used as a constant here", trace.nodes[cut.consumers[0]].site.location))
    for index in trace.results_of_cut.get(trace.cuts.index(cut), ()):
        facts, is_leaf = trace.tensors[index].facts, trace.tensors[index].node is not None
        if facts and is_leaf and not facts.parameter:
            evidence.append(
                "Setting requires_grad=True afterwards silences the error, but does not reconnect the graph."
            )
            lines.append(("a new leaf is made here", facts.site.location))
            break
    lines += [
        (f"{other.how} stops the gradient too", blamed_line(other))
        for other in others
        if other is not cut and other.kind != "discrete"
    ][:2]
    return Finding("cut", "error", _sentence(what), location, [], fix, evidence, related(*lines, besides=location))


def _sentence(text: str) -> str:
    """One that begins with code, such as argmax(), keeps its small letter."""
    return f"{text[0].upper()}{text[1:]}." if text.split()[0].isalpha() else f"{text}."


def _makes_a_target(trace: Trace, cut: Cut) -> bool:
    """Whether a cut looks like that of a teacher or a target network."""
    ops = [trace.nodes[node].op for node in cut.consumers]
    compared = all(op == "sub" or operations.is_loss(op) for op in ops)
    return bool(ops) and (compared or cut.kind in ("grad_mode", "copy"))


def _without_history(trace: Trace, tensor: int, learning: Collection[int]) -> Finding | None:
    """Why a tensor that was computed from trainable ones does not require grad."""
    cuts = cuts_behind(trace, tensor)
    cut = likeliest([cut for cut in cuts if not set(cut.upstream).isdisjoint(learning)] or cuts)
    if cut is None:
        return None
    names = [trace.name_of(index) for index in (*sorted(cut.upstream), tensor) if trace.tensors[index].name]
    return about(_finding(trace, cut, cuts), *names)


def _constant_terms(trace: Trace, learning: Collection[int]) -> Iterator[Finding]:
    """Terms that are added to the loss and cannot move anything."""
    terms = loss_terms(trace)
    added: dict[int, list[Cut]] = defaultdict(list)
    for cut in trace.cuts:
        sums = [trace.outputs[node][0] for node in cut.added_at]
        if terms.issuperset(sums) and is_only_added(trace, cut):
            for tensor in sums:
                added[tensor].append(cut)
    for index in terms.intersection(trace.leaves):
        facts = trace.tensors[index].facts
        if (facts and not facts.parameter and index not in learning) or index in trace.roots:
            added[index] = cuts_behind(trace, index)
    for index, cuts in added.items():
        blamed = likeliest([cut for cut in cuts if not set(cut.upstream).isdisjoint(learning) or index in trace.roots])
        if blamed is not None:
            finding = _with_names(trace, blamed, learning)
            if index not in trace.roots or index not in trace.leaves:
                finding.message += f" That makes one term of {names_of_roots(trace)} a constant, which trains nothing."
            yield finding


def _partly_cut(trace: Trace, learning: Collection[int]) -> Iterator[Finding]:
    """Two cuts that are nearly always slips, although the parameters still get a gradient by another way.

    A derivative that goes straight into the loss is a physics residual or a penalty; one that goes back into a
    network is an adversarial step. A sample that goes into a network is a latent code, unless it is also scored.
    """
    for cut in trace.cuts:
        sources = [leaf for leaf in cut.upstream if leaf in learning and trace.tensors[leaf].node is not None]
        if cut.kind not in ("derivative", "sample") or not cut.consumers or not sources:
            continue
        later = downstream(trace, [tensor for node in cut.consumers for tensor in trace.outputs[node]])
        into_network = any(trace.nodes[trace.tensors[tensor].node or 0].op in _LAYERS for tensor in later)
        if cut.kind == "derivative" and into_network:
            continue
        if cut.kind == "sample" and (not into_network or _is_scored(trace, cut, sources)):
            continue
        finding = _with_names(trace, cut, learning)
        finding.message += (
            f" The part of {names_of_roots(trace)} that depends on it does not train the layers before this line."
        )
        yield replace(finding, severity="warning")


def _is_scored(trace: Trace, cut: Cut, sources: list[int]) -> bool:
    """As in REINFORCE, the sample is compared with the distribution that it came from, or picks from it."""
    from_distribution = downstream(trace, sources)
    scoring = [node for node in cut.consumers if trace.nodes[node].op not in {*_LAYERS, "cat", "stack", "embedding"}]
    return any(trace.edges[edge].tensor in from_distribution for node in scoring for edge in trace.inputs[node])


def _with_names(trace: Trace, cut: Cut, learning: Collection[int]) -> Finding:
    """The constants that came of a cut, latest first, and then the leaves that miss their gradient."""
    at = trace.cuts.index(cut)
    made = [t.name for t in trace.tensors if t.name and t.facts and at in t.facts.cuts and not t.facts.parameter]
    behind = [trace.name_of(leaf) for leaf in sorted(cut.upstream) if leaf in learning]
    return about(_finding(trace, cut), *(name for name in reversed(made) if "#" not in name), *behind)
