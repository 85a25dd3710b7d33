"""Random programs, each compared with brute force."""

import os
import random
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import programs
import pytest
import torch
from oracle import Oracle

from gradtrace_cli.replay.memory import WIDEST_SEARCH

KINDS = {
    "plain": {},
    "hooks": {"hooks": programs.LINEAR_HOOKS},
    "edits": {"actions": programs.LINEAR_ACTIONS},
    "both": {"hooks": programs.LINEAR_HOOKS, "actions": programs.LINEAR_ACTIONS},
}
SEEDS = int(os.environ.get("GRADTRACE_TEST_SEEDS", 3))  # of each kind; raise it for a longer hunt
CASES = [(kind, 1000 * at + seed) for at, kind in enumerate(KINDS) for seed in range(SEEDS)]


class Case:
    def __init__(self, kind, seed):
        self.program = programs.random_program(seed, **KINDS[kind])
        self.oracle = Oracle(self.program)
        self.name = "v1" if seed % 3 == 2 else "v0"
        self.total = self.oracle.total(self.oracle.scope[self.name])
        self.paths = self.oracle.paths(self.oracle.scope[self.name])

    def share(self, paths):
        return ((summed(paths) * self.total).sum() / self.total.square().sum()).item()

    def assert_part(self, part, paths):
        assert part["path_count"] == str(len(paths))
        assert_same(values(part["grad"]), summed(paths))
        if self.total.norm() > 1e-9:
            assert part["share"] == pytest.approx(self.share(paths), rel=1e-6, abs=1e-8)


case_of = cache(Case)


@pytest.fixture(params=CASES, ids=lambda case: f"{case[0]}-{case[1]}")
def case(request, write):
    found = case_of(*request.param)
    write(found.program.source)
    return found


@pytest.fixture
def ask(case, gradtrace):
    def ask(command, *flags):
        result = gradtrace(command, "train.py", "--from", case.name, "--json", *case.program.flags, *flags)
        assert "Warning" not in result.err
        return result.json

    return ask


def values(grad):
    return torch.tensor(grad["values"] if grad else [0.0] * 8, dtype=torch.float64).view(2, 4)


def summed(paths):
    return sum((path.gradient for path in paths), torch.zeros(2, 4, dtype=torch.float64))


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-10)


def assert_adds_up(answer):
    parts = [*answer["rows"], *filter(None, [answer["remainder"]])]
    assert sum(int(part["path_count"]) for part in parts) == int(answer["selected"]["path_count"])
    whole = sum((values(part["grad"]) for part in parts), values(answer["adjustment"]))
    assert_same(whole, values(answer["selected"]["grad"]))


def assert_rows_are_paths(case, rows, paths):
    """Each row has the variables, the length and the gradient of a path, and no path is used twice."""
    left = defaultdict(list)
    for path in paths:
        names = frozenset(name for name in case.program.variables if case.oracle.passes(path, name))
        left[names, len(path.edges)].append(path.gradient)
    for row in rows:
        names = frozenset(step["name"] for step in row["steps"] if step["name"] in case.program.variables)
        candidates = left[names, len(row["steps"]) - 1]
        nearest = min(range(len(candidates)), key=lambda at: (candidates[at] - values(row["grad"])).norm())
        assert_same(values(row["grad"]), candidates.pop(nearest))


def test_every_path(case, ask):
    answer = ask("paths", "--top", len(case.paths))
    assert int(answer["path_count"]) == len(answer["rows"]) == len(case.paths)
    assert (answer["remainder"], answer["adjustment"], answer["exhaustive"]) == (None, None, True)
    assert_rows_are_paths(case, answer["rows"], case.paths)
    assert_same(values(answer["total"]), case.total)
    assert len({row["label"] for row in answer["rows"]}) == len(case.paths)


def test_top_paths_and_remainder(case, ask):
    answer = ask("paths", "--top", 3)
    assert_rows_are_paths(case, answer["rows"], case.paths)
    assert_adds_up(answer)
    if answer["exhaustive"]:
        largest = sorted((path.gradient.norm().item() for path in case.paths), reverse=True)[:3]
        assert [values(row["grad"]).norm().item() for row in answer["rows"]] == pytest.approx(largest)


