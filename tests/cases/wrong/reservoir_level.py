import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(34)
rnn = nn.GRU(2, 10, batch_first=True)
readout = nn.Linear(10, 1)
opt = torch.optim.Adam([*rnn.parameters(), *readout.parameters()], lr=2e-2)
losses = []
for step in range(14):
    rain = torch.randn(16, 50, 2)
    level = rain[:, -3:, :1].mean(1)
    states, _ = rnn(rain)
    loss = F.mse_loss(readout(states[:, -1]), level)
    opt.zero_grad()
    loss.backward()
    opt.step()
    losses.append(loss.item())
print(losses[0], losses[-1])
