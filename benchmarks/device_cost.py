"""The program that benchmarks.device measures: some steps of a 12-layer transformer on a simulated device.

It prints the device's counters before each step and at exit. The first argument is the number of steps, and with a
second one each step ends in an optimizer.
"""

import atexit
import sys

import torch
from simulated_cuda import backend
from torch import nn


def report():
    print("counters", backend.kernels(), backend.waits(), backend.peak_bytes(), file=sys.stderr)


layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
model = nn.TransformerEncoder(layer, 12).cuda()
x = torch.randn(4, 32, 64).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01) if sys.argv[2:] else None
atexit.register(report)
for _ in range(int(sys.argv[1])):
    report()
    model.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    if optimizer is not None:
        optimizer.step()
