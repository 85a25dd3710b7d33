"""Real processes under torchrun, with gloo on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from abilities import needs_fsdp
from plain_run import plain_run

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
rank = dist.get_rank()
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.extra, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
    def forward(self, x):
        h = self.trunk(x).tanh()
        if rank == 0 or "lopsided" not in sys.argv:
            h = h + self.extra(h)
        return self.head(h)
model = Net()
if "fsdp" in sys.argv:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    mesh = init_device_mesh("cpu", (2,))
    for part in (model.trunk, model.extra, model):
        fully_shard(part, mesh=mesh)
else:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    loss = model(torch.full((3, 4), 1.0 + rank)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
"""

ALONE = SCRIPT.replace('dist.init_process_group("gloo")', "").replace("dist.get_rank()", "int(sys.argv[1])")
ALONE = ALONE.replace("nn.parallel.DistributedDataParallel(model)", "model")


@pytest.fixture
def torchrun(write):
    write(SCRIPT)

    def torchrun(command):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        words = [sys.executable, *launcher.split(), "-m", "gradtrace_cli", *command.split()]
        return subprocess.run(words, capture_output=True, text=True, timeout=300, env=environment)

    return torchrun


def test_diff_names_the_parameter_that_one_rank_left_unused(torchrun, gradtrace):
    done = torchrun("record train.py -o run.gtrace -- lopsided")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote") == 1
    leaves = gradtrace("diff run.rank0.gtrace run.rank1.gtrace --json").json["leaves"]
    assert {(leaf["name"], leaf["only_in"]) for leaf in leaves} == {("extra.weight", "a"), ("extra.bias", "a")}


def test_check_reports_once_what_only_one_rank_saw_although_ddp_would_hang(torchrun):
    done = torchrun("check train.py --json -- lopsided")
    [finding] = json.loads(done.stdout)["findings"]
    assert done.returncode != 0
    assert (finding["kind"], finding["tensors"]) == ("unused", ["extra.weight", "extra.bias"])
    assert "This happens only on rank 1." in finding["evidence"]


@needs_fsdp
def test_under_fsdp_each_rank_records_its_whole_local_gradients(torchrun, gradtrace, write):
    done = torchrun("record train.py -o run.gtrace -- fsdp")
    assert done.returncode == 0, done.stderr
    write(ALONE, "alone.py")
    for rank in (0, 1):
        sharded, alone = (
            gradtrace(f"leaves --json {t}").json for t in (f"run.rank{rank}.gtrace", f"alone.py -- {rank}")
        )
        assert [(leaf["name"], leaf["grad"]) for leaf in sharded["leaves"]] == [
            (x["name"], x["grad"]) for x in alone["leaves"]
        ]
        assert sharded["unreached"] == []


@needs_fsdp
def test_under_fsdp_check_is_clean_and_flow_refuses(torchrun):
    done = torchrun("check train.py -- fsdp")
    assert (done.returncode, done.stdout.count("No findings in 20 backward calls")) == (0, 1), done.stdout + done.stderr
    refused = torchrun("flow train.py -- fsdp")
    assert refused.returncode != 0 and refused.stdout == "" and "sharding frees a layer's weights" in refused.stderr


@needs_fsdp
def test_under_fsdp_a_parameter_that_a_comprehension_named_is_not_unreached(torchrun, write):
    write(
        SCRIPT.replace(
            "optimizer =", "sizes = {p.shape for p in model.parameters() if p.abs().sum() is not None}\noptimizer ="
        )
    )
    done = torchrun("leaves train.py --json -- fsdp")
    assert json.loads(done.stdout)["unreached"] == []


TENSOR_PARALLEL = """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
x = torch.randn(4, 8, requires_grad=True)
if __import__("os").environ.get("RANK"):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    parallelize_module(model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})
loss = (x + model(x)).square().sum()
loss.backward()
"""


def test_tensor_parallel_norms_are_those_of_the_whole_model(torchrun, write):
    plain = plain_run(write(TENSOR_PARALLEL))
    expected = {name: p.grad.norm().item() for name, p in [*plain["model"].named_parameters(), ("x", plain["x"])]}
    leaves = json.loads(torchrun("leaves train.py --json").stdout)["leaves"]
    assert {leaf["name"]: leaf["grad"]["norm"] for leaf in leaves} == pytest.approx(expected, rel=1e-5)


LOGGED = """
    whole = lambda tensor: (tensor.full_tensor() if "fsdp" in sys.argv else tensor).norm().item()
    own.append([[whole(p.grad), whole(p)] for p in model.parameters()])
    optimizer.step()
    if "drift" in sys.argv and step == 9 and rank == 1:
        model.module.head.weight.data += 0.1
    if step == 19 and rank == 0:
        with open("own.json", "w") as file:
            __import__("json").dump(own, file)
"""


@pytest.mark.parametrize("how", ["drift", pytest.param("fsdp", marks=needs_fsdp)])
def test_watch_gives_whole_norms_and_sees_ranks_drift(how, torchrun, write, gradtrace):
    write("own = []" + SCRIPT.replace("\n    optimizer.step()\n", LOGGED))
    done = torchrun(f"watch train.py -o run.gtrace --json -- {how}")
    answer = json.loads(done.stdout)
    assert answer["history"] == gradtrace("watch run.gtrace --json").json["history"]
    with open("own.json") as file:
        own = torch.tensor(json.load(file))
    kept = [[series["grad_norm"], series["weight_norm"]] for series in answer["history"]["parameters"].values()]
    torch.testing.assert_close(torch.tensor(kept).permute(2, 0, 1), own)
    alerts = [(alert["kind"], alert["step"], alert["first"]) for alert in answer["alerts"]]
    assert alerts == ([("drift", 10, ["head.weight"])] if how == "drift" else [])
