"""What an experiment can do with the tape, against plain autograd."""

import random

import pytest
import torch
import torch.nn.functional as F

from gradtrace_cli.experiments import EXPERIMENTS
from gradtrace_cli.experiments.changes import Replace, ReplaceCall
from gradtrace_cli.experiments.dropout import without_dropout
from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.model.experiments import SampleTrial

SCRIPT = """
import random, torch
torch.manual_seed(0), random.seed(0)
layer, x, y = torch.nn.Linear(4, 1), torch.randn(8, 4), torch.randn(8)
h = layer(x).tanh()
with torch.no_grad():
    scale = h.abs().mean()
loss = (h / scale - y).square().mean()
loss.backward()
print(torch.rand(1).item(), random.random(), x.sum().item(), layer.weight.sum().item(), layer.weight.grad.sum().item())
"""


@pytest.fixture
def on_tape(gradtrace, write):
    """Runs a function as an experiment of `check`, and gives what it returned with the command's result."""

    def on_tape(function, script=SCRIPT):
        returned = []

        class Trial(Experiment):
            provides = (SampleTrial,)

            def run(self):
                returned.append(function(self.tape))
                return []

        write(script)
        EXPERIMENTS.insert(0, Trial)
        try:
            result = gradtrace("check train.py --json")
        finally:
            EXPERIMENTS.remove(Trial)
        return next(iter(returned), None), result

    return on_tape


def plain(x, y, weight, bias):
    """The script's loss and the gradient of its weight."""
    weight = weight.clone().requires_grad_()
    h = F.linear(x, weight, bias).tanh()
    loss = (h / h.detach().abs().mean() - y).square().mean()
    return loss.detach(), torch.autograd.grad(loss, weight)[0]


def outcomes(tape, change):
    """The values that the tape starts from, and the loss and gradient without and with a change."""
    losses = [values[tape.ends[0]] for values in tape.replay(change)]
    gradients = [values[tape.weights[0]] for values in tape.gradients(change)]
    return [slot.value() for slot in (*tape.inputs, *tape.weights)], *zip(losses, gradients, strict=True)


def test_an_input_is_replaced(on_tape):
    ((x, *rest), usual, changed), _ = on_tape(lambda t: outcomes(t, Replace({t.inputs[0]: -t.inputs[0].value()})))
    torch.testing.assert_close(usual, plain(x, *rest))
    torch.testing.assert_close(changed, plain(-x, *rest))


def test_a_weight_is_replaced(on_tape):
    ((x, y, _, bias), _, changed), _ = on_tape(lambda t: outcomes(t, Replace({t.weights[0]: torch.ones(1, 4)})))
    torch.testing.assert_close(changed, plain(x, y, torch.ones(1, 4), bias))


def test_a_call_is_replaced_by_one_with_another_shape(on_tape):
    def undo_broadcast(tape):
        (subtraction,) = [entry for entry in tape.entries if entry.name == "sub"]
        return outcomes(tape, ReplaceCall(subtraction, lambda h, y: h - y[:, None]))

    ((x, y, *weights), _, changed), _ = on_tape(undo_broadcast)
    torch.testing.assert_close(changed, plain(x, y[:, None], *weights))


def test_all_runs_draw_the_same_random_numbers(on_tape):
    def twice(tape):
        return [values[tape.ends[0]] for values in tape.replay(Replace({}))]

    (first, second), _ = on_tape(twice, SCRIPT.replace("layer(x).tanh()", "torch.dropout(layer(x), 0.5, True)"))
    assert first == second


def test_an_experiment_that_fails_harms_neither_the_script_nor_the_others(on_tape):
    def meddle(tape):
        torch.rand(3), random.random()
        tape.inputs[0].value().zero_()
        (linear,) = [entry for entry in tape.entries if entry.name == "linear"]
        tape.gradients(ReplaceCall(linear, lambda x, weight, bias: F.linear(x.zero_(), weight, bias)))
        raise KeyError

    (_, usual), (_, result) = on_tape(lambda tape: None), on_tape(meddle)
    assert {"kind": "sample_leak", "reason": "the replay raised KeyError"} in result.json["unchecked"]
    assert result.json["findings"] == usual.json["findings"] != []
    assert result.err == usual.err != ""


NOISY = """
import torch, torch.nn.functional as F
own = torch.Generator().manual_seed(5)
layer, table, total = torch.nn.Linear(4, 4), torch.randn(30, 4), torch.ones(4)
x = table[3:11] * 2
h = F.dropout(layer(x), 0.5)
total += h.detach().mean(0)
loss = (h * total + torch.normal(h, 1.0, generator=own)).square().mean()
print("loss", loss.item(), "steady", (layer(x) * 1).sum().item())
loss.backward()
"""


def test_a_replay_draws_what_the_script_drew_and_starts_from_what_a_buffer_held(on_tape):
    loss, result = on_tape(lambda tape: float(tape.replay()[0][tape.ends[0]]), NOISY)
    assert f"loss {loss} " in result.err


def test_a_sparse_operand_is_no_obstacle(verdicts):
    body = "edges = torch.eye(16).to_sparse()\ntrain(lambda: F.cross_entropy(torch.spmm(edges, enc(x)), labels), enc)"
    verdicts.healthy(body, "sample_leak")


def test_dropout_can_be_taken_out(on_tape):
    def total_after_dropout(tape):
        (dropped,) = next(entry for entry in tape.entries if entry.name == "dropout").outputs
        return float(without_dropout(tape).value(dropped).sum())

    total, result = on_tape(total_after_dropout, NOISY)
    assert f"steady {total}\n" in result.err


def test_an_input_has_its_past(on_tape):
    def past(tape):
        made = tape.past_of(tape.inputs[0])
        same = torch.equal(made.value(made.ends[0]), tape.inputs[0].value())
        return same, [(entry.name, entry.where.site.location.line) for entry in made.entries]

    assert on_tape(past, NOISY)[0] == (True, [("randn", 3), ("getitem", 4), ("mul", 4)])


def test_a_batch_is_known_as_samples_after_its_past_is_forgotten(on_tape):
    script = """
        import torch
        first, second = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
        batch = torch.stack([torch.randn(3) for _ in range(5)])
        first(batch).square().sum().backward()
        second(batch).square().sum().backward()
    """
    known = []

    def note(tape):
        batch = tape.inputs[0]
        known.append((tape.past_of(batch) is not None, tape.selections.starts_with_samples(batch.held)))

    on_tape(note, script)
    assert known == [(True, True), (False, True)]


def test_a_tape_can_start_in_the_middle(on_tape):
    def from_the_middle(tape):
        (h,) = next(entry for entry in tape.entries if entry.name == "tanh").outputs
        rest = tape.starting_at({h: h.filled(0.5)})
        return [entry.name for entry in rest.entries], rest.gradients(of=[h])[0][h], tape.inputs[1].value()

    names, gradient, y = on_tape(from_the_middle)[0]
    h = torch.full((8, 1), 0.5, requires_grad=True)
    assert "linear" not in names
    assert torch.allclose(gradient, torch.autograd.grad((h / 0.5 - y).square().mean(), h)[0])
