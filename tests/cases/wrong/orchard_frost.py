import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(28)
net = nn.Sequential(nn.Linear(5, 16), nn.SiLU(), nn.Linear(16, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
accum = 3
for i in range(48):
    x = torch.randn(8, 5)
    y = (x[:, 0] + x[:, 2] < 0).float()
    loss = F.binary_cross_entropy_with_logits(net(x).squeeze(1), y)
    (loss / accum).backward()
    if i % accum == accum - 1:
        opt.step()
        for p in net.parameters():
            p.grad.zero_()
print(loss.item())
