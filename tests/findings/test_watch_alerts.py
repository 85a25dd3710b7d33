"""The alerts, on runs that break for a known reason and on healthy ones."""

import math
from array import array

import pytest
import torch
from runs import BROKEN, HEALTHY, TROUBLE

import gradtrace_cli as gt
from gradtrace_cli.findings.alerts.monitor import MOST_ALERTS, Monitor
from gradtrace_cli.model.history import History, Parameter, Step, Track

AT_ONCE, SOON, LATER = range(TROUBLE, TROUBLE + 1), range(TROUBLE, TROUBLE + 3), range(TROUBLE + 10, TROUBLE + 110)
# The first alert's kind, step and cause, and words of its message.
EXPECTED = {
    "rising rate": ("spike", LATER, "updates", "The learning rate had risen"),
    "rising rate with SGD": ("spike", LATER, "updates", "The learning rate had risen"),
    "one group's rate": ("spike", SOON, "updates", "The first sign was in 2.weight"),
    "wrong labels": ("spike", AT_ONCE, "batch", "began with a single batch"),
    "huge inputs": ("spike", AT_ONCE, "batch", "began with a single batch"),
    "huge inputs with SGD": ("spike", AT_ONCE, "batch", "began with a single batch"),
    "other data": ("spike", AT_ONCE, "change", "lasted for more than one batch"),
    "dying layer": ("zero", AT_ONCE, None, "At module 3, 100% of the ReLU units gave 0"),
    "saturating layer": ("vanishing", AT_ONCE, None, "fell from"),
    "late NaN": ("nonfinite", AT_ONCE, None, "The loss was nan"),
    "reference that moves": ("no_progress", [1], None, "has stayed at 0.6931"),
    "tiny rate": ("no_progress", [1], None, "too small to change the loss"),
    "rate of zero": ("lost_update", AT_ONCE, None, "the learning rate has been 0 since"),
}


def alerts_of(train, seed):
    torch.manual_seed(seed)
    with gt.watch() as run:
        train()
    return run.alerts


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.slow
def test_a_known_cause_is_told(name):
    kind, steps, cause, words = EXPECTED[name]
    first, *later = alerts_of(BROKEN[name], 0)
    assert first.kind == kind
    assert first.cause == cause
    assert first.step in steps
    assert first.call == first.step
    assert words in first.message
    assert all("It may result from the alert" in alert.message for alert in later)


@pytest.mark.slow
def test_a_bad_batch_that_does_no_harm_is_in_the_history_whether_or_not_it_is_an_alert():
    torch.manual_seed(0)
    with gt.watch() as run:
        BROKEN["wrong classes"]()
    assert ("spike", TROUBLE, TROUBLE) in [(one.kind, one.step, one.end) for one in (*run.alerts, *run.let_pass)]


@pytest.mark.slow
def test_attention_that_is_sharpened_is_told_from_its_weights():
    first, *_ = alerts_of(BROKEN["attention logits"], 0)
    assert (first.cause, first.step) == ("weights", TROUBLE)
    assert set(first.first) == {"blocks.0.key.weight", "blocks.0.query.weight"}


@pytest.mark.parametrize("name", ["dying layer", "saturating layer"])
@pytest.mark.slow
def test_where_a_write_to_the_weights_killed_a_layer_the_fix_is_about_that_write(name):
    first, *_ = alerts_of(BROKEN[name], 0)
    assert "other than the optimizer changed 2.bias" in first.message
    assert first.fix.startswith("Look for code that writes")


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.slow
def test_a_healthy_run_has_no_alert(name, seed):
    assert alerts_of(HEALTHY[name], seed) == []


def judged(steps, loss, gradient, update=lambda n: 1.0):
    history = History([Track("SGD", (Parameter("a.weight", 0, True, False), Parameter("b.weight", 0, True, False)))])
    monitor = Monitor(history, lambda words, _: " ".join(words))
    for n in range(1, steps + 1):
        norms, ones = array("d", gradient(n)), array("d", [1, 1])
        monitor.see(Step(n, 0, 2 * n, loss(n), [0.1], math.hypot(*norms), 1.0, update(n), norms, ones, ones), {})
    monitor.finish()
    return monitor


def falling(n):
    return 1 + 2 * math.exp(-n / 20) + math.sin(n * n) / 100


@pytest.mark.parametrize(("level", "expected"), [(1e-3, [("vanishing", 100)]), (0.1, [])])
def test_a_vanished_gradient_must_really_come_back(level, expected):
    def gradient(n):
        return [1, 1 if n < 100 else min(level, 1e-7 * 1.1 ** (n - 100))]

    assert [(alert.kind, alert.step) for alert in judged(300, falling, gradient).alerts()] == expected


def test_a_gradient_that_explodes_under_a_steady_loss():
    (alert,) = judged(300, falling, lambda n: [1, 1.1 ** max(n - 200, 0)]).alerts()
    assert (alert.kind, alert.first) == ("exploding", ["b.weight"])
    assert 200 < alert.step < 220
    assert alert.call == 2 * alert.step


def test_an_event_is_one_alert_however_long_and_two_events_are_two():
    bad = [*range(200, 230), 600]
    found = judged(700, lambda n: falling(n) + 50 * (n in bad), lambda n: [1, 1]).alerts()
    assert [(alert.kind, alert.step, alert.end) for alert in found] == [("spike", 200, 229), ("spike", 600, 600)]


def test_an_alert_quotes_the_highest_loss_of_its_event_though_that_came_with_a_second_rise():
    def loss(n):
        return falling(n) + 10 * (n >= 200) + 500 * (n == 300)

    (alert,) = judged(400, loss, lambda n: [1, 1]).alerts()
    assert alert.step == 200
    assert "to 511 at step 300" in alert.message


def test_alerts_past_the_limit_are_left_out_and_said_to_be():
    monitor = judged(3000, lambda n: math.nan if n % 100 == 0 else falling(n), lambda n: [1, 1])
    assert [alert.step for alert in monitor.alerts()] == [100 * n for n in range(1, MOST_ALERTS + 1)]
    assert "more than" in next(iter(monitor.remarks))


def test_a_jump_at_the_end_of_a_slow_rise_is_dated_from_that_rise():
    def loss(n):
        return falling(n) + 0.003 * max(n - 200, 0) + 15 * (n >= 290)

    def gradient(n):
        return [1 + 9 * (n > 200), 1.03 ** max(n - 130, 0)]

    (restless,) = judged(300, loss, gradient, lambda n: 1.02 ** max(n - 120, 0)).alerts()
    assert (restless.cause, restless.first) == ("updates", ["b.weight"])
    assert 120 < restless.step < 215
    (calm,) = judged(300, loss, lambda n: [1, 1]).alerts()  # a curriculum, say, and then a fault of its own
    assert (calm.cause, calm.step) == ("change", 290)
