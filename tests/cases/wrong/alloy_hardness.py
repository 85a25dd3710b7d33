import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(42)
x = torch.randn(80, 8)
y = torch.sin(x[:, :1]) + 0.5 * x[:, 3:4]
model = nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 1))
params = list(model.parameters())
opt = torch.optim.AdamW(params, lr=1e-2)

def train_step():
    loss = F.huber_loss(model(x), y)
    for p, g in zip(params, torch.autograd.grad(loss, params)):
        p.grad = g
    opt.step()
    return loss.item()

print([round(train_step(), 3) for _ in range(16)])
