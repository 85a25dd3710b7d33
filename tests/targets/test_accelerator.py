"""What holds on every kind of accelerator, scripts that choose it themselves above all.

Without one they are skipped here, and test_devices.py runs them on the simulated CUDA and MPS devices.
"""

import re

import pytest
import torch
from plain_run import plain_run
from two_sides import DROPOUT, FUSED, MICRO_BATCHES, RELU, SCRIPT, changed

from gradtrace_cli.numerics.gauge import Gauge

DEVICE = next((kind for kind in ("cuda", "mps", "xpu") if getattr(torch, kind).is_available()), None)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs an accelerator")

LOOP = """
import sys, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Square(torch.autograd.Function):
    forward = staticmethod(lambda ctx, h: (ctx.save_for_backward(h), h * h)[1])
    backward = staticmethod(lambda ctx, gradient: 2 * gradient * ctx.saved_tensors[0])

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(50, 32), nn.Dropout(0.1)
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 50)
        self.rnn = nn.LSTM(32, 32, 2, dropout=0.3, batch_first=True)
        self.a, self.b = nn.Linear(32, 2, bias=False), nn.Linear(2, 32, bias=False)

    def forward(self, ids):
        h = self.drop(self.embed(ids))
        q, k, v = self.qkv(h).chunk(3, -1)
        later = torch.ones(11, 11, device=device).triu(1).bool()
        h = h + (q @ k.mT / 32**0.5).masked_fill(later, -torch.inf).softmax(-1) @ v
        again = torch.tanh if device == "mps" else self.drop  # torch's checkpoint does not restore MPS's generator
        h = h + self.b(self.a(h)) + 0.1 * Square.apply(h) + checkpoint(again, h, use_reentrant=False)
        return self.head(h + self.rnn(h)[0] if device != "mps" else h)

device = sys.argv[1]
model = Model()
if device == "mps":  # its simulation has no recurrent kernel
    del model.rnn
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    tokens = torch.randint(50, (4, 12)).to(device)
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print("step", loss.item(), torch.rand(1, device=device).item())
"""
SMALL = """
import torch
from torch import nn

model = nn.Sequential(nn.Linear(8, 200), nn.ReLU(), nn.Linear(200, 2))PLACE
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(5):
    x = torch.randn(32, 8)PLACE
    y = model(x)
    loss = y.square().mean() + y.abs().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def steps_in(text):
    return re.findall(r"^step .*", text, re.MULTILINE)


def findings_of(result):
    assert "findings" in result.json, result.err
    return [(found["severity"], found["kind"], found["line"]) for found in result.json["findings"]]


def numbers(value):
    if isinstance(value, (dict, list)):
        return [n for item in (value.values() if isinstance(value, dict) else value) for n in numbers(item)]
    return [value] if isinstance(value, float) else []


# A checkpoint gives the generator a state at each step, which would hide a change to cuDNN's own.
@pytest.mark.parametrize("again", ["checkpoint(again, h, use_reentrant=False)", "again(h)"])
def test_check_finds_nothing_and_changes_no_draw(again, write, gradtrace, capfd):
    """On CUDA that includes the dropout of cuDNN's recurrent layers, which has a state of its own."""
    script = write(LOOP.replace("checkpoint(again, h, use_reentrant=False)", again))
    plain_run(script, step=0, arguments=[DEVICE])
    expected = steps_in(capfd.readouterr().out)
    result = gradtrace(f"check train.py --json -- {DEVICE}")
    assert (result.code, findings_of(result)) == (0, [])
    assert not {"future_leak", "sample_leak", "wrong_backward"} & {row["kind"] for row in result.json["unchecked"]}
    assert len(expected) == 4
    assert steps_in(result.err) == expected


def test_dropout_in_a_checkpoint_is_a_fault_only_on_mps(write, gradtrace):
    write(LOOP.replace('torch.tanh if device == "mps" else ', ""))
    findings = gradtrace(f"check train.py --json -- {DEVICE}").json["findings"]
    advice = [(finding["kind"], "outside the checkpoint" in finding["fix"]) for finding in findings]
    assert advice == ([("wrong_backward", True)] if DEVICE == "mps" else [])


