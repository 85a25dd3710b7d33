"""What can be shown about devices without a GPU."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from plain_run import assert_same_bits, plain_run, saved_gradients
from simulated_cuda.build import why_unavailable

from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.session import Session
from gradtrace_cli.numerics.statistics import Meter
from gradtrace_cli.targets.devices import Steering
from gradtrace_cli.torch_compat.accelerators import on_stream, without_cudnn
from gradtrace_cli.torch_compat.engine import BackwardCall

FOR_A_GPU = """
import torch

device = torch.device("cuda:0")
model = torch.nn.Linear(3, 2).to(device)
x = torch.randn(4, 3).cuda()
y = torch.ones(4, 2, device="cuda") + torch.tensor(1.0).to("cuda", torch.float32)
(model.cuda()(x) - y).square().sum().backward()
"""


def simulated(*arguments, kind="cuda"):
    """Runs a script or a module in a process that has the simulated devices of one kind."""
    if (reason := why_unavailable()) is not None:
        pytest.skip(reason)
    tests = Path(__file__).parents[1]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tests.parent), str(tests)])}
    command = [sys.executable, "-m", f"simulated_{kind}", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1200)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "file"), [("cuda", "gpu"), ("cuda", "accelerator"), ("mps", "accelerator")])
def test_the_gpu_tests_pass_on_the_simulated_devices(kind, file, tmp_path):
    tests = Path(__file__).with_name(f"test_{file}.py")
    done = simulated("pytest", tests, "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner", kind=kind)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert re.search(r"\d+ passed", done.stdout)
    assert not re.search(r"\d+ skipped", done.stdout)


COUNTED = """
import torch
from simulated_cuda import backend
from torch import nn

layers = [layer for _ in range(DEPTH) for layer in (nn.Linear(40, 40), nn.LayerNorm(40), nn.ReLU(True))]
model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(50, 40).cuda()
for _ in range(3):
    before = backend.waits()
    model.zero_grad()
    model(x).square().sum(1).add(1).sqrt().mean().backward()
    print("waits", backend.waits() - before)
"""


@pytest.mark.slow
def test_the_waits_of_check_do_not_grow_with_the_model(write):
    def waits(depth):
        done = simulated("gradtrace_cli", "check", write(COUNTED.replace("DEPTH", str(depth))), "--steps", 3)
        return int(re.findall(r"waits (\d+)", done.stderr)[1])

    assert 0 < waits(8) <= waits(2) <= 10


DEEP = """
import sys, torch
from simulated_cuda import backend
from torch import nn

kind, depth = sys.argv[1], int(sys.argv[2])
width = 256 if kind == "wide" else 16  # `flow` holds the gradients of wide weights as factors
table, head = nn.Embedding(50, width).cuda(), nn.Linear(width, 50).cuda()
layers = nn.ModuleList(nn.Linear(width, 3 * width) for _ in range(depth)).cuda()
norms = nn.ModuleList(nn.BatchNorm1d(12) if kind == "batch_norm" else nn.LayerNorm(width) for _ in layers).cuda()
ids = torch.randint(1, 50, (5, 13), generator=torch.Generator().manual_seed(0))
if kind == "padded":
    ids = ids * (torch.arange(13) < torch.tensor([[13], [5], [7], [9], [6]]))
ids, later = ids.cuda(), torch.ones(12, 12).triu(1).bool().cuda()
print("waits before", backend.waits())
h = x = table(ids[:, :-1])
for layer, norm in zip(layers, norms):
    q, k, v = layer(norm(h)).chunk(3, -1)
    h = h + (q @ k.mT / 16).masked_fill(later, -1e4).softmax(-1) @ v
nn.functional.cross_entropy(head(h).flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0).backward()
"""
EACH_COMMAND = """
import sys
from in_process import run
from simulated_cuda import backend

for words in [words.split() for words in sys.argv[1:]]:
    assert run(words) == 0
    print("waits after", backend.waits(), file=sys.stderr)
