"""What is a run's habit and what is an alert, on series that are written down and not trained."""

import math
from array import array

import pytest

from gradtrace_cli.findings.alerts.ignoring import parse_ignores
from gradtrace_cli.findings.alerts.monitor import Monitor
from gradtrace_cli.model.history import MISSING, Activity, History, Parameter, Step, Track

PARAMETERS = tuple(Parameter(f"{layer}.weight", group, True, False) for group, layer in enumerate("ab"))


def noise(n):
    return math.sin(n * n) / 100


def falling(n):
    return 0.2 + 2 * math.exp(-n / 20) + noise(n)


def judged(steps=600, ignore=(), activity=(), **series):
    """Each keyword is a function of the step's number. Gives the alerts, and what was let pass."""
    usual = {
        "loss": falling,
        "gradient": lambda n: [1 + noise(n), 1],
        "rates": lambda n: [1e-3, 1e-3],
        "weights": lambda n: [10, 10],
        "terms": lambda n: {},
        "frozen": lambda n: [],
    }
    monitor = Monitor(History([Track("Adam", PARAMETERS)], [], list(activity)), lambda *_: "", parse_ignores(ignore))
    for n in range(1, steps + 1):
        loss, gradient, rates, weights, terms, frozen = (function(n) for function in (usual | series).values())
        whole = math.hypot(*(norm for norm in gradient if norm != MISSING))
        by_parameter = (array("d", values) for values in (gradient, weights, rates))
        step = Step(n, 0, n, loss, rates, whole, 1.0, math.hypot(*rates), *by_parameter, terms=terms, frozen=frozen)
        monitor.see(step, {})
    monitor.finish()
    alerts = monitor.alerts()
    return alerts, monitor.let_pass(alerts)


def brief(alerts):
    return [(alert.kind, alert.step, alert.cause) for alert in alerts]


def test_a_lasting_rise_is_an_alert_until_it_turns_out_to_recur():
    def loss(n):
        return falling(n) + 1.0 * (n % 1500 >= 1400)

    assert brief(judged(1600, loss=loss)[0]) == [("spike", 1400, "change")]
    alerts, passed = judged(4600, loss=loss)
    assert alerts == []
    assert [(one.step, one.end) for one in passed] == [(1400, 1499), (2900, 2999), (4400, 4499)]


def test_a_rise_that_recovers_soon_is_let_pass_and_one_far_outside_is_not():
    def loss(n):
        return falling(n) + 1.0 * (200 <= n < 210) + 50 * (n == 400)

    alerts, passed = judged(loss=loss)
    assert brief(alerts) == [("spike", 400, "batch")]
    assert [(one.step, one.end) for one in passed] == [(200, 209)]


def test_a_loss_that_climbs_by_stairs_as_its_targets_grow_is_healthy():
    assert judged(2000, loss=lambda n: falling(n) + 0.1 * (n // 100) ** 1.5)[0] == []


@pytest.mark.parametrize(("rate", "expected"), [(1e-3, []), (1e-2, [("spike", 300, "updates")])])
def test_a_warm_restart_may_cost_what_a_new_peak_may_not(rate, expected):
    def rates(n):
        return [1e-3 * 0.99**n if n < 300 else rate] * 2

    alerts, passed = judged(loss=lambda n: falling(n) + 1.0 * (n > 300), rates=rates)
    assert brief(alerts) == expected
    assert any("gone back to an earlier value" in one.message for one in passed) == (not expected)


@pytest.mark.parametrize(("steps", "cause"), [(range(200, 201), "batch"), (range(200, 601), "change")])
def test_the_warm_up_is_not_blamed_for_the_data(steps, cause):
    (alert,), _ = judged(loss=lambda n: falling(n) + 10 * (n in steps), rates=lambda n: [1e-5 * n] * 2)
    assert (alert.step, alert.cause) == (200, cause)
    assert "grew" not in alert.message


def test_a_warm_up_that_ends_in_one_jump_is_healthy():
    def rates(n):
        return [1e-5 if n < 200 else 1e-3] * 2

    assert judged(loss=lambda n: falling(max(n - 200, 0)) + noise(n), rates=rates)[0] == []


def test_the_group_whose_rate_jumped_is_named():
    def rates(n):
        return [1e-3, 1e-3 if n < 300 else 0.1]

    (alert,), _ = judged(rates=rates)
    assert (alert.kind, alert.step, alert.first, alert.moved_at) == ("exploding", 300, ["b.weight"], 300)


def test_the_first_mover_is_named_and_not_the_weight_that_has_grown_most():
    def gradient(n):
        return [1 + 300 * (n >= 404), 1 + 200 * (n >= 400)]

    (alert,), _ = judged(gradient=gradient, weights=lambda n: [10 * 1.0009 ** (4 * n) if n < 300 else 29.4, 10])
    assert (alert.kind, alert.step, alert.first) == ("exploding", 400, ["b.weight"])


def test_a_weight_that_is_overwritten_is_the_cause():
    (alert,), _ = judged(loss=lambda n: falling(n) + 0.3 * (n >= 300), weights=lambda n: [10, 10 + 10 * (n >= 300)])
    assert (alert.step, alert.cause, alert.first) == (300, "weights", ["b.weight"])


def test_a_term_is_judged_by_itself_and_the_first_to_move_is_named():
    def terms(n):
        return {"main": falling(n) + 5 * (n >= 505), "aux": falling(n) + 2 * (n >= 500)}

    def hidden(n):
        return {"main": falling(n), "aux": terms(n)["aux"]}

    (alert,), _ = judged(terms=hidden)
    assert (alert.step, alert.term) == (500, "aux")
    (alert,), _ = judged(terms=terms, loss=lambda n: terms(n)["main"] + 1e-4 * terms(n)["aux"])
    assert (alert.step, alert.term) == (500, "aux")
    assert "The first loss term to rise was aux" in alert.message


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        ({"loss": lambda n: math.log(2)}, [(1, None)]),
        ({"terms": lambda n: {"sft": falling(n), "dpo": math.log(2)}}, [(1, "dpo")]),
        ({"loss": lambda n: 1 + noise(n), "rates": lambda n: [1e-9] * 2}, [(1, None)]),
        ({"rates": lambda n: [1e-3 if n < 300 else 1e-9] * 2}, [(300, None)]),
        ({"loss": lambda n: 1e4 + 1e4 * noise(n), "rates": lambda n: [6e-9] * 2}, [(1, None)]),
        ({"loss": lambda n: 0.0}, []),  # GRPO
        ({"loss": lambda n: noise(n) / 1e6 * (1 + 1e4 * (n == 300))}, []),  # with rounding
        ({"loss": lambda n: 1 + noise(n)}, []),  # a GAN
        ({"loss": lambda n: 0.5, "gradient": lambda n: [1e-7, 1e-7]}, []),  # converged
        ({"terms": lambda n: {"fit": falling(n), "kl": max(falling(n) - 0.2, 0.5)}}, []),  # free bits
        ({"rates": lambda n: [1e-3 * 0.95**n] * 2}, []),  # a decay
        ({"rates": lambda n: [1e-12 * n] * 2}, []),  # a warm-up
    ],
)
def test_no_progress(series, expected):
    alerts, _ = judged(**series)
    assert [(alert.kind, alert.step, alert.term) for alert in alerts] == [("no_progress", *one) for one in expected]


