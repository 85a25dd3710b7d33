import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(32)

class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h * h

    @staticmethod
    def backward(ctx, grad_out):
        buf = ctx.saved_tensors[0].data
        return buf.mul_(2).mul_(grad_out)

enc, head = nn.Linear(5, 12), nn.Linear(12, 1)
opt = torch.optim.Adam([*enc.parameters(), *head.parameters()], lr=1e-2)
for step in range(16):
    x = torch.randn(32, 5)
    energy = Square.apply(torch.tanh(enc(x)))
    loss = F.mse_loss(head(energy), x[:, :1] ** 2)
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