@pytest.mark.parametrize(
    ("old", "new", "found"),
    [
        (".triu(1)", ".triu(2)", ("error", "future_leak")),
        ("2 * gradient", "3 * gradient", ("error", "wrong_backward")),
        ("model.to(device)", "model.to(device); nn.init.zeros_(model.b.weight)", None),
    ],
)
def test_check_finds_what_it_does_on_the_cpu(old, new, found, write, gradtrace):
    write(LOOP.replace(old, new))
    on_cpu, on_device = (findings_of(gradtrace(f"check train.py --json -- {name}")) for name in ("cpu", DEVICE))
    assert on_device == on_cpu
    assert [finding[:2] for finding in on_cpu if finding[0] != "note"] == ([found] if found else [])


def test_a_zero_factor_that_learns_is_no_error(write, gradtrace):
    write(f"""
        import torch
        a, b = (torch.nn.Linear(8, 8, bias=False).to("{DEVICE}") for _ in range(2))
        torch.nn.init.zeros_(b.weight)
        (b(a(torch.randn(16, 8).to("{DEVICE}"))) - 1).square().mean().backward()
    """)
    on_cpu, on_device = (gradtrace(f"check train.py --json {flag}") for flag in ("--device cpu", ""))
    assert (on_device.code, findings_of(on_device)) == (0, findings_of(on_cpu))


@pytest.mark.parametrize(
    "command", ["leaves", "paths --from x", "split", "split --by sample", "grads --of y --along 0", "flow"]
)
def test_device_gives_the_numbers_of_the_cpu(command, write, gradtrace):
    write(SMALL.replace("PLACE", ""))
    on_cpu, on_device = (gradtrace(f"{command} train.py --json --device {name}") for name in ("cpu", "auto"))
    assert f"to {DEVICE}:0" in on_device.err
    # MPS has fewer edges, as its `linear` is one node.
    expected, found = (numbers(result.json.get("modules", result.json)) for result in (on_cpu, on_device))
    assert any(expected)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_watch_gives_the_numbers_of_the_cpu(write, gradtrace):
    def history(place):
        write(SMALL.replace("PLACE", place))
        return numbers(gradtrace("watch train.py --seed 0 --json").json["history"])

    assert history(f".to('{DEVICE}')") == pytest.approx(history(""), rel=1e-3)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1.0, 1e30, torch.inf])
def test_the_gauge_measures_any_magnitude(size):
    gauge = Gauge()
    norms = gauge.norms([torch.full((4, 25), size, device=DEVICE)])
    gauge.fetch()
    assert norms == pytest.approx([10 * size], rel=1e-5, abs=0)


@pytest.mark.parametrize(
    ("changes", "verdict", "line"),
    [
        ((), "identical", None),
        ((*FUSED, MICRO_BATCHES), "rounding", None),
        (
            (("    optimizer.zero_grad()", f"    optimizer.zero_grad(); torch.rand(3, device='{DEVICE}')"),),
            "identical",
            None,
        ),
        ((MICRO_BATCHES, RELU), "different", "F.relu"),
    ],
    ids=["same", "refactored", "one_more_draw", "faulty"],
)
@pytest.mark.parametrize(
    "placed",
    [
        [("Net()", f"Net().to('{DEVICE}')"), ("(8, 6))", f"(8, 6)).to('{DEVICE}')")],
        [("model = ", f"with torch.device('{DEVICE}'): model = "), ("(8, 6))", f"(8, 6), device='{DEVICE}')")],
    ],
    ids=["moved", "made_there"],
)
def test_diff_gives_both_sides_the_same_dropout(placed, changes, verdict, line, write, gradtrace):
    a = changed(SCRIPT, DROPOUT, *placed)
    b = changed(a, *changes)
    write(a, "a.py")
    write(b, "b.py")
    answer = gradtrace("diff a.py b.py --steps 2 --json").json
    assert answer.get("verdict") == verdict, answer
    assert not [row for row in answer["not_compared"] if "dropout" in row["what"]]
    if line is not None:
        assert line in b.splitlines()[answer["first"]["line"] - 1]