@pytest.mark.parametrize(("runs", "frozen", "is_alert"), [("ab", [], True), ("b", [], False), ("ab", [0], False)])
def test_a_layer_that_gets_no_gradient_is_an_alert_unless_it_rests_or_is_frozen(runs, frozen, is_alert):
    alerts, passed = judged(
        gradient=lambda n: [1 if n < 300 else MISSING, 1],
        frozen=lambda n: frozen * (n >= 300),
        activity=[Activity(351, dict.fromkeys(runs, 1.0), {})],
    )
    assert [(one.kind, one.step) for one in (alerts if is_alert else passed)] == [("zero", 300)]
    assert not (passed if is_alert else alerts)


@pytest.mark.parametrize(
    ("ignore", "ignored", "first"),
    [
        ("zero", True, "ba"),
        ("zero:*", True, "ba"),
        ("zero:b", False, "a"),
        ("zero:c", False, "ba"),
        ("spike", False, "ba"),
    ],
)
def test_an_alert_is_ignored_only_for_what_is_named(ignore, ignored, first):
    (alert,), _ = judged(gradient=lambda n: [int(n < 300)] * 2, ignore=[ignore])
    assert (alert.ignored, alert.first) == (ignored, [f"{layer}.weight" for layer in first])


def test_a_run_that_diverges_from_its_first_step_is_an_alert_and_an_overshoot_is_not():
    def kinds(factor):
        alerts, _ = judged(100, loss=lambda n: 2 if n == 1 else 2 * factor(n), gradient=lambda n: [factor(n), 1])
        return [(alert.kind, alert.step) for alert in alerts]

    assert kinds(lambda n: 1 if n == 1 else 50) == [("spike", 2)]
    assert kinds(lambda n: 30 if n in (2, 3) else 1 / n) == []


def test_a_nan_that_reaches_every_gradient_blames_no_layer():
    (alert,), _ = judged(
        100, loss=lambda n: 1 / n if n < 50 else math.nan, gradient=lambda n: [1 if n < 50 else math.nan] * 2
    )
    assert (alert.kind, alert.step, alert.first) == ("nonfinite", 50, [])


def test_a_fall_of_a_loss_that_had_been_climbing_excuses_nothing():
    (alert,), _ = judged(loss=lambda n: 20 + n / 10 if n < 310 else 2, rates=lambda n: [1e-3, 1e-3 if n < 300 else 0.1])
    assert (alert.step, alert.first) == (300, ["b.weight"])


def test_a_loss_that_climbs_under_a_warm_up_that_never_ends_is_an_alert():
    (alert,), _ = judged(260, loss=lambda n: falling(n) + 0.012 * max(n - 200, 0), rates=lambda n: [1e-5 * n] * 2)
    assert (alert.kind, alert.cause, "still rising" in alert.message) == ("spike", "updates", True)
