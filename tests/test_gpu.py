"""Results on a GPU, compared with those on the CPU. All are skipped without CUDA."""

from pathlib import Path

import pytest
import torch
from plain_run import assert_same_bits, plain_run, saved_gradients

from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.torch_compat.engine import BackwardCall

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

DATA = Path(__file__).parent / "data"
SCRIPT = """
import torch

model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Tanh(), torch.nn.Linear(40, 40))PLACE
x = torch.randn(50, 40)PLACE
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    loss = (x + model(x) + model(model(x))).square().mean()
    loss.backward()
    optimizer.step()
"""


def numbers(value):
    if isinstance(value, (dict, list)):
        return [n for item in (value.values() if isinstance(value, dict) else value) for n in numbers(item)]
    return [value] if isinstance(value, float) else []


@pytest.mark.parametrize("command", ["leaves", "fanin", "grads --of x", "paths --from x", "flow --from x"])
@pytest.mark.parametrize("target", ["train.py", "train.py:model --input x=5x40", "scripted.pt", "traced.pt", "net.pt2"])
def test_the_gpu_agrees_with_the_cpu(command, target, write, gradtrace):
    write(SCRIPT.replace("PLACE", ""))
    if target.endswith(".pt"):
        Path(target).write_bytes((DATA / target).read_bytes())
    elif target.endswith(".pt2"):
        net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())
        torch.export.save(torch.export.export(net, (torch.ones(2, 3),)), target)
        target += " --input x=2x3"
    on_cpu, on_gpu = (gradtrace(f"{command} {target} --device {device} --json").json for device in ("cpu", "cuda"))
    assert numbers(on_gpu) == pytest.approx(numbers(on_cpu), rel=1e-3, abs=1e-5)
    assert all(leaf["device"] == "cuda:0" for leaf in on_gpu.get("leaves", ()))


def test_a_script_that_chooses_the_gpu_keeps_its_bits(write, gradtrace):
    script = write(SCRIPT.replace("PLACE", ".cuda()"))
    assert_same_bits(saved_gradients(gradtrace, "leaves train.py --step 2")[0], plain_run(script, 2)["model"].cpu())
    assert gradtrace("check train.py").code == 0


def test_a_recurrent_model_in_eval_mode(write, gradtrace):
    write("import torch\nnet = torch.nn.LSTM(3, 4)")
    on_cpu, on_gpu = (saved_gradients(gradtrace, f"leaves train.py --eval --device {d}")[0] for d in ("cpu", "cuda"))
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-4)


def test_backward_never_waits_for_the_gpu():
    weight = torch.randn(100, 100, device="cuda", requires_grad=True)
    h = weight[0]
    for _ in range(3):
        h = h + (weight @ h).tanh()
    loss = h.sum()
    (expected,) = torch.autograd.grad(loss, weight, retain_graph=True)
    graph, call = LiveGraph.behind([loss]), BackwardCall((loss,), (torch.ones_like(loss),))

    def backward():
        torch.cuda.set_sync_debug_mode("error")
        try:
            return call.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    Recorder(graph).run(backward, call)
    assert graph.trace.tensors[graph.find(weight)].grad.norm == pytest.approx(expected.norm().item(), rel=1e-5)
