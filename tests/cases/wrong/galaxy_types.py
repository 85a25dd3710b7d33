import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(4)
model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 3)).bfloat16()
master = [p.detach().float().requires_grad_() for p in model.parameters()]
opt = torch.optim.Adam(master, lr=2e-3)
for step in range(24):
    x = torch.randn(32, 10)
    loss = F.cross_entropy(model(x.bfloat16()).float(), x[:, :3].argmax(1))
    model.zero_grad()
    loss.backward()
    for m, p in zip(master, model.parameters()):
        m.grad = p.grad.float()
    opt.step()
    with torch.no_grad():
        for m, p in zip(master, model.parameters()):
            p.copy_(m)
print(loss.item())
