"""gradtrace's own objects must not set off Python's garbage collector, nor leave its settings changed."""

import gc

import pytest
import torch

import gradtrace_cli as gt


@pytest.fixture(autouse=True)
def thresholds_kept():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)


def chain(length):
    h = torch.ones(2, requires_grad=True)
    for _ in range(length):
        h = h.sin()
    return h.sum()


def test_the_threshold_rises_with_a_long_forward_pass_and_falls_at_backward():
    before = gc.get_threshold()
    with gt.trace():
        loss = chain(1000)
        during = gc.get_threshold()
        loss.backward()
        assert gc.get_threshold() == before
        chain(1000)
    assert during[0] > before[0] + 1000
    assert during[1:] == before[1:]
    assert gc.get_threshold() == before


@pytest.mark.parametrize("own", [0, 123])
def test_a_threshold_that_the_program_sets_is_left_to_it(own):
    with gt.trace():
        first = chain(300)
        gc.set_threshold(own)
        second = chain(300)
        assert (gc.get_threshold()[0] == 0) == (own == 0)
        (first + second).backward()
    assert gc.get_threshold()[0] == own
