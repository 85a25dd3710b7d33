"""How `check` and `why` run and report. test_findings.py has what they find."""

import runpy
from pathlib import Path

import pytest
import torch
from scenarios import script
from scenarios.faulty import FAULTY

pytestmark = pytest.mark.filterwarnings("ignore")

COUNTING = """
import pathlib, torch
w = torch.tensor(30.5, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=1.0)
for step in range(100):
    loss = w + 0 * w.log()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    pathlib.Path("steps.txt").write_text(str(step + 1))
"""


@pytest.mark.parametrize(("options", "steps"), [("--steps 10", "9"), ("--steps 3", "2")])
def test_the_script_stops_at_the_last_watched_call(gradtrace, write, options, steps):
    write(COUNTING)
    assert gradtrace(f"check train.py {options}").code == 0
    assert Path("steps.txt").read_text() == steps


def test_until_nonfinite_goes_on_to_the_first_nan(gradtrace, write):
    write(COUNTING)
    [finding] = gradtrace("check train.py --until-nonfinite --json").json["findings"]
    assert (finding["kind"], finding["line"], Path("steps.txt").read_text()) == ("nonfinite", 5, "31")
    assert "log(-0.5) = nan" in finding["evidence"][0] and "1 of 1 elements" in finding["message"]


def test_watching_changes_no_bit_of_training(gradtrace, write, sample):
    source = sample("transformer.py").read_text().replace("range(20)", "range(4)")
    write(source + "    torch.save(model.state_dict(), 'weights.pt')\n")
    assert gradtrace("check train.py").code == 0
    watched = torch.load("weights.pt")
    torch.manual_seed(0)
    runpy.run_path("train.py", run_name="__main__")
    assert all(torch.equal(watched[name], value) for name, value in torch.load("weights.pt").items())


@pytest.mark.parametrize("name", ["branches.py", "residual_mlp.py", "multi_task.py", "transformer.py", "rnn.py"])
def test_the_healthy_samples_are_clean(gradtrace, sample, name):
    result = gradtrace("check", sample(name), "--json")
    assert (result.code, result.json["findings"], result.json["notes"]) == (0, [], [])


def test_a_finding_reads_like_a_compiler_error(gradtrace, sample):
    sample("lost_gradient.py")
    out = gradtrace("check lost_gradient.py").out
    for part in (
        "error[cut]",
        "--> lost_gradient.py:15",
        "15 | scaled = features.detach() / 2",
        "encoder.weight",
        "fix:",
    ):
        assert part in out
    assert max(map(len, out.splitlines())) <= 80
    assert gradtrace("check --csv").out.splitlines()[1].startswith("cut,error,")


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("cut", []),
        ("cut:encoder", []),
        ("cut:model.encoder.*", []),
        ("cut:lost_gradient.py:15", []),
        ("cut:encoder.bias", [["encoder.weight"]]),
        ("zero", [["encoder.weight", "encoder.bias"]]),
    ],
)
def test_what_is_ignored_becomes_a_note(gradtrace, sample, ignore, left):
    result = gradtrace("check", sample("lost_gradient.py"), "--ignore", ignore, "--json")
    assert [finding["tensors"] for finding in result.json["findings"]] == left
    assert (result.code, bool(result.json["notes"])) == (int(bool(left)), ignore != "zero")


def test_an_unknown_kind_is_refused_before_the_run(gradtrace, write):
    write(COUNTING)
    result = gradtrace("check train.py --ignore cuts")
    assert result.code == 2 and "not_optimized" in result.err and not Path("steps.txt").exists()


def test_the_view_puzzle_gets_a_plain_answer(gradtrace, write):
    write(script(FAULTY["cut"]["hook after a view under no_grad"]))
    for command in ("check", "why --of z", "why --of wide"):
        result = gradtrace(f"{command} train.py")
        text = " ".join(result.out.split())
        assert result.code == 1 and "Traceback" not in result.err
        assert "reports requires_grad=True, but has no grad_fn" in text and "| with torch.no_grad():" in text


@pytest.mark.parametrize(
    ("name", "kind", "line"),
    [("features", "cut", 15), ("model.encoder", "cut", 15), ("scaled", "cut", 15), ("x", "frozen", 21)],
)
def test_why_explains_intermediates_and_inputs(gradtrace, sample, name, kind, line):
    result = gradtrace("why", sample("lost_gradient.py"), "--of", name, "--json")
    assert [(finding["kind"], finding["line"]) for finding in result.json["findings"]] == [(kind, line)]


def test_why_gives_the_route_of_a_sound_gradient(gradtrace, sample):
    result = gradtrace("why", sample("branches.py"), "--of", "x")
    assert (
        result.code == 0 and "arrives: 15" in result.out and "3 paths" in result.out and "x → b3 → loss" in result.out
    )
    unknown = gradtrace("why --of b4")
    assert unknown.code == 2 and "b3" in unknown.err


def test_a_crash_that_is_not_about_gradients_never_passes_the_gate(gradtrace, write):
    write(COUNTING + "    assert step < 2, 'disk full'\n")
    result = gradtrace("check train.py")
    assert result.code == 3 and "disk full" in result.err


def test_check_works_on_a_bare_model(gradtrace, write):
    write("""
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.used, self.spare = nn.Linear(3, 3), nn.Linear(3, 3)
            def forward(self, x):
                return self.used(x).round()
    """)
    findings = gradtrace("check train.py:Net --json").json["findings"]
    assert [(finding["kind"], finding["line"]) for finding in findings] == [("zero", 7), ("unused", 5)]


def test_an_edit_lets_check_see_past_a_nan(gradtrace, write):
    write("""
        import torch
        w = torch.zeros(2, requires_grad=True)
        root = w.sqrt() * 0
        loss = root.sum() + w.sum()
        loss.backward()
    """)
    assert gradtrace("check train.py").code == 1
    assert gradtrace("check train.py --edit 'w via root: nan_to_num'").code == 0
    assert gradtrace("check train.py --edit 'root via w: zero'").code == 2
