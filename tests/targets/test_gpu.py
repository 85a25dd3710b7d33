"""Results on CUDA, compared with those on the CPU.

Without a GPU they are skipped here, and test_devices.py runs them on the simulated devices.
"""

import math
from pathlib import Path
from textwrap import dedent

import pytest
import torch
from plain_run import assert_same_bits, line_of, plain_run, saved_gradients

from gradtrace_cli.capture.gradients.recorder import Recorder
from gradtrace_cli.capture.live_graph import LiveGraph
from gradtrace_cli.model.trace import Edge
from gradtrace_cli.numerics.statistics import Meter
from gradtrace_cli.torch_compat.engine import BackwardCall
from gradtrace_cli.torch_compat.precision import uses_tf32

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")

DATA = Path(__file__).parents[1] / "data"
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


@pytest.mark.parametrize(
    "command", ["split --by sample --norms", "split --of 'x[1:]'", "grads --of 'x[1:]' --to 'y[2]' --along 1"]
)
def test_splits_and_parts_agree_with_the_cpu(command, write, gradtrace):
    ending = "loss = F.cross_entropy(y, torch.arange(5)) + y.square().mean()\nloss.backward()\n"
    write(f"{PRELUDE}model.append(nn.BatchNorm1d(3))\ny = model(x).mean(1)\n{ending}")
    on_cpu, on_gpu = (gradtrace(f"{command} train.py --device {device} --json").json for device in ("cpu", "cuda"))
    assert numbers(on_gpu) == pytest.approx(numbers(on_cpu), rel=1e-3, abs=1e-5)


def test_a_script_that_chooses_the_gpu_keeps_its_bits(write, gradtrace):
    script = write(SCRIPT.replace("PLACE", ".cuda()"))
    assert_same_bits(saved_gradients(gradtrace, "leaves train.py --step 2")[0], plain_run(script, 2)["model"].cpu())
    assert gradtrace("check train.py").code == 0


def test_a_recurrent_model_in_eval_mode(write, gradtrace):
    write("import torch\nnet = torch.nn.LSTM(3, 4)")
    on_cpu, on_gpu = (
        saved_gradients(gradtrace, f"leaves train.py --input 5x2x3 --eval --device {d}")[0] for d in ("cpu", "cuda")
    )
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


