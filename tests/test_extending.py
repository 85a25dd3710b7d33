"""A probe, an experiment, a rule or a question is one class and one line in a list. Only what is needed runs."""

from dataclasses import dataclass
from typing import Annotated

import pytest
import torch

from gradtrace_cli.capture import probes
from gradtrace_cli.capture.session import Probe, Session
from gradtrace_cli.cli import main
from gradtrace_cli.experiments import EXPERIMENTS
from gradtrace_cli.experiments.changes import Replace
from gradtrace_cli.experiments.experiment import Experiment
from gradtrace_cli.experiments.isolation import CannotRun
from gradtrace_cli.findings.rule import Rule
from gradtrace_cli.findings.rules import RULES
from gradtrace_cli.model.trace import Finding, Site
from gradtrace_cli.queries.question import Answer, Flag, Question
from gradtrace_cli.report.base import Report
from gradtrace_cli.report.questions import QUESTIONS

SCRIPT = """
import torch
x = torch.tensor(2.0, requires_grad=True)
loss = (3 * x).sin()
loss.backward()
"""


@dataclass
class Sine:
    site: Site


class Sines(Probe):
    provides = (Sine,)

    def __init__(self, session):
        super().__init__(session)
        self.found = []

    def after_operation(self, call):
        if call.operation.name == "sin":
            self.found.append(Sine(call.origin.where.site))

    def before_backward(self, checked):
        return self.found


class NoSines(Rule):
    kind = "sine"
    needs = (Sine,)

    def at_backward(self, seen, timeline):
        return [Finding(self.kind, "warning", "A sine.", sine.site.location, []) for sine in seen.all(Sine)]


def test_a_rule_brings_the_probe_that_it_needs(gradtrace, write):
    write(SCRIPT)
    probes.EVIDENCE_PROBES.append(Sines)
    RULES.append(NoSines)
    try:
        findings = gradtrace("check train.py --json").json["findings"]
    finally:
        RULES.remove(NoSines)
        probes.EVIDENCE_PROBES.remove(Sines)
    assert [(finding["kind"], finding["line"]) for finding in findings] == [("sine", 3)]


@dataclass
class Doubling:
    usual_loss: float
    doubled_loss: float


class InputDoubled(Experiment):
    provides = (Doubling,)

    def run(self):
        if not self.tape.inputs:
            raise CannotRun("no input of the model was found")
        batch, loss = self.tape.inputs[0], self.tape.ends[0]
        usual, changed = self.tape.replay(Replace({batch: 2 * batch.value()}))
        yield Doubling(float(usual[loss]), float(changed[loss]))


class InputIgnored(Rule):
    kind = "input_ignored"
    needs = (Doubling,)

    def at_backward(self, seen, timeline):
        for trial in seen.all(Doubling):
            if trial.doubled_loss == trial.usual_loss:
                yield Finding(self.kind, "warning", "The loss ignores its input.", seen.trace.site.location, [])


@pytest.fixture
def new_experiment():
    EXPERIMENTS.append(InputDoubled)
    yield
    EXPERIMENTS.remove(InputDoubled)


@pytest.fixture
def new_rule():
    RULES.append(InputIgnored)
    yield
    RULES.remove(InputIgnored)


def model_script(hidden):
    return f"""
        import torch
        layer, x = torch.nn.Linear(4, 1), torch.randn(8, 4)
        layer({hidden}).square().mean().backward()
    """


@pytest.mark.usefixtures("new_experiment", "new_rule")
@pytest.mark.parametrize(("hidden", "found"), [("x", []), ("(layer.weight * x).sign()", [("input_ignored", 3)])])
def test_a_rule_brings_the_experiment_that_it_needs(gradtrace, write, hidden, found):
    write(model_script(hidden))
    findings = gradtrace("check train.py --json").json["findings"]
    assert [(finding["kind"], finding["line"]) for finding in findings if finding["kind"] == "input_ignored"] == found


@pytest.mark.usefixtures("new_experiment", "new_rule")
def test_the_kind_of_an_experiment_that_cannot_run_is_unchecked(gradtrace, write):
    write(SCRIPT)
    result = gradtrace("check train.py --json")
    assert result.code == 0
    assert {"kind": "input_ignored", "reason": "no input of the model was found"} in result.json["unchecked"]


@pytest.mark.usefixtures("new_experiment")
def test_an_experiment_that_no_rule_needs_does_not_run(gradtrace, write, monkeypatch):
    runs = []
    monkeypatch.setattr(InputDoubled, "run", lambda self: runs.append(self) or [])
    write(model_script("x"))
    assert gradtrace("check train.py").code == 0
    assert runs == []


@dataclass
class Size:
    op: str
    norm: float


@dataclass
class Sizes(Answer):
    rows: list[Size]


@dataclass
class SizesQuestion(Question[Sizes]):
    """List the operations that get a large gradient."""

    over: Annotated[float, Flag("--over", "NORM", "The least norm.")] = 0.0

    def answer(self, inquiry):
        inquiry.measure()
        trace = inquiry.trace
        rows = [Size(trace.nodes[tensor.node].op, tensor.grad.norm) for tensor in trace.tensors]
        return Sizes(trace, inquiry.remarks, [row for row in rows if row.norm > self.over])


def test_a_question_becomes_a_command_with_a_table_json_and_csv(gradtrace, write, monkeypatch):
    write(SCRIPT)
    monkeypatch.setitem(QUESTIONS, "sizes", (SizesQuestion, Report))
    monkeypatch.setattr(main, "_program_command", main._program_command.__wrapped__)
    expected = 3 * torch.tensor(6.0).cos().item()
    assert gradtrace("sizes train.py --over 2 --json").json["rows"] == [{"op": "leaf", "norm": pytest.approx(expected)}]
    assert gradtrace("sizes --over 2 --csv").out.startswith("op,norm\nleaf,2.88")
    assert gradtrace("sizes --over 9").out == "There is nothing to list.\n"
    assert "sin" in gradtrace("sizes").out and "large gradient" in gradtrace("sizes --help").out


@pytest.mark.parametrize(("command", "has_evidence"), [("leaves", False), ("paths --from x", False), ("check", True)])
def test_only_commands_that_judge_install_probes_for_evidence(gradtrace, write, monkeypatch, command, has_evidence):
    installed, enter = [], Session.__enter__
    monkeypatch.setattr(Session, "__enter__", lambda session: installed.extend(session.probes) or enter(session))
    write(SCRIPT)
    assert gradtrace(f"{command} train.py").code == 0
    assert any(type(probe) in probes.EVIDENCE_PROBES for probe in installed) == has_evidence


def test_a_step_that_raises_does_not_end_the_watch(gradtrace, write):
    write("""
        import torch
        class Failing(torch.optim.SGD):
            def step(self):
                raise RuntimeError("out of memory")
        encoder, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        optimizer = Failing([*encoder.parameters(), *head.parameters()], lr=0.1)
        try:
            optimizer.step()
        except RuntimeError:
            pass
        features = encoder(torch.randn(8, 4)).detach()
        head(features).square().mean().backward()
    """)
    findings = gradtrace("check train.py --json").json["findings"]
    assert [(finding["kind"], finding["line"]) for finding in findings] == [("cut", 11)]
