"""The options of `diff` on programs, its numbers, and its answers where the sides cannot simply be compared."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from abilities import needs_fsdp
from two_sides import AUTOCAST, CHECKPOINT, COMPILED, DDP, DROPOUT, SCRIPT, changed

slow = pytest.mark.slow

SMALL = """\
import sys, torch
from torch import nn
scale = float(sys.argv[1]) if sys.argv[1:] else 1.0
model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = torch.randn(16, 8), torch.randn(16, 2)
for step in range(4):
    optimizer.zero_grad()
    out = model(x) * scale
    loss = (out - y).square().mean()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def diff(gradtrace, write):
    def diff(*changes, both=(), options="", script=SMALL):
        a = changed(script, *both)
        write(a, "a.py")
        write(changed(a, *changes), "b.py")
        return gradtrace(f"diff a.py b.py --json {options}")

    return diff


def words(text):
    return " ".join(text.split())


def test_the_changes_are_those_of_two_plain_runs(gradtrace, write, monkeypatch):
    write(changed(SMALL, ("range(4)", "range(1)")))
    found = gradtrace("diff train.py --b-args 1.25 --json").json
    plain = []
    for arguments in ([], ["1.25"]):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        torch.manual_seed(0)
        plain.append(dict(runpy.run_path("train.py")["model"].named_parameters()))
    first = found["first"]
    assert (first["name"], first["line"], first["phase"], first["a"]["line"]) == ("out", 9, "forward", 9)
    assert first["change"] == pytest.approx(0.25 / 1.25)
    assert {row["method"] for row in found["grads"]} == {"exact", "estimate"} and len(found["grads"]) == 4
    for row in found["grads"]:
        a, b = (side[row["name"]].grad for side in plain)
        true = ((a - b).norm() / max(a.norm(), b.norm())).item()
        assert row["change"] == pytest.approx(true, rel=1e-5 if row["method"] == "exact" else 0.05)
        assert (row["a"]["norm"], row["b"]["norm"]) == pytest.approx((a.norm().item(), b.norm().item()), rel=1e-5)


def test_the_smallest_difference_that_is_promised_is_seen(diff):
    reordered = ("(out - y).square().mean()", "(out * out - 2 * out * y + y * y).mean()")
    found = diff(reordered).json
    assert found["verdict"] == "rounding" and found["smallest_seen"] < 1e-4
    hook = f"model[0].bias.register_hook(lambda g: g * {1 + 1.5 * found['smallest_seen']})\noptimizer ="
    assert diff(reordered, ("optimizer =", hook)).json["verdict"] == "different"


def test_rtol_takes_the_place_of_the_floors(gradtrace, write):
    write(SMALL)
    loose, tight = (gradtrace(f"diff train.py --b-args 1.001 --rtol {rtol} --json") for rtol in (0.01, 1e-4))
    assert (loose.code, loose.json["verdict"], loose.json["rtol"]) == (0, "rounding", 0.01)
    assert (tight.code, tight.json["first"]["line"]) == (1, 9)
    assert "to measure rounding" not in loose.err + tight.err


def test_the_table_leads_with_the_verdict_and_the_place(gradtrace, write):
    write(SMALL)
    result = gradtrace("diff train.py --b-args 1.03")
    assert result.out.splitlines()[:4] == [
        "Different: the runs first differ in the forward pass of step 1, at out (mul).",
        "",
        "B  train.py:9",
        "     out = model(x) * scale",
    ]
    assert result.err.splitlines()[:2] == ["Running A: train.py", "Running B: train.py 1.03"]


def test_fewer_steps_on_one_side_do_not_count_as_equal(diff):
    result = diff(("range(4)", "range(2)"))
    assert (result.code, result.json["verdict"], result.json["steps"]) == (1, "undecided", [3, 2])
    assert result.json["not_compared"][0]["what"] == "step 3"
    assert diff(("range(4)", "range(2)"), options="--steps 2").json["verdict"] == "identical"