PRELUDE = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
x = torch.randn(5, 3, 8)
"""
# Scripts that never name a device. Each ends in a tensor `y`.
FOR_THE_CPU = {
    "init": "nn.init.normal_(model[0].weight); nn.init.orthogonal_(model[2].weight); y = model(x)",
    "init after the move": "model(x); nn.init.uniform_(model[0].weight); model[2].bias.data.normal_(); y = model(x)",
    "packed": "y = nn.utils.rnn.pack_padded_sequence(model(x), torch.tensor([5, 3, 2])).data",
    "packed through an RNN": """
        model.append(nn.GRU(8, 8))
        packed = nn.utils.rnn.pack_padded_sequence(model[:3](x), torch.tensor([2, 5, 3]), enforce_sorted=False)
        y = nn.utils.rnn.pad_packed_sequence(model[3](packed)[0])[0]
    """,
    "split points": "y = model(x).tensor_split(torch.tensor([1, 3]))[1]",
    "generator": """
        own, h = torch.Generator().manual_seed(1), model(x)
        y = h * torch.bernoulli(h.detach().sigmoid(), generator=own) + torch.empty_like(h).normal_(generator=own)
        y = y + torch.randn(8, generator=own, device=h.device)
    """,
    "noise": "h = model(x); y = h * torch.randn_like(h) + torch.rand(8, device=h.device)",
    "dropout": "y = F.dropout(model(F.dropout1d(model(x), 0.3)) + 1, 0.5, inplace=True)",
    "attention dropout": "model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.3); y = model(x) * x",
    "recurrent dropout": "model = nn.LSTM(8, 8, 2, dropout=0.5); y = model(x)[0]",
    **{
        f"checkpoint, reentrant={reentrant}": f"""
            def block(h):
                return F.dropout(model[2](h * torch.arange(8.0)), 0.5).tanh()
            y = checkpoint(block, model[0](x), use_reentrant={reentrant})
        """
        for reentrant in (False, True)
    },
    "hook": "y = model(x); y.register_hook(lambda gradient: gradient * torch.arange(8.0))",
    "custom function": """
        class Scale(torch.autograd.Function):
            forward = staticmethod(lambda ctx, h: h * torch.arange(8.0))
            backward = staticmethod(lambda ctx, gradient: gradient * torch.arange(8.0))
        y = Scale.apply(model(x))
    """,
}


@pytest.mark.parametrize("case", FOR_THE_CPU)
def test_device_changes_no_number(case, write, gradtrace):
    script = write(f"{PRELUDE}{dedent(FOR_THE_CPU[case])}\ny.square().mean().backward()\n")
    expected = {name: parameter.grad for name, parameter in plain_run(script)["model"].named_parameters()}
    found, result = saved_gradients(gradtrace, "leaves train.py --device cuda")
    assert {leaf["device"] for leaf in result.json["leaves"]} == {"cuda:0"}
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-3, atol=1e-5)


def test_a_script_that_chose_the_gpu_draws_its_random_numbers_there(write, gradtrace):
    write(
        f"{PRELUDE}y = model.cuda()(x.cuda())\nassert torch.rand_like(y).is_cuda\nprint(torch.rand(1))\nloss = y.sum()"
    )
    plain, steered = (gradtrace(f"leaves train.py {flag}").err for flag in ("", "--device cuda"))
    assert next(line for line in plain.splitlines() if line.startswith("tensor(")) in steered


def findings_of(gradtrace, flags=""):
    result = gradtrace(f"check train.py --json {flags}")
    return [(found["kind"], found["line"], found["message"]) for found in result.json["findings"]]


@pytest.mark.parametrize(
    "cut", ["h.detach().cpu()", "torch.tensor(h.tolist())", "torch.from_numpy(h.detach().numpy())"]
)
def test_a_cut_is_followed_through_the_copies_to_the_device(cut, write, gradtrace):
    script = write(f"{PRELUDE}h = model[0](x)\nkept = {cut}\nmodel[2](kept).square().mean().backward()\n")
    on_cpu = findings_of(gradtrace)
    assert [found[:2] for found in on_cpu] == [("cut", line_of(script, "kept = "))]
    assert findings_of(gradtrace, "--device cuda") == on_cpu


@pytest.mark.parametrize(
    "fault",
    [
        "y = (model(x) - 9).log().exp()",
        "h = model(x) - 9; y = (h + 1).log(); y.mul_(2); y -= h",
        "y = model(x); c = x - 9; c.sqrt_(); c.add_(1); y = y * c",
        "y = (model(x) * 0).abs().sqrt()",
        "y = model(x).masked_fill(torch.ones(8, dtype=torch.bool), -torch.inf).softmax(-1)",
        "x[0, 0, 0] = torch.nan; y = model(x)",
        "h = model(x); y = torch.where(h > 0, h.sqrt(), h)",
    ],
)
def test_a_nan_is_described_as_on_the_cpu(fault, write, gradtrace):
    write(PRELUDE + fault.replace("; ", "\n") + "\ny.mean().backward()\n")
    on_cpu, on_gpu = (gradtrace(f"check train.py --json --device {d}").json["findings"] for d in ("cpu", "cuda"))
    assert on_cpu[0]["kind"] == "nonfinite"
    assert on_gpu == on_cpu


def test_the_experiments_run_on_copied_layers_that_moved_to_the_device(write, gradtrace):
    write(f"""{PRELUDE}
model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), 2).cuda()
F.mse_loss(model(x.cuda()), torch.randn(5, 3, 8).cuda()).backward()
""")
    result = gradtrace("check train.py")
    assert "sample_leak" in result.out
    assert "the replay raised" not in " ".join(result.out.split())


@pytest.mark.parametrize(
    ("case", "kind"),
    [("chord_sequences", "future_leak"), ("river_stage", "future_leak"), ("clinic_staffing", "wrong_backward")],
)
def test_the_experiments_find_under_device_what_they_do_on_the_cpu(case, kind, write, gradtrace):
    write((DATA.parent / "cases" / f"{case}.py").read_text())
    on_cpu, on_gpu = ([found[:2] for found in findings_of(gradtrace, flag)] for flag in ("", "--device cuda"))
    assert on_cpu[0][0] == kind
    assert on_gpu == on_cpu


DATA_PARALLEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.encoder(x).detach())

net = Net().cuda()
model = nn.DataParallel(net, [0, 1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)
for step in range(3):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4).cuda()).square().mean()
    loss.backward()
    optimizer.step()
    print("weights", [parameter.tolist() for parameter in net.parameters()])
"""


@needs_two
def test_a_cut_inside_data_parallel(write, gradtrace):
    script = write(DATA_PARALLEL)
    assert [found[:2] for found in findings_of(gradtrace)] == [("cut", line_of(script, ".detach()"))]


