import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(42)

def build(width=16, depth=14):
    layers, n = [], 11
    for _ in range(depth):
        layers += [nn.Linear(n, width), nn.Sigmoid()]
        n = width
    return nn.Sequential(*layers, nn.Linear(n, 3))

model = build()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(16):
    x = torch.randn(32, 11)
    loss = F.cross_entropy(model(x), x[:, :3].argmax(1))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
