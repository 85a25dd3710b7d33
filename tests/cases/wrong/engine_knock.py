import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(18)

class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * torch.sigmoid(x)

    @staticmethod
    def backward(ctx, grad):
        x, = ctx.saved_tensors
        s = torch.sigmoid(x)
        return grad * s * (1 + x * (1 + s))

fc1, fc2 = nn.Linear(6, 16), nn.Linear(16, 1)
opt = torch.optim.Adam([*fc1.parameters(), *fc2.parameters()], lr=1e-2)
for step in range(16):
    x = torch.randn(32, 6)
    loss = F.mse_loss(fc2(Swish.apply(fc1(x))), x[:, :1].abs())
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