@needs_two
def test_a_healthy_data_parallel(write, gradtrace):
    script = write(DATA_PARALLEL.replace(".detach()", ""))
    assert findings_of(gradtrace) == []
    assert_same_bits(saved_gradients(gradtrace, "leaves train.py")[0], plain_run(script)["net"].cpu())
    assert [row["module"] for row in gradtrace("flow train.py --json").json["modules"]] == ["encoder", "head"]


@needs_two
def test_data_parallel_trains_as_in_a_plain_run(write, gradtrace, capfd):
    """The parameters behind the cut get zeros and not None, so they decay."""
    plain_run(write(DATA_PARALLEL), step=3)
    expected = capfd.readouterr().out.splitlines()
    found = [line for line in gradtrace("check train.py --steps 3").err.splitlines() if line.startswith("weights")]
    assert len(expected) == 2
    assert found[:2] == expected


@needs_two
def test_autograd_grad_finds_no_parameter_of_data_parallel_unused(write, gradtrace):
    asking = "assert not torch.autograd.grad(loss, net.parameters(), retain_graph=True)[0].any(); loss.backward()"
    write(DATA_PARALLEL.replace("loss.backward()", asking))
    assert gradtrace("leaves train.py --step 2").code == 0


@needs_two
def test_one_device_goes_on_while_another_is_in_a_nested_call(write, gradtrace):
    script = write("""
        import threading, torch
        from torch import nn

        model = nn.ModuleDict({"hidden": nn.Linear(4, 4).to("cuda:0"), "other": nn.Linear(4, 4).to("cuda:1")})
        is_nested, other_is_done = threading.Event(), threading.Event()

        def hold(_):
            is_nested.set()
            assert other_is_done.wait(60)

        class Recomputed(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: model["hidden"](x))

            @staticmethod
            def backward(ctx, gradient):
                with torch.enable_grad():
                    y = model["hidden"](torch.ones(2, 4, device="cuda:0"))
                y.register_hook(hold)
                y.backward(gradient)

        first = Recomputed.apply(torch.ones(2, 4, device="cuda:0", requires_grad=True))
        start = torch.ones(2, 4, device="cuda:1", requires_grad=True) * 1
        second = model["other"](start)
        second.register_hook(lambda _: None if is_nested.wait(60) else 1 / 0)
        start.register_hook(lambda _: other_is_done.set())
        torch.autograd.backward([first.sum(), second.square().sum()])
    """)
    assert_same_bits(saved_gradients(gradtrace, "leaves train.py")[0], plain_run(script)["model"].cpu())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("magnitude", [1e-30, 1.0, 1e30])
def test_norms_and_cosines_on_the_device_are_exact(dtype, magnitude):
    meter, cases = Meter(), []
    for size in (7, 1025, 5000, *[100_000] * 4, 4_200_000):
        part, whole = ((torch.randn(size) * magnitude).to(dtype) for _ in range(2))
        edge = Edge(0, 0, 0, meter.measure(part.cuda())[0])
        meter.align([edge], [part.cuda()], (whole + part).cuda())
        cases.append((edge, part.double(), (whole + part).double()))
    spoiled = meter.measure(torch.tensor([math.nan, math.inf, -math.inf, 1.0], dtype=dtype).repeat(500).cuda())[0]
    meter.finish()
    assert (spoiled.nans, spoiled.infs) == (500, 1000)
    for edge, part, whole in cases:
        assert edge.grad.norm == pytest.approx(part.norm().item(), rel=1e-10, abs=0)
        assert edge.cosine == pytest.approx((part @ whole / part.norm() / whole.norm()).item(), rel=1e-10)


@pytest.mark.parametrize("flags", ["", "--from x"])
def test_flow_through_a_transformer_agrees_with_the_cpu(flags, write, gradtrace):
    write(f"{PRELUDE}model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)\n(model(x) * x).sum().backward()")
    on_cpu, on_gpu = (gradtrace(f"flow train.py {flags} --device {device} --json") for device in ("cpu", "cuda"))
    assert "Warning" not in on_gpu.err
    assert numbers(on_gpu.json["modules"]) == pytest.approx(numbers(on_cpu.json["modules"]), rel=1e-3, abs=1e-5)


BLOCKS = """
import torch

torch.manual_seed(0)
h = x = torch.randn(3, 6, requires_grad=True)
for block in range(8):
    h = h + (h @ torch.randn(6, 6)).tanh() + h.roll(1, 1) * torch.rand(6)
    if block == 3:
        middle = h
(h * torch.randn(6)).sum().backward()
"""


