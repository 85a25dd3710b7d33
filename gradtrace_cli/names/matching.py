"""The one matcher: which of some names a typed text means. `pictures/page/assets/matching.js` follows it."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from gradtrace_cli.model.modules import path_prefixes
from gradtrace_cli.model.trace import Names, Trace
from gradtrace_cli.names.globs import RANGES, glob_regex, is_glob
from gradtrace_cli.names.spelling import occurrences

_SUBSCRIPT = re.compile(rf"""(?<!\.)\[\s*(?:(?P<number>-?[0-9]{{1,18}})|(\*|{RANGES})|"([^"]*)"|'([^']*)')\s*\]""")


class Matcher:
    """Matches a name or a pattern against names, however gradtrace printed it or the script spells it.

    A text has several readings, which are tried in turn: as it is typed, with its subscripts as parts of a path, below
    a variable that holds a module, and as the ending of a path. The first reading that matches anything is meant.
    """

    def __init__(self, names: Names | None = None) -> None:
        """A history has no `names`, only those of its parameters."""
        self._names = names or Names()
        self._is_history = names is None

    def select(self, text: str, among: Collection[str]) -> set[str]:
        for reading in dict.fromkeys(self._readings(text.strip())):
            if found := _fitting(reading, among):
                return found
        return set()

    def select_at_any_depth(self, text: str, among: Collection[str]) -> set[str]:
        """Also the paths that end with the text, even if it is a whole path too: `mlp` gives `mlp` and `h.0.mlp`."""
        return self.select(text, among) | _fitting(f"*.{text.strip()}", among)

    def select_with_members(self, text: str, among: Collection[str]) -> set[str]:
        """A module stands for the names below it."""
        return _members(self.select(text, _with_holders(among)), among)

    def select_for_certain(self, text: str, among: Collection[str]) -> set[str]:
        """The same, but a text that means something else in the run, or is an ambiguous ending, selects nothing."""
        known = _with_holders([*among, *self._names.modules, *self._names.parameters])
        found = self.select(text, known)
        is_plain = not is_glob(text) and "[" not in text
        if is_plain and len({name.partition("#")[0] for name in found}) > 1:
            return set()
        return _members(found, among)

    def _readings(self, typed: str) -> Iterator[str]:
        text = typed.removesuffix(".grad")
        yield typed
        yield text
        yield from self._as_paths(text)
        for variable, path in self._names.module_variables.items():
            rest = text.removeprefix(variable)
            if text.startswith(variable) and rest[:1] in ("", ".", "[", "#"):
                yield from self._as_paths(path + rest)
        yield f"*.{typed}"
        yield f"*.{_dotted(text)}"
        first, _, rest = _dotted(text).partition(".")
        if rest and self._may_be_the_model(first, rest):
            yield rest

    def _may_be_the_model(self, first: str, rest: str) -> bool:
        """Whether a text's first part can be dropped, since the run does not say what the user calls the model."""
        if self._is_history:
            return True
        names = self._names
        is_nameless = "" in names.modules and "" not in names.module_variables.values()
        # A mistyped `encodr.*` must not come to mean everything.
        return is_nameless and first not in names.modules and not rest.startswith("*")

    def _as_paths(self, text: str) -> Iterator[str]:
        """`net[1]` is the member that is called 1, or else the second member."""
        yield _dotted(text)
        path = text.removeprefix(".")
        while (subscript := _SUBSCRIPT.search(path)) is not None:
            holder, key = path[: subscript.start()], _key(subscript)
            member = member_at(self._names, holder, int(key)) if subscript["number"] else key
            path = f"{holder}.{member}{path[subscript.end() :]}".removeprefix(".")
        yield path


def member_at(names: Names, holder: str, position: int) -> str:
    """What a module calls its member at a position. If it has none there, the number itself."""
    prefix = f"{holder}." if holder else ""
    inside = [path.removeprefix(prefix) for path in names.modules if path.startswith(prefix)]
    members = [path for path in inside if path and "." not in path]
    return members[position] if -len(members) <= position < len(members) else str(position)


def calls_matching(trace: Trace, text: str) -> set[int]:
    """The calls of the modules that a text means. A ModuleList is never called, so it stands for its members."""
    calls, matcher = _calls_by_name(trace, text), Matcher(trace.names)
    found = matcher.select(text, calls) or matcher.select_with_members(text, calls)
    return {call for name in found for call in calls[name]}


def calls_below(trace: Trace, text: str) -> set[int]:
    """The calls of the modules that a text means at any depth, and of all their members."""
    calls = _calls_by_name(trace, text)
    found = Matcher(trace.names).select_at_any_depth(text, _with_holders(calls))
    return {call for name in _members(found, calls) for call in calls[name]}


def _calls_by_name(trace: Trace, text: str) -> dict[str, list[int]]:
    """Single calls, as in `cell#2`, are there only for a text that asks for them. Otherwise `*2` would match."""
    calls: dict[str, list[int]] = {}
    paths = [call.module for call in trace.calls]
    for index, (path, number) in enumerate(zip(paths, occurrences(paths), strict=True)):
        if path:
            calls.setdefault(f"{path}#{number}" if "#" in text else path, []).append(index)
    return calls


def _fitting(reading: str, among: Collection[str]) -> set[str]:
    return set(filter(glob_regex(reading).fullmatch, among))


def _with_holders(names: Collection[str]) -> set[str]:
    """With the paths of the modules that hold them. That of a lone model is empty."""
    return {"", *(prefix for name in names for prefix in path_prefixes(name))}


def _members(holders: set[str], among: Collection[str]) -> set[str]:
    return {name for name in among if not holders.isdisjoint(["", *path_prefixes(name)])}


def _dotted(text: str) -> str:
    """`blocks[0].heads["a"]` gives `blocks.0.heads.a`."""
    return _SUBSCRIPT.sub(lambda subscript: f".{_key(subscript)}", text).removeprefix(".")


def _key(subscript: re.Match[str]) -> str:
    return "".join(filter(None, subscript.groups()))
