import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(14)
x = torch.randn(64, 10)
y = x[:, :3].sum(1, keepdim=True)
encoder = nn.Sequential(nn.Linear(10, 12), nn.Tanh())
decoder = nn.Linear(12, 10)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-2)
for _ in range(10):
    opt.zero_grad()
    F.mse_loss(decoder(encoder(x)), x).backward()
    opt.step()

head = nn.Linear(12, 1)
opt_ft = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=1e-2)
for _ in range(16):
    opt.zero_grad()
    loss = F.mse_loss(head(encoder(x)), y)
    loss.backward()
    opt_ft.step()
print(loss.item())