def test_via_and_avoid(case, ask):
    chance = random.Random(case.program.source)
    lines = [f"train.py:{line}" for line in case.program.lines.values()]
    for by in ("path", "edge", "length"):
        picked = chance.sample([*case.program.variables[1:], *case.oracle.modules, *lines], 3)
        # Mostly filters that some path satisfies, since an empty selection proves little.
        example = chance.choice(case.paths)
        via = [name for name in picked if case.oracle.passes(example, name) != (chance.random() < 0.1)]
        avoid = [name for name in picked if name not in via]
        chosen = [path for path in case.paths if all(case.oracle.passes(path, n) == (n in via) for n in picked)]
        answer = ask("paths", "--by", by, *(f"--via={n}" for n in via), *(f"--avoid={n}" for n in avoid))
        case.assert_part(answer["selected"], chosen)
        assert_adds_up(answer)
        assert_same(values(answer["total"]), case.total)
        assert_rows_are_paths(case, answer["rows"] if by == "path" else [], chosen)


def test_by_edge(case, ask):
    groups = defaultdict(list)
    for path in case.paths:
        groups[path.edges[-1]].append(path)
    answer, left = ask("paths", "--by", "edge"), list(groups.values())
    assert answer["adjustment"] is None
    for row in answer["rows"]:
        alike = [group for group in left if len(group) == int(row["path_count"])]
        group = min(alike, key=lambda group: (summed(group) - values(row["grad"])).norm())
        case.assert_part(row, group)
        left = [other for other in left if other is not group]
    assert not left


def test_by_length(case, ask):
    groups = defaultdict(list)
    for path in case.paths:
        groups[case.oracle.length(path)].append(path)
    rows = ask("paths", "--by", "length")["rows"]
    assert [row["length"] for row in rows] == sorted(groups)
    for row in rows:
        case.assert_part(row, groups[row["length"]])


def test_flow(case, ask):
    answer = ask("flow")
    if not case.total.any():
        assert {edge["share"] for edge in answer["edges"]} == {None}
        return
    by_edge = defaultdict(list)
    for path in case.paths:
        for edge in path.edges:
            by_edge[edge].append(path)
    expected = sorted(map(case.share, by_edge.values()))
    assert sorted(edge["share"] for edge in answer["edges"]) == pytest.approx(expected, rel=1e-6, abs=1e-8)
    through = {name: [path for path in case.paths if case.oracle.passes(path, name)] for name in case.oracle.modules}
    expected = {name: case.share(paths) for name, paths in through.items() if paths}
    assert {row["module"]: row["share"] for row in answer["modules"]} == pytest.approx(expected, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("seed", range(5000, 5000 + 2 * SEEDS))
def test_what_is_not_linear_still_adds_up_to_autograd(seed, write, gradtrace):
    program = programs.random_program(seed, programs.OTHER_HOOKS, programs.OTHER_ACTIONS if seed % 2 else ())
    oracle = Oracle(program)
    write(program.source)
    for flags in (["--top=4"], ["--by=edge"], ["--by=length"], ["--via=v3"]):
        result = gradtrace("paths", "train.py", "--from=v0", "--json", *program.flags, *flags)
        assert "Warning" not in result.err
        assert_adds_up(result.json)
        assert_same(values(result.json["total"]), oracle.total(oracle.scope["v0"]))
        assert result.json["path_count"] == str(len(oracle.routes(oracle.scope["v0"])))


def wide_programs(count):
    """Those with more paths than the search keeps at a tensor, and few enough for brute force."""
    for seed in range(7000, 8000):
        oracle = Oracle(program := programs.random_program(seed, steps=10))
        if 2 * WIDEST_SEARCH < len(oracle.routes(oracle.scope["v1"])) < 4 * WIDEST_SEARCH:
            yield program, oracle
            if not (count := count - 1):
                return


def test_with_more_paths_than_the_search_is_wide_every_row_is_still_exact(write, gradtrace):
    searched = 0
    for program, oracle in wide_programs(SEEDS):
        write(program.source)
        paths = oracle.paths(oracle.scope["v0"])
        answer = gradtrace("paths train.py --from v0 --top 5 --json").json
        assert int(answer["path_count"]) == len(paths)
        assert_rows_are_paths(SimpleNamespace(program=program, oracle=oracle), answer["rows"], paths)
        assert_adds_up(answer)
        assert_same(values(answer["total"]), summed(paths))
        largest = sorted((path.gradient.norm().item() for path in paths), reverse=True)[:5]
        assert [values(row["grad"]).norm().item() for row in answer["rows"]] == pytest.approx(largest)
        searched += not answer["exhaustive"]
    assert searched
