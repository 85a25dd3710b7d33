"""`check` on two real ranks: copies that drift, shards that may, and how the ranks stop."""

import json
import os
import re
import socket
import subprocess
import sys

import pytest
from abilities import needs_fsdp

pytestmark = pytest.mark.slow

SCRIPT = """\
import contextlib, itertools, time, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from gradtrace_cli.findings import timeline
dist.init_process_group("gloo")
rank, steps, rate, extra = dist.get_rank(), range(24), 0.01, []
def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2
model = net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
{wrap}
optimizer = torch.optim.Adam([*net.parameters(), *extra], lr=rate)
torch.manual_seed(1 + rank)
for step in steps:
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    {backward}
    {step}
    {after}
"""
WRAP, OPTIMIZER, BACKWARD, STEP = 12, 13, 18, 19  # lines
USUAL = {
    "wrap": "model = DDP(net)",
    "backward": "model(x).square().mean().backward()",
    "step": "optimizer.step()",
    "after": "pass",
}
BY_HAND = "average(p.grad for p in net.parameters()); optimizer.step()"


@pytest.fixture
def check(write):
    def check(**parts):
        write(SCRIPT.format(**USUAL | parts))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        words = [sys.executable, *launcher.split(), "-m", "gradtrace_cli", "check", "train.py", "--json"]
        done = subprocess.run(words, capture_output=True, text=True, timeout=300, env=environment)
        assert done.stdout, done.stderr
        return json.loads(done.stdout) | {"code": done.returncode, "err": done.stderr}

    return check


DRIFTING = {
    "round the wrapper, late": (
        {"backward": "(net if step > 14 else model)(x).square().mean().backward()"},
        BACKWARD,
        "inside the DDP wrapper.*at step 16",
    ),
    "no_sync": (
        {"backward": "with model.no_sync(): model(x).square().mean().backward()"},
        BACKWARD,
        "no_sync.*at step 1",
    ),
    "outside the wrapper": (
        {
            "wrap": "model = DDP(net); gain = nn.Parameter(torch.ones(2)); extra = [gain]",
            "backward": "(model(x) * gain - 1).square().mean().backward()",
        },
        WRAP,
        "outside the model.*gain",
    ),
    "a rate for each rank": ({"wrap": "model = DDP(net); rate *= 1 + rank"}, OPTIMIZER, "learning rate.*at step 1"),
    "one rank skips a step": ({"step": "if step != 15 or rank: optimizer.step()"}, STEP, "Not every rank.*step 16"),
    "one rank clips": (
        {"step": "rank or nn.utils.clip_grad_value_(net.parameters(), 0.01); optimizer.step()"},
        STEP,
        "different gradients",
    ),
    "one rank writes": (
        {"after": "if step == 14 and rank: net[2].weight.data.mul_(0.5)"},
        STEP,
        "other than the gradient.*2.weight begin to differ at step 15",
    ),
    "one rank loads": ({"wrap": "model = DDP(net); rank or nn.init.normal_(net[0].weight)"}, WRAP, "from the start"),
    "by hand, but not all": (
        {"wrap": "pass", "step": "average(p.grad for p in net[0].parameters()); optimizer.step()"},
        STEP,
        "not averaged.*2.weight",
    ),
    "by hand, with no broadcast": (
        {"wrap": "torch.manual_seed(rank); net[0].reset_parameters()", "step": BY_HAND},
        11,
        "initial weights",
    ),
}


@pytest.mark.parametrize("name", DRIFTING)
def test_a_drift_is_named_with_its_cause_and_its_step(check, name):
    parts, line, message = DRIFTING[name]
    [finding] = check(**parts)["findings"]
    assert (finding["kind"], finding["line"]) == ("unsynced", line)
    assert re.search(message, finding["message"])


SOUND = {
    "DDP": ({}, True),
    "by hand": ({"wrap": "pass", "step": BY_HAND}, True),
    "local SGD": ({"wrap": "pass", "after": "if step % 7 == 6: average(p.data for p in net.parameters())"}, True),
    "FSDP": (
        {
            "wrap": "from torch.distributed import device_mesh, fsdp; "
            "fsdp.fully_shard(net, mesh=device_mesh.init_device_mesh('cpu', (2,)))"
        },
        False,
    ),
    "shards by hand that begin alike": (
        {
            "wrap": "from torch.distributed.nn import all_reduce",
            "backward": "all_reduce(net(x)).square().mean().backward()",
        },
        True,  # the last bias has one gradient on both ranks
    ),
    "a model for each rank": ({"wrap": "torch.manual_seed(rank); net[0].reset_parameters()"}, False),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[needs_fsdp] if name == "FSDP" else []) for name in SOUND])
def test_what_may_differ_is_no_finding_and_only_copies_count_as_checked(check, name):
    parts, has_copies = SOUND[name]
    answer = check(**parts)
    assert (answer["findings"], answer["code"], "unsynced" in answer["checked"]) == ([], 0, has_copies)


def test_the_ranks_stop_at_one_call_when_the_time_of_one_is_up(check):
    answer = check(
        wrap="model = DDP(net); steps = itertools.count(); timeline.MOST_STEPS = 10**9; "
        "timeline.MOST_SECONDS = 1 if rank else 10**9",
        after="print(f'rank {rank} made {step + 1} steps', flush=True)",
    )
    last = dict(re.findall(r"rank (\d) made (\d+) steps", answer["err"]))
    assert (answer["code"], answer["remarks"][1:]) == (0, []), answer["err"]
    assert last == dict.fromkeys("01", str(answer["seen"]["steps"]))


def test_a_late_nan_on_one_rank_stops_both(check):
    late = "(model(x).square().mean() * torch.tensor(20.5 - step * rank).log()).backward()"
    answer = check(wrap="model = DDP(net); steps = itertools.count()", backward=late)
    [finding] = answer["findings"]
    assert (finding["line"], "on rank 1 at step 22" in finding["message"]) == (BACKWARD, True)
    assert finding["kind"] == "nonfinite" and "--steps 22" in finding["fix"] and answer["seen"]["calls"] < 500
