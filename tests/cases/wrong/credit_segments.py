import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(26)

def stage(dim):
    return nn.Sequential(nn.Linear(dim, dim, bias=False), nn.BatchNorm1d(dim), nn.ReLU())

depth = 80
model = nn.Sequential(*[stage(20) for _ in range(depth)], nn.Linear(20, 3))
opt = torch.optim.Adam(model.parameters(), lr=1e-3)
for step in range(12):
    accounts = torch.randn(24, 20)
    segment = accounts[:, :3].argmax(1)
    loss = F.cross_entropy(model(accounts), segment)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
