"""Findings about values that left the graph."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from gradtrace_cli.findings.common import about, related
from gradtrace_cli.model.corridor import downstream, upstream
from gradtrace_cli.model.trace import Cut, Edge, Finding, Trace
from gradtrace_cli.queries.common.absence import blamed_line, cuts_behind, is_bad_update, likeliest
from gradtrace_cli.queries.common.describe import names_of_roots

# For each kind of cut: what it does, and the fix.
_WORDING = {
    "detach": (
        "{how} cuts the value off from its history",
        "Let this loss use the tensor without {how}.",
    ),
    "data": (".data gives the values without their history", "Use the tensor itself, without .data."),
    "number": (
        "{how} turns a tensor into a number, which has no history",
        "Keep it a tensor, and use torch's functions on it (torch.exp for math.exp, torch.stack for a list).",
    ),
    "numpy": (
        "{how} takes the value out of PyTorch, and its history is lost",
        "Do this computation with torch's functions.",
    ),
    "rebuild": (
        "{how} makes a new tensor from the values and drops their history",
        "Use the computed tensor as it is. To put several together, use torch.stack or torch.cat.",
    ),
    "copy": (
        "{how} copies the values without their history",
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
        "{how} switches off the recording of history",
        "Move the forward pass out from under it, or switch grad mode back on.",
    ),
    "checkpoint": (
        "A reentrant checkpoint records no history when none of its inputs requires grad",
        "Pass use_reentrant=False.",
    ),
    "truncated": (
        "{how} drops the fractions and the history",
        "Make the tensor that is written to with a float dtype.",
    ),
    "derivative": ("{how} gives derivatives that have no history", "Pass create_graph=True."),
    "no_create_graph": ("{how} gives gradients that have no history", "Pass create_graph=True."),
}
_SUMMING = frozenset(
    [
        "add",
        "sub",
        "rsub",
        "neg",
        "sum",
        "mean",
        "stack",
        "cat",
        "view",
        "reshape_alias",
        "squeeze",
        "unsqueeze",
        "to",
        "clone",
        "expand",
    ]
)
_LAYERS = ("mm", "addmm", "bmm", "convolution", "mkldnn_rnn_layer", "cudnn_rnn")
_SCALING = ("mul", "div")


def cut_finding(trace: Trace, cut: Cut, others: Collection[Cut] = ()) -> Finding:
    what, fix = (text.format(how=cut.how) for text in _WORDING.get(cut.kind, _WORDING["rebuild"]))
    location, evidence = blamed_line(cut), []
    if is_bad_update(cut):
        what = "This replaces a trainable tensor with a new one that has no history and does not require grad"
        fix = "Update it in place, as in `w -= lr * w.grad` under torch.no_grad()."
    elif cut.kind == "detach" and "numpy()" in (location.text if location else ""):
        what, fix = (text.format(how=".detach().numpy()") for text in _WORDING["numpy"])
    if cut.view:
        evidence.append(
            "A view made while grad mode is off (a slice, expand, view or transpose) reports requires_grad=True, but "
            "has no history. Whatever is computed from it reports False, though that operation is not at fault."
        )
    lines = [("computed here", cut.op_site.location)]
    if cut.consumers:
        lines.append(("used as a constant here", trace.nodes[cut.consumers[0]].site.location))
    for index in trace.leaves:
        facts = trace.tensors[index].facts
        if facts and not facts.parameter and any(trace.cuts[at] is cut for at in facts.cuts):
            evidence.append("Setting requires_grad=True afterwards silences the error, and brings no history back.")
            lines.append(("a new leaf is made here", facts.site.location))
            break
    lines += [
        (f"also cut by {other.how}", blamed_line(other))
        for other in others
        if other is not cut and other.kind != "discrete"
    ][:2]
    return Finding("cut", "error", f"{what}.", location, [], fix, evidence, related(*lines, besides=location))


def makes_a_target(trace: Trace, cut: Cut) -> bool:
    """Whether a cut looks like that of a teacher or a target network."""
    ops = [trace.nodes[node].op for node in cut.consumers]
    compared = all(op == "sub" or any(word in op for word in ("loss", "kl_div", "entropy")) for op in ops)
    return bool(ops) and (compared or cut.kind in ("grad_mode", "copy"))


def without_history(trace: Trace, tensor: int, learning: Collection[int]) -> Finding | None:
    """Why a tensor that was computed from trainable ones does not require grad. `learning` holds leaves."""
    cuts = cuts_behind(trace, tensor)
    cut = likeliest([cut for cut in cuts if not set(cut.upstream).isdisjoint(learning)] or cuts)
    if cut is None:
        return None
    names = [trace.name_of(index) for index in (*sorted(cut.upstream), tensor) if trace.tensors[index].name]
    return about(cut_finding(trace, cut, cuts), *names)


def constant_terms(trace: Trace, learning: Collection[int]) -> Iterator[Finding]:
    """Terms that are added to the loss and cannot move anything."""
    if not any(cut.feeds_root for cut in trace.cuts):
        return

    def is_linear(edge: Edge) -> bool:
        op = trace.nodes[edge.consumer].op
        return op in _SUMMING or (op in _SCALING and len(trace.inputs[edge.consumer]) == 1)

    # Wider tensors are activations, and adding a constant to those is an ordinary thing to do.
    terms = {index for index in upstream(trace, trace.roots, is_linear) if len(trace.tensors[index].shape or ()) <= 1}
    added: dict[int, list[Cut]] = {}
    for cut in trace.cuts:
        # A value that is also used as a target or weight was cut on purpose.
        if set(cut.consumers) <= set(cut.added_at):
            for node in cut.added_at:
                if trace.outputs[node][0] in terms:
                    added.setdefault(trace.outputs[node][0], []).append(cut)
    for index in terms.intersection(trace.leaves):
        facts = trace.tensors[index].facts
        if (facts and not facts.parameter and index not in learning) or index in trace.roots:
            added[index] = cuts_behind(trace, index)
    for index, cuts in added.items():
        blamed = likeliest([cut for cut in cuts if not set(cut.upstream).isdisjoint(learning) or index in trace.roots])
        if blamed is not None:
            finding = _with_names(trace, blamed, learning)
            if index not in trace.roots or index not in trace.leaves:
                finding.message += f" So a term of {names_of_roots(trace)} is a constant, and trains nothing."
            yield finding


def partly_cut(trace: Trace, learning: Collection[int]) -> Iterator[Finding]:
    """Two cuts that are nearly always slips, although the parameters still get a gradient by another way.

    A derivative that goes straight into the loss is a physics residual or a penalty; one that goes back into a
    network is an adversarial step. A sample that goes into a network is a latent code, unless log_prob scores it.
    """
    for cut in trace.cuts:
        if (cut.kind == "derivative" or cut.how == ".sample()") and cut.consumers:
            later = downstream(trace, [tensor for node in cut.consumers for tensor in trace.outputs[node]])
            into_network = any(trace.nodes[trace.tensors[tensor].node or 0].op in _LAYERS for tensor in later)
            libraries = (trace.nodes[node].site.library for node in cut.consumers)
            scored = any(library is not None and "distributions" in library.file for library in libraries)
            slip = not into_network if cut.kind == "derivative" else into_network and not scored
            if slip and any(leaf in learning and trace.tensors[leaf].node is not None for leaf in cut.upstream):
                finding = _with_names(trace, cut, learning)
                finding.message += f" The part of {names_of_roots(trace)} that depends on it trains nothing before it."
                yield about(finding, *finding.tensors, severity="warning")


def _with_names(trace: Trace, cut: Cut, learning: Collection[int]) -> Finding:
    """The constants that came of a cut, latest first, and then the leaves that miss their gradient."""
    at = trace.cuts.index(cut)
    made = [t.name for t in trace.tensors if t.name and t.facts and at in t.facts.cuts and not t.facts.parameter]
    behind = [trace.name_of(leaf) for leaf in sorted(cut.upstream) if leaf in learning]
    return about(cut_finding(trace, cut), *(name for name in reversed(made) if "#" not in name), *behind)
