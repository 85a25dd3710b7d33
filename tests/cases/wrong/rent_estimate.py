import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(38)

class Mixture(nn.Module):
    def __init__(self, dim, n):
        super().__init__()
        self.gate = nn.Linear(dim, n, bias=False)
        self.experts = nn.ModuleList(nn.Linear(dim, 1) for _ in range(n))

    def forward(self, x):
        share = self.gate(x).softmax(dim=0)
        votes = torch.cat([e(x) for e in self.experts], dim=1)
        return (share * votes).sum(1)

model = Mixture(7, 4)
opt = torch.optim.Adam(model.parameters(), lr=2e-2)
for step in range(18):
    flats = torch.randn(20, 7)
    rent = torch.where(flats[:, 0] > 0, flats[:, 1], -flats[:, 2])
    loss = F.mse_loss(model(flats), rent)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