"""
MOST_WAITS = {
    "flow train.py -- narrow": 20,
    "flow train.py -- wide": 20,
    "paths train.py --from x -- narrow": 20,
    "paths train.py --from x --by length -- narrow": 20,
    "check train.py -- narrow": 50,
    "check train.py -- padded": 50,
    "check train.py -- batch_norm": 50,
}


@pytest.mark.slow
def test_the_waits_of_a_first_call_are_few_at_any_depth(write):
    write(DEEP)
    Path("each.py").write_text(EACH_COMMAND)
    done = simulated("each.py", *(f"{command} {depth}" for command in MOST_WAITS for depth in (4, 8)))
    assert done.returncode == 0, done.stdout + done.stderr
    before, after = (map(int, re.findall(rf"waits {when} (\d+)", done.stderr)) for when in ("before", "after"))
    waits = [last - first for first, last in zip(before, after, strict=True)]
    for (command, most), shallow, deep in zip(MOST_WAITS.items(), waits[::2], waits[1::2], strict=True):
        assert 0 < deep <= shallow <= most, command


@pytest.mark.slow
def test_watch_waits_for_the_device_at_most_once_in_20_steps(write):
    write("""
        import torch
        from simulated_cuda import backend
        from gradtrace_cli.monitoring import recorder

        recorder._SECONDS_ON_A_DEVICE = 1e9  # so that the count does not depend on the machine's speed
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).cuda(), torch.randn(5, 8).cuda()
        optimizer, before = torch.optim.AdamW(model.parameters()), backend.waits()
        for _ in range(100):
            optimizer.zero_grad()
            reward, fit = x.mean(), model(x).square().mean()
            (fit + 0.1 * model(x).mean()).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
        print("waits", backend.waits() - before)
    """)
    done = simulated("gradtrace_cli", "watch", "train.py", "--seed", 0, "--track", "reward")
    assert "No alerts in 100 steps" in done.stdout, done.stderr
    assert all(name in done.stdout for name in ("reward", "fit", "0.1 * "))
    assert 0 < int(re.search(r"waits (\d+)", done.stdout)[1]) <= 5


@pytest.mark.parametrize("command", ["leaves", "check", "paths --from x", "flow"])
@pytest.mark.slow
def test_ctrl_c_ends_a_pass_on_a_device_thread(command, write):
    write("""
        import signal, threading, torch

        x = h = torch.ones(3, device="cuda", requires_grad=True)
        for number in range(20):
            h = h * 2
            h.register_hook(lambda _, number=number: print("passed", number, flush=True))
        # Sent to this very thread, so that it has arrived by the time that the hook returns.
        h.register_hook(lambda _: signal.pthread_kill(threading.get_ident(), signal.SIGINT))
        h.sum().backward()
    """)
    done = simulated("gradtrace_cli", *command.split(), "train.py")
    assert done.returncode == 130, done.stderr
    assert re.findall(r"passed (\d+)", done.stderr) == ["19"]


@pytest.mark.slow
def test_a_device_side_assert_does_not_lose_the_nan(write):
    script = write("""
        import torch

        model = torch.nn.Linear(4, 1).cuda()
        scores = (model(torch.randn(8, 4).cuda()) - 9).log()
        torch.nn.functional.binary_cross_entropy(scores.sigmoid(), torch.ones(8, 1).cuda()).backward()
    """)
    assert "device-side assert" in simulated(script).stderr
    done = simulated("gradtrace_cli", "check", script, "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["kind"], finding["line"]) == (1, "nonfinite", 4)


def test_a_script_for_a_gpu_runs_on_the_cpu(write, gradtrace):
    write(FOR_A_GPU.replace("model.cuda()(x)", "model.cuda().to(0)(x.type(torch.cuda.FloatTensor))"))
    on_cpu = write(FOR_A_GPU.replace("cuda", "cpu"), "on_cpu.py")
    found, result = saved_gradients(gradtrace, "leaves train.py --device cpu")
    assert_same_bits(found, plain_run(on_cpu)["model"])
    assert "--device sent the script's models and tensors to cpu" in result.err


@pytest.mark.slow
def test_the_compiler_can_be_imported_under_device_cpu(write, gradtrace_process):
    """Every optimizer imports it, and it reads attributes of the functions that `--device cpu` replaces."""
    write("""
        import torch, torch._dynamo
        assert not (torch.cuda.is_available() or torch.mps.is_available() or torch.accelerator.is_available())
        torch.nn.Linear(3, 1).to("xpu")(torch.ones(3, device="mps")).backward()
    """)
    result = gradtrace_process("leaves train.py --device cpu")
    assert result.code == 0, result.err


@pytest.mark.parametrize("command", ["watch", "check", "paths --from x"])
def test_a_script_on_the_cpu_starts_no_device(command, write, gradtrace, monkeypatch):
    write("""
        import torch
        model, x = torch.nn.Linear(3, 1), torch.randn(5, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(x).square().mean().backward()
        optimizer.step()
    """)
    import torch._dynamo  # (it keeps a table of these functions)

    touched = []
    for name in ("stream", "current_stream", "synchronize", "set_device", "current_device", "get_rng_state", "init"):
        monkeypatch.setattr(torch.cuda, name, lambda *args, name=name, **kwargs: touched.append(name))
    assert (gradtrace(f"{command} train.py").code, touched) == (0, [])


def test_a_stream_is_entered_on_its_own_device(monkeypatch):
    """To leave a stream restores that of the thread's current device, which would start device 0 on every rank."""
    entered = []
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, lambda value: nullcontext(entered.append(value)))
    with on_stream(torch.device("cuda:3"), "its stream"), on_stream(torch.device("cpu"), None):
        assert entered == [torch.device("cuda:3"), "its stream"]


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only allow_tf32")
def test_cudnn_is_switched_off_whatever_the_precision(request):
    settings = torch.backends.cudnn.conv
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "ieee"
    with without_cudnn():
        assert (torch.backends.cudnn.enabled, torch.backends.cudnn.conv.fp32_precision) == (False, "ieee")
    assert torch.backends.cudnn.enabled


