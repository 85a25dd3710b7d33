"""One target is in the wrong unit. Try: gradtrace split bad_target.py --by sample"""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(5, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x = torch.randn(64, 5)
metres = 0.3 * x[:, :1] + 0.1 * torch.randn(64, 1)
metres[41] *= 100

for _ in range(20):
    prediction = model(x)
    loss = nn.functional.mse_loss(prediction, metres)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
