"""Gradients that arrive and are wrong, and what `check` says that it looked at."""

import json
from pathlib import Path

import pytest
import torch
from plain_run import plain_run
from scenarios import script
from torch import nn

import gradtrace_cli as gt
from gradtrace_cli.findings.rules import KINDS

pytestmark = pytest.mark.filterwarnings("ignore")

FOLDER = Path(__file__).parents[1] / "cases" / "wrong"
CASES = {case["file"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
# These are found, but not by a plain `check` at the labelled line. Each has a test of its own below.
LIMITS = ("vineyard_yield.py", "surgery_clips.py", "soil_carbon.py")


def said(result):
    return [(finding["kind"], finding["line"]) for finding in result.json["findings"]]


def unchecked(result):
    return {item["kind"]: item["reason"] for item in result.json["unchecked"]}


@pytest.mark.parametrize("file", [file for file in CASES if file not in LIMITS])
@pytest.mark.slow
def test_check_blames_a_right_line_and_nothing_else(gradtrace, file):
    case, result = CASES[file], gradtrace("check", FOLDER / file, "--json")
    if case["kind"] == "healthy":
        assert (said(result), result.code) == ([], 0)
    else:
        assert said(result) in [[(case["kind"], line)] for line in case["lines"]]


def test_a_fault_in_a_later_phase_needs_more_steps_and_the_clean_result_says_so(gradtrace):
    assert "After backward call 10, gradtrace looked only for: gradients that all become zero, NaN or inf," in " ".join(
        gradtrace("check", FOLDER / "vineyard_yield.py").out.split()
    )
    assert said(gradtrace("check", FOLDER / "vineyard_yield.py", "--steps", 20, "--json")) == [("stale_grad", 19)]


def test_samples_that_were_merged_before_the_model_are_listed_as_unchecked(gradtrace):
    assert "sample_leak" in unchecked(gradtrace("check", FOLDER / "surgery_clips.py", "--json"))


def test_a_rate_that_was_set_to_zero_by_hand_is_reported_at_its_optimizer(gradtrace):
    assert said(gradtrace("check", FOLDER / "soil_carbon.py", "--json")) == [("lost_update", 7)]


EXPERIMENTS = """
import random
import numpy as np
import torch
from torch import nn

class Noisy(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Noisy.calls += 1
        ctx.factor = torch.rand_like(x) + random.random() + np.random.rand() + Noisy.calls
        return x * ctx.factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor

embed, norm, head = nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Linear(8, 9)
cell = nn.GRU(8, 8, batch_first=True)
model = nn.ModuleList([embed, norm, cell, head])
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    tokens = torch.randint(9, (6, 13))
    hidden = norm(nn.functional.dropout(embed(tokens[:, :-1])).mT).mT
    logits = head(Noisy.apply(cell(hidden)[0]))
    optimizer.zero_grad()
    nn.functional.cross_entropy(logits.mT, tokens[:, 1:]).backward()
    optimizer.step()
torch.save(model.state_dict(), "weights.pt")
"""


def test_the_experiments_change_no_bit(gradtrace, write):
    expected = plain_run(write(EXPERIMENTS), step=99)["model"].state_dict()
    Path("weights.pt").unlink()
    result = gradtrace("check train.py --json")
    assert (said(result), set(KINDS) - set(result.json["checked"])) == ([], {"padding", "mode", "unsynced"})
    found = torch.load("weights.pt")
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_an_experiment_that_cannot_run_is_listed_and_stops_nothing(gradtrace, write):
    body = """
        class Once(torch.autograd.Function):
            @staticmethod
            def forward(ctx, h, notify):
                notify()
                return torch.from_numpy(h.detach().numpy() * 2)

            @staticmethod
            def backward(ctx, grad):
                return grad * 2, None
        train(lambda: F.mse_loss(head(Once.apply(enc(x), lambda: None)), y), enc, head)
    """
    write(script(body))
    result = gradtrace("check train.py --json")
    assert (result.code, "wrong_backward" in result.json["checked"]) == (0, False)
    assert "given a function" in unchecked(result)["wrong_backward"]


ACCUMULATING = """
    optimizer = torch.optim.SGD(enc.parameters(), lr=0.01)
    for call in range(1, 200):
        enc(x).square().mean().backward()
        if call % 16 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


def test_check_waits_for_three_steps_unless_it_is_told_how_many_calls(gradtrace, write):
    write(script(ACCUMULATING))
    assert "After backward call 49, gradtrace looked only" in gradtrace("check train.py").out
    result = gradtrace("check train.py --steps 5 --json")
    assert unchecked(result)["stale_grad"] == "no optimizer step was seen"


def test_why_says_fine_only_of_a_gradient_that_it_has_compared(gradtrace, write):
    body = """
        deep = nn.Sequential(*[part for _ in range(DEPTH) for part in (nn.Linear(8, 8), nn.Sigmoid())])
        train(lambda: F.mse_loss(head(deep(enc(x))), y), enc, deep, head)
    """
    write(script(body.replace("DEPTH", "1")))
    assert "is fine" in gradtrace("why train.py --of enc.weight").out
    write(script(body.replace("DEPTH", "12")))
    result = gradtrace("why train.py --of enc.weight --json")
    assert ([kind for kind, _ in said(result)], result.code) == (["vanishing"], 1)


def test_assert_gradients_ok_finds_the_kinds_that_need_an_experiment_or_an_account():
    model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.rand(8, 3)
    with pytest.raises(AssertionError, match="sample_leak"):
        gt.assert_gradients_ok(lambda: nn.functional.mse_loss(model(x).softmax(0), y), model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()

    with pytest.raises(AssertionError, match="stale_grad"):
        gt.assert_gradients_ok(step, model, optimizer, steps=3)


def test_one_traced_step_gives_a_note_for_a_dropped_layer():
    layers, x = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), torch.randn(8, 4)
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
    with gt.trace(layers, optimizer) as traced:
        layers[2](layers[0](x)).square().mean().backward()
    result = traced.check().to_dict()
    assert result["findings"] == []
    assert [note["tensors"] for note in result["notes"]] == [["1.weight", "1.bias"]]


def test_a_model_that_was_built_on_the_meta_device_is_checked_for_leaks(gradtrace, write):
    body = """
        with torch.device("meta"):
            layer = nn.Linear(4, 8)
        layer.load_state_dict(enc.state_dict(), assign=True)
        train(lambda: F.mse_loss(head(layer(x).softmax(0)), y), layer, head)
    """
    write(script(body))
    assert [kind for kind, _ in said(gradtrace("check train.py --json"))] == ["sample_leak"]
