import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(12)
n, gain = 48, 6.0
cell = nn.RNNCell(3, n)
nn.init.normal_(cell.weight_hh, std=gain / n ** 0.5)
readout = nn.Linear(n, 2)
opt = torch.optim.Adam([*cell.parameters(), *readout.parameters()], lr=1e-3)
for trial in range(12):
    stimulus = torch.randn(8, 3)
    h = torch.zeros(8, n)
    for t in range(80):
        h = cell(stimulus, h)
    loss = F.mse_loss(readout(h), stimulus[:, :2])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
