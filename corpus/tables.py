"""What it means for a table to add up."""

from collections import defaultdict
from itertools import pairwise

import torch
from pytest import approx

ROUNDING = 1e-3
COARSE_ROUNDING = torch.finfo(torch.bfloat16).eps


def _parts(paths):
    return [*paths["rows"], *filter(None, [paths["remainder"]])]


def assert_paths_add_up(paths, saved, precision=ROUNDING):
    """The counts, the shares and the whole gradients each make the total, and each share is that of its gradient."""
    assert paths["rows"]
    assert sum(int(part["path_count"]) for part in _parts(paths)) == int(paths["path_count"])
    shares = [part["share"] or 0.0 for part in [*_parts(paths), *filter(None, [paths["adjustment"]])]]
    rounding = precision * max(1, sum(map(abs, shares)))
    assert sum(shares) == approx(1, abs=rounding)

    whole = {name: tensor.to(torch.complex128).flatten() for name, tensor in saved.items()}
    total = whole.pop("total")
    whole.pop("selected", None)
    assert (sum(whole.values()) - total).norm() <= precision * sum(part.norm() for part in whole.values())
    for number, row in enumerate(paths["rows"], 1):
        if row["grad"] is not None:
            share = torch.vdot(whole[f"{number}: {row['label']}"], total).real / total.norm() ** 2
            assert row["share"] == approx(share.item(), abs=rounding), row["label"]


def assert_flow_adds_up(flow, precision=ROUNDING):
    """All of the gradient leaves the sources and reaches the roots, and what enters a node leaves it."""
    entering, leaving = defaultdict(list), defaultdict(list)
    for edge in flow["edges"]:
        entering[edge["consumer"]].append(edge["share"])
        leaving[edge["source"]].append(edge["share"])
    assert entering
    rounding = precision * max(1, *(abs(edge["share"]) for edge in flow["edges"]))
    assert sum(sum(leaving[node]) for node in leaving.keys() - entering.keys()) == approx(1, abs=rounding)
    assert sum(sum(entering[node]) for node in entering.keys() - leaving.keys()) == approx(1, abs=rounding)
    for node in entering.keys() & leaving.keys():
        assert sum(entering[node]) == approx(sum(leaving[node]), abs=rounding), node


def assert_flow_is_the_sum_of_paths(flow, paths, precision=ROUNDING):
    """For a table that lists every path."""
    from_paths, from_flow = defaultdict(float), defaultdict(float)
    for row in paths["rows"]:
        for source, consumer in pairwise(step["id"].partition(".")[0] for step in row["steps"]):
            from_paths[source, consumer] += row["share"] or 0.0
    for edge in flow["edges"]:
        from_flow[edge["source"], edge["consumer"]] += edge["share"]
    assert dict(from_flow) == approx(dict(from_paths), abs=precision, rel=precision)
