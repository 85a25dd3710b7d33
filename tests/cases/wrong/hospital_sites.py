import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(10)

class Adversary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -ctx.weight * g, None

body = nn.Sequential(nn.Linear(6, 16), nn.ReLU())
task, site_head = nn.Linear(16, 2), nn.Linear(16, 2)
opt = torch.optim.Adam(nn.ModuleList([body, task, site_head]).parameters(), lr=1e-2)
for step in range(18):
    site = torch.randint(2, (40,))
    x = torch.randn(40, 6)
    x[:, 5] += site
    z = body(x)
    loss = F.cross_entropy(task(z), (x[:, 0] > 0).long())
    loss = loss + F.cross_entropy(site_head(Adversary.apply(z, 0.3)), site)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
