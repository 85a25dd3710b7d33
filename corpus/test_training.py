"""Healthy training loops, over real libraries and plain torch."""

import claims
import pytest
from catalog import training_programs


@pytest.fixture(scope="module", params=training_programs(), ids=str)
def program(request):
    return request.param


def test_check(program):
    claims.check_finds_nothing_and_changes_nothing(program)


def test_paths(program):
    claims.paths_add_up_to_the_plain_gradient(program)
    if program.has_input:
        claims.paths_add_up(program, "x")


def test_flow(program):
    claims.flow_adds_up_and_agrees_with_paths(program)
    claims.flow_to_all_leaves_adds_up(program)