def test_a_side_that_crashes_is_named_with_its_error(diff):
    result = diff(("* scale", "* scales"))
    error = result.json["error"]
    assert (result.code, error["kind"], error["line"]) == (3, "crash", 9)
    assert error["message"].startswith("B (b.py) crashed: NameError")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("train.py", "needs two sides"),
        ("train.py --against nothing", "--against takes one of"),
        ("train.py train.py --map a", "--map takes"),
        ("train.py train.py --map 0=nowhere", "B has no module 'nowhere'"),
        ("train.py train.py --rtol inf", "finite"),
        ("""train.py --b-args '"'""", "cannot be split"),
        ("train.py missing.py", "no file missing.py"),
        ("train.py --rev HEAD", "needs a git project"),
        ("train.py empty.py", "B (empty.py) ran no model"),
        ("train.py saved.gtrace", "is a saved file, and the other side is a program"),
        ("saved.gtrace saved.gtrace --steps 2", "--steps is for programs"),
    ],
)
def test_a_mistake_is_named(arguments, said, gradtrace, write):
    write(SMALL)
    write("import torch", "empty.py")
    write("x", "saved.gtrace")
    result = gradtrace(f"diff {arguments}")
    assert result.code == 2 and said in words(result.err)


@slow
def test_models_with_nothing_in_common_are_different(diff):
    other = ("nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 2)", "nn.Linear(8, 5), nn.Linear(5, 1)")
    found = diff(other).json
    assert (found["verdict"], found["first"]["phase"], found["first"]["line"]) == ("different", "weights", 4)
    assert len(found["leaves"]) == 8


@slow
def test_a_weight_that_one_side_lacks_never_counts_as_equal(diff):
    extra = (
        ("out = model(x) * scale", "out = model(x) + offset"),
        ("x, y =", "offset = nn.Parameter(torch.zeros(2))\nx, y ="),
    )
    found = diff(
        *extra,
        ("model.parameters()", "[*model.parameters(), offset]"),
        ("optimizer = ", "offset = nn.Parameter(torch.zeros(2))\noptimizer = "),
        ("offset = nn.Parameter(torch.zeros(2))\nx, y", "x, y"),
        options="--steps 1",
    ).json
    assert found["verdict"] == "undecided" and found["not_compared"][0]["what"] == "B's offset"


@slow
def test_map_pairs_what_neither_names_nor_order_can(diff):
    script = changed(
        SMALL,
        (
            "model = nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 2))",
            "gate, up = nn.Linear(8, 2), nn.Linear(8, 2)",
        ),
        ("model.parameters()", "[*gate.parameters(), *up.parameters()]"),
        ("out = model(x) * scale", "out = gate(x).sigmoid() * up(x)"),
    )
    changes = (
        ("gate(x).sigmoid() * up(x)", "up(x) * gate(x).sigmoid()"),
        ("gate", "w1"),
        ("up", "w3"),
        ("w1, w3 =", "torch.rand(1)\nw1, w3 ="),
    )
    assert diff(*changes, script=script).json["differs"]
    assert diff(*changes, script=script, options="--map gate=w1 --map up=w3").json["verdict"] == "identical"


@slow
def test_noise_that_is_drawn_in_another_way_is_undecided(diff):
    noise = ("model(x) * scale", "nn.functional.dropout(model(x), 0.5)")
    found = diff(
        ("nn.functional.dropout(model(x), 0.5)", "(lambda h: 2 * h * (torch.rand_like(h) > 0.5))(model(x))"),
        both=[noise],
    ).json
    assert (found["verdict"], found["differs"]) == ("undecided", True) and "random numbers" in found["reason"]


