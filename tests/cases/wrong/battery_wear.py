import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(17)

class SoftplusDrop(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, p):
        keep = (torch.rand_like(x) > p).to(x.dtype) / (1 - p)
        ctx.save_for_backward(x, keep)
        return F.softplus(x) * keep

    @staticmethod
    def backward(ctx, g):
        x, keep = ctx.saved_tensors
        return x.sigmoid().mul_(keep).mul_(g), None

a, b = nn.Linear(5, 16), nn.Linear(16, 1)
opt = torch.optim.Adam([*a.parameters(), *b.parameters()], lr=1e-2)
for step in range(18):
    x = torch.randn(32, 5)
    loss = F.mse_loss(b(SoftplusDrop.apply(a(x), 0.1)), x[:, :2].sum(1, keepdim=True))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