@pytest.mark.parametrize("flags", ["--from x", "--from x --top 70", "--from 'x[1]' --via middle", "--from x --top 0"])
@pytest.mark.parametrize("most_extra", [0, 1 << 20])
def test_paths_that_are_ranked_on_the_device_are_those_of_the_cpu(flags, most_extra, write, gradtrace, monkeypatch):
    monkeypatch.setattr("gradtrace_cli.replay.ranking._MOST_EXTRA_BYTES", most_extra)
    write(BLOCKS)
    on_cpu, on_gpu = (gradtrace(f"paths train.py {flags} --device {device} --json").json for device in ("cpu", "cuda"))
    assert on_gpu["path_count"] == str(3**8)
    assert [row["label"] for row in on_gpu["rows"]] == [row["label"] for row in on_cpu["rows"]]
    assert on_gpu["remainder"]["path_count"] == on_cpu["remainder"]["path_count"]
    assert on_gpu["exhaustive"] == on_cpu["exhaustive"]
    assert numbers(on_gpu) == pytest.approx(numbers(on_cpu), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("spread", [1, 1e-3])
def test_flow_from_weights_that_multiply_few_rows(spread, write, gradtrace):
    """Rows that are nearly alike cancel in the weights' gradients, which are then computed whole."""
    write(f"""
        import torch
        torch.manual_seed(0)
        model = torch.nn.ModuleList(torch.nn.Linear(32, 32, bias=False) for _ in range(3))
        x = torch.randn(32) + {spread} * torch.randn(2, 32)
        h = model[0](x)
        ((model[1](h) + model[2](h)) * torch.tensor([[1.0], [-1.0]])).sum().backward()
    """)
    on_cpu, on_gpu = (gradtrace(f"flow train.py --device {device} --json").json for device in ("cpu", "cuda"))
    assert numbers(on_gpu) == pytest.approx(numbers(on_cpu), rel=1e-2, abs=1e-5)


def test_flow_refuses_before_memory_runs_out(write, gradtrace, monkeypatch):
    write(SCRIPT.replace("PLACE", ".cuda()"))
    monkeypatch.setattr("gradtrace_cli.replay.memory.free_bytes", lambda device: 10_000)
    result = gradtrace("flow train.py")
    assert result.code == 2
    assert "`flow` needs about" in result.err


@pytest.mark.parametrize(("flags", "has_cudnn"), [("", True), ("--eval", False), ("--eval --device cuda", False)])
def test_cudnn_is_off_only_where_a_flag_puts_a_recurrent_layer_in_eval_mode(flags, has_cudnn, write, gradtrace):
    write("import torch\nnet = torch.nn.LSTM(3, 4).cuda()\nnet(torch.ones(5, 2, 3).cuda())[0].sum().backward()")
    result = gradtrace(f"leaves train.py {flags}")
    assert result.code == 0
    assert ("cuDNN was switched off" not in result.err) == has_cudnn


@pytest.mark.parametrize(("captured", "code"), [("y = model(x)", 0), ("model(x).sum().backward()", 2)])
def test_capture_of_a_cuda_graph(captured, code, write, gradtrace, monkeypatch):
    """A stand-in marks where a capture begins and ends. As in a real one, a wait between them raises."""

    class Graph:
        def capture_begin(self):
            torch.cuda.set_sync_debug_mode("error")

        def capture_end(self):
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    write(f"""
        import torch
        model, x, graph = torch.nn.Linear(3, 2).cuda(), torch.ones(4, 3).cuda(), torch.cuda.CUDAGraph()
        graph.capture_begin()
        try:
            {captured}
        finally:
            graph.capture_end()
        model(x).square().sum().backward()
    """)
    result = gradtrace("check train.py")
    assert result.code == code, result.err
    assert "CUDA graph" in result.err


@pytest.mark.parametrize("allowed", [False, True])
def test_the_tolerance_follows_the_tf32_setting(allowed, write, gradtrace, request):
    """A backward that is off from linear by 0.1% is more than float32's rounding, and less than TF32's."""
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    write("""
        import torch
        x = torch.ones(4, 4, device="cuda", requires_grad=True)
        h = x @ torch.eye(4, device="cuda")
        h.register_hook(lambda gradient: gradient + 0.005)
        (h * 2 + h * 3).sum().backward()
    """)
    assert uses_tf32("mm") == allowed
    assert (gradtrace("paths train.py --from x --json").json["adjustment"] is None) == allowed


def test_watch_on_the_gpu_agrees_with_the_cpu(write, gradtrace):
    def history(place):
        write(SCRIPT.replace("PLACE", place).replace("range(2)", "range(40)"))
        answer = gradtrace("watch train.py --seed 0 --json").json
        return numbers([answer["history"], answer["activations"]])

    assert history(".cuda()") == pytest.approx(history(""), rel=1e-3)
