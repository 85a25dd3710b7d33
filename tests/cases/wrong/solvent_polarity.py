import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(20)

class Block(nn.Module):
    def __init__(self, dim, scale=0.1):
        super().__init__()
        self.ff = nn.Sequential(nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim))
        self.scale = scale

    def forward(self, x):
        return self.scale * self.ff(x)

model = nn.Sequential(nn.Linear(7, 12), *[Block(12) for _ in range(7)], nn.Linear(12, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
for step in range(15):
    x = torch.randn(32, 7)
    loss = F.mse_loss(model(x), x[:, :1] - x[:, 1:2])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
