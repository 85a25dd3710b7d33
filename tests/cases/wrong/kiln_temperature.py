import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(5)
model = nn.Sequential(nn.Linear(4, 16), nn.Softplus(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05)
log = []
for step in range(18):
    x = torch.randn(32, 4)
    y = 2 * x[:, :1] - x[:, 1:2] + 1
    loss = F.mse_loss(model(x), y)
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.5)
    opt.step()
    applied = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
    log.append((loss.item(), applied.item()))
print(log[-1])
