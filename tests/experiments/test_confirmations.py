"""The experiments that test a suspicion. Their numbers are held against plain autograd on the mended code."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from scenarios import mended, script
from scenarios.faulty import FAULTY
from scenarios.healthy import HEALTHY
from scenarios.suspects import CLEARED, CONFIRMED, OTHER_ADVICE
from scenarios.wrong import WRONG
from verdicts import Verdicts

from gradtrace_cli.experiments.confirming.confirmation import Confirmation, TapedCall

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def verdicts(gradtrace, write):
    return Verdicts(gradtrace, write)


def numbers_in(text):
    return [float(number) for number in re.findall(r"(?<![\w.:])\d+(?:\.\d+)?(?:e[-+]\d+)?", text)]


def first_step(write, source):
    """The variables of a script after one backward call, with no step."""
    torch.manual_seed(0)
    return runpy.run_path(
        str(write(source.replace("range(steps)", "range(1)").replace("optimizer.step()", ""), "a.py"))
    )


@pytest.mark.parametrize("name", CONFIRMED)
def test_a_fault_is_borne_out(verdicts, name):
    kind, words, body = CONFIRMED[name]
    finding = verdicts.fault(body, kind, words)
    assert (finding["confirmed"] is None) == (name == "targets that are all the same at first")


@pytest.mark.parametrize("name", OTHER_ADVICE)
def test_larger_first_weights_are_advised_only_where_they_would_help(verdicts, name):
    words, body = OTHER_ADVICE[name]
    finding = verdicts.fault(body, "vanishing", words)
    assert "larger" not in finding["fix"] and finding["confirmed"] is None


@pytest.mark.parametrize("name", CLEARED)
def test_a_suspicion_that_is_not_borne_out_is_a_note_at_most(verdicts, name):
    kind, words, body = CLEARED[name]
    verdict = verdicts.of(script(body))
    notes = [note for note in verdict["notes"] if note["kind"] == kind]
    assert verdict["findings"] == []
    assert [words in note["message"] and bool(note["confirmed"]) for note in notes] == ([True] if words else [])


@pytest.mark.parametrize(
    ("kind", "name"),
    [("cut", "clone detach requires_grad"), ("cut", "no_grad block"), ("cut", "no optimizer"), ("zero", "sign")],
)
def test_the_gradient_that_is_promised_is_that_of_the_mended_script(verdicts, write, kind, name):
    source = script(FAULTY[kind][name])
    [finding] = verdicts.of(source)["findings"]
    name = re.search(r"enc\.(\w+) gets a gradient", finding["confirmed"])[1]
    expected = getattr(first_step(write, mended(source))["enc"], name).grad.norm().item()
    assert numbers_in(finding["confirmed"])[-1] == pytest.approx(expected, rel=0.01)


def test_what_a_constant_term_would_add_is_measured(verdicts, write):
    source = script(FAULTY["cut"]["constant term from data"])
    [finding] = verdicts.of(source)["findings"]
    gain, before = numbers_in(finding["confirmed"])
    name = "weight" if "enc.weight" in finding["confirmed"] else "bias"
    assert gain == pytest.approx(0.01, rel=0.01)  # of 0.01 * p.norm()
    assert before == pytest.approx(getattr(first_step(write, source)["enc"], name).grad.norm().item(), rel=0.01)


def ratio_and_angle(wrong, right):
    return [(wrong.norm() / right.norm()).item(), math.degrees(F.cosine_similarity(wrong, right, dim=0).acos())]


def test_the_turn_that_a_broadcast_gives_the_gradient_is_measured(verdicts, write):
    source = script(WRONG["loss_misuse"]["all pairs"])
    [finding] = verdicts.of(source)["findings"]
    plain = first_step(write, source)
    predicted, y = plain["head"](plain["enc"](plain["x"])).detach()[:, 0], plain["y"][:, 0]
    expected = ratio_and_angle(predicted - y.mean(), predicted - y)
    assert numbers_in(finding["confirmed"]) == pytest.approx([16, *expected], rel=0.01)


def test_the_turn_that_a_second_softmax_gives_the_gradient_is_measured(verdicts, write):
    source = script(WRONG["loss_misuse"]["softmax twice"])
    [finding] = verdicts.of(source)["findings"]
    models = [first_step(write, text)["enc"] for text in (source, mended(source))]
    gradients = [torch.cat([parameter.grad.flatten() for parameter in model.parameters()]) for model in models]
    assert numbers_in(finding["confirmed"]) == pytest.approx(ratio_and_angle(*gradients), rel=0.01)


@pytest.mark.parametrize(("kind", "name"), [("vanishing", "a stack of sigmoids"), ("exploding", "large first weights")])
def test_the_advice_for_a_slope_has_been_tried(verdicts, kind, name):
    [finding] = verdicts.of(script(WRONG[kind][name]))["findings"]
    after, before = numbers_in(finding["confirmed"])
    assert abs(math.log10(after)) + 2 < abs(math.log10(before))


def test_an_operation_that_no_table_knows_gets_no_made_up_cause(verdicts):
    body = "train(lambda: F.mse_loss(head(torch.nan_to_num(enc(x) + math.inf, posinf=1.0)), y), enc, head, steps=1)"
    messages = [found["message"] for found in verdicts.of(script(body))["findings"] if found["kind"] == "zero"]
    assert len(messages) == 1 and "derivative" not in messages[0]


@pytest.mark.parametrize("name", ["LoRA, one step", "bias before batch norm", "torch's transformer", "PPO"])
def test_nothing_is_replayed_without_a_suspicion(verdicts, monkeypatch, name):
    suspects = []
    monkeypatch.setattr(Confirmation, "is_due", lambda self, suspect: suspects.append(suspect))
    verdicts.of(script(HEALTHY[name]))
    assert suspects == []
    verdicts.of(script(FAULTY["zero"]["sign"]))
    assert suspects


def test_a_confirmation_that_fails_leaves_the_finding_unconfirmed(verdicts, monkeypatch):
    monkeypatch.setattr(TapedCall, "gradients", lambda *args: 1 / 0)
    [finding] = verdicts.of(script(FAULTY["zero"]["sign"]))["findings"]
    assert (finding["kind"], finding["confirmed"]) == ("zero", None)


SUSPECT_IN_EVERY_WAY = """
    norm, other, lost = nn.BatchNorm1d(8), nn.Linear(4, 8), nn.Linear(4, 8)
    net = nn.ModuleList([enc, norm, other, lost, head])
    def step():
        h = F.dropout(norm(enc(x))) + other(x).round() + lost(x).detach()
        return F.mse_loss(head(h), y[:, 0]) + F.cross_entropy(h.softmax(1), labels)
    train(step, net)
    torch.save([net.state_dict(), torch.rand(3)], "weights.pt")
