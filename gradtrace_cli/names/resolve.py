"""Finds what a typed name means, by the first naming rule that matches."""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradtrace_cli.model.errors import GradtraceError, UnknownNameError
from gradtrace_cli.model.modules import enclosing_modules, nodes_inside, outputs_of, path_prefixes
from gradtrace_cli.model.reporting import Remarks
from gradtrace_cli.model.trace import Local, Location, Site, Trace
from gradtrace_cli.names.globs import expand_ranges, is_glob
from gradtrace_cli.names.indexing import Item, Selection, narrowed, split_index
from gradtrace_cli.names.library_names import library_variables
from gradtrace_cli.names.matching import Matcher, member_at
from gradtrace_cli.names.naming import every_name, local_stems
from gradtrace_cli.names.spelling import Key, Spelling, Variable, function_matches, parse_name

# Looks a variable up in the running program, and gives a tensor's index or a module's path.
LiveLookup = Callable[[Variable], int | str | None]

_MOST_CANDIDATES = 8


@dataclass(frozen=True)
class Region:
    """A part of the graph that a path can pass through: some nodes, or else some tensors."""

    nodes: frozenset[int] = frozenset()
    tensors: frozenset[int] = frozenset()


@dataclass
class _Match:
    """What a naming rule found: the values, and the module or the nodes that computed them."""

    values: list[int]
    module: str | None = None
    nodes: set[int] | None = None


