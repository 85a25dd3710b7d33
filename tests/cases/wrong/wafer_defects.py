import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(41)
net = nn.Sequential(nn.Linear(9, 16), nn.ReLU(), nn.Linear(16, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
for step in range(16):
    x = torch.randn(40, 9)
    y = (x[:, 0] > x[:, 4]).long()
    F.cross_entropy(net(x), y).backward()
    with torch.no_grad():
        norm = torch.stack([p.grad.norm() for p in net.parameters()]).norm()
        shifts = [0.05 * p.grad / (norm + 1e-12) for p in net.parameters()]
        for p, e in zip(net.parameters(), shifts):
            p.add_(e)
    opt.zero_grad()
    loss = F.cross_entropy(net(x), y)
    loss.backward()
    with torch.no_grad():
        for p, e in zip(net.parameters(), shifts):
            p.sub_(e)
    opt.step()
    opt.zero_grad()
print(loss.item())
