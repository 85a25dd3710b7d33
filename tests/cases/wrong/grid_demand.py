import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(37)

class Forecaster(nn.Module):
    def __init__(self, k=3):
        super().__init__()
        self.pad = k - 1
        self.conv = nn.Conv1d(1, 12, k, padding=self.pad)
        self.head = nn.Conv1d(12, 1, 1)

    def forward(self, x):
        h = self.conv(x)[:, :, self.pad:]
        return self.head(F.gelu(h))

model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
for step in range(16):
    load = torch.sin(0.5 * torch.arange(21) + 6 * torch.rand(10, 1, 1)) + 0.2 * torch.randn(10, 1, 21)
    loss = F.mse_loss(model(load[..., :-1]), load[..., 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
