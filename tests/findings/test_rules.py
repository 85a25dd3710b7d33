"""The rules for lost gradients, each by itself, on evidence that the test builds."""

import math

import pytest
from evidence import Graph, event, judge, line, optimizer, said, step

from gradtrace_cli.findings.rules.cut import CutHistory
from gradtrace_cli.findings.rules.freed_graph import FreedGraph
from gradtrace_cli.findings.rules.frozen import Frozen
from gradtrace_cli.findings.rules.growing_graph import GrowingGraph
from gradtrace_cli.findings.rules.inplace import InPlace
from gradtrace_cli.findings.rules.nonfinite import NonFiniteValue
from gradtrace_cli.findings.rules.not_leaf import NotLeaf
from gradtrace_cli.findings.rules.not_optimized import NotOptimized
from gradtrace_cli.findings.rules.unused import Unused
from gradtrace_cli.findings.rules.zero import Zero
from gradtrace_cli.model.evidence import Accumulator, Carried, Error, Misuse, Overwrite, SingularValue


def head_only(**encoder):
    """The loss uses the head, and not the encoder."""
    graph = Graph()
    missed, head = graph.leaf("encoder", reached=False, **encoder), graph.leaf("head")
    return graph, missed, head, graph.op("MulBackward0", 9, {head: 1.0}, name="loss")


@pytest.mark.parametrize(("optimized", "expected"), [((0, 1), [("error", 7)]), ((1,), [])])
def test_a_cut_is_a_fault_only_if_what_lies_behind_it_is_meant_to_learn(optimized, expected):
    graph, encoder, _, loss = head_only()
    graph.cut("detach", 7, [encoder], into=[loss])
    trainer = optimizer(*optimized)
    assert said(judge(CutHistory, graph.backward(trainer), step(trainer))) == expected


@pytest.mark.parametrize("shape", [(), (8,), (8, 1), (8, 3, 3)])
def test_a_constant_term_is_a_fault_whatever_its_shape(shape):
    graph = Graph()
    weight = graph.leaf("weight")
    total = graph.op("AddBackward0", 8, {graph.op("PowBackward0", 6, {weight: 1.0}): 1.0}, shape=shape)
    graph.op("MeanBackward0", 9, {total: 1.0}, shape=())
    graph.cut("detach", 7, [weight], into=[total], added=True)
    assert said(judge(CutHistory, graph.backward(optimizer(weight)))) == [("error", 7)]


@pytest.mark.parametrize(("scored", "expected"), [(True, []), (False, [("warning", 7)])])
def test_a_sample_that_goes_into_a_network_is_fine_if_it_is_also_scored(scored, expected):
    graph = Graph()
    policy, critic = graph.leaf("policy"), graph.leaf("critic")
    score, estimate = graph.op("SubBackward0", 8, {policy: 1.0}), graph.op("MmBackward0", 9, {critic: 1.0})
    graph.op("AddBackward0", 10, {score: 1.0, estimate: 1.0})
    graph.cut("sample", 7, [policy], into=[estimate, score] if scored else [estimate])
    assert said(judge(CutHistory, graph.backward(optimizer(policy, critic)))) == expected


@pytest.mark.parametrize("name", ["bias", "shift"])
def test_an_offset_that_the_loss_ignores_is_a_note_and_one_that_is_rounded_is_a_fault(name):
    graph = Graph()
    offset, weight = graph.leaf(name, grad=0.0), graph.leaf("weight")
    graph.op("AddBackward0", 8, {weight: 1.0, offset: 0.0})
    assert said(judge(Zero, graph.backward())) == [("note", 8)]

    graph = Graph()
    offset, weight = graph.leaf(name, grad=0.0), graph.leaf("weight")
    graph.op("AddBackward0", 8, {weight: 1.0, graph.op("RoundBackward0", 7, {offset: 0.0}): 1.0})
    assert said(judge(Zero, graph.backward())) == [("error", 7)]


def test_a_factor_that_starts_at_zero_is_a_note_until_it_has_had_time_to_move():
    graph = Graph()
    down, up = graph.leaf("down", grad=0.0), graph.leaf("up", all_zero=True, written_at=line(3))
    graph.op("MmBackward0", 8, {down: 0.0, up: 1.0})
    trainer = optimizer(down, up)
    one_step = [graph.backward(trainer), step(trainer)]
    assert said(judge(Zero, *one_step)) == [("note", 3)]
    assert said(judge(Zero, *one_step * 5)) == [("error", 3)]


def test_gradients_that_are_cleared_before_the_step_are_blamed_on_the_clearing():
    graph, _, head, _ = head_only()
    trainer = optimizer(head)
    arrives = [graph.backward(trainer), event("backward", 10, {head: 1.0})]
    wiped = [event("clear", 11, {head: 0.0}), event("step", 12, {head: 0.0}, trainer)]
    assert said(judge(Zero, *arrives, *wiped)) == [("error", 11)]
    assert judge(Zero, *arrives, step(trainer), wiped[0]) == []