def test_tensors_follow_the_model_to_an_accelerator():
    """The meta device stands in for one: it, too, refuses to be mixed with the CPU."""
    model, data = torch.nn.Linear(3, 2, device="meta"), torch.ones(8, 3)
    with Session([lambda session: Steering(session, torch.device("meta"), None)], lambda *_: None):
        batch = data[:4] * 2
        loss = torch.cat([model(batch), torch.ones(1, 2)]).mul(torch.ones(5, 2)).sum()
        sent = [batch.cuda(), batch.to("cuda:1"), torch.ones(2, device="cuda")]
    assert (data.device.type, batch.device.type) == ("cpu", "cpu")
    assert {tensor.device.type for tensor in (loss, *sent)} == {"meta"}


def test_auto_takes_the_best_that_there_is(write, gradtrace):
    write("import torch\nnet = torch.nn.Linear(3, 2)")
    best = "cuda:0" if torch.cuda.is_available() else "mps:0" if torch.backends.mps.is_available() else "cpu"
    assert {leaf["device"] for leaf in gradtrace("leaves train.py --device auto --json").json["leaves"]} == {best}


@pytest.mark.parametrize("width", [4, 2000])
def test_no_value_is_fetched_from_the_device_until_backward_has_ended(width, monkeypatch):
    """A meta tensor has no values, so whatever would wait for a GPU raises instead."""
    weight = torch.empty(width, width, device="meta", requires_grad=True)
    h = torch.empty(width, device="meta", requires_grad=True)
    for _ in range(3):
        h = h + (weight.T @ h).tanh()
        h.register_hook(lambda gradient: 2 * gradient)
    loss = h.sum()
    recorder, call = Recorder(LiveGraph.behind([loss])), BackwardCall((loss,), (torch.ones_like(loss),))
    with monkeypatch.context() as patched:
        patched.setattr(Meter, "finish", lambda meter: None)
        recorder.run(call.run, call)
    assert all(edge.grad is not None for edge in recorder.trace.edges)
    with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        recorder.meter.finish()
