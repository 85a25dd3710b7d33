"""Work that must not be done, or not again and again. It is counted, and not timed."""

from unittest import mock

import torch

import gradtrace_cli as gt
from gradtrace_cli.capture import forward
from gradtrace_cli.findings.rules.vanishing import Vanishing

LAYERS = """
import torch
layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(COUNT))
optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)
h = torch.randn(4, 2)
for layer in layers:
    h = h + layer(h) / COUNT
h.square().mean().backward()
optimizer.step()
"""


def test_the_optimizer_is_not_searched_for_each_layer_that_the_script_calls(write, gradtrace):
    searches = []
    for count in ("3", "30"):
        write(LAYERS.replace("COUNT", count))
        with mock.patch.object(forward, "groups_of", wraps=forward.groups_of) as groups_of:
            assert gradtrace("check train.py").code == 0
        searches.append(groups_of.call_count)
    assert searches[0] == searches[1] > 0


def test_a_trace_is_judged_only_once_its_findings_are_wanted():
    used, cut = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    with mock.patch.object(Vanishing, "at_backward", return_value=()) as rule:
        with gt.trace(used, cut) as t:
            used(cut(torch.randn(4, 2)).detach()).square().sum().backward()
        t.leaves()
        t.flow("used.weight")
        assert rule.call_count == 0
        assert [finding.kind for finding in t.findings] == [finding.kind for finding in t.findings] == ["cut"]
        assert rule.call_count == 1
