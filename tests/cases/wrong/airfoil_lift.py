import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(41)
layers = []
for i in range(20):
    fc = nn.Linear(16, 16)
    nn.init.orthogonal_(fc.weight, gain=1.1)
    nn.init.zeros_(fc.bias)
    layers += [fc, nn.Tanh()]
model = nn.Sequential(*layers, nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.03)
for step in range(16):
    shape = 0.5 * torch.randn(48, 16)
    loss = F.mse_loss(model(shape), shape[:, :2].sum(1, keepdim=True))
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