class Resolver:
    """Finds the tensors, modules and regions that typed names mean in one trace."""

    def __init__(self, trace: Trace, remarks: Remarks, live: LiveLookup | None = None) -> None:
        self.trace = trace
        self._remarks = remarks
        self._live = live

    def tensor(self, text: str) -> int:
        found = self.tensors(text)
        if len(found) > 1:
            raise GradtraceError(f"'{text}' names {len(found):,} tensors, and one is needed here.")
        return found[0]

    def tensors(self, text: str) -> list[int]:
        """One tensor, or every one that `h#*` or a pattern stands for."""
        if self.is_pattern(text) and (found := self.matching(text)):
            return list(found.values())
        spelling = parse_name(text)
        return self._pick(spelling, self._match(spelling))

    def is_pattern(self, text: str) -> bool:
        """`2 * x` looks like one, and may be the source of a result."""
        return is_glob(text) and not self.knows(text)

    def matching(self, pattern: str) -> dict[str, int]:
        """The tensors that a pattern stands for, each under the best of its names that matches."""
        named = list(every_name(self.trace))
        matches = Matcher(self.trace.names).select(pattern, [name for _, name in named])
        if not matches:  # node ids and a library's variables are rolled too, and only the naming rules know them
            known = [name for name in expand_ranges(pattern) if self.knows(name) and self.module(name) is None]
            return {name: self.tensor(name) for name in known}
        best = {tensor: name for tensor, name in reversed(named) if name in matches}
        return {name: tensor for tensor, name in named if best.get(tensor) == name}

    def selection(self, text: str) -> Selection:
        """One tensor, or the elements of it that an index picks."""
        indexed = self._indexed(text)
        if indexed is None:
            return Selection(self.tensor(text))
        stem, items = indexed
        outer = self.selection(stem)
        if (own := self._expression(parse_name(text))) is not None:
            self._remarks.add(
                f"{text} means those elements of {stem}, with all their uses. The tensor that the script made by "
                f"that index is {self.trace.name_of(own.values[0])}."
            )
        return narrowed(outer, self.trace.tensors[outer.tensor].shape, items, stem, text)

    def _indexed(self, text: str) -> tuple[str, list[Item]] | None:
        """`batch[0]` and `net[0]` are whole names if there is such a list or module."""
        found, spelling = split_index(text), parse_name(text)
        if found is None or self._variable(spelling) or self._parameter_or_module(spelling):
            return None
        if len(found[1]) == 1 and self.is_container(found[0]):
            return None
        is_tensor = self.knows(found[0]) or self._indexed(found[0]) is not None
        return found if is_tensor else None

    def is_container(self, text: str) -> bool:
        """Whether a name means a module whose members have numbers."""
        module = self.module(text)
        return module is not None and f"{module}.0".lstrip(".") in self.trace.names.modules

    def knows(self, text: str) -> bool:
        return self._find(parse_name(text)) is not None

    def module(self, text: str) -> str | None:
        """The path of the module that a name means, if it means one."""
        spelling = parse_name(text)
        match = self._find(spelling) if spelling.stem == spelling.text else None
        return match.module if match else None

    def regions(self, text: str) -> list[Region]:
        """One for a name, and for a pattern one for each module or tensor that it stands for."""
        if not self.is_pattern(text):
            return [self._region(text)]
        listed = expand_ranges(parse_name(text).text)
        if not any(map(is_glob, listed)):
            return list(map(self._region, listed))
        return self._regions_matching(text) or [self._region(text)]  # which says that nothing is called so

    def _regions_matching(self, pattern: str) -> list[Region]:
        """`*` crosses dots, so what lies inside a module that matches is no match of its own."""
        ran = {path for paths in set(enclosing_modules(self.trace)) for path in paths if path}
        tensors = {name: tensor for tensor, name in every_name(self.trace)}
        matches = Matcher(self.trace.names).select(pattern, [*ran, *tensors])
        modules = matches & ran
        outermost = [path for path in modules if modules.isdisjoint(path_prefixes(path)[:-1])]
        outside = {tensors[name] for name in matches if modules.isdisjoint(path_prefixes(name.partition("#")[0]))}
        return [
            *(self._region_of(Spelling(path, path), self._module_match(path)) for path in sorted(outermost)),
            *(Region(tensors=frozenset([tensor])) for tensor in sorted(outside)),
        ]

    def _region(self, text: str) -> Region:
        spelling = parse_name(text)
        return self._region_of(spelling, self._match(spelling))

    def _region_of(self, spelling: Spelling, match: _Match) -> Region:
        """A module or a line stands for all that it computed, at every call."""
        if spelling.pick is None:
            nodes = match.nodes if match.module is None else nodes_inside(self.trace, match.module)
            if nodes:
                return Region(nodes=frozenset(nodes))
            if match.module is not None and match.values:
                self._remarks.add(
                    f"{spelling.text} adds no operation to the graph, so it stands for the tensor that it returns, "
                    "with every use of that tensor."
                )
                return Region(tensors=frozenset(match.values))
        return Region(tensors=frozenset(self._pick(spelling, match)))

    def _pick(self, spelling: Spelling, match: _Match) -> list[int]:
        values, stem = match.values, spelling.stem
        if not values:
            raise GradtraceError(f"The module '{stem}' was not called in this step, so it has no output.")
        if spelling.every:
            return values
        if spelling.pick is None:
            if len(set(values)) > 1:
                raise self._ambiguous(stem, [(f"{stem}#{n}", value) for n, value in enumerate(values, 1)])
            return values[:1]
        if abs(spelling.pick) > len(values):
            raise GradtraceError(f"There is no '{spelling.text}': the last value is {stem}#{len(values)}.")
        index = spelling.pick - 1 if spelling.pick > 0 else spelling.pick  # #1 is the first, and #-1 the last
        return [values[index]]

    def _match(self, spelling: Spelling) -> _Match:
        match = self._find(spelling)
        if match is None:
            raise self._unknown(spelling)
        return match

    def _find(self, spelling: Spelling) -> _Match | None:
        rules = (self._gradient_of, self._variable, self._parameter_or_module, self._local, self._line, self._node)
        printed = (self._expression, self._path_ending, self._library_variable)
        return next(filter(None, (rule(spelling) for rule in (*rules, *printed))), None)

    def _gradient_of(self, spelling: Spelling) -> _Match | None:
        """Whoever asks about `w.grad` means the gradient of w."""
        owner = spelling.text.removesuffix(".grad")
        if owner in (spelling.text, "") or not self.knows(owner) or self.module(owner) is not None:
            return None
        return _Match(self.tensors(owner))

    def _variable(self, spelling: Spelling) -> _Match | None:
        variable, names = spelling.variable, self.trace.names
        if variable is None:
            return None
        found = self._live(variable) if self._live else None
        if found is None:
            found = names.variables.get(str(variable))
        if isinstance(found, int):
            # A variable has one value now; its earlier values belong to the rule for locals.
            return _Match([found]) if spelling.pick is None and not spelling.every else None
        if found is not None:
            return self._by_path(found)
        for end in range(len(variable.accessors), -1, -1):
            owner = names.module_variables.get(str(Variable(variable.root, variable.accessors[:end])))
            if owner is not None:
                return self._by_path(self._extend(owner, variable.accessors[end:]))
        return None

    def _extend(self, path: str, accessors: Iterable[str | Key]) -> str:
        for accessor in accessors:
            key = accessor if isinstance(accessor, str) else accessor.value
            member = member_at(self.trace.names, path, key) if isinstance(key, int) else key
            path = f"{path}.{member}" if path else member
        return path

    def _parameter_or_module(self, spelling: Spelling) -> _Match | None:
        found = self._by_path(spelling.stem)
        if found is None and (variable := spelling.variable) is not None:
            return self._by_path(self._extend(variable.root, variable.accessors))
        return found

    def _by_path(self, path: str) -> _Match | None:
        names = self.trace.names
        if path in names.parameters:
            return _Match([names.parameters[path]])
        return self._module_match(path) if path in names.modules else None

    def _module_match(self, path: str) -> _Match:
        return _Match(outputs_of(self.trace, path), module=path)

    def _local(self, spelling: Spelling) -> _Match | None:
        if spelling.local is None:
            return None
        found = self._locals_called(*spelling.local)
        if any(local.values != found[0].values for local in found):
            stems = dict(zip(map(id, self.trace.names.locals), local_stems(self.trace), strict=True))
            typed = [(stems[id(local)] + ("#1" if len(local.values) > 1 else ""), local.values[0]) for local in found]
            raise self._ambiguous(spelling.stem, typed)
        return _Match(found[0].values) if found else None

    def _locals_called(self, function: str | None, name: str) -> list[Local]:
        """Of several, the likeliest."""
        every = self.trace.names.locals
        found = [local for local in every if local.name == name and function_matches(local.function, function)]
        if function is not None:
            return [local for local in found if local.function == function] or found
        found = [local for local in found if local.visible] or found
        # Lightning's validation_step runs first, with the same names as training_step.
        return list(filter(self._is_in_graph, found)) or found

    def _is_in_graph(self, local: Local) -> bool:
        return any(self.trace.tensors[value].node is not None for value in local.values)

    def _line(self, spelling: Spelling) -> _Match | None:
        if spelling.line is None:
            return None
        file, line = spelling.line
        on_line = _nodes_on_line(self.trace, file, line)
        if not on_line:
            return None
        files = sorted({frame.file for frame in on_line.values()})
        if len(files) > 1:
            raise GradtraceError(f"'{spelling.stem}' is ambiguous. Use {' or '.join(f'{f}:{line}' for f in files)}.")
        operations = {index for index in on_line if not self.trace.nodes[index].is_leaf}
        functions = {frame.function for frame in on_line.values()}
        return _Match(_results_of_line(self.trace, operations or set(on_line), functions), nodes=operations)

    def _node(self, spelling: Spelling) -> _Match | None:
        if spelling.node is None:
            return None
        trace = self.trace
        number, slot = spelling.node
        for index, node in enumerate(trace.nodes):
            if node.number == number:
                values = [tensor for tensor in trace.outputs[index] if slot in (None, trace.tensors[tensor].slot)]
                whole_operation = slot is None and not node.is_leaf
                if values:
                    return _Match(values, nodes={index} if whole_operation else None)
        return None

    def _expression(self, spelling: Spelling) -> _Match | None:
        """Unnamed results are shown as their source, such as `2 * x`, so that can be typed too."""
        trace = self.trace
        wanted = "".join(spelling.stem.split())
        for source, results in trace.expression_results.items():
            if "".join(source.split()) == wanted:
                nodes = {i for i, node in enumerate(trace.nodes) if node.site.expression == source and not node.is_leaf}
                return _Match(results, nodes=nodes)
        return None

    def _path_ending(self, spelling: Spelling) -> _Match | None:
        """Long rows shorten transformer.h.3.mlp to h.3.mlp."""
        names = self.trace.names
        paths = [path for path in (*names.modules, *names.parameters) if path.endswith(f".{spelling.stem}")]
        return self._by_path(paths[0]) if len(paths) == 1 and "." in spelling.stem else None

    def _library_variable(self, spelling: Spelling) -> _Match | None:
        """Pictures show these, as in query_states#1. With no number, the user's own may be yet to come."""
        values = None if spelling.stem == spelling.text else library_variables(self.trace).get(spelling.stem)
        return _Match(values) if values else None

    def _ambiguous(self, name: str, candidates: list[tuple[str, int]]) -> GradtraceError:
        def describe(candidate: tuple[str, int]) -> str:
            location = self.trace.site_of(candidate[1]).location
            return f"  {candidate[0]}" + (f"  ({location})" if location else "")

        lines = [describe(candidate) for candidate in candidates[:_MOST_CANDIDATES]]
        if len(candidates) > _MOST_CANDIDATES:
            lines[-2:] = [f"  ... {len(candidates) - _MOST_CANDIDATES + 1:,} more", describe(candidates[-1])]
        return GradtraceError("\n".join([f"'{name}' is ambiguous. It can mean:", *lines]))

    def _unknown(self, spelling: Spelling) -> UnknownNameError:
        if spelling.line is not None:
            return UnknownNameError(f"No tensor in the graph was made at {spelling.stem}.")
        if (indexed := self._indexed(spelling.text)) is not None:
            return UnknownNameError(f"'{spelling.text}': a whole tensor is needed here, such as {indexed[0]}.")
        before, bracket, _ = spelling.text.rpartition("[")
        if bracket and before.strip() and self.knows(before) and self.module(before) is None:
            return UnknownNameError(f"'{spelling.text}': an index holds only whole numbers, slices and '...'.")
        names, stem = self.trace.names, spelling.stem
        known = [*names.variables, *names.parameters, *filter(None, names.modules), *local_stems(self.trace)]
        known = list(dict.fromkeys(known))
        endings = [name for name in known if name.endswith(f".{stem}")]
        if len(endings) > 1:
            return UnknownNameError(
                f"Nothing is called '{stem}'. Did you mean {', '.join(endings[:3])}? "
                f"{len(endings):,} names end so, and --of '*.{stem}' takes them all."
            )
        near = endings or difflib.get_close_matches(stem, known, 4)
        if near:
            return UnknownNameError(f"Nothing is called '{stem}'. Did you mean {', '.join(near)}?")
        some = f" Some names: {', '.join(known[:6])}." if known else ""
        return UnknownNameError(f"Nothing is called '{stem}'.{some} `gradtrace grads` lists every name.")


def _nodes_on_line(trace: Trace, file: str, line: int) -> dict[int, Location]:
    """The nodes that were made while a line ran, each with that line's frame."""
    sites = {id(node.site): node.site for node in trace.nodes}
    frames = {key: _frame_at(site, file, line) for key, site in sites.items()}
    return {index: frame for index, node in enumerate(trace.nodes) if (frame := frames[id(node.site)])}


def _results_of_line(trace: Trace, nodes: set[int], functions: set[str]) -> list[int]:
    """What outlasts the line: a root, a value in one of its function's variables, or one that another line uses."""
    kept = {value for local in trace.names.locals if local.function in functions for value in local.values}
    kept.update(trace.roots)
    return [
        tensor
        for node in sorted(nodes)
        for tensor in trace.outputs[node]
        if tensor in kept or any(trace.edges[edge].consumer not in nodes for edge in trace.uses[tensor])
    ]


def _frame_at(site: Site, file: str, line: int) -> Location | None:
    wanted = os.path.normpath(file)
    for frame in (*site.frames, site.library):
        if frame and frame.line == line and (frame.file == wanted or frame.file.endswith(os.sep + wanted)):
            return frame
    return None
