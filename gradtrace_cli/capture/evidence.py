"""Gathers from the live program the facts that findings rest on and a trace does not hold."""

from __future__ import annotations

import ast
import inspect
import linecache
import re
import textwrap
from collections.abc import Iterator

import torch
from torch import Tensor

from gradtrace_cli.capture.operations import Role
from gradtrace_cli.capture.snapshot import Snapshot
from gradtrace_cli.model.evidence import Failure, LeafState, Observation, Overwrite
from gradtrace_cli.model.trace import Location, Site
from gradtrace_cli.source.positions import LIBRARY, USER, Positions, shown_path
from gradtrace_cli.torch_compat.nodes import custom_backward, saved_tensors, saved_value
from gradtrace_cli.torch_compat.tensors import Gradients, storage_key, version_of

# Operations whose derivative is infinite or undefined somewhere, and the saved value that shows where.
_SINGULAR = {
    **dict.fromkeys(
        ("log", "log2", "log10", "log1p", "acos", "asin", "atanh", "acosh", "pow", "erfinv", "logit"), "self"
    ),
    **dict.fromkeys(("sqrt", "rsqrt", "reciprocal", "std", "norm", "linalg_vector_norm", "hypot", "exp"), "result"),
    **dict.fromkeys(("div", "atan2", "xlogy"), "other"),
}
_SAVED_AS = {"self": "input", "result": "result", "other": "second operand"}
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


def source_lines(positions: Positions, pattern: str) -> Iterator[Location]:
    """The lines of the user's files that match, comments aside."""
    for file in dict.fromkeys(code.code.co_filename for code in list(positions.codes.values()) if code.kind == USER):
        for line, text in enumerate(linecache.getlines(file), 1):
            if re.search(pattern, text.partition("#")[0]):
                yield Location(shown_path(file), line, "", text.strip())


def note_singular_value(
    seen: Observation, snapshot: Snapshot, node: int, results: Gradients, gradients: Gradients
) -> None:
    """Called after a node has run, while it still holds what it saved."""
    name = _SINGULAR.get(seen.trace.nodes[node].op)
    if name is None or gradients[0] is None:
        return
    for result in results:
        if result is None or result.layout is not torch.strided or result.isfinite().all():
            continue
        live = snapshot.graph.nodes[node]
        # Reading a checkpointed value would use it up, and those are not among the saved tensors.
        value = dict(saved_tensors(live)).get(name)
        if value is not None and gradients[0].isfinite().all():
            bad = value[~result.isfinite()] if value.shape == result.shape else value.flatten()
            seen.singular[node] = f"its {_SAVED_AS[name]} is {bad[bad.abs().argmin()].item():.4g} there"