@slow
def test_a_flipped_relu_is_no_fault(diff):
    """The input of one unit is 0 on one side, and a rounding error above 0 on the other."""
    script = """\
import torch
from torch import nn
model = nn.Linear(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(16, 8)
for step in range(1):
    h = model(x)
    edge = (h[0, 0] * 1e4 / 1e4).detach()
    loss = (h - edge + 0).relu().sum()
    loss.backward()
    optimizer.step()
"""
    script = changed(script, ("(h[0, 0] * 1e4 / 1e4).detach()", "torch.tensor(EDGE)"))
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 4), torch.randn(16, 8)
    coarse, other = model(x), (x[:, None] * model.weight).flip(-1).cumsum(-1)[..., -1] + model.bias
    exact = x.double() @ model.weight.double().T + model.bias.double()
    at = ((coarse != other) & (exact != torch.minimum(coarse, other))).flatten().nonzero()[0].item()
    script = changed(script, ("EDGE", repr(torch.minimum(coarse, other).flatten()[at].item())))
    result = diff(("model(x)", "(x[:, None] * model.weight).flip(-1).cumsum(-1)[..., -1] + model.bias"), script=script)
    assert result.json["verdict"] == "rounding" and "in float64" in result.err


@slow
def test_scripts_that_only_run_forward_are_compared_by_their_outputs(diff):
    script = SMALL[: SMALL.index("for step")] + "with torch.no_grad():\n    print(model(x))\n"
    assert diff(script=script).json["verdict"] == "identical"
    found = diff(("nn.Tanh()", "nn.Softsign()"), script=script).json
    assert (found["first"]["module"], found["not_compared"][0]["what"]) == ("1", "gradients and updates")


@slow
def test_bare_models_are_compared(gradtrace, write):
    write(
        "from torch import nn\ndef net(eps):\n    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, eps))\n",
        "model.py",
    )
    assert gradtrace("diff 'model.py:net(1e-5)' --against float64 --input 3x4 --json").json["verdict"] == "rounding"
    assert gradtrace("diff 'model.py:net(1e-5)' 'model.py:net(1e-2)' --json").json["first"]["module"] == "1"


@slow
@pytest.mark.parametrize(
    ("way", "change", "fault"),
    [
        ("eager", COMPILED, ("x + out", "x + out * (1.1 if torch.compiler.is_compiling() else 1)")),
        ("float32", AUTOCAST, ("x + out", "x + out * (1.5 if out.dtype == torch.bfloat16 else 1)")),
        ("float64", DROPOUT, ("x + out", "x + (out + 1e4) - 1e4 + (out.dtype == torch.float32)")),
        ("no-checkpoint", CHECKPOINT, ("reentrant=False", "reentrant=False, preserve_rng_state=False")),
        (
            "math",
            ("lr=1e-2", "lr=1e-2, fused=True"),
            (
                "lr=1e-2, fused=True)",
                "lr=1e-2, fused=True)\noptimizer.param_groups[0]['lr'] *= 1 + optimizer.defaults['fused']",
            ),
        ),
        ("itself", DROPOUT, ("manual_seed(0)", "seed()")),
    ],
)
def test_against_a_plainer_version(way, change, fault, gradtrace_forked, write):
    write(changed(SCRIPT, DROPOUT, change) if change is not DROPOUT else changed(SCRIPT, change), "right.py")
    write(changed(Path("right.py").read_text(), fault), "wrong.py")
    right, wrong = (
        gradtrace_forked(f"diff {name} --against {way} --steps 1 --json") for name in ("right.py", "wrong.py")
    )
    assert right.code == 0 and "changed nothing" not in right.err, right.out
    assert wrong.json["verdict"] == "different"
    if way == "eager":
        assert wrong.json["first"]["module"] == "blocks.0"


