"""Ranks that are started by hand, each under a command of its own, and meet in a file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import os, sys, torch
from torch import distributed, nn
rank, path = int(sys.argv[1]), os.path.abspath("meeting/store")
distributed.init_process_group("gloo", JOINING)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for _ in range(3):
    features = encoder(torch.randn(8, 4))
    optimizer.zero_grad()
    head(features.detach() if rank else features).square().mean().backward()
    optimizer.step()
"""
BY_URL = 'f"file://{path}", rank=rank, world_size=2'


@pytest.fixture(autouse=True)
def no_launcher(write, monkeypatch):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    Path("meeting").mkdir()


@pytest.mark.parametrize("way", ["variables", "--write-to"])
def test_they_meet_in_either_way_that_the_error_advises(way, write):
    write(SCRIPT.replace("JOINING", BY_URL))
    ranks = []
    try:
        for rank in "01":
            variables = {"RANK": rank, "WORLD_SIZE": "2"} if way == "variables" else {"RANK": rank}
            options = [] if way == "variables" else [way, "meeting"]
            command = [sys.executable, "-m", "gradtrace_cli", "check", "train.py", "--json", *options, "--", rank]
            ranks.append(subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True))
        printed = [rank.communicate(timeout=180)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.terminate()
    assert [finding["kind"] for finding in json.loads(printed[0])["findings"]] == ["cut"]  # which only rank 1 has
    assert way == "--write-to" or not os.listdir("meeting")


@pytest.mark.parametrize(
    "joining",
    [
        BY_URL,
        'init_method=f"file://{path}?rank={rank}&world_size=2"',
        "store=distributed.FileStore(path, 2), rank=rank, world_size=2",
    ],
)
def test_a_rank_that_the_others_cannot_find_says_so_at_once(joining, write, gradtrace_process):
    write(SCRIPT.replace("JOINING", joining))
    result = gradtrace_process("check train.py -- 0")
    assert result.code == 2
    for words in ("train.py:4", os.path.abspath("meeting/store"), "WORLD_SIZE=2", "--write-to"):
        assert words in result.err


def test_a_job_of_one_rank_needs_nobody(write, gradtrace_process):
    write(SCRIPT.replace("JOINING", BY_URL.replace("2", "1")))
    assert gradtrace_process("check train.py -- 0").code == 0