def describe_leaves(seen: Observation, snapshot: Snapshot) -> None:
    positions, models = snapshot.session.positions, snapshot.models
    optimized = {key for optimizer in seen.optimizers for key in optimizer.keys}
    owners = {id(parameter.tensor): parameter for parameter in models.parameters}
    misled = [path for path, module in models.modules.items() if vars(module).get("requires_grad") is True]
    attempt = next(source_lines(positions, r"\.requires_grad\s*=\s*True"), None) if misled else None
    for index, record in snapshot.records.items():
        tensor, facts = record.tensor, seen.trace.tensors[index].facts
        if tensor is None or facts is None or not (facts.parameter or facts.requires_grad or facts.key in optimized):
            continue
        built_by_library = (
            record.where is not None and record.where.library is not None and record.where.library.kind == LIBRARY
        )
        state = seen.states[index] = LeafState(record.key, None, True, record.loaded or built_by_library)
        state.frozen_by_default = record.frozen_by_default
        state.written_at = record.written_at.site if record.written_at else None
        if facts.requires_grad and facts.key not in optimized and optimized and tensor.layout is torch.strided:
            # An update through .data leaves the version as it was, so some values are read too.
            sample = (
                tensor.detach().flatten()[:: max(1, tensor.numel() // 16)]
                if type(tensor) in (Tensor, torch.nn.Parameter)
                else None
            )
            state.fingerprint = (version_of(tensor), None if sample is None else str(sample.tolist()))
        owner = owners.get(id(tensor))
        holder = owner.model if owner else seen.trace.tensors[index].name or ""
        state.unregistered = any(holder.startswith(f"{variable}.") for variable in models.variables)
        if owner is not None:
            state.training = owner.module.training
            if attempt and any(f"{owner.module_path}.".startswith(f"{path}.") or not path for path in misled):
                state.unfreeze_attempt = Site((attempt,))


def find_never_stepped(snapshot: Snapshot) -> set[int]:
    """The optimizers whose variable is never stepped in the source, nor handed to anything that could step it."""
    session = snapshot.session
    harmless = r"\.(zero_grad|param_groups|state_dict|step\b(?!\s*[(,)]))|[\w\s,]*=[^=]"
    names = session.optimizers.named_in(snapshot.scope)
    return {
        key for key, name in names.items() if not any(source_lines(session.positions, rf"\b{name}\b(?!{harmless})"))
    }


def describe_layers(seen: Observation, snapshot: Snapshot) -> None:
    built_at = snapshot.session.observer.built_at
    seen.built_at = {
        index: built_at[id(c.module)].site for c, index in snapshot.calls.items() if id(c.module) in built_at
    }


def find_backward_returns(seen: Observation, snapshot: Snapshot) -> None:
    """For each edge that a custom backward left empty or zero, the `return` that did it."""
    trace = seen.trace
    for index, edge in enumerate(trace.edges):
        if trace.nodes[edge.consumer].custom and (edge.grad is None or edge.grad.norm == 0 or not edge.grad.finite):
            function = inspect.unwrap(custom_backward(snapshot.graph.nodes[edge.consumer]))
            try:
                lines, first = inspect.getsourcelines(function)
                tree = ast.parse(textwrap.dedent("".join(lines)))
            except (OSError, TypeError, SyntaxError):
                continue
            returns = [node for node in ast.walk(tree) if isinstance(node, ast.Return)]
            if returns and snapshot.session.positions.kind_of_file(function.__code__.co_filename) == USER:
                line = max(returns, key=lambda node: ("None" in ast.unparse(node), node.lineno)).lineno
                file = shown_path(function.__code__.co_filename)
                seen.backward_returns[index] = Location(file, first + line - 1, "backward", lines[line - 1].strip())


def find_overwrite(snapshot: Snapshot, message: str, ran: bytearray) -> Overwrite:
    """After "modified by an inplace operation": the node that could not run, and the write that spoiled it."""
    trace, writes = snapshot.trace, snapshot.session.observer.writes
    versions = _VERSIONS.search(message)
    now, expected = map(int, versions.groups()) if versions else (1, 0)
    for node in reversed(range(len(ran))):
        live = snapshot.graph.nodes[node]
        for name, tensor in () if ran[node] else saved_tensors(live):
            try:
                live.saved_tensors if name == "tensors" and trace.nodes[node].custom else saved_value(live, name)
            except RuntimeError as error:
                found = _VERSIONS.search(str(error))
                write = writes.first_after(tensor, int(found[2])) if found else None
                if write is not None:
                    return Overwrite(node, _saved_tensor(snapshot, node, name, tensor), write[1], write[2].site)
    write = writes.latest_to_reach(expected + 1) or writes.latest_to_reach(now)
    return Overwrite(None, None, write[1] if write else None, write[2].site if write else trace.site)


def _saved_tensor(snapshot: Snapshot, node: int, name: str, tensor: Tensor) -> int | None:
    trace, storage = snapshot.trace, storage_key(tensor)
    if name.startswith("result"):
        return trace.outputs[node][0]
    sharing = (index for index, other in snapshot.objects.items() if storage_key(other) == storage)
    inputs = [trace.edges[edge].tensor for edge in trace.inputs[node]]
    alike = [index for index in inputs if trace.tensors[index].shape == tuple(tensor.shape)]
    return next(sharing, alike[0] if len(alike) == 1 else None)


def find_failure(snapshot: Snapshot, message: str) -> Failure | None:
    """Whether the error that the script died of is about a tensor's place in the graph."""
    failed = snapshot.session.observer.failed
    if failed is None:
        return None
    operation, tensor, where = failed
    if operation.role is Role.NEEDS_HISTORY and re.search(r"require\w*[ _]grad", message):
        kind = "no_history"
    elif re.search(r"non-leaf Tensor|flags of leaf variables", message):
        kind = "not_leaf"
    elif "leaf Variable that requires grad is being used in an in-place" in message:
        kind = "leaf_inplace"
    else:
        return None
    return Failure(kind, operation.name, snapshot.index_of(tensor), where.site)
