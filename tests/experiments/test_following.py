"""A change whose results are judged after the replay, as on a device, gives what one judged at each result does."""

import pytest

from gradtrace_cli.experiments import following
from gradtrace_cli.experiments.tape import Tape

SCRIPT = """
import torch
from torch import nn

torch.manual_seed(0)
first, norm, last = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 3)
x, y, edges = torch.randn(8, 5), torch.randn(8, 3), torch.rand(8, 8)
h = first(x)
h = h + {mixing}
h = {after}
nn.functional.mse_loss(last(h), y).backward()
"""
# What mixes the samples on purpose, and in how many replays that is found out.
MIXINGS = {
    "norm(h)": 1,
    "edges @ h + edges.T @ h": 2,
    "edges @ h + h.flip(0) + h.cumsum(0)": 3,
}


@pytest.mark.parametrize("after", ["h.softmax(1)", "h.softmax(0)"])
@pytest.mark.parametrize("mixing", MIXINGS)
def test_late_verdicts_give_the_same_findings(mixing, after, write, gradtrace, monkeypatch):
    write(SCRIPT.format(mixing=mixing, after=after))
    at_once = gradtrace("check train.py --json").json
    assert [(found["kind"], found["line"]) for found in at_once["findings"]] == [("sample_leak", 9)] * ("0" in after)
    assert "sample_leak" in at_once["checked"]

    replays, replay = [], Tape.replay

    def counted(tape, *changes):
        replays.append(any(isinstance(change, following.Followed) for change in changes))
        return replay(tape, *changes)

    monkeypatch.setattr(Tape, "replay", counted)
    monkeypatch.setattr(following, "_is_free_to_read", lambda result: False)
    assert gradtrace("check train.py --json").json == at_once
    assert sum(replays) == MIXINGS[mixing]
