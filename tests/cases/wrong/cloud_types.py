import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(27)

class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.ff = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim), nn.GELU(), nn.Linear(dim, dim))
        self.gamma = nn.Parameter(torch.full((dim,), 1e-4))

    def forward(self, x):
        return x + self.gamma * self.ff(x)

model = nn.Sequential(nn.Linear(8, 12), *[Block(12) for _ in range(10)], nn.Linear(12, 3))
opt = torch.optim.AdamW(model.parameters(), lr=5e-3)
for step in range(14):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
