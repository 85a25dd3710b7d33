"""Any name that gradtrace prints works in every option that takes one."""

import re
from pathlib import Path

import pytest
import torch
from patterns import TOWER
from torch import nn

import gradtrace_cli as gt
from gradtrace_cli.model.trace import Names
from gradtrace_cli.names.globs import expand_ranges
from gradtrace_cli.names.matching import Matcher

DEEP = """
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.feed_forward = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
            self.spare = nn.Linear(2, 2)

        def forward(self, h):
            return h + self.feed_forward(h)

    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block() for _ in range(12)))
    tower = nn.ModuleDict({"a_long_name_for_the_backbone": nn.ModuleDict({"blocks": blocks})})
    del blocks
    optimizer = torch.optim.SGD(tower.parameters(), lr=0.01)
    for step in range(3):
        x = torch.ones(2, requires_grad=True)
        loss = tower.a_long_name_for_the_backbone.blocks(x).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
BLOCKS = "a_long_name_for_the_backbone.blocks"

RIVALS = """
    import torch
    from torch import nn
    G = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    D = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimizer = torch.optim.SGD([*G.parameters(), *D.parameters()], lr=0.1)
    D(G(torch.ones(2)).detach()).sum().backward()
    optimizer.step()
"""


def printed(result, ending):
    """The rolled name in a table that ends so."""
    found = re.search(rf"\S*\{{\S*{re.escape(ending)}(?![\w.])", result.out)
    assert found, result.out
    return found[0]


def left_after_ignoring(gradtrace, target, ignore):
    found = gradtrace("check", target, "--ignore", ignore, "--json").json["findings"]
    return {name for finding in found for name in finding["tensors"]}


@pytest.mark.slow
def test_a_rolled_and_shortened_row_of_parameters_can_be_typed_back(write, gradtrace):
    write(DEEP)
    assert gradtrace("record train.py -o run.gtrace").code == 0
    table = gradtrace("leaves run.gtrace")
    row = printed(table, "{0,2}.bias")
    assert row == "blocks.{0-11}.feed_forward.{0,2}.bias"
    biases = {f"{BLOCKS}.{block}.feed_forward.{layer}.bias" for block in range(12) for layer in (0, 2)}

    def named(command, target, key):
        return {found["name"] for found in gradtrace(command, target, "--of", row, "--json").json[key]}

    assert named("leaves", "run.gtrace", "leaves") == named("grads", "run.gtrace", "tensors") == biases
    starred = re.search(r"\S*\*\S*", table.out)[0]  # an outlier is missing from this row, so no range fits
    assert starred == "blocks.*.feed_forward.*.weight"
    found = gradtrace("leaves", "run.gtrace", "--of", starred, "--json").json["leaves"]
    assert {leaf["name"] for leaf in found} == {name.replace("bias", "weight") for name in biases}
    junctions = gradtrace("fanin", "run.gtrace", "--at", row, "--json").json["junctions"]
    assert {junction["name"] for junction in junctions} == biases
    assert set(gradtrace("watch", "train.py", "--of", row, "--json").json["history"]["parameters"]) == biases
    assert gradtrace("render", "run.gtrace", "--focus", row, "-o", "graph.dot").code == 0

    assert left_after_ignoring(gradtrace, "train.py", f"unused:{printed(table, 'spare')}") == set()
    unused = printed(gradtrace("check train.py"), "spare.weight")
    spare_biases = {f"{BLOCKS}.{block}.spare.bias" for block in range(12)}
    assert left_after_ignoring(gradtrace, "train.py", f"unused:{unused}") == spare_biases


@pytest.mark.slow
def test_a_rolled_row_of_modules_can_be_typed_back(write, gradtrace):
    write(DEEP)
    row = printed(gradtrace("grads train.py"), ".feed_forward")
    assert row.endswith("blocks.{0-11}.feed_forward")

    def paths(*flags):
        return gradtrace("paths", "train.py", "--from", "x", "--json", *flags).json

    assert paths("--via", row)["selected"]["path_count"] == "1"
    assert paths("--avoid", row)["selected"]["grad"]["values"] == [1.0, 1.0]
    assert {found["length"] for found in paths("--by", "length", "--count", row)["rows"]} == set(range(13))
    edited = gradtrace("grads", "train.py", "--of", "x", "--edit", f"{row} via blocks.{{0-11}}: zero", "--json").json
    assert (len(edited["edits"]), edited["tensors"][0]["grad"]["values"]) == (12, [1.0, 1.0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", ["blocks.{1-2}.mlp", "tower.body.blocks.[12].mlp", 'tower.body["blocks"][{1-2}].mlp', "*.{1-2}.mlp"]
)
def test_every_spelling_of_some_modules_means_the_same_in_every_option(write, gradtrace, text):
    write(TOWER)
    in_full = expand_ranges("body.blocks.{1-2}.mlp")

    def answers(flag, *command):
        def answer(names):
            flags = [word for name in names for word in (flag, name)]
            result = gradtrace(*command, *flags)
            assert result.code == 0, result.err
            if command[0] == "render":
                return Path("graph.dot").read_text(encoding="utf-8").count(" -> ")
            return result.json[{"paths": "rows", "leaves": "leaves", "grads": "tensors"}[command[0]]]

        return answer([text]), answer(in_full)

    paths = ("paths", "train.py", "--from", "x", "--json")
    render = ("render", "train.py", "-o", "graph.dot")
    for flag, command in [
        ("--of", ("leaves", "train.py", "--json")),
        ("--of", ("grads", "train.py", "--json")),
        ("--via", paths),
        ("--avoid", paths),
        ("--count", (*paths, "--by", "length")),
        ("--focus", render),
        ("--hide", (*render, "--full")),
    ]:
        typed, expected = answers(flag, *command)
        assert typed == expected, flag


@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("G", set()),
        ("G.{0-1}.weight", {"G.0.bias", "G.1.bias"}),
        ("G[0]", {"G.1.weight", "G.1.bias"}),
        ("G[-1].*", {"G.0.weight", "G.0.bias"}),
        ("D", {"G.0.weight", "G.0.bias", "G.1.weight", "G.1.bias"}),
        ("0.weight", {"G.0.weight", "G.0.bias", "G.1.weight", "G.1.bias"}),  # D has one too
    ],
)
def test_ignore_tells_several_models_apart(write, gradtrace, name, left):
    write(RIVALS)
    assert left_after_ignoring(gradtrace, "train.py", f"cut:{name}") == left


def test_ignore_knows_the_model_by_its_own_variable():
    tower = nn.ModuleDict({"used": nn.Linear(2, 1), "spare": nn.Linear(2, 2)})
    optimizer = torch.optim.SGD(tower.parameters(), lr=0.1)
    with gt.trace(tower, optimizer) as recording:
        tower.used(tower.spare(torch.ones(1, 2)).detach()).sum().backward()
        optimizer.step()

    def passes(name):
        return not recording.check(f"cut:{name}").findings

    assert [passes(name) for name in ("tower.spare", 'tower["spare"].*', "tower", "spare")] == [True] * 4
    assert [passes(name) for name in ("model.spare", "tower.used", "weight", "towr.*")] == [False] * 4


def test_a_whole_path_is_not_taken_for_the_ending_of_another():
    matcher = Matcher(Names(parameters={"fc.weight": 0, "head.fc.weight": 1}))
    assert matcher.select_for_certain("fc.weight", ["head.fc.weight"]) == set()


def test_a_history_takes_any_variable_for_its_model():
    names = ["0.weight", "0.bias", "2.weight"]
    assert Matcher().select_with_members("tower[0]", names) == {"0.weight", "0.bias"}
    assert Matcher().select_with_members("tower.{0,2}.weight", names) == {"0.weight", "2.weight"}
    assert Matcher().select_with_members("tower", names) == set()


def test_many_stars_do_not_hang():
    assert Matcher().select("*a" * 30 + "*b", ["a" * 200]) == set()


def test_a_malformed_range_in_ignore_is_refused_before_the_run(write, gradtrace):
    write("raise SystemExit(5)")
    result = gradtrace("check train.py --ignore unused:h.{3-1}")
    assert (result.code, "must run upward" in result.err) == (2, True)
