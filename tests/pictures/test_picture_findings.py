"""A picture raises an alarm where `check` finds a fault, and nowhere else."""

import re
from pathlib import Path

import pytest
import torch
from picture_reader import norm_in, run_plainly
from scenarios import script
from scenarios.faulty import FAULTY
from scenarios.healthy import HEALTHY
from scenarios.wrong import WRONG

from gradtrace_cli.findings.rules import KINDS
from gradtrace_cli.model.formats.trace_file import load_trace, save_trace
from gradtrace_cli.model.trace import Finding
from gradtrace_cli.pictures.style import colour
from gradtrace_cli.torch_compat.nodes import shows_saved_tensors

pytestmark = pytest.mark.filterwarnings("ignore")

CASES = Path(__file__).parents[1] / "cases"

# For each kind: a scenario, the first call that shows its fault, and the box that is marked.
PLACES = {
    "cut": ("tolist", 1, "cut by .tolist()"),
    "zero": ("times zero", 1, "h * 0"),
    "nonfinite": ("std of one", 1, "h[:1].std(0)"),
    "unused": ("result dropped", 10, "2 tensors"),
    "frozen": ("a plain tensor", 1, "shift"),
    "not_leaf": ("scaled parameter", 1, "net.gain"),
    "not_optimized": ("decoder forgotten", 2, "head"),
    "inplace": ("layer with inplace=True", 1, "net[1]"),
    "freed_graph": ("computed before the loop", 2, "features"),
    "growing_graph": ("meter object", 3, "meter.total"),
    "wrong_backward": ("a missing factor", 1, "Cube.apply(enc(x))"),
    "stale_grad": ("no zero_grad", 3, "enc"),
    "step_order": ("clipped too late", 3, "enc"),
    "lost_update": ("rounded away", 3, "enc"),
    "sample_leak": ("a softmax over the batch", 1, "h"),
    "future_leak": ("a recurrence that runs both ways", 1, "cell"),
    "loss_misuse": ("softmax twice", 1, "scores"),
    "vanishing": ("a stack of sigmoids", 1, "deep.8"),
    "exploding": ("large first weights", 1, "enc"),
    "label_shift": ("no shift", 1, "loss"),
    "padding": ("pooled over", 1, "pooled"),
    "accumulation": ("a mean of means", 7, "part"),
    "batches": ("one batch for ever", 5, "loss"),
    "unreachable_target": ("a sigmoid", 1, "squeezed"),
    "no_progress": ("compared with itself", 2, "gain"),
    "mode": ("dropout that ignores the mode", 4, "dropped"),
    "unsynced": None,  # only `check` compares ranks, so no run of `render` finds it
}

MORE_SCENARIOS = {
    "no shift": """
        text, embed, rnn = torch.randint(1, 20, (6, 13)), nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True)
        out = nn.Linear(8, 20)
        train(lambda: F.cross_entropy(out(rnn(embed(text))[0]).transpose(1, 2), text), embed, rnn, out)
    """,
    "pooled over": """
        real = torch.arange(12) < torch.tensor([12, 4, 7, 5, 9, 3])[:, None]
        ids, embed = torch.randint(1, 20, (6, 12)) * real, nn.Embedding(20, 8)
        def step():
            pooled = embed(ids).mean(1)
            return F.cross_entropy(pooled, labels[:6])
        train(step, embed)
    """,
    "a mean of means": """
        optimizer = torch.optim.SGD(enc.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            for a, b in zip(x.split(7), labels.split(7)):
                part = F.cross_entropy(enc(a), b)
                (part / 3).backward()
            optimizer.step()
    """,
    "one batch for ever": """
        data = torch.utils.data.TensorDataset(torch.randn(288, 4), torch.randint(3, (288,)))
        loader = torch.utils.data.DataLoader(data, 8)
        def step():
            a, b = next(iter(loader))
            return F.cross_entropy(enc(a), b)
        train(step, enc, steps=6)
    """,
    "a sigmoid": """
        def step():
            squeezed = head(enc(x)).sigmoid()
            return F.mse_loss(squeezed, y)
        train(step, enc, head)
    """,
    "compared with itself": """
        def step():
            with torch.no_grad():
                usual = head(enc(x))
            gain = head(enc(x)) - usual
            return -F.logsigmoid(gain).mean()
        train(step, enc, head)
    """,
    "dropout that ignores the mode": """
        class Net(nn.Linear):
            def forward(self, x):
                dropped = F.dropout(super().forward(x), 0.3)
                return dropped.tanh().sum(1, keepdim=True)
        net = Net(4, 8)
        train(lambda: F.mse_loss(net(x), y), net, steps=2)
        with torch.no_grad():
            net.eval()(x)
        train(lambda: F.mse_loss(net.train()(x), y), net, steps=2)
    """,
}