"""


def test_confirmations_change_no_bit(verdicts, write):
    findings = verdicts.of(script(SUSPECT_IN_EVERY_WAY))["findings"]
    assert {found["kind"] for found in findings if found["confirmed"]} == {"loss_misuse", "zero", "cut"}
    checked = torch.load("weights.pt")
    torch.manual_seed(0)
    runpy.run_path("train.py")
    torch.testing.assert_close(checked, torch.load("weights.pt"), rtol=0, atol=0)


DEEP = "deep = nn.Sequential(*[nn.Linear(8, 8) for _ in range(4)])\n"
# Each has the kinds whose test could not run on it.
UNTESTED = {
    "two layers": ("train(lambda: F.mse_loss(head(enc(x)), y), enc, head)", {"vanishing", "exploding"}),
    "six layers": (f"{DEEP}train(lambda: F.mse_loss(head(deep(enc(x))), y), enc, deep, head)", set()),
    "a fused recurrence": (
        f"{DEEP}cell = nn.LSTM(8, 8, batch_first=True)\n"
        "train(lambda: F.mse_loss(head(deep(cell(enc(x)[:, None])[0][:, 0])), y), enc, deep, head)",
        {"vanishing", "exploding"},
    ),
    "one call with no optimizer": (
        f"{DEEP}F.mse_loss(head(deep(enc(x))), y).backward()",
        {"not_optimized", "growing_graph"},
    ),
    "only autograd.grad": (
        f"{DEEP}for _ in range(3):\n    torch.autograd.grad(F.mse_loss(head(deep(enc(x))), y), enc.weight)",
        {"not_optimized", "zero", "vanishing", "exploding"},
    ),
    "a head of zeros": (
        f"{DEEP}nn.init.zeros_(head.weight)\ntrain(lambda: F.mse_loss(head(deep(enc(x))), y), enc, deep, head)",
        {"sample_leak"},
    ),
    "no average": (f"{DEEP}train(lambda: (head(deep(enc(x))) - y).norm(), enc, deep, head)", {"loss_misuse"}),
}
KINDS = {"zero", "not_optimized", "growing_graph", "sample_leak", "loss_misuse", "vanishing", "exploding"}


@pytest.mark.parametrize("name", UNTESTED)
def test_a_kind_is_listed_as_checked_only_if_its_test_ran(verdicts, name):
    body, untested = UNTESTED[name]
    assert KINDS - set(verdicts.of(script(body))["checked"]) == untested


@pytest.mark.parametrize(
    ("start", "rate", "advice"), [(1, 5, "Lower the learning rate"), (300, 1e-3, "with smaller weights")]
)
def test_a_saturated_layer_is_put_down_to_the_steps_only_if_it_was_sound_at_first(verdicts, start, rate, advice):
    body = f"""
        enc.weight.data *= {start}
        optimizer = torch.optim.Adam([*enc.parameters(), *head.parameters()], {rate})
        for _ in range(10):
            optimizer.zero_grad()
            F.mse_loss(head(enc(x).tanh()), y).backward()
            optimizer.step()
    """
    [finding] = [found for found in verdicts.of(script(body))["findings"] if found["kind"] == "zero"]
    assert advice in finding["fix"]


def test_a_wrong_form_is_measured_by_itself_beside_a_larger_term(verdicts):
    body = (
        "train(lambda: F.cross_entropy(enc(x).softmax(1), labels) + {} * head(enc(x)).square().sum(), enc, "
        "head, lr=1e-9)"
    )
    alone, beside = (verdicts.of(script(body.format(weight)))["findings"][0]["confirmed"] for weight in (1e-9, 1e4))
    assert alone == beside and "degrees" in alone
