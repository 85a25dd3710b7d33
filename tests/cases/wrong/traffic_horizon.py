import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(22)
context, horizon = 12, 12
model = nn.Sequential(
    nn.Conv1d(1, 8, 5, padding="same"), nn.ReLU(),
    nn.AvgPool1d(2), nn.Flatten(),
    nn.Linear(8 * context // 2, horizon), nn.Unflatten(1, (1, horizon)),
)
opt = torch.optim.Adam(model.parameters(), lr=1e-2)
clock = torch.arange(context + horizon)
for step in range(16):
    flow = torch.sin(0.4 * clock + 6.28 * torch.rand(16, 1, 1)) + 0.1 * torch.randn(16, 1, 24)
    loss = F.mse_loss(model(flow[..., :context]), flow[..., context:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print(loss.item())
