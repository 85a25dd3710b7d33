"""What can be shown about devices without a GPU."""

import pytest
import torch
from plain_run import assert_same_bits, plain_run, saved_gradients

from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.gradients.statistics import Meter
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.capture.session import Session
from gradtrace_cli.targets.devices import Steering
from gradtrace_cli.torch_compat.engine import BackwardCall

FOR_A_GPU = """
import torch

device = torch.device("cuda:0")
model = torch.nn.Linear(3, 2).to(device)
x = torch.randn(4, 3).cuda()
y = torch.ones(4, 2, device="cuda") + torch.tensor(1.0).to("cuda", torch.float32)
(model.cuda()(x) - y).square().sum().backward()
"""


def test_a_script_for_a_gpu_runs_on_the_cpu(write, gradtrace):
    write(FOR_A_GPU.replace("model.cuda()(x)", "model.cuda().to(0)(x.type(torch.cuda.FloatTensor))"))
    on_cpu = write(FOR_A_GPU.replace("cuda", "cpu"), "on_cpu.py")
    found, result = saved_gradients(gradtrace, "leaves train.py --device cpu")
    assert_same_bits(found, plain_run(on_cpu)["model"])
    assert "--device sent the script's models and tensors to cpu" in result.err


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
