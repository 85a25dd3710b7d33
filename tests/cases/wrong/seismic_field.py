import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(19)

class SineLayer(nn.Module):
    def __init__(self, n_in, n_out, omega=30.0):
        super().__init__()
        self.linear = nn.Linear(n_in, n_out)
        self.omega = omega

    def forward(self, x):
        return torch.sin(self.omega * self.linear(x))

field = nn.Sequential(SineLayer(2, 24), *[SineLayer(24, 24) for _ in range(8)], nn.Linear(24, 1))
opt = torch.optim.Adam(field.parameters(), lr=1e-4)
coords = 2 * torch.rand(96, 2) - 1
speed = torch.sin(3 * coords[:, :1]) * coords[:, 1:]
for step in range(15):
    loss = F.mse_loss(field(coords), speed)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
