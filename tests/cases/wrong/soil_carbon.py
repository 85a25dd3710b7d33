import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(19)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)

def warm_up(optimizer, step, steps=5):
    for group in optimizer.param_groups:
        group["lr"] = group["lr"] * min(1.0, step / steps)

for step in range(24):
    spectra = torch.randn(32, 8)
    carbon = spectra[:, 2:5].mean(1, keepdim=True)
    warm_up(opt, step)
    opt.zero_grad()
    loss = F.l1_loss(model(spectra), carbon)
    loss.backward()
    opt.step()
print(loss.item())
