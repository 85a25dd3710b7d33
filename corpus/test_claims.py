"""The claims can fail: each is shown something that is wrong."""

import claims
import pytest
import torch
from catalog import Program
from commands import ask
from safetensors.torch import load_file
from tables import assert_flow_adds_up, assert_flow_is_the_sum_of_paths, assert_paths_add_up

SCRIPT = """
import os
import torch

watched, scale = torch.nn.Parameter(torch.randn(3)), torch.nn.Parameter(torch.randn(3))
optimizer = torch.optim.SGD([watched, scale], lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    loss = (watched.sin() + watched * {factor}).square().sum()
    loss.backward()
    optimizer.step()
torch.save({{"watched": watched.detach()}}, "result.pt")
"""


@pytest.fixture
def program_with(folder):
    def write(factor):
        path = folder / "train.py"
        path.write_text(SCRIPT.format(factor=factor), encoding="utf-8")
        return Program(path)

    return write


def test_a_finding_fails(program_with):
    with pytest.raises(AssertionError, match="cut at"):
        claims.check_finds_nothing_and_changes_nothing(program_with("scale.detach()"))


@pytest.mark.parametrize(
    "claim", [claims.check_finds_nothing_and_changes_nothing, claims.paths_add_up_to_the_plain_gradient]
)
def test_a_run_with_other_numbers_fails(program_with, claim):
    with pytest.raises(AssertionError, match="other bits"):
        claim(program_with("(scale + int.from_bytes(os.urandom(7), 'big') / 2**56)"))


def test_the_sign_of_zero_is_a_bit():
    with pytest.raises(AssertionError, match="other bits"):
        claims.assert_same_bits(torch.tensor(0.0), torch.tensor(-0.0), "zero")


def test_a_refusal_fails(program_with):
    with pytest.raises(AssertionError, match="Exit code 2"):
        ask("paths", program_with("scale"), "--from", "missing")


def test_a_wrong_number_in_a_table_fails(program_with):
    program = program_with("scale")
    paths = ask("paths", program, "--from", "watched", "--save", "paths.safetensors")
    flow, saved = ask("flow", program, "--from", "watched"), load_file("paths.safetensors")
    assert_paths_add_up(paths, saved)
    assert_flow_adds_up(flow)
    assert_flow_is_the_sum_of_paths(flow, paths)

    with pytest.raises(AssertionError):
        assert_paths_add_up(paths, {**saved, "total": saved["total"] * 1.01})
    flow["edges"][0]["share"] += 0.01
    with pytest.raises(AssertionError):
        assert_flow_adds_up(flow)
    with pytest.raises(AssertionError):
        assert_flow_is_the_sum_of_paths(flow, paths)
