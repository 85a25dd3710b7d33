import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(23)
encoder = nn.Sequential(nn.Linear(14, 24, bias=False), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 8))
opt = torch.optim.Adam(encoder.parameters(), lr=5e-3)

def augment(x):
    return x + 0.3 * torch.randn_like(x)

for step in range(16):
    cells = torch.randn(24, 14)
    z = F.normalize(encoder(torch.cat([augment(cells), augment(cells)])), dim=1)
    za, zb = z.chunk(2)
    sim = za @ zb.T / 0.2
    match = torch.arange(24)
    loss = (F.cross_entropy(sim, match) + F.cross_entropy(sim.T, match)) / 2
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