def files_in(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


@slow
def test_a_revision_has_its_own_modules_and_the_untracked_data(gradtrace_process, write, folder, tmp_path):
    def git(*arguments):
        subprocess.run(
            ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments], check=True, capture_output=True
        )

    write("from package.old.scales import SCALE\ndef scaled(x):\n    return x * SCALE\n", "src/package/layers.py")
    write("SCALE = 1.0", "src/package/old/scales.py")
    script = changed(SMALL, ("model(x) * scale", "scaled(model(x))"), ("torch.randn(16, 8),", "torch.load('x.pt'),"))
    write(f"from package.layers import scaled\nopen('log.txt', 'w').write('ran')\n{script}")
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "First")
    git("rm", "-rq", "src/package/old")
    write("from package.new import SCALE\n\ndef scaled(x):\n    return SCALE * x\n", "src/package/layers.py")
    write("SCALE = 1.03", "src/package/new.py")
    git("add", ".")
    torch.save(torch.randn(16, 8), "x.pt")
    # An editable install puts the project's own folder on the path, as this does.
    paths = os.pathsep.join([str(folder / "src"), str(Path(__file__).parents[2])])
    (tmp_path / "temp").mkdir()
    environment, before = {**os.environ, "PYTHONPATH": paths, "TMPDIR": str(tmp_path / "temp")}, files_in(folder)
    result = gradtrace_process("diff train.py --rev HEAD --json", env=environment)
    first = result.json["first"]
    assert (Path(first["file"]).name, first["line"], first["a"]["line"]) == ("layers.py", 4, 3), result.err
    assert first["change"] == pytest.approx(0.03 / 1.03, rel=1e-4)
    assert "changes to log.txt were diverted" in result.err
    assert files_in(folder) == before and not list((tmp_path / "temp").glob("gradtrace-*"))
    unknown = gradtrace_process("diff train.py --rev nothing", env=environment)
    assert unknown.code == 2 and "no revision 'nothing'" in unknown.err


@slow
def test_a_rank_that_crashes_is_named_and_none_is_left_waiting(gradtrace_forked, write):
    write(SCRIPT, "a.py")
    write(
        changed(SCRIPT, *DDP, ("torch.manual_seed(0)", "import os\nassert os.environ['RANK'] == '0', 'no data'")),
        "b.py",
    )
    result = gradtrace_forked("diff a.py b.py --b-ranks 2 --json")
    assert result.code == 3 and "on rank 1, crashed: AssertionError: no data" in result.json["error"]["message"]


@slow
def test_a_side_that_is_killed_is_named(gradtrace_forked, write):
    write(changed(SMALL, ("x, y =", "import os\nif scale > 1:\n    os.kill(os.getpid(), 9)\nx, y =")))
    result = gradtrace_forked("diff train.py --b-args 2 --json")
    assert result.code == 3 and result.json["error"]["message"].startswith(
        "B (train.py 2): The script was ended by SIGKILL"
    )


@slow
@needs_fsdp
def test_sharded_weights_pair_with_whole_ones(gradtrace_forked, write):
    sharded = (
        "nn.parallel.DistributedDataParallel(Net())",
        "Net()\nfrom torch.distributed.fsdp import fully_shard\n"
        "mesh = torch.distributed.init_device_mesh('cpu', (2,))\n"
        "for part in (*model.blocks, model):\n    fully_shard(part, mesh=mesh)",
    )
    write(SCRIPT, "a.py")
    write(changed(SCRIPT, *DDP, sharded), "b.py")
    found = gradtrace_forked("diff a.py b.py --b-ranks 2 --json").json
    assert (found.get("error"), found.get("verdict"), found.get("leaves")) == (None, "rounding", [])


@slow
def test_ddp_still_averages_when_it_is_made_to_run_in_float64(gradtrace_forked, sample):
    sample("train.py")
    found = gradtrace_forked("diff train.py --a-ranks 2 --against float64 --steps 1 --rtol 1e-3 --json").json
    assert (found.get("error"), found.get("verdict")) == (None, "rounding")


@slow
def test_a_difference_that_only_the_run_in_float64_has_is_not_the_scripts(diff):
    """The fault is so small that float64 is asked, and there the script does something else altogether."""
    other = "out = model(x) * scale * (1 + 3e-5) * (2 if model[0].weight.dtype is torch.float64 else 1)"
    result = diff(("out = model(x) * scale", other), options="--steps 1")
    assert "in float64" in result.err
    assert result.json["verdict"] == "different" and result.json["first"]["change"] < 1e-3
