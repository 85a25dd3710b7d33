import torch
import torch.nn as nn

torch.manual_seed(36)
mix = torch.randn(128, 8)
strength = mix @ torch.randn(8) + 0.1 * torch.randn(128)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)

def rmse(pred, truth):
    return (pred - truth).pow(2).mean().sqrt()

for epoch in range(4):
    for idx in torch.randperm(128).split(32):
        pred = model(mix[idx])
        loss = rmse(pred, strength[idx])
        opt.zero_grad()
        loss.backward()
        opt.step()
    print(epoch, loss.item())
