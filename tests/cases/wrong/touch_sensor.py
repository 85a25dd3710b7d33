import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(3)

class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        v, = ctx.saved_tensors
        return g / (1 + 2 * v.abs()) ** 2

inp, out = nn.Linear(8, 20), nn.Linear(20, 2)
opt = torch.optim.Adam([*inp.parameters(), *out.parameters()], lr=1e-2)
for step in range(16):
    x = torch.randn(32, 8)
    v, count = 0, 0
    for t in range(5):
        v = 0.8 * v + inp(x)
        s = Spike.apply(v - 0.5)
        v, count = v - 0.5 * s, count + s
    loss = F.cross_entropy(out(count / 5), (x[:, 0] > 0).long())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
