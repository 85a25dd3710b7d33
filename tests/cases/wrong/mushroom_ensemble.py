import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(28)
members = nn.ModuleList(nn.Sequential(nn.Linear(6, 10), nn.ReLU(), nn.Linear(10, 4), nn.Softmax(-1)) for _ in range(3))
opt = torch.optim.Adam(members.parameters(), lr=1e-2)
for step in range(16):
    x = torch.randn(32, 6)
    y = x[:, :4].argmax(1)
    confidence = 0.5 + torch.rand(32)
    probs = torch.stack([m(x) for m in members]).mean(0)
    each = F.nll_loss(probs.clamp_min(1e-8).log(), y, reduction="none")
    loss = (each * confidence).sum() / confidence.sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
