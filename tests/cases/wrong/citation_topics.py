import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(16)
n = 30
topic = torch.arange(n) % 3
links = torch.rand(n, n) < torch.where(topic[:, None] == topic, 0.3, 0.03)
adj = (links | links.T | torch.eye(n, dtype=torch.bool)).float()
adj = adj / adj.sum(1, keepdim=True)
x = torch.randn(n, 8) + F.one_hot(topic, 8)

class GCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 12), nn.Linear(12, 3)

    def forward(self, x, adj):
        return adj @ self.b(F.relu(adj @ self.a(x)))

model = GCN()
opt = torch.optim.Adam(model.parameters(), lr=2e-2)
for epoch in range(16):
    opt.zero_grad()
    loss = F.cross_entropy(model(x, adj)[:20], topic[:20])
    loss.backward()
    opt.step()
print(loss.item())