def test_a_parameter_is_unused_only_if_no_step_reaches_it():
    graph, encoder, head, _ = head_only()
    both = Graph()
    both.op("MulBackward0", 9, {both.leaf("encoder"): 1.0, both.leaf("head"): 1.0})
    trainer = optimizer(encoder, head)
    without = [graph.backward(trainer), step(trainer)] * 5
    assert said(judge(Unused, *without)) == [("warning", encoder)]
    assert judge(Unused, both.backward(trainer), step(trainer), *without) == []


@pytest.mark.parametrize(
    ("optimized", "state", "expected"),
    [
        ((0, 1), {}, ("note", 5)),
        ((0,), {}, ("error", 5)),
        ((0, 1), {"unfreeze_attempt": line(6)}, ("error", 6)),
        ((0, 1), {"freezing_default": ("from_table", "locked")}, ("error", 5)),
    ],
)
def test_freezing_is_a_note_unless_something_shows_that_it_was_not_meant(optimized, state, expected):
    graph, trainer = head_only(frozen_at=5, **state)[0], optimizer(*optimized)
    assert said(judge(Frozen, graph.backward(trainer), step(trainer))) == [expected]


@pytest.mark.parametrize(
    ("state", "expected"),
    [({}, ("warning", 100)), ({"loaded": True}, ("note", 100)), ({"unregistered": True}, ("error", 1))],
)
def test_a_parameter_that_no_optimizer_has(state, expected):
    graph = Graph()
    trained, other = graph.leaf("trained"), graph.leaf("other", model="second", **state)
    graph.op("MulBackward0", 9, {trained: 1.0, other: 1.0})
    trainer = optimizer(trained)
    assert said(judge(NotOptimized, graph.backward(trainer), step(trainer))) == [expected]


@pytest.mark.parametrize(("turns", "expected"), [(5, []), (9, [("error", 101)])])
def test_an_optimizer_is_never_stepped_once_its_gradients_have_been_thrown_away_many_times(turns, expected):
    graph = Graph()
    graph.op("MulBackward0", 9, {graph.leaf("first"): 1.0, graph.leaf("second"): 1.0})
    stepped, forgotten = optimizer(0), optimizer(1, key=101)
    turn = [graph.backward(stepped, forgotten), event("backward", 10, {0: 1.0, 1: 1.0}), step(stepped)]
    assert said(judge(NotOptimized, *[*turn, event("clear", 12, {0: 0.0, 1: 0.0})] * turns)) == expected


@pytest.mark.parametrize(
    ("scale", "value", "severity"), [(1, 0.0, "error"), (65536, 0.0, "error"), (65536, 3.0, "note")]
)
def test_under_a_scaler_a_nan_is_an_overflow_unless_it_is_at_a_pole(scale, value, severity):
    graph = Graph()
    graph.op("SqrtBackward0", 8, {graph.leaf("weight", grad=math.nan): math.nan})
    [finding] = judge(NonFiniteValue, graph.backward(SingularValue(1, "result", value), scale=scale))
    assert (finding.severity, finding.tensors) == (severity, ["weight"])


@pytest.mark.parametrize(("by_gradient", "advice"), [(True, "Update it in place"), (False, "then make the leaf")])
def test_the_fix_for_a_non_leaf_depends_on_whether_an_update_made_it(by_gradient, advice):
    graph, _, _, loss = head_only()
    [finding] = judge(NotLeaf, graph.backward(Misuse("grad", loss, line(12), by_gradient)))
    assert finding.location.line == 9 and advice in finding.fix


def test_an_overwrite_names_the_writer_and_the_saver():
    graph, _, head, _ = head_only()
    [finding] = judge(InPlace, graph.backward(Overwrite(1, head, "add", line(11)), error=Error("", "overwritten")))
    assert (finding.location.line, finding.related[0][1].line) == (11, 9) and "+=" in finding.message


@pytest.mark.parametrize(
    ("name", "advice"), [("state", "`state = state.detach()`"), (None, "Detach the tensor that this line keeps")]
)
def test_the_fix_for_a_freed_graph_names_only_what_can_be_assigned(name, advice):
    graph = Graph()
    state = graph.op("TanhBackward0", 7, {graph.leaf("weight"): 1.0}, name=name)
    graph.op("SumBackward0", 8, {state: 1.0})
    carried = Carried(state, line(9), None, same_line=True, made_once=False)
    [finding] = judge(FreedGraph, graph.backward(carried, error=Error("", "freed")))
    assert finding.location.line == 7 and advice in finding.fix


@pytest.mark.parametrize(("certain", "expected"), [(True, [("warning", 12)]), (False, [])])
def test_a_total_that_was_only_a_comparison_of_two_steps_is_forgotten(certain, expected):
    graph = head_only()[0]
    total = Accumulator("total", 3, certain, line(12).location)
    assert said(judge(GrowingGraph, graph.backward(total), graph.backward())) == expected
