"""A small healthy training script, into which a test puts code of its own."""

import textwrap

_SCRIPT = """\
import os, sys, pathlib, torch
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
{start}
for step in range(1, {steps} + 1):
    optimizer.zero_grad()
    loss = (model(torch.randn(16, 8)) - 3).square().mean()
    loss.backward()
    optimizer.step()
{each_step}
{end}
"""


def training(start="", each_step="", end="", steps=30):
    start, each_step, end = (textwrap.dedent(code).strip("\n") for code in (start, each_step, end))
    return _SCRIPT.format(start=start, each_step=textwrap.indent(each_step, "    "), end=end, steps=steps)
