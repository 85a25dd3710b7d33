import shlex

import pytest
from safetensors.torch import load_file

SCRIPT = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(8, 40), nn.Linear(40, 40), nn.Linear(40, 1)
    def forward(self, x):
        h = self.first(x).tanh()
        g = self.second(h) + h
        return self.last(g)
model, x = Net(), torch.randn(32, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(3):
    loss = model(x).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def diff(gradtrace, write):
    def diff(*changes, options="", rtol=""):
        source = SCRIPT
        for old, new in changes:
            assert old in source
            source = source.replace(old, new)
        write(SCRIPT, "a.py")
        write(source, "b.py")
        assert gradtrace("record a.py -o a.gtrace").code == gradtrace(f"record b.py -o b.gtrace {options}").code == 0
        return gradtrace(f"diff a.gtrace b.gtrace --json {rtol}")

    return diff


def test_a_refactoring_that_renames_and_renumbers_is_no_difference(diff):
    result = diff(
        ("h = self.first(x).tanh()", "z = self.first(x).view(-1).view(32, 40)\n        hidden = torch.tanh(z)"),
        ("self.second(h) + h", "hidden + self.second(hidden)"),
    )
    assert (result.code, result.json["first"]) == (0, None)
    assert result.json["compared"] >= 11


def test_a_dropped_skip_connection_is_named_where_backward_meets_it(diff):
    result = diff(("self.second(h) + h", "self.second(h) + h.detach()"))
    found = result.json
    assert result.code == 1
    assert [(edge["source"], edge["consumer"]["name"], edge["only_in"]) for edge in found["edges"]] == [("h", "g", "a")]
    assert (found["first"]["name"], found["first"]["line"]) == ("g", 9)
    assert {row["name"] for row in found["grads"]} - {None} == {"h", "first", "first.weight", "first.bias"}


def test_leaves_that_went_come_with_the_reason(diff):
    found = diff(("self.first(x).tanh()", "self.first(x).tanh().detach()")).json
    assert sorted((leaf["name"], leaf["only_in"]) for leaf in found["leaves"]) == [
        ("first.bias", "a"),
        ("first.weight", "a"),
    ]
    assert "cut off by .detach() (b.py:8)" in found["leaves"][0]["reason"]


def test_a_large_gradient_that_only_turns_is_seen(diff):
    found = diff(options="--edit 'second.weight via second: reverse'").json
    [row] = found["grads"]
    assert row["name"] == "second.weight" and row["a"]["norm"] == row["b"]["norm"] and row["change"] > 1


def test_estimated_changes_are_near_the_true_ones(diff, gradtrace):
    rows = diff(options="--step 3").json["grads"]
    gradtrace("grads a.py --save a.safetensors")
    gradtrace("grads b.py --step 3 --save b.safetensors")
    a, b = load_file("a.safetensors"), load_file("b.safetensors")
    named = [row for row in rows if row["name"]]
    assert {row["method"] for row in named} == {"exact", "estimate"}
    for row in named:
        first, second = a[row["name"]], b[row["name"]]
        true = ((first - second).norm() / max(first.norm(), second.norm())).item()
        assert row["change"] == pytest.approx(true, rel=1e-4 if row["method"] == "exact" else 0.5)


def test_bfloat16_differs_in_numbers_and_not_in_structure(diff):
    autocast = (
        "    loss = model(x)",
        "    with torch.autocast('cpu', torch.bfloat16):\n        loss = model(x).float()",
    )
    strict = diff(autocast, rtol="--rtol 1e-5")
    assert strict.code == 1 and strict.json["grads"] and not strict.json["edges"] and not strict.json["leaves"]
    assert diff(autocast).code == 0


def test_renamed_modules_pair(diff):
    renamed = ("first", "up"), ("second", "middle"), ("last", "head")
    assert diff(*renamed).json["verdict"] == "identical"
    found = diff(*renamed, ("+ h\n", "+ h.detach()\n")).json
    assert (found["verdict"], found["leaves"], found["first"]["name"]) == ("different", [], "g")


def test_what_a_trace_cannot_compare_is_listed_with_the_command_that_can(diff):
    found = diff(("optimizer = ", "model = torch.compile(model)\noptimizer = ")).json
    compiled, rest = found["not_compared"]
    assert (
        compiled["what"] == "the compiled code of B" and "`gradtrace diff b.py --against eager`" in compiled["reason"]
    )
    assert "updates" in rest["what"] and "`gradtrace diff a.py b.py`" in rest["reason"]


RUN = """
import sys, torch
from collections import OrderedDict
from torch import nn
names = ("up", "norm", "act", "down") if "renamed" in sys.argv else "abcd"
layers = nn.Linear(32, 64), nn.LayerNorm(64), nn.ReLU(), nn.Linear(64, 4)
model = nn.Sequential(OrderedDict(zip(names, layers)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.1 if "decay" in sys.argv else 0.01)
x, y = torch.randn(32, 32), torch.randn(32, 4)
if "flipped" in sys.argv:
    x, y = x.flip(0), y.flip(0)
for step in range(30):
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled="half" in sys.argv):
        out = model(x)
    ((out.float() - y).square().sum() / (31 if "count" in sys.argv and step >= 5 else 32)).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("a", "b", "verdict", "step"),
    [
        ("", "renamed", "identical", None),
        ("", "flipped", "rounding", None),
        ("", "flipped count", "different", 6),
        pytest.param("half", "half flipped renamed", "rounding", None, marks=pytest.mark.slow),
        pytest.param("half", "half flipped count", "different", 6, marks=pytest.mark.slow),
        pytest.param("", "decay", "different", 1, marks=pytest.mark.slow),
    ],
)
def test_histories_differ_only_by_more_than_rounding(a, b, verdict, step, gradtrace, write):
    write(RUN)
    for name, arguments in (("a", a), ("b", b)):
        gradtrace(f"watch train.py --seed 0 -o {name}.gtrace -- {arguments}")
    result = gradtrace("diff a.gtrace b.gtrace --json")
    found = result.json
    assert (found["verdict"], result.code, (found["first"] or {}).get("step")) == (verdict, step is not None, step)
    assert f"--b-args {shlex.quote(b)}`" in found["not_compared"][-1]["reason"]
    assert gradtrace("diff a.gtrace b.gtrace --rtol 0").code == (verdict != "identical")
