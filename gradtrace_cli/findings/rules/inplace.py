"""inplace: a tensor that backward needs was changed in place.

y = torch.relu(y)
y += x    # relu has saved y
"""

from __future__ import annotations

from collections.abc import Iterator

from gradtrace_cli.findings.common import at_nodes, library_line, plain_names, related
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.timeline import Timeline
from gradtrace_cli.model.evidence import Backward, Misuse, Overwrite
from gradtrace_cli.model.trace import Finding, Trace
from gradtrace_cli.queries.common.describe import label_of

_SPELLED = {"add": "+=", "sub": "-=", "mul": "*=", "div": "/=", "truediv": "/=", "setitem": "assignment to an element"}


class InPlace(Rule):
    """The rule for a tensor that backward needs and that was changed in place."""

    kind = "inplace"
    needs = (Overwrite, Misuse)

    def explain_crash(self, seen: Backward, timeline: Timeline) -> Iterator[Finding]:
        for overwrite in seen.all(Overwrite):
            yield at_nodes(_finding(seen.trace, overwrite), seen.trace, [overwrite.node])
        for misuse in seen.all(Misuse):
            if seen.raised("leaf_overwritten") and misuse.operation != "grad":
                name = label_of(seen.trace, misuse.tensor)
                message = f"This writes in place to {name}, a leaf that requires grad, outside torch.no_grad()."
                fix = "Put the update under torch.no_grad(), or write to a clone."
                yield Finding(self.kind, "error", message, misuse.site.location, [name], fix)


def _finding(trace: Trace, found: Overwrite) -> Finding:
    names = [] if found.tensor is None else plain_names(trace, found.tensor)[:1]
    message = "A tensor that backward needs was changed in place, by something that gradtrace could not see."
    if found.how is not None:
        how = _SPELLED.get(found.how, found.how)
        message = (
            f"This changes {next(iter(names), 'a tensor')} in place ({how}), but backward still needs its old value."
        )
    fix = "Compute a new tensor instead (`y = y + x`, inplace=False), or .clone() it before writing."
    if found.by_optimizer:
        fix = "Run every backward that uses these weights before the step, or run the forward pass again after it."
    saver = None if found.node is None else trace.nodes[found.node]
    lines = related((f"saved here, by {saver.op}", saver.site.location)) if saver else []
    lines += related(library_line(found.site))
    return Finding(InPlace.kind, "error", message, found.site.location, names, fix, [], lines)
