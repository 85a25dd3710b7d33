"""torch's own samples for each operator that is differentiable on the CPU."""

from contextlib import nullcontext

import claims
import pytest
from catalog import PROGRAMS, Program
from operator_samples import OPERATORS, healthy_samples

# This backward works with logarithms near 1e4, so in float32 its parts miss their sum by 0.05%. `paths` must say so.
MUST_WARN = {
    ("logcumsumexp", 0, claims.paths_add_up_to_the_plain_gradient),
    ("logcumsumexp", 0, claims.flow_adds_up_and_agrees_with_paths),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_operator(name, subtests):
    samples = healthy_samples(name)
    if not samples:
        pytest.skip("In plain torch, no sample gives every input a finite gradient other than zero.")
    for number in range(len(samples)):
        program = Program(PROGRAMS / "one_operator.py", (name, str(number)))
        for claim in (
            claims.check_finds_nothing_and_changes_nothing,
            claims.paths_add_up_to_the_plain_gradient,
            claims.flow_adds_up_and_agrees_with_paths,
            claims.flow_to_all_leaves_adds_up,
        ):
            warning = pytest.raises(AssertionError, match=r"^Warning: the rows differ from autograd's total")
            outcome = warning if (name, number, claim) in MUST_WARN else nullcontext()
            with subtests.test(claim.__name__, sample=number), outcome:
                claim(program)
