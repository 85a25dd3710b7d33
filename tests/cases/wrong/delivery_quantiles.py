import torch
import torch.nn as nn

torch.manual_seed(35)
levels = torch.linspace(0.05, 0.95, 16)
net = nn.Sequential(nn.Linear(5, 24), nn.ReLU(), nn.Linear(24, len(levels)))
opt = torch.optim.Adam(net.parameters(), lr=1e-2)

def pinball(pred, minutes):
    err = minutes.unsqueeze(1) - pred
    return torch.maximum(levels * err, (levels - 1) * err).mean()

for step in range(20):
    route = torch.randn(16, 5)
    loss = pinball(net(route), route[:, 0] + 0.3 * torch.randn(16))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
