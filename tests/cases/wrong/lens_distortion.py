import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(25)

class Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b):
        ctx.save_for_backward(x, w)
        return x @ w.t() + b

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        dx = g @ w
        dw = x.t() @ g
        return dx, dw, g.sum(0)

stem = nn.Sequential(nn.Linear(2, 8), nn.Tanh())
mid, head = nn.Linear(8, 8), nn.Linear(8, 2)
opt = torch.optim.SGD(nn.ModuleList([stem, mid, head]).parameters(), lr=0.1)
for step in range(16):
    xy = torch.randn(32, 2)
    h = Project.apply(stem(xy), mid.weight, mid.bias)
    loss = F.mse_loss(head(h.relu()), xy * (1 + 0.1 * xy.square().sum(1, keepdim=True)))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
