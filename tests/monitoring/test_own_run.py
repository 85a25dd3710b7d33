"""`watch` is the user's own run, and the commands that it suggests show that run."""

import os
import re
import shlex
from pathlib import Path

import pytest
from training import training

RESUMING = """
import os, torch
model = torch.nn.Linear(8, 1); optimizer = torch.optim.SGD(model.parameters(), 0.05); start = 0
if FOUND:
    kept = torch.load("out/last.pt"); model.load_state_dict(kept["model"]); start = kept["step"]
os.makedirs("out", exist_ok=True)
for step in range(start, start + 100):
    x = torch.randn(32, 8); y = x.sum(1, True) + 0.1 * torch.randn(32, 1)
    if step == start + 59: y = y * 100
    optimizer.zero_grad(); loss = (model(x) - y).square().mean(); loss.backward(); optimizer.step()
    if step % 20 == 19: torch.save({"model": model.state_dict(), "step": step + 1}, "out/last.pt")
"""


def suggested(result):
    return shlex.split(result.json["alerts"][0]["fix"].splitlines()[-1])[1:]


def test_unseeded_runs_differ_and_the_printed_seed_repeats_one(write, gradtrace):
    write(training())
    first, second = (gradtrace("watch train.py --json -o run.gtrace") for _ in range(2))
    [seed] = first.json["seeds"]
    assert f"seeded with {seed}" in first.err
    assert gradtrace("watch run.1.gtrace --json").json["seeds"] == [seed]
    again = gradtrace(f"watch train.py --json --seed {seed}")
    assert first.json["history"]["loss"] == again.json["history"]["loss"] != second.json["history"]["loss"]


@pytest.mark.parametrize(("options", "stream"), [("", "out"), ("--json", "err"), ("--csv", "err")])
def test_standard_output_stays_unless_a_format_needs_it(options, stream, write, gradtrace_forked):
    write(training("print('from Python', flush=True); os.system('echo from a program')"))
    result = gradtrace_forked(f"watch train.py --seed 0 {options}")
    assert getattr(result, stream).startswith("from Python\nfrom a program\n")
    assert (result.out + result.err).count("from") == 2


@pytest.mark.parametrize(
    ("ending", "code", "kind"),
    [("sys.exit(99)", 99, "exit"), ("os._exit(5)", 5, "exit"), ("sys.exit('no')", 1, "exit"), ("1 / 0", 3, "crash")],
)
def test_the_scripts_own_exit_code_comes_through(ending, code, kind, write, gradtrace_forked):
    write(training(end=ending))
    result = gradtrace_forked("watch train.py --json")
    assert (result.code, result.json["error"]["kind"], result.json["steps"]) == (code, kind, 30)


@pytest.mark.slow
def test_python_ends_as_it_would_alone(write, gradtrace_process):
    body = """
        import atexit
        class Net: pass
        os.mkdir("run"); os.chdir("run")
        atexit.register(torch.save, Net(), "at_exit.pt")
        never_closed = open("log", "w")
        atexit.register(never_closed.write, " of it")
        never_closed.write("all")
    """
    write(training(body))
    assert gradtrace_process("watch train.py").code == 0
    assert Path("run/at_exit.pt").stat().st_size and Path("run/log").read_text() == "all of it"


@pytest.mark.parametrize("found", ["os.path.exists('out/last.pt')", "os.path.isdir('out') and os.listdir('out')"])
def test_the_suggested_command_shows_the_step_although_the_script_would_resume(found, write, gradtrace_forked):
    write(RESUMING.replace("FOUND", found))
    watched = gradtrace_forked("watch train.py --until-alert --json")
    kept = Path("out/last.pt").read_bytes()
    shown = gradtrace_forked(*suggested(watched), "--json", "--all")
    assert shown.json["total"]["norm"] == pytest.approx(watched.json["history"]["grad_norm"][59], rel=1e-4)
    assert "Warning" not in shown.err and "was not shown out," in shown.err
    assert Path("out/last.pt").read_bytes() == kept


def test_the_suggested_command_runs_a_script_that_needs_its_folder_to_be_new(write, gradtrace_forked):
    write(RESUMING.replace("FOUND", "False").replace(", exist_ok=True", ""))
    shown = gradtrace_forked(*suggested(gradtrace_forked("watch train.py --until-alert --json")))
    assert (shown.code, "Warning" in shown.err) == (0, False), shown.err


def test_a_run_that_resumed_says_why_no_command_can_show_its_step(write, gradtrace_forked):
    write(RESUMING.replace("FOUND", "os.path.exists('out/last.pt')"))
    gradtrace_forked("watch train.py --steps 21")
    fix = gradtrace_forked("watch train.py --json").json["alerts"][0]["fix"]
    assert "gradtrace" not in fix and "read last.pt at its start" in fix


def test_a_rerun_that_meets_another_loss_says_so(write, gradtrace):
    write(RESUMING.replace("FOUND", "False").replace("y * 100", "y * float(os.environ['FACTOR'])"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACTOR", "100")
        command = suggested(gradtrace("watch train.py --json"))
        assert "Warning" not in gradtrace(*command).err
        patch.setenv("FACTOR", "1")
        assert "Warning: this is not the step that `watch` saw" in gradtrace(*command).err


RANKS = """
import os, torch
def train(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    open(f"seed{rank}", "w").write(str(torch.initial_seed()))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        (model(torch.randn(4, 1)).mean() / (2 - step)).backward()
        optimizer.step()
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, args=(os.path.abspath(f"store{os.getpid()}"),), nprocs=2)
"""


@pytest.mark.slow
def test_each_rank_has_a_seed_of_its_own_which_the_suggested_command_repeats(write, gradtrace_process):
    write(RANKS)

    def seeds():
        found = [int(Path(name).read_text()) for name in ("seed0", "seed1")]
        os.remove("seed0"), os.remove("seed1")
        return found

    watched, drawn = gradtrace_process("watch train.py --json"), seeds()
    assert watched.json["seeds"] == drawn and drawn[0] != drawn[1]
    assert list(map(int, re.findall(r"seeded with (\d+)", watched.err))) == drawn
    shown = gradtrace_process(*suggested(watched), "--write")
    assert (shown.code, seeds(), "Warning: this" in shown.err) == (1, drawn, False), shown.err
