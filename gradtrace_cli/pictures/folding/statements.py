"""Groups the operations of one module as its source does: by line, and by call of a function.

Without this, a call such as `kl_divergence(q, p)` is a dozen nameless products and sums.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Literal

from gradtrace_cli.model.trace import Site, Trace
from gradtrace_cli.pictures.folding.groups import NodeGroup, gather

_MOST_FRAMES = 4  # a recursive function would otherwise nest as deep as it went

Arrange = Callable[[list[NodeGroup]], list[NodeGroup]]


@dataclass(eq=False)
class _Scope:
    """A piece of source that operations run in. A "helper" is a function of the user's."""

    kind: Literal["line", "helper", "expression", "library"]
    name: str = ""
    frames: int = 0  # of a line: how many user frames an operation has that is written on it


class Statements:
    """The operations of one module, grouped as its source groups them: by line and by call of a function."""

    def __init__(self, trace: Trace, parts: list[NodeGroup], arrange: Arrange, compact: bool) -> None:
        """Unless `compact`, only what the user wrote as one operation becomes one group."""
        self._trace, self._parts, self._arrange, self._compact = trace, parts, arrange, compact
        self._known: dict[tuple[_Scope | None, object], _Scope] = {}
        sites = {id(site): site for site in map(self._site, parts)}
        levels = zip(*(reversed(site.frames) for site in sites.values()), strict=False)
        shared = len(list(takewhile(lambda frames: len(set(frames)) == 1, levels)))
        self._scopes = {key: self._scopes_of(site, max(shared - 1, 0)) for key, site in sites.items()}
        # Modules say more than lines do, so none is hidden inside a line.
        self._open = {scope for part in parts if part.kind == "call" for scope in self._scopes[id(self._site(part))]}

    def grouped(self) -> list[NodeGroup]:
        return self._group(self._parts, 0)

    def _site(self, part: NodeGroup) -> Site:
        return self._trace.nodes[part.nodes[0]].site if part.call is None else self._trace.calls[part.call].site

    def _scopes_of(self, site: Site, skipped: int) -> list[_Scope]:
        """Outermost first."""
        scopes: list[_Scope] = []

        def enter(key: object, scope: _Scope) -> None:
            scopes.append(self._known.setdefault((scopes[-1] if scopes else None, key), scope))

        frames = site.frames[::-1]
        for depth, frame in enumerate(frames[skipped : skipped + _MOST_FRAMES], skipped + 1):
            if scopes:
                enter((frame.file, frame.function), _Scope("helper", frame.function))
            enter(frame, _Scope("line", frames=depth))
        if len(frames) > skipped + _MOST_FRAMES:
            return scopes
        if frames and (site.expression or site.library):
            enter(site.expression, _Scope("expression"))
        if site.library and site.library.function.rpartition(".")[2] not in ("forward", ""):
            enter((site.library.file, site.library.function), _Scope("library", site.library.function))
        return scopes

    def _group(self, parts: list[NodeGroup], depth: int) -> list[NodeGroup]:
        def scope_of(part: NodeGroup) -> _Scope | None:
            scopes = self._scopes[id(self._site(part))]
            return scopes[depth] if depth < len(scopes) else None

        found: list[NodeGroup] = []
        for scope, alike in groupby(parts, scope_of):
            run = list(alike)
            if scope is None or len(run) == 1:
                found.extend(run)
            elif len(run) == len(self._parts) or not self._can_close(scope):
                found.extend(self._group(run, depth + 1))
            else:
                found.extend(self._close(scope, piece, depth) for piece in self._pieces(scope, run))
        return found

    def _can_close(self, scope: _Scope) -> bool:
        return scope not in self._open and (self._compact or scope.kind in ("expression", "library"))

    def _pieces(self, scope: _Scope, run: list[NodeGroup]) -> list[list[NodeGroup]]:
        """Each has one result. That also parts the turns of a loop whose body is one line."""
        trace, members = self._trace, {part.nodes[0] for part in run}
        pieces: list[list[NodeGroup]] = [[]]
        for part in run:
            pieces[-1].append(part)
            made = trace.outputs[part.nodes[0]]
            is_used_outside = any(trace.edges[e].consumer not in members for tensor in made for e in trace.uses[tensor])
            is_written_here = scope.kind == "expression" or len(self._site(part).frames) == scope.frames
            if is_used_outside or (is_written_here and any(trace.tensors[tensor].name for tensor in made)):
                pieces.append([])
        return [piece for piece in pieces if piece]

    def _close(self, scope: _Scope, piece: list[NodeGroup], depth: int) -> NodeGroup:
        children = self._arrange(self._group(piece, depth + 1))
        if len(children) == 1:
            return children[0]
        signature = hash(tuple(child.signature for child in children))
        group = gather("line" if scope.kind == "line" else "function", children, signature)
        group.function, group.layer = scope.name, scope.kind in ("expression", "library")
        return group
