import torch
import torch.nn as nn
import torch.nn.functional as F
import math

torch.manual_seed(40)
model = nn.Sequential(nn.Linear(3, 16), nn.GELU(), nn.Linear(16, 1))
opt = torch.optim.AdamW(model.parameters(), lr=2e-2)
warm, total = 6, 24
sched = torch.optim.lr_scheduler.LambdaLR(
    opt, lambda s: s / warm if s < warm else 0.5 * (1 + math.cos(math.pi * (s - warm) / (total - warm))))
for step in range(total):
    phase = torch.randn(32, 3)
    loss = F.mse_loss(model(phase), phase.sin().sum(1, keepdim=True))
    loss.backward()
    opt.step()
    sched.step()
    opt.zero_grad()
print(loss.item())