FORWARD_NAN = """
    import torch
    from torch import nn

    class Root(nn.Linear):
        def forward(self, x):
            return torch.sqrt(super().forward(x) - 9)

    model = nn.Sequential(Root(4, 4), nn.Linear(4, 1))
    loss = model(torch.ones(3, 4)).pow(2).mean()
    loss.backward()
"""


def has_alarm(drawing):
    assert colour("ink") in drawing  # something was drawn
    return colour("alarm") in drawing or colour("zero") in drawing


def marked(seen):
    """The titles of the boxes that bear the first finding's badge."""
    return [lines[0] for lines in seen.boxes.values() if any(line.startswith("1 · ") for line in lines)]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if PLACES.get(kind, "missing")])
@pytest.mark.slow
def test_each_kind_of_finding_is_marked_at_its_place(write, gradtrace, render, kind):
    name, call, title = PLACES[kind]
    write(script((FAULTY | WRONG).get(kind, MORE_SCENARIOS)[name]).replace("steps=4,", "steps=10,"))
    (finding,) = gradtrace("check train.py --json").json["findings"]
    seen = render(f"train.py --step {call}")
    assert f"1 · {kind} at train.py:{finding['line']}" in seen.text
    if kind == "inplace" and not shows_saved_tensors():
        pytest.skip("this torch does not show which node holds the tensor")
    assert title in marked(seen)
    assert has_alarm(Path("graph.svg").read_text(encoding="utf-8"))


def test_ranks_that_drift_are_marked_on_the_parameters_and_not_on_the_line(write, gradtrace):
    write(script("train(lambda: head(enc(x)).sum(), enc, head)"))
    assert gradtrace("record train.py -o run.gtrace").code == 0
    trace = load_trace(Path("run.gtrace"))
    trace.findings = [Finding("unsynced", "error", "They part.", trace.nodes[-1].site.location, ["enc.weight"])]
    save_trace(trace, Path("run.gtrace"))
    (box,) = (line for line in gradtrace("render run.gtrace").out.splitlines() if "1 · drifts apart" in line)
    assert "<B>enc</B>" in box


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_has_no_alarm(write, gradtrace, name):
    write(script(HEALTHY[name]))
    assert not has_alarm(gradtrace("render train.py").out)


@pytest.mark.parametrize("file", ["twin_objectives.py", "wrong/galaxy_types.py"])
def test_what_the_rest_of_the_step_may_clear_is_only_a_note(gradtrace, file):
    dot = gradtrace("render", CASES / file).out
    assert not has_alarm(dot)
    assert "1 · note" in dot and "watches more" in dot


@pytest.mark.parametrize("call", [2, 3, 10])
def test_experts_that_take_turns_raise_no_alarm_at_a_later_call(write, gradtrace, call):
    write(script(HEALTHY["experts that take turns"]))
    assert not has_alarm(gradtrace(f"render train.py --step {call}").out)


