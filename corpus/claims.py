"""What gradtrace must do on every healthy program."""

import torch
from commands import ask
from plain import plain_gradient, plain_result, take_result
from pytest import approx
from safetensors.torch import load_file
from tables import COARSE_ROUNDING, ROUNDING, assert_flow_adds_up, assert_flow_is_the_sum_of_paths, assert_paths_add_up

TO_THE_END = ("--steps", "1000")


def assert_same_bits(found, expected, name):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
    found_bits, expected_bits = (
        torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten()).view(torch.uint8)
        for tensor in (found, expected)
    )
    differing = int((found_bits != expected_bits).sum())
    assert differing == 0, f"{name} has other bits than in a plain run."


def check_finds_nothing_and_changes_nothing(program):
    expected = plain_result(program)
    answer = ask("check", program, *TO_THE_END, codes=(0, 1))
    findings = [f"{one['kind']} at {one['file']}:{one['line']}: {one['message']}" for one in answer["findings"]]
    assert not findings, "\n".join(findings)
    assert answer["checked"]
    found = take_result()
    assert expected
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert_same_bits(found[name], tensor, name)


def _precision(program):
    return COARSE_ROUNDING if program.is_coarse else ROUNDING


def _root(program):
    return ("--to", "loss") if plain_gradient(program).of_loss else ()


def paths_add_up(program, source):
    paths = ask("paths", program, "--from", source, *_root(program), "--save", "paths.safetensors")
    saved = load_file("paths.safetensors")
    assert_paths_add_up(paths, saved, _precision(program))
    return saved["total"]


def paths_add_up_to_the_plain_gradient(program):
    assert_same_bits(paths_add_up(program, "watched"), plain_gradient(program).value, "The total")


def flow_adds_up_and_agrees_with_paths(program):
    """The two commands get their shares by different methods."""
    between = ("--from", "watched", *_root(program))
    flow = ask("flow", program, *between)
    assert_flow_adds_up(flow, _precision(program))
    assert flow["norm"] == approx(torch.linalg.vector_norm(plain_gradient(program).value).item(), rel=ROUNDING)
    if flow["modules"]:
        module = min(flow["modules"], key=lambda row: abs(row["share"] - 0.5))
        paths = ask("paths", program, *between, "--via", module["module"], "--top", "0")
        assert module["share"] == approx(paths["selected"]["share"] or 0.0, abs=_precision(program)), module
    else:
        paths = ask("paths", program, *between, "--top", "64")
        if paths["remainder"] is None:
            assert_flow_is_the_sum_of_paths(flow, paths, _precision(program))


def flow_to_all_leaves_adds_up(program):
    assert_flow_adds_up(ask("flow", program, *_root(program)), _precision(program))
