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
    assert "cut by .detach() (b.py:8)" in found["leaves"][0]["reason"]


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