def test_a_forward_nan_is_marked_where_it_began_also_in_a_saved_trace(write, gradtrace, render):
    write(FORWARD_NAN)
    assert gradtrace("record train.py -o run.gtrace").code == 0
    for target in ("train.py", "run.gtrace"):
        seen = render(target)
        assert marked(seen) == ["sqrt"]
        assert "train.py:6 | 1 · NaN or inf starts here" in seen.box("sqrt")


def test_every_nan_line_has_an_arrowhead_that_can_be_seen(write, render):
    write(FORWARD_NAN)
    seen = render("train.py")
    heads = [head for (*_, label, _), head in zip(seen.lines, seen.arrowheads, strict=True) if "nan" in label]
    assert len(heads) >= 3
    assert set(heads) == {colour("alarm")}


@pytest.mark.slow
def test_a_recurrence_is_marked_for_its_fall_and_not_for_its_zero_first_state(sample, gradtrace, render):
    sample("rnn.py")
    assert not has_alarm(gradtrace("render rnn.py -- --length 5").out)
    assert [found["kind"] for found in gradtrace("check rnn.py --json -- --length 60").json["findings"]] == [
        "vanishing"
    ]
    seen = render("rnn.py -- --length 60")
    reached = int(re.search(r"last\s(\d+)\sof\s60", seen.text)[1])
    assert marked(seen) == [f"h#{61 - reached}"]
    assert f"the gradient vanishes at recur#{60 - reached}" in seen.text
    assert "zero" not in seen.text


SLOPES = {
    "over layers": (
        "layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(14))",
        "h = watched(layers[at](h)).sigmoid()",
        "the gradient vanishes at layers[{}]",
    ),
    "over time": ("layers = [cell := nn.Linear(8, 8)] * 60", "h = (watched(cell(h)) + 0.3).tanh()", "note"),
}


@pytest.mark.parametrize("name", ["over layers", pytest.param("over time", marks=pytest.mark.slow)])
def test_a_vanishing_gradient_is_marked_where_it_falls_below_the_threshold_that_is_named(write, render, name):
    layers, turn, badge = SLOPES[name]
    source = f"""
        import torch
        from torch import nn
        torch.manual_seed(0)
        {layers}
        outputs, h = [], torch.randn(16, 8)
        def watched(output):
            outputs.append(output)
            return output
        for at in range(len(layers)):
            {turn}
        loss = h.square().mean()
        loss.backward(retain_graph=True)
    """
    plain = run_plainly(write(source))
    norms = [grad.double().norm().item() for grad in torch.autograd.grad(plain["loss"], plain["outputs"])]
    seen = render("train.py")
    threshold = float(re.search(r"(?:below|more\sthan)\s(\S+)\s(?:times|of)", seen.text)[1]) * norms[-1]
    last_below = max(at for at, norm in enumerate(norms) if norm < threshold)
    assert 0 < last_below < len(norms) - 1
    assert marked(seen) == [f"h#{last_below + 2}"]  # h#1 is the input
    assert f"1 · {badge.format(last_below)}" in seen.text


def test_a_cut_on_an_expression_shows_the_expression(write, render):
    write(script("train(lambda: head((enc(x) * 2).tanh().detach()).sum(), enc, head)"))
    seen = render("train.py")
    assert ("(enc(x) * 2).tanh()", "cut by .detach()") in {line[:2] for line in seen.lines}
    assert "unnamed" not in Path("graph.svg").read_text(encoding="utf-8")


def test_judging_the_calls_before_a_later_one_leaves_its_numbers_alone(write, render):
    source = """
        import torch
        from torch import nn
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for _ in range(4):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(torch.randn(16, 4)), torch.randn(16, 1))
            loss.backward()
            optimizer.step()
    """
    expected = run_plainly(write(source))["model"][3].weight.grad.norm().item()
    assert norm_in(render("train.py --step 4").box("model[3]")) == pytest.approx(expected, rel=1e-3)
