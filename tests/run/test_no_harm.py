"""Watching a script must not hide a result, let it train unseen, or change what it sees of itself."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from plain_run import line_of, plain_run
from scenarios import script

posix = pytest.mark.skipif(os.name != "posix", reason="forks, or sets a limit")

CUT = "train(lambda: F.mse_loss(head(enc(x).detach()), y), enc, head)\n"
SAVING = """
    optimizer = torch.optim.SGD(enc.parameters(), lr=0.1)
    for step in range(100):
        loss = enc(x).square().mean()  # not los
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == 20:
            torch.save(enc.state_dict(), "best.pt")
    late = loss
"""


def kinds(result):
    return [finding["kind"] for finding in result.json["findings"]]


@pytest.mark.parametrize(("name", "code", "said"), [("los", 2, "'los'"), ("late", 3, "a second time")])
def test_a_name_that_is_not_bound_does_not_let_the_script_overwrite_a_checkpoint(
    gradtrace_forked, write, name, code, said
):
    write(script(SAVING))
    Path("best.pt").write_text("good")
    result = gradtrace_forked(f"leaves train.py --to {name}")
    assert (result.code, Path("best.pt").read_text()) == (code, "good")
    assert said in result.err


@pytest.mark.parametrize("status", [0, 7])
def test_a_hard_exit_hides_no_finding(gradtrace_forked, write, status):
    write(script(f"import os\n{CUT}os._exit({status})"))
    result = gradtrace_forked("check train.py --json")
    assert (kinds(result), result.code) == (["cut"], 1)


def test_a_hard_exit_in_a_finally_block_keeps_the_recording_and_the_exit_code(gradtrace_forked, write):
    write(script(f"import os\ntry:\n    {CUT}finally:\n    os._exit(9)"))
    assert gradtrace_forked("record train.py -o run.gtrace").code == 0
    assert Path("run.gtrace").exists()


@posix
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
@pytest.mark.slow
def test_training_in_a_new_python_is_refused(gradtrace_process, write, method):
    write(f"""
        import multiprocessing, torch

        def train():
            torch.ones(2, requires_grad=True).sum().backward()
            open("trained", "w")

        if __name__ == "__main__":
            model = torch.nn.Linear(2, 2)
            child = multiprocessing.get_context("{method}").Process(target=train)
            child.start()
            child.join()
    """)
    result = gradtrace_process("check train.py")
    assert (result.code, result.out, Path("trained").exists()) == (2, "", False)
    assert "trains in child processes" in result.err


@posix
@pytest.mark.slow
def test_a_forked_worker_that_does_not_train_says_nothing(gradtrace_process, write):
    body = """
        import os, sys
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        train(lambda: F.mse_loss(head(enc(x)), y), enc, head)
    """
    write(script(body))
    result = gradtrace_process("check train.py --json")
    assert (kinds(result), result.code, result.err) == ([], 0, "")


@pytest.mark.slow
def test_spawned_ranks_are_each_checked_and_one_of_them_talks(gradtrace_process, write):
    path = write("""
        import os, torch
        from torch import distributed, nn

        def train(rank, store):
            distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
            encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
            optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
            for _ in range(3):
                features = encoder(torch.randn(8, 4))
                loss = head(features.detach() if rank else features).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

        print("imported")
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, args=(os.path.abspath("store"),), nprocs=2)
            open("after", "w")
    """)
    result = gradtrace_process("check train.py --json")
    (finding,) = result.json["findings"]
    assert (finding["kind"], finding["line"], result.code) == ("cut", line_of(path, "detach"), 1)
    assert "This happens only on rank 1." in finding["evidence"]
    assert not Path("after").exists()


@pytest.mark.slow
def test_a_script_goes_on_after_spawned_processes_that_do_not_train(gradtrace_process, write):
    write(script(f'if __name__ == "__main__":\n    torch.multiprocessing.spawn(print)\n    {CUT}'))
    assert kinds(gradtrace_process("check train.py --json")) == ["cut"]


def test_warnings_point_where_they_do_in_a_plain_run(gradtrace, write):
    body = """
        F.softmax(enc(x))
        F.softmax(enc(x))
        torch.tensor(x)
        x[:1, 0].std()
        F.mse_loss(head(enc(x)), y[:1]).backward()
    """
    path = write(script(body))

    def places(run):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            run()
        return [(Path(w.filename).name, w.lineno) for w in caught if w.category is UserWarning]

    expected = places(lambda: plain_run(path))
    assert len(expected) >= 4
    assert places(lambda: gradtrace("check train.py")) == expected


def test_a_dispatch_mode_sees_the_operations_of_a_plain_run(gradtrace, write):
    body = """
        from torch.utils._python_dispatch import TorchDispatchMode
        seen = []
        class Log(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                seen.append(str(func))
                return func(*args, **(kwargs or {}))
        with Log():
            train(lambda: F.mse_loss(head(enc(x).relu().exp().log()), y), enc, head)
        open("seen.txt", "w").write(" ".join(seen))
    """
    expected = plain_run(write(script(body)), step=99)["seen"]
    Path("seen.txt").unlink()
    assert gradtrace("check train.py").code == 0

    def computed(operations):
        """While a hook holds a gradient, the engine copies it into .grad, where it would have taken it over."""
        return [name for name in operations if name.split(".")[1] not in ("detach", "new_empty_strided", "copy_")]

    assert computed(Path("seen.txt").read_text().split()) == computed(expected)


@posix
@pytest.mark.slow
def test_a_deep_graph_is_freed_on_a_stack_that_cannot_grow(write):
    write("""
        import torch
        w = torch.ones(2, requires_grad=True)
        for watched in (False, True):
            h = w
            for _ in range(20_000):
                h = -h
            if watched:
                h.sum().backward()
        del h
    """)
    command = f"ulimit -s 1024; exec {sys.executable} -m gradtrace_cli check train.py"
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_csv_is_utf8_whatever_the_console_uses(gradtrace_process, write):
    write("import torch\nθ = torch.ones(2, requires_grad=True)\nθ.sum().backward()")
    assert "θ" in gradtrace_process("leaves train.py --csv", env={**os.environ, "PYTHONIOENCODING": "cp1252"}).out


def test_an_error_in_our_own_hook_is_not_blamed_on_the_script(gradtrace, write, monkeypatch):
    monkeypatch.setattr("gradtrace_cli.numerics.statistics.is_small", None)
    write(script(CUT))
    result = gradtrace("check train.py")
    assert (result.code, "fault in gradtrace" in result.err) == (70, True)
