"""FSDP1's flat parameters, subclasses of GradScaler, and ranks that never report. The corpus has DeepSpeed."""

import csv
import json
import os
import socket
import subprocess
import sys
import time

import pytest
from abilities import needs_fsdp
from plain_run import line_of

SCRIPT = """
import json, os, sys, torch, torch.distributed as dist
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(8, 7), nn.Linear(7, 33), nn.Linear(33, 2)
        self.second.bias.requires_grad_("frozen" not in sys.argv)
    def forward(self, x):
        h = self.first(x).tanh()
        h = h.detach() if "cut" in sys.argv else h
        return self.head(self.second(h).tanh())

rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model, batches = Net(), torch.randn(12, 32, 8)
if count > 1:
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, fully_shard
    dist.init_process_group("gloo")
    if "fsdp2" in sys.argv:
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        for part in (model.second, model):
            fully_shard(part, mesh=mesh)
    else:
        settings = {"device_id": torch.device("cpu"), "use_orig_params": "original" in sys.argv}
        model.second = FSDP(model.second, **settings)
        model = FSDP(model, **settings)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in batches:
    x = batch.chunk(2 if "half" in sys.argv else count)[rank]
    nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long()).backward()
    if count == 1:
        learning = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        print(json.dumps({name: [p.grad.norm().item(), p.norm().item(), list(p.shape)] for name, p in learning}))
    optimizer.step()
    optimizer.zero_grad()
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}


def start_ranks(*commands):
    """One process for each command. With no launcher, nothing ends one rank for another's sake."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        job = {**os.environ, **LOOPBACK, "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(len(commands))}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return [
        subprocess.Popen([sys.executable, *command.split()], env={**job, "RANK": str(rank)}, **pipes)
        for rank, command in enumerate(commands)
    ]


def first_rank(*commands):
    """Its exit code, output and errors."""
    ranks = start_ranks(*commands)
    try:
        out, err = ranks[0].communicate(timeout=300)
        return ranks[0].returncode, out, err
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def on_two_ranks(command):
    code, out, err = first_rank(*[f"-m gradtrace_cli {command}"] * 2)
    assert code in (0, 1), err
    return out


@pytest.fixture
def unsharded(write, capsys, monkeypatch):
    """For each step of a plain run in one process: each parameter's gradient norm, weight norm and shape."""
    write(SCRIPT)

    def unsharded(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
        exec(SCRIPT, {})
        return list(map(json.loads, capsys.readouterr().out.splitlines()))

    return unsharded


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize("how", ["flat", "original frozen", "fsdp2"])
def test_watch_has_each_parameters_name_and_whole_norms(how, unsharded):
    expected = unsharded(*how.split())
    rows = list(csv.DictReader(on_two_ranks(f"watch train.py --csv -- {how}").splitlines()))
    assert {key.removeprefix("grad_norm:") for key in rows[0] if key.startswith("grad_norm:")} == set(expected[0])
    for row, step in zip(rows, expected, strict=True):
        for name, (gradient, weight, _) in step.items():
            found = float(row[f"grad_norm:{name}"]), float(row[f"weight_norm:{name}"])
            assert found == pytest.approx((gradient, weight), rel=1e-4), name


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize("how", ["flat", "original frozen"])
def test_leaves_has_each_parameter_whole(how, unsharded):
    expected = unsharded("half", *how.split())[0]  # the first rank's half of the batch
    leaves = json.loads(on_two_ranks(f"leaves train.py --json -- {how}"))["leaves"]
    assert {leaf["name"]: [leaf["grad"]["norm"], leaf["shape"], leaf["device"]] for leaf in leaves} == {
        name: [pytest.approx(gradient, rel=1e-5), shape, "cpu"] for name, (gradient, _, shape) in expected.items()
    }


@pytest.mark.slow
@needs_fsdp
@pytest.mark.parametrize("how", ["flat", "original frozen", "flat cut"])
def test_check_finds_a_cut_and_nothing_else(how, write):
    script = write(SCRIPT)
    findings = json.loads(on_two_ranks(f"check train.py --json -- {how}"))["findings"]
    found = [(one["kind"], one["line"], one["tensors"]) for one in findings if one["severity"] != "note"]
    assert found == ([("cut", line_of(script, ".detach()"), ["first.weight", "first.bias"])] if "cut" in how else [])


ALONE = """
import os, sys, time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
torch.distributed.barrier()
if "dies" in sys.argv:
    os.kill(os.getpid(), 9)
print("ended at", time.time(), file=sys.stderr, flush=True)
time.sleep(400 if "stays" in sys.argv else 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["watch", "check"])
@pytest.mark.parametrize("other", ["train.py stays", "-m gradtrace_cli COMMAND train.py -- dies"])
def test_no_command_waits_for_a_rank_that_will_never_report(command, other, write):
    """The first runs without gradtrace, as the ranks that Lightning starts do."""
    write(ALONE)
    code, out, err = first_rank(f"-m gradtrace_cli {command} train.py", other.replace("COMMAND", command))
    assert (code, "3 " in out) == (0, True), err
    assert time.time() - float(err.split("ended at ")[1].split()[0]) < 45  # its patience is a minute, or ten


SCALED = """
import torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

class Own(torch.amp.GradScaler):
    def scale(self, loss):
        return super().scale(loss)

    def unscale_(self, optimizer):
        super().unscale_(optimizer)

torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(8, 1)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), KIND("cpu")
for step in range(14):
    x = torch.randn(32, 8)
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = torch.nn.functional.mse_loss(model(x).float(), 3 + x[:, :1])
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ShardedGradScaler", "Own"])
def test_a_subclass_of_gradscaler_is_a_scaler(kind, write, gradtrace_forked, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])

    def answers(kind):
        write(SCALED.replace("KIND", kind))
        watched, checked = (gradtrace_forked(f"{command} train.py --seed 0 --json") for command in ("watch", "check"))
        findings = [(one["severity"], one["kind"]) for one in checked.json["findings"]]
        return watched.code, watched.json["history"]["loss"], checked.code, findings

    expected = answers("torch.amp.GradScaler")
    assert (expected[0], expected[2]) == (0, 0)
    assert max(expected[1]) < 20
    assert answers(kind) == expected
