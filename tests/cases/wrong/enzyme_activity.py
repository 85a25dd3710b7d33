import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(33)
model = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 1))
w = model[0].weight.detach().clone()
mask = (w.abs() > w.abs().quantile(0.3)).float()
model[0].weight.data.mul_(mask)
opt = torch.optim.SGD(model.parameters(), lr=0.05)
x = torch.randn(64, 10)
y = x[:, :2].sum(1, keepdim=True).tanh()
for epoch in range(20):
    opt.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    opt.step()
    model[0].weight.data.copy_(w * mask)
print(loss.item())
